"""The explicit likelihoods against their formulae, and the tables that they read."""

import functools
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats

import reion
from hpc.errors import BadInput
from reion.likelihoods.base import PUBLISHED
from reion.likelihoods.settings import Likelihoods

H = 0.6774
FIDUCIAL = np.array([[-1.3, 0.5, -1.0, -0.5, 8.7, 0.5, 40.5, 500.0, 1.0]])


@functools.cache
def simulator():
    return reion.load_config("hera").open_simulator(Path())


def term_of(name, **settings):
    return Likelihoods(**{name: settings}).terms(simulator())[name]


def from_text(tmp_path, name, text, **settings):
    (tmp_path / "table.csv").write_text(text)
    return term_of(name, table=str(tmp_path / "table.csv"), **settings)


def published(name):
    return pandas.read_csv(PUBLISHED / f"{name}.csv", comment="#")


def log_likelihood(term, **quantities):
    return term.log_likelihood(term.observe({name: np.array([each]) for name, each in quantities.items()}), None)[0]


def power_law(amplitude, slope):
    axes = simulator().axes
    return np.tile(amplitude * axes["power_k"] ** slope, (len(axes["power_redshifts"]), 1))


def test_hera_frees_the_x_rays_beside_all_the_parameters_of_galaxies():
    galaxies, hera = (reion.load_config(preset).prior for preset in ("galaxies", "hera"))
    assert list(hera.items())[:-3] == list(galaxies.items()) and len(hera) == 9


def test_the_optical_depth_falls_by_a_half_at_each_of_its_published_errors():
    term = term_of("tau")
    values = [log_likelihood(term, tau=tau) for tau in (0.0569 - 0.0066, 0.0569, 0.0569 + 0.0081)]
    np.testing.assert_allclose(values, [-0.5, 0, -0.5], atol=1e-9)
    rising = [log_likelihood(term, tau=tau) for tau in np.linspace(0, 0.0569, 50)]
    assert (np.diff(rising) > 0).all()


@pytest.mark.parametrize(("x_hi", "expected"), [(0.0, 0), (0.06, 0), (0.11, -0.5), (0.21, -4.5)])
def test_dark_pixels_are_an_upper_limit_at_their_redshift(x_hi, expected):
    history = x_hi + 0.1 * (simulator().axes["history_redshifts"] - 5.9)
    assert log_likelihood(term_of("neutral_fraction"), neutral_fraction=history) == pytest.approx(expected, abs=1e-9)


def test_a_users_neutral_fractions_mix_measurements_and_limits(tmp_path):
    text = "Redshift,xHI,err,kind,reference\n7,0.5,0.1,,Me\n8,0.9,0.1,lower,You\n9,0.9,0.1,Lower,\n6,0.1,0.2,upper,\n"
    term, history = from_text(tmp_path, "neutral_fraction", text), simulator().axes["history_redshifts"] / 10
    assert log_likelihood(term, neutral_fraction=history) == pytest.approx(-(2**2 + 1**2 + 0 + 2.5**2) / 2)


def test_the_luminosity_function_is_gaussian_in_the_faint_galaxies():
    data, term = published("luminosity_function").query("M_UV > -20").to_numpy().T, term_of("luminosity_function")
    model = 10 ** simulator().closed_forms["log10_uvlf"](FIDUCIAL, data[0], data[1])[0]
    expected = (stats.norm.logpdf(data[2], model, data[3]) - stats.norm.logpdf(0, 0, data[3])).sum()
    assert term.log_likelihood(term.predict(FIDUCIAL), FIDUCIAL)[0] == pytest.approx(expected)
    assert -expected < len(model)  # Park et al. chose their fiducial model to fit these data


def test_a_luminosity_function_in_units_with_h_is_converted(tmp_path):
    plain = from_text(tmp_path, "luminosity_function", "z,M_UV,phi,sigma\n7,-18,0.003,0.001\n")
    text = f"z,M_UV,phi [h3 Mpc-3 mag-1],sigma\n7,-18,{0.003 / H**3},{0.001 / H**3}\n"
    for ours, theirs in zip(from_text(tmp_path, "luminosity_function", text).contents()[:-1], plain.contents()):
        np.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize("amplitude", [1.0, 300.0, 3000.0, 1e5])
