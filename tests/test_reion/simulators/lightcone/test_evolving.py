"""The torch engine's evolving box, against 21cmFAST and against closed forms."""

import re
import sys
import warnings

import evolving_agreement as agreement
import h5py
import numpy as np
import pytest
import support
import torch
from scipy.integrate import quad

import reion
from hpc.errors import BadInput
from reion.cosmology import fields, haloes
from reion.cosmology.background import Cosmology
from reion.io.observations import ReadOptions
from reion.simulators.lightcone.engines.py21cmfast_template import quietly
from reion.simulators.lightcone.evolving import inputs, velocities
from reion.simulators.lightcone.evolving.lookup import LogGrid
from reion.simulators.lightcone.evolving.optical_depth import thomson_depth
from reion.simulators.lightcone.evolving.sources import Galaxies

COARSE = "simulator.options.ZPRIME_STEP_FACTOR=1.1"
FIDUCIAL = list(agreement.FIDUCIAL.values())


@pytest.fixture
def with_21cmfast(tmp_path, monkeypatch):
    support.need_module("py21cmfast")
    monkeypatch.setenv("HOME", str(tmp_path))
    import py21cmfast

    return py21cmfast


def simulated(template, theta, *overrides, cells=12):
    """The builder, and its simulations of some parameter sets on one realisation."""
    builder = agreement.config_for(template, cells, [COARSE, *overrides]).open_simulator(None)
    return builder, list(builder.simulate("test", np.arange(len(theta)), np.array(theta, float)))


def galaxies(**parameters):
    return Galaxies(Cosmology(), inputs.astrophysics_of(inputs.all_options("simple", parameters)))


@pytest.mark.parametrize(
    ("template", "theta", "overrides"),
    [
        ("const-zeta", [4.9, 1.6], ["simulator.velocity_gradient=true", "simulator.random_nodes=true"]),
        ("simple", [-0.9, -0.2, -1.3, -0.6, 9.0], []),  # with these slopes, n(δ) turns over
        ("Park19", [-1.1, 0.6, -1.1, -0.3, 9.0, 0.4, 40.8, 400, 1.5], ["simulator.rsd=true"]),
        ("Park19", [-2.5, 1, -3, 0.5, 8, 0.01, 42, 100, 3], []),  # soft X-rays do the ionizing, so x_e spans 0 to 1
        pytest.param("Park19", FIDUCIAL, ["simulator.velocity_gradient=true"], marks=pytest.mark.long),
    ],
)
def test_both_engines_make_the_same_lightcone(with_21cmfast, template, theta, overrides):
    ours, theirs = agreement.both_builders(template, 16, [COARSE, "simulator.options.R_BUBBLE_MAX=18", *overrides])
    reference = agreement.by_21cmfast(theirs, 0, np.array(theta))
    assert np.ptp(reference["neutral_fraction"].mean(1)) > 0.7, "the case has to cover most of reionization"
    found, _ = agreement.differences(ours, 0, np.array(theta), reference)
    assert not {name: value for name, value in found.items() if value > agreement.LIMITS[name]}


def test_a_simulation_does_not_depend_on_those_that_share_its_realisation():
    others = [[-0.5, 0.9, -2, 0.3, 9.8, 0.1, 42, 100, 3], [-2, -0.4, 0, -1, 8, 1, 38, 1500, -1]]
    settings = "simulator.rsd=true", "simulator.options.PHOTON_CONS=true"
    (alone,), (*_, together) = (simulated("Park19", theta, *settings)[1] for theta in ([FIDUCIAL], [*others, FIDUCIAL]))
    for name, values in alone.items():
        np.testing.assert_array_equal(together[name], values, name)


@pytest.mark.parametrize(
    ("template", "theta"),
    [("simple", [-0.9, -0.2, -1.3, -0.6, 9.0]), ("simple", FIDUCIAL[:5]), ("Park19", FIDUCIAL)],
)
def test_radii_one_at_a_time_give_the_lightcone_of_radii_in_groups(template, theta, monkeypatch):
    """A CPU takes them singly in a large box, and a GPU in one or several groups."""
    lightcones = {}
    for group_size in (1, 5, 100):
        monkeypatch.setitem(fields.CELLS_PER_SLAB, "cpu", group_size * 12**3)
        builder, (row,) = simulated(template, [theta])
        assert len(builder.engine.box.radius_groups[0]) == min(group_size, len(builder.engine.box.radii) - 1)
        lightcones[group_size] = row["x"]
    for group_size in (5, 100):
        assert np.std(lightcones[group_size] - lightcones[1]) < 1e-3 * np.std(lightcones[1])