def test_heras_limits_follow_their_formula_through_the_windows(amplitude):
    limits, windows = published("power_limits"), published("power_windows")
    model = amplitude * windows.groupby("row")["weight"].sum().to_numpy()
    gaps = (limits["delta2 [mK2]"] - model) / np.sqrt(limits["variance [mK4]"] + (0.2 * model) ** 2)
    ours = log_likelihood(term_of("power_limits"), power=power_law(amplitude, 0))
    assert ours == pytest.approx(stats.norm.logcdf(gaps).sum(), abs=0.01)


def test_heras_strongest_limits_are_the_published_ones():
    """The abstract of HERA Collaboration (2023) has 457 mK² at z = 7.9 and 3,496 mK² at z = 10.4."""
    limits = published("power_limits")
    lowest = (limits["delta2 [mK2]"] + 2 * limits["variance [mK4]"] ** 0.5).groupby(limits["z"]).min()
    np.testing.assert_allclose(lowest, [457, 3496], rtol=0.02)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("z,k [1/Mpc],delta2,sigma\n8,0.3,100,50\n", {}),
        (f"z,k [h/Mpc],delta2,variance\n8,{0.3 / H},100,2500\n", {}),
        (f"z,k,delta2,limit\n8,{0.3 / H},100,200\n", {"k_unit": "h/Mpc"}),
        (f"# k_unit = h / cMpc\nz,k,limit,sigma\n8,{0.3 / H},200,50\n", {}),
        ("z,k [Mpc^-1],delta2 [K2],sigma\n8,0.3,1e-4,5e-5\n", {"k_unit": "1/Mpc"}),
    ],
)
def test_one_limit_is_the_same_however_it_is_written(tmp_path, text, settings):
    term = from_text(tmp_path, "power_limits", text, model_error=0.0, **settings)
    spectrum = 300 + 100 * np.log(power_law(1, 1))  # the interpolation is exact for this
    expected = stats.norm.logcdf((100 - 300 - 100 * np.log(0.3)) / 50)
    assert log_likelihood(term, power=spectrum.clip(1)) == pytest.approx(expected, abs=0.002)


def test_a_window_averages_the_power_over_k():
    table = {"z": 8.0, "k": [0.3], "delta2": 100.0, "sigma": 50.0}
    windows = {"row": 1.0, "k": [0.2, 0.3, 0.6], "weight": [0.2, 0.3, 0.5]}
    term = term_of("power_limits", table=table, windows=windows, k_unit="1/Mpc", model_error=0.0)
    expected = stats.norm.logcdf((100 - 300 - 100 * np.log(windows["k"]) @ windows["weight"]) / 50)
    assert log_likelihood(term, power=(300 + 100 * np.log(power_law(1, 1))).clip(1)) == pytest.approx(
        expected, abs=0.002
    )


@pytest.mark.parametrize(
    ("name", "text", "settings", "message"),
    [
        ("power_limits", "z,k,delta2,sigma\n8,0.3,100,50\n", {}, r"k \[1/Mpc\]` or `k \[h/Mpc\]"),
        ("power_limits", "z,k [h/Mpc],delta2,sigma\n8,0.3,100,50\n", {"k_unit": "1/Mpc"}, "but .* has k in h"),
        ("power_limits", "z,k [1/Mpc],limit\n8,0.3,100\n", {}, "needs two of these columns"),
        ("power_limits", "z,k [1/Mpc],delta2,sigma,limit\n8,0.3,100,50,900\n", {}, "`limit` is 900 in row 1"),
        ("power_limits", "z,k [1/Mpc],delta2,sigma\n8,0.3,1,1\n17,0.3,1,1\n", {}, "`z` is 17 in row 2.*lightcone"),
        ("power_limits", "z,k [1/Mpc],delta2,sigma\n8,0.01,100,50\n", {}, "a larger box"),
        ("power_limits", "z,k [1/Mpc],delta2 [Jy],sigma\n8,0.3,100,50\n", {}, "cannot be converted"),
        ("luminosity_function", "z,M_UV,phi,sigma\n7,-18,-2.5,0.1\n", {}, "not its logarithm"),
        ("luminosity_function", "z,M_UV,phi,sigma\n7,-22,1e-5,1e-6\n", {}, "no galaxies fainter"),
        ("luminosity_function", "z,M_UV,phi,sigma,dust\n7,-18,1e-3,1e-4,1\n", {}, "`dust`, which is unknown"),
        ("neutral_fraction", "z,x_HI,sigma\n7,50,10\n", {}, "between 0 and 1"),
        ("neutral_fraction", "z,x_HI,sigma\n4,0.1,0.1\n", {}, "simulator.z_min"),
        ("neutral_fraction", "z,x_HI,sigma,kind\n7,0.1,0.1,limit\n", {}, "one of measurement, upper, lower"),
        ("tau", "tau,sigma\n0.05,0\n", {}, "a positive number"),
        ("tau", "tau,sigma_plus\n0.05,0.01\n", {}, "both `sigma_plus` and `sigma_minus`"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused_with_its_cause(tmp_path, name, text, settings, message):
    with pytest.raises(BadInput, match=message):
        from_text(tmp_path, name, text, **settings)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("likelihoods.power_limits={}", "simulator.power_bands"),
        ("sets.test=100", "sets.test has no use"),
        ("rounds.observation=x.npy", "not both"),
    ],
)
def test_a_config_that_cannot_serve_its_likelihoods_is_refused_before_any_work(tmp_path, override, message):
    with pytest.raises(BadInput, match=message):
        reion.run("galaxies", tmp_path / "run", [override])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("x_hi", "deviation"), [(0.53 + 1.8 * 0.18, 1.8), (1.0, 0.47 / 0.18), (0.0, 0.53 / 0.47)])
def test_asymmetric_errors_are_half_gaussians(x_hi, deviation):
    term = term_of("neutral_fraction", table={"z": 7.0, "x_HI": 0.53, "sigma_plus": 0.18, "sigma_minus": 0.47})
    assert term.log_likelihood(np.array([[x_hi]]), None)[0] == pytest.approx(-(deviation**2) / 2)


@pytest.mark.parametrize("sigma_minus", ["", "0", "1e-6", "0.06", "1"])
def test_an_upper_limit_ignores_its_lower_error(tmp_path, sigma_minus):
    text = f"z,x_HI,sigma_plus,sigma_minus,kind\n5.9,0.06,0.05,{sigma_minus},upper\n"
    term = from_text(tmp_path, "neutral_fraction", text)
    np.testing.assert_allclose(term.log_likelihood(np.array([[0.0], [0.21]]), None), [0, -4.5])


def test_only_rows_brighter_than_the_cut_are_excluded_and_they_are_counted_and_drawn():
    table = {"z": [6.0, 6.0, 6.0, 9.0], "M_UV": [-20.0, -19.0, -20.01, -21.0], "phi": 1e-3, "sigma": 2e-4}
    term = term_of("luminosity_function", table=table)
    assert term.magnitudes.tolist() == [-20, -19] and term.excluded_row_count == 2
    figure = term.figure(np.full((10, 2), 1e-3))
    drawn = [axes.containers[-1].lines[0].get_xdata().tolist() for axes in figure.axes]
    assert drawn == [[-20.01], [-21.0]]


def test_each_table_of_a_list_is_a_likelihood():
    user_table = {"z": 9.0, "M_UV": -19.0, "phi": 2e-4, "sigma": 5e-5}
    terms = Likelihoods(luminosity_function={"table": ["published", user_table]}).terms(simulator())
    assert {name: len(term.magnitudes) for name, term in terms.items()} == {
        "luminosity_function_1": len(published("luminosity_function").query("M_UV >= -20")),
        "luminosity_function_2": 1,
    }
    with pytest.raises(BadInput, match="same data as its tables 1 and 2"):
        Likelihoods(luminosity_function={"table": [user_table, user_table]}).terms(simulator())


@pytest.mark.parametrize(("table", "message"), [("[]", "allowed: 1 to 20"), ("3", "a file name"), ("[1]", "a file")])
def test_a_table_of_another_type_is_refused_in_one_line(table, message):
    with pytest.raises(BadInput, match=message) as refusal:
        reion.load_config("galaxies", [f"likelihoods.tau.table={table}"])
    assert str(refusal.value).count("likelihoods.tau.table") == 1


def test_limits_at_too_many_redshifts_are_refused():
    table = {"z": np.linspace(7.9, 10.3, 20_000).tolist(), "k": 0.3, "delta2": 100.0, "sigma": 50.0}
    with pytest.raises(BadInput, match="20,000 distinct redshifts; allowed"):
        term_of("power_limits", table=table, k_unit="1/Mpc")


def test_a_power_limit_deviates_only_where_the_model_exceeds_it():
    table = {"z": 8.0, "k": 0.3, "delta2": [100.0, 500.0, -50.0, -50.0], "sigma": [50.0, 50.0, 1000.0, 100.0]}
    term = term_of("power_limits", table=table, k_unit="1/Mpc", model_error=0.0)
    deviations = term.compute_deviations(term.observe({"power": power_law(300, 0)[None]}))
    np.testing.assert_allclose(deviations, [[4, 0, 0, 3]], atol=0.001)