def test_each_parameter_moves_the_history_as_its_physics_says():
    steps = np.diag([0.2, 0.2, 0.2, 0.2, 0.4, 0.3, 0.5, 400, 1])
    builder, (centre, *moved) = simulated("Park19", [FIDUCIAL, *(FIDUCIAL + steps)], cells=8)
    moved = dict(zip(builder.prior.names, moved))
    for name, sign in {"F_STAR10": 1, "ALPHA_STAR": -1, "F_ESC10": 1, "ALPHA_ESC": -1, "M_TURN": -1}.items():
        assert sign * (moved[name]["derived.tau"] - centre["derived.tau"]) > 5e-4, name
    node = np.abs(builder.axes["history_redshifts"] - 10).argmin()
    for name, sign in {"t_STAR": -1, "L_X": 1, "NU_X_THRESH": -1, "X_RAY_SPEC_INDEX": 1}.items():
        ratio = moved[name]["derived.spin_temperature"][node] / centre["derived.spin_temperature"][node]
        assert sign * np.log(ratio) > 0.02, name


def test_a_free_largest_radius_is_that_of_the_option():
    prior = "prior={F_ESC10=[-2, 0], R_BUBBLE_MAX=[3, 14]}"
    _, (free, wider) = simulated("simple", [[-1, 5], [-1, 14]], prior)
    _, (fixed,) = simulated("simple", [[-1]], "prior={F_ESC10=[-2, 0]}", "simulator.options.R_BUBBLE_MAX=5")
    np.testing.assert_array_equal(free["x"], fixed["x"])
    assert wider["derived.tau"] > free["derived.tau"]


def test_tau_of_a_sudden_reionization_is_the_closed_form():
    cosmology, z = Cosmology(), 8.0

    def up_to(z):
        expansion = np.sqrt(cosmology.omega_m * (1 + z) ** 3 + 1 - cosmology.omega_m)
        return 2 * (expansion - 1) / (3 * cosmology.omega_m)

    hydrogen = 0.76 * 1.8783e-29 * cosmology.omega_b * cosmology.h**2 / 1.6726e-24
    helium = 0.24 / 4 / 0.76
    exact = 6.6525e-25 * 9.2506e27 / cosmology.h * hydrogen * ((1 + helium) * up_to(z) + helium * up_to(3))
    tau = thomson_depth(cosmology, np.array([30, z + 1e-6, z, 6]), np.array([1.0, 1, 0, 0]))
    assert tau == pytest.approx(exact, rel=2e-3)


def test_tau_does_not_depend_on_where_the_lightcone_ends():
    short = "simulator.z_min=11", "simulator.boxes=2"
    fine = "simulator.options.ZPRIME_STEP_FACTOR=1.03"
    whole, part = (simulated("simple", [FIDUCIAL[:5]], fine, *settings)[1][0] for settings in ((), short))
    assert part["derived.tau"] == pytest.approx(whole["derived.tau"], rel=5e-3)


def test_the_mass_function_sums_to_its_closed_form():
    cosmology, growth = Cosmology(), 0.15
    total, _ = quad(lambda log: haloes.sheth_tormen(cosmology, np.exp(log), growth), np.log(1e9), np.log(1e15))
    sigma = growth * cosmology.sigma(cosmology.radius_of(1e9))
    assert total == pytest.approx(haloes.sheth_tormen_fraction(sigma), rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_the_luminosity_function_holds_all_the_star_formation(seed):
    rng = np.random.default_rng(seed)
    low, high = np.array([[-2, -0.4, 8, 0.1], [0, 1, 10, 1]])
    model = galaxies(**dict(zip(("F_STAR10", "ALPHA_STAR", "M_TURN", "t_STAR"), rng.uniform(low, high).tolist())))
    z, magnitudes = np.array([6.0, 10.0]), np.linspace(-32, 5, 20_000)
    solar_masses_a_second = 1.15e-28 * 10 ** (0.4 * (51.63 - magnitudes)) / 3.15569e7
    total = np.trapezoid(model.luminosity_function(z[:, None], magnitudes) * solar_masses_a_second, magnitudes)
    np.testing.assert_allclose(total, model.mean_star_formation(z), rtol=3e-3)


def test_the_luminosity_function_is_21cmfasts_where_the_turnover_does_not_matter(with_21cmfast):
    cosmology = Cosmology()
    given = {"OMm": cosmology.omega_m, "OMb": cosmology.omega_b, "hlittle": cosmology.h, "SIGMA_8": cosmology.sigma_8}
    with quietly():
        theirs = with_21cmfast.InputParameters.from_template("simple", random_seed=1, POWER_INDEX=0.968, **given)
        magnitudes, mass, log_density = with_21cmfast.compute_luminosity_function(redshifts=[7.0], inputs=theirs)
    heavy = (mass[0] > 2e11) & (mass[0] < 1e12)
    ours = galaxies().luminosity_function(np.array([7.0]), magnitudes[0, heavy])
    np.testing.assert_allclose(np.log10(ours), log_density[0, heavy], atol=0.005)


def test_distortions_keep_the_brightness_and_a_whole_cell_is_a_roll():
    generator = torch.Generator().manual_seed(1)
    brightness = torch.nn.functional.pad(torch.rand(20, 9, generator=generator), (0, 0, 8, 8))
    (moved,) = velocities.distorted([brightness], torch.randn(36, 9, generator=generator).clamp(-3, 3))
    torch.testing.assert_close(moved.sum(0), brightness.sum(0))
    (moved,) = velocities.distorted([brightness], torch.full_like(brightness, 2))
    torch.testing.assert_close(moved, brightness.roll(2, 0))


def test_random_velocities_give_each_treatment():
    settings = "simulator.rsd=random", "simulator.velocity_gradient=random", "simulator.boxes=4", "simulator.z_min=9"
    _, rows = simulated("const-zeta", [[5.5, 1.2]] * 16, *settings)
    spreads = np.unique([row["x"].std() for row in rows])
    assert len(spreads) == 4
    assert spreads[1:3] / spreads[0] == pytest.approx((28 / 15) ** 0.5, rel=0.15), "Kaiser's boost, either way"


def test_random_nodes_move_the_blending_of_slices_and_not_the_history():
    settings = "simulator.options.ZPRIME_STEP_FACTOR=1.02", "simulator.random_nodes={}"
    fixed, moved = (
        simulated("Park19", [FIDUCIAL], settings[0], settings[1].format(switch), cells=8)[1][0]
        for switch in ("false", "true")
    )
    assert 0.002 < np.std(moved["x"] - fixed["x"]) / np.std(fixed["x"]) < 0.1
    assert moved["derived.tau"] == pytest.approx(fixed["derived.tau"], rel=0.01)
    np.testing.assert_allclose(moved["derived.spin_temperature"], fixed["derived.spin_temperature"], rtol=0.05)


def test_a_set_with_random_velocities_suits_only_such_a_model(tmp_path):
    small = [
        "simulator.cells=8",
        "simulator.boxes=2",
        COARSE,
        "sets={compressor=0, estimator=0, calibration=0, test=1}",
    ]
    reion.simulate("evolving-66", tmp_path, small)

    def read(*changes):
        simulator = reion.load_config("evolving-66", [*small, *changes]).simulator
        return simulator.read([tmp_path / "simulations" / "test.h5"], ReadOptions(), (8, 8, 16), {})[0].open()

    assert read()[0].shape == (8, 8, 16)
    with pytest.raises(BadInput, match="apply_rsds = 0 to 1, but the model has False"):
        read("simulator.rsd=false")


def test_a_log_grid_finds_the_nearest_point():
    values = np.exp(np.random.default_rng(1).uniform(-30, 10, 10_000)).astype(np.float32)
    grid = LogGrid(1e-14, 1e5)
    np.testing.assert_allclose(grid.points[grid.index(torch.from_numpy(values))], values, rtol=2**-11)


@pytest.mark.parametrize(
    ("template", "overrides", "message"),
    [
        (
            "Park19",
            ["simulator.options.USE_MINI_HALOS=true"],
            "options.USE_MINI_HALOS = True is physics that the torch",
        ),
        ("Park19", ["simulator.options.N_STEP_TS=80"], "options.N_STEP_TS = 80 is physics that the torch"),
        ("Park19", ["simulator.options.PHOTON_CONS_TYPE=f-photoncons"], "PHOTON_CONS_TYPE = 'f-photoncons' is physics"),
        ("Park19", ["simulator.options.USE_TS=true"], "options.USE_TS = True is not an option of the torch engine"),
        ("Park19", ["simulator.options.L_X=40"], "prior.L_X is also set as simulator.options.L_X"),
        ("Park19", ["prior.L_X=[1e38, 1e42]"], "prior.L_X gives L_X from 1e+38 to 1e+42, which must lie within"),
        ("Park19", ["prior.POP2_ION=[1e3, 1e4]"], "prior.POP2_ION is not a parameter of the torch engine"),
        ("simple", ["simulator.options.USE_TS_FLUCT=true"], "brings this template's USE_CMB_HEATING = true"),
        ("simple", ["prior.L_X=[38, 42]"], "or set simulator.options.USE_TS_FLUCT = true"),
        ("simple", ["simulator.box_mpc=360", "simulator.boxes=1"], "R_BUBBLE_MAX = 15 must be at least a cell's"),
        ("simple", ["simulator.observable=power"], "needs power_bands"),
        ("simple", ["simulator.observable=mean_brightness", "telescope={}"], "telescope is only for lightcones"),
        ("const-zeta", ["simulator.options={}"], "or set simulator.options.M_MIN_in_Mass = false"),
        ("const-zeta", ["simulator.options.INHOMO_RECO=true"], "with a constant ζ, is physics that the torch"),
    ],
)
def test_what_the_engine_lacks_is_refused_by_name(template, overrides, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        agreement.config_for(template, 12, overrides).open_simulator(None)


def test_the_manuals_example_runs_on_two_ranks_without_21cmfast(tmp_path):
    (tmp_path / "absent" / "py21cmfast").mkdir(parents=True)
    (tmp_path / "absent" / "py21cmfast" / "__init__.py").write_text("raise ImportError")
    config = support.write_config(tmp_path, support.manual("docs/evolving.md", "toml")[0])
    small = [f"simulator.{each}" for each in ("cells=8", "box_mpc=64", "boxes=6", "options.ZPRIME_STEP_FACTOR=1.25")]
    small += ["sets={compressor=0, estimator=40, calibration=0, test=10}", "design.share={estimator=4}"]
    small += [
        "compressor.kind=none",
        "estimator={components=[1], transforms=0}",
        "estimator.training.epochs=2",
        "calibration.draws=100",
    ]
    run, options = tmp_path / "run", [f"--set={each}" for each in small]
    command = sys.executable, "-m", "reion", "simulate", config, "--out", run, *options
    support.call(support.on_ranks(2, *command), environment={"PYTHONPATH": str(tmp_path / "absent")})
    stored = support.datasets(run / "simulations" / "test.h5")
    assert stored["x"].shape == (10, 6, len(stored["power_k"]))
    assert stored["derived.log10_uvlf"].shape == (10, len(stored["uvlf_redshifts"]), len(stored["uvlf_magnitudes"]))
    (again,) = (
        reion.load_config(config, small).open_simulator(run).simulate("test", np.array([7]), stored["theta"][7:8])
    )
    np.testing.assert_allclose(again["x"], stored["x"][7], rtol=1e-4)
    for stage in (reion.fit, reion.calibrate):
        stage(config, run, small)
    reion.infer(run, run / "simulations" / "test.h5", tmp_path / "posterior.h5", draws=100)
    with h5py.File(tmp_path / "posterior.h5") as posterior:
        assert posterior["derived/tau"].shape == (10, 100)


def test_a_plain_lightcone_of_21cmfast_is_cut_to_the_models_range(with_21cmfast, tmp_path):
    small = [
        "simulator.cells=8",
        "simulator.box_mpc=64",
        "simulator.boxes=2",
        "simulator.options.ZPRIME_STEP_FACTOR=1.05",
    ]
    simulator = reion.load_config("evolving-66", small).simulator
    with warnings.catch_warnings(action="ignore"):
        theirs = with_21cmfast.InputParameters.from_template(
            "const-zeta", random_seed=1, HII_DIM=8, BOX_LEN=64, M_MIN_in_Mass=False, ZPRIME_STEP_FACTOR=1.05
        ).with_logspaced_redshifts(zmin=6.9, zmax=9)
        lightconer = with_21cmfast.RectilinearLightconer.between_redshifts(
            min_redshift=7.2, max_redshift=8.5, resolution=theirs.simulation_options.cell_size
        )
        lightcone = with_21cmfast.run_lightcone(lightconer=lightconer, inputs=theirs, write=False)
        lightcone.save(tmp_path / "lightcone.h5")
    first = np.abs(lightcone.lightcone_redshifts - 7.51).argmin()
    wanted = lightcone.lightcones["brightness_temp"][..., first : first + 16].astype(np.float32)
    (saved,) = simulator.read([tmp_path / "lightcone.h5"], ReadOptions(), wanted.shape, {})
    np.testing.assert_array_equal(saved.open()[0], wanted)
    reversed_copy = {
        "T_b": lightcone.lightcones["brightness_temp"][..., ::-1],
        "z_max": lightcone.lightcone_redshifts[-1],
    }
    reversed_copy["redshifts"] = lightcone.lightcone_redshifts[::-1]
    np.testing.assert_array_equal(simulator.from_python(reversed_copy, ReadOptions(), wanted.shape, {})[0], wanted)

    for change, message in {
        "simulator.z_min=8.4": "give a lightcone that covers all of that",
        "simulator.velocity_gradient=false": "shows that 21cmFAST used velocities",
    }.items():
        with pytest.raises(BadInput, match=message):
            other = reion.load_config("evolving-66", [*small, change]).simulator
            other.from_python(lightcone, ReadOptions(), wanted.shape, {})
