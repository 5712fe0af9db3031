import re

import numpy as np
import pytest
import support
import torch

import reion
from hpc.errors import BadInput
from reion.config import stored_config
from reion.pipeline.compress import new_compression
from reion.pipeline.stages import checked_run
from reion.pipeline.train import CompressorLoss
from reion.simulators.lightcone.geometry import LINE_HZ

SMALL = ["simulator.box_mpc=80", "simulator.cells=12", "simulator.boxes=2", "telescope.wedge_degrees=20"]


def response_of(*overrides):
    support.need_module("tools21cm")
    config = reion.load_config("ska-low", overrides)
    return config.telescope.response(config.simulator.geometry), config.simulator.geometry


@pytest.mark.parametrize("array", ["ska-aa4", "ska-aastar", "hera"])
def test_on_request_the_noise_is_that_of_tools21cm_across_the_band(array):
    """On the modes within the longest baseline, and under the taper that tools21cm puts on its noise alone."""
    support.need_module("py21cmsense")
    import tools21cm
    from astropy import units
    from py21cmsense.antpos import hera

    box, boxes, n, count = (600, 2, 26, 60) if array == "hera" else (100, 10, 20, 60)
    response, geometry = response_of(
        f"telescope={{array='{array}', wedge_degrees=0.0, hours=500.0, sensitivity='tools21cm'}}",
        *(f"simulator.{setting}" for setting in (f"box_mpc={box}", f"boxes={boxes}", f"cells={n}")),
    )
    ours = response(torch.zeros(count, *geometry.shape), response.fixed_noise([(i,) for i in range(count)])).numpy()
    antenna, hours, declination = {}, 6.0, -30.0
    if array == "hera":
        ground = hera(11, 14.6 * units.m, split_core=True, outriggers=True).value
        layout = tools21cm.enu_to_ecef(ground, -30.72, 0, 0) * units.m
        antenna, hours, declination = {"D_station": 14.0, "ep_aperture": 0.7}, 0.6, -30.72
    else:
        layout = tools21cm.get_SKA_Low_layout(array.removeprefix("ska-"), unit="xyz", verbose=False)
    taper, z = np.fft.fftshift(tools21cm.signal_window(n, "blackmanharris", ndim=2)), geometry.slice_redshifts
    for index in (n // 2, len(z) - n // 2) if array == "hera" else (0, len(z) - 1):
        night = {"total_int_time": hours, "int_time": 3600 * hours / 12, "boxsize": box, "declination": declination}
        uv, _ = tools21cm.get_uv_map(n, z[index], layout, verbose=False, **night)
        channel = abs(np.gradient(LINE_HZ / 1e6 / (1 + z))[index])
        with np.errstate(divide="ignore", invalid="ignore"):
            theirs = [
                tools21cm.noise_map(n, z[index], channel, 500, layout, uv_map=uv, seed=seed, **night, **antenna)
                for seed in range(count)
            ]
        theirs = np.fft.fft2(tools21cm.jansky_2_kelvin(np.array(theirs), z[index], box, n))
        own = np.fft.fft2(ours[..., index])
        kept = np.abs(own).mean(0) > 1e-3 * np.abs(own).mean()
        assert kept.sum() > 100
        assert (own * taper)[:, kept].std() == pytest.approx(theirs[:, kept].std(), rel=0.1)


def observation_of_21cmsense(array, longest_m, megahertz, hours):
    """With 21cmSense's own sky, receivers and dishes, for one field."""
    import py21cmsense
    import tools21cm
    from astropy import units

    if array == "hera":
        profile, night = "HERA-H1C-IDR3", 0.5
        ground, declination = py21cmsense.antpos.hera(11, 14.6 * units.m, split_core=True, outriggers=True), -30.72
    else:
        profile, night = "SKA-LOW1-central", 5.0
        ground, declination = tools21cm.get_SKA_Low_layout(array.removeprefix("ska-"), "enu", verbose=False), -30
    known = py21cmsense.Observatory.from_profile(profile)
    observatory = py21cmsense.Observatory(
        antpos=ground,
        beam=known.beam,
        latitude=known.latitude,
        Trcv=known.Trcv,
        baseline_filters=(py21cmsense.baseline_filters.BaselineRange(bl_max=1.5 * longest_m * units.m),),
    )
    for frequency in megahertz:
        yield py21cmsense.Observation(
            observatory=observatory,
            frequency=frequency * units.MHz,
            time_per_day=night * units.hour,
            track=night * units.hour,
            integration_time=night / 10 * units.hour,
            n_days=round(hours / night),
            phase_center_dec=declination * units.deg,
        )


@pytest.mark.parametrize(("array", "box", "longest_m"), [("ska-aa4", 400, 600.0), ("hera", 1000, 200.0)])
def test_the_noise_is_within_a_fifth_of_21cmsenses_across_the_band(array, box, longest_m):
    """21cmSense's includes the beam's losses. The grids differ, so the inverse power is averaged over uv rings."""
    support.need_module("py21cmsense")
    from astropy import units
    from astropy.cosmology.units import littleh
    from py21cmsense import PowerSpectrum

    n, count = 64, 8
    response, geometry = response_of(
        f"telescope={{array='{array}', wedge_degrees=0.0, hours=500.0, max_baseline_m={longest_m}}}",
        "telescope.primary_beam=false",
        *(["telescope.sensitivity=21cmsense"] if array != "hera" else []),
        *(f"simulator.{setting}" for setting in (f"box_mpc={box}", f"boxes={1000 // box}", f"cells={n}")),
    )
    noise = response(torch.zeros(count, *geometry.shape), response.fixed_noise([(i,) for i in range(count)])).numpy()
    # The uv coverage is that at the middle of each box.
    middles = n // 2 + n * np.arange(geometry.boxes)
    z = geometry.slice_redshifts[middles]
    observations = observation_of_21cmsense(array, longest_m, LINE_HZ / 1e6 / (1 + z), 500)
    for middle, distance, observation in zip(middles, geometry.cosmology.distance(z), observations):
        modes = np.fft.fft2(noise[..., middle - 4 : middle + 4], axes=(1, 2), norm="forward")
        ours = np.square(np.abs(modes)).mean((0, 3)) * box**2 * geometry.cell_mpc  # in mK² Mpc³
        our_u = np.hypot(*np.meshgrid(*[np.fft.fftfreq(n, 1 / n)] * 2)) * distance / box

        k = 1 * littleh / units.Mpc
        theirs = PowerSpectrum(observation=observation).thermal_noise(k, observation.Trms).to_value("mK2")
        theirs = theirs * 2 * np.pi**2 / observation.cosmo.h**3
        their_u = np.hypot(*np.meshgrid(observation.ugrid, observation.vgrid, indexing="ij"))
        longest = longest_m * observation.metres_to_wavelengths.value
        for inner, outer in longest * np.array([[0.25, 0.55], [0.55, 0.85]]):
            our_ring, their_ring = ((inner < u) & (u < outer) for u in (our_u, their_u))
            ratio = np.sqrt(np.mean(1 / theirs[their_ring]) / np.mean(1 / ours[our_ring]))
            assert ratio == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("megahertz", "table_sefd_jy"), [(110, 3120.1), (150, 2467.6), (170, 2358.1)])
def test_the_default_noise_is_that_of_the_observatorys_table(megahertz, table_sefd_jy):
    """The noise is proportional to the SEFD, so 21cmSense's closed form, 2 k T / A, converts it to Jy."""
    field = [f"simulator.z_min={LINE_HZ / 1e6 / megahertz - 1}", "simulator.boxes=1", "telescope.wedge_degrees=0"]
    default, reference = (
        float(response_of(*field, *change)[0].noise[..., 0].max())
        for change in ([], ["telescope.sensitivity=21cmsense"])
    )
    reference_sefd_jy = 2 * 1380.65 * (100 + 260 * (megahertz / 150) ** -2.6) / (np.pi * 17.5**2)
    assert default / reference * reference_sefd_jy == pytest.approx(table_sefd_jy, rel=2e-3)


def test_a_stored_run_keeps_the_noise_that_it_began_with():
    tables = reion.load_config("ska-low", edition=2).model_dump(mode="json")
    assert stored_config(tables).telescope.sensitivity == "21cmsense"
    del tables["defaults"]
    for added in ("sensitivity", "primary_beam", "taper", "cell_error", "draws"):
        del tables["telescope"][added]
    telescope = stored_config(tables).telescope
    assert (telescope.sensitivity, telescope.primary_beam, telescope.taper) == ("tools21cm", False, 0)
    assert telescope.identity() == tables["telescope"]


def test_the_wedge_is_cut_box_by_box_and_cutting_twice_changes_nothing():
    response, geometry = response_of("simulator.boxes=2")
    sky, depth = (np.arange(24) * 2 * np.pi / 24,) * 2

    def wave(across, along):
        return torch.tensor(np.cos(across * sky[:, None, None] + 0 * sky[:, None] + along * depth)).float()[None]

    # From z = 7.5 to 8.3 the horizon is at k∥ = 3.3 to 3.6 k⊥. Foregrounds may jump at the seam.
    foreground, signal = torch.cat([wave(2, 6), -40 * wave(2, 0)], -1), torch.cat([wave(2, 8), wave(1, 4)], -1)
    torch.testing.assert_close(response(foreground + signal), signal, atol=1e-4, rtol=0)
    noisy = response(torch.randn(1, *geometry.shape), response.fresh_noise(1))
    torch.testing.assert_close(response(noisy), noisy, atol=1e-4, rtol=0)
    assert noisy.mean((1, 2)).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["telescope.array=hera"], "has only 1.1 beams across simulator.box_mpc = 100"),
        (["telescope.wedge_buffer=5.0"], "removes every mode"),
        (["compressor.keep_slice_means=true"], "without a telescope"),
    ],
)
def test_what_a_telescope_cannot_see_is_refused(overrides, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        reion.load_config("ska-low", overrides)


def test_one_set_of_clean_simulations_serves_a_telescope(tiny_run, tmp_path):
    support.need_module("tools21cm")
    config, run = tiny_run[0], tmp_path / "run"
    reion.simulate(config, run, SMALL[:3])
    test = run / "simulations" / "test.h5"
    stored = test.read_bytes()
    reion.run(config, run, SMALL)
    assert test.read_bytes() == stored

    opened = checked_run(config, run, SMALL)
    assert "times its area within half power" in (run / "report.html").read_text()
    objective, x, rows = (
        CompressorLoss(opened, new_compression(opened)),
        torch.zeros(2, 12, 12, 24),
        torch.tensor([0, 1]),
    )
    first, again = (objective.eval().inputs(x, rows) for _ in range(2))
    assert first.equal(again) and not first[0].equal(first[1])
    first, again = (objective.train().inputs(x, rows) for _ in range(2))
    assert not first.equal(again)

    with pytest.raises(BadInput, match="has no telescope"):
        reion.infer(tiny_run[1], tiny_run[1] / "simulations" / "test.h5", tmp_path / "out.h5", add_noise=True)


@pytest.mark.long
def test_one_noisy_lightcone_in_a_hundred_is_a_false_alarm(tiny_run, tmp_path):
    support.need_module("tools21cm")
    config, run, realisations, observations = tiny_run[0], tmp_path / "run", 800, 300
    overrides = [*SMALL, f"sets.estimator={realisations}", "design.share.estimator=1", "posterior.tolerance=0.2"]
    for stage in (reion.simulate, reion.train, reion.fit, reion.calibrate):
        stage(config, run, overrides)
    model = reion.Model.load(run)
    reion.simulate(config, run, [*overrides, f"sets.test={observations}"])
    flagged = model.infer(support.datasets(run / "simulations" / "test.h5")["x"], draws=100, add_noise=True).flagged
    # The threshold is set on the estimator's realisations, so it has a binomial error of its own.
    error = np.sqrt(0.01 * 0.99 * (1 / observations + 1 / realisations))
    assert flagged.mean() < 0.01 + 3 * error


def test_the_primary_beam_is_21cmsenses_and_weakens_the_sky_but_not_the_noise():
    support.need_module("py21cmsense")
    from astropy import units
    from py21cmsense import GaussianBeam

    field = ["simulator.box_mpc=560", "simulator.cells=24", "simulator.boxes=1", "telescope.wedge_degrees=0"]
    config = reion.load_config("ska-low", field)
    observing, geometry = config.observation_model().to(torch.device("cpu")), config.simulator.geometry
    ripple = torch.tensor(np.cos(np.pi / 2 * np.arange(24))).float()[:, None, None].expand(1, 24, 24, 24)
    noise, seen = (observing.observed_image(sky, [(0,)]) for sky in (0 * ripple, ripple + 20))
    z = geometry.slice_redshifts[0]
    fwhm = GaussianBeam(dish_size=35 * units.m).fwhm(LINE_HZ / (1 + z) * units.Hz).to_value("rad")
    angles = (np.arange(24) - 12) * geometry.cell_mpc / geometry.cosmology.distance(z)
    np.testing.assert_allclose((seen - noise)[0, 12, :, 0], 0.5 ** (2 * angles / fwhm) ** 2, atol=0.02)
    assert float(noise[0, :4].std() / noise[0, 10:14].std()) == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(observing.measured(seen), observing.measured(ripple + 20, [(0,)]), atol=1e-4, rtol=0)
    assert not observing.measured(seen)[0, 0].any()


def test_a_campaign_over_hours_and_wedges_ends_in_a_forecast(tmp_path):
    support.need_module("tools21cm")
    observing = "[{telescope={hours=10.0}}, {telescope={wedge_degrees=90.0, hours=10.0}}]"
    overrides = [
        *SMALL[:3],
        "simulator.snapshots=2",
        "telescope={wedge_degrees=0.0, hours=1e5}",
        "sets={compressor=320, estimator=160, calibration=0, test=30}",
        "compressor.training.epochs=8",
        "estimator={components=[1], transforms=0, training={epochs=10}}",
        f"campaign.observing={observing}",
    ]
    forecast = reion.run("ska-low", tmp_path, overrides)["forecast"]
    sigma = {label: float(of_tvir) * float(of_zeta) for label, of_tvir, of_zeta, *_ in forecast["rows"]}
    assert list(sigma) == ["10 h, no wedge", "100000 h, no wedge", "10 h, horizon wedge"]
    assert sigma["100000 h, no wedge"] < 0.7 * sigma["10 h, horizon wedge"]
    assert "smaller than the telescope's" in forecast["note"]
    assert "The forecast errors, against" in (tmp_path / "report.html").read_text()


def test_the_shipped_model_finds_the_truth_and_flags_a_lightcone_without_noise():
    model, truth = reion.Model.load("ska-low-field"), [5.0, 1.8]
    preset = reion.load_config("ska-low-field", ["defaults=2"])
    assert model.config.simulator.identity() == preset.simulator.identity()
    assert model.config.telescope == preset.telescope and preset.telescope.sensitivity == "21cmsense"
    x = reion.forward("ska-low-field", truth, seed=5)["x"]
    observed = model.infer(x, add_noise=True)
    samples = observed.samples[0]
    assert model.verdict == "inconclusive" and not observed.flagged[0]
    assert (np.abs(samples.mean(0) - truth) < 3 * samples.std(0)).all() and (samples.std(0) < 0.12).all()
    assert "--add-noise" in model.infer(x).reason[0]


def test_a_taper_does_not_spread_the_noise_of_a_hole_in_the_uv_coverage():
    """In a field this wide, the innermost uv cells are smaller than a station, and hold next to no baseline."""
    support.need_module("tools21cm")
    field = ["simulator.box_mpc=640", "simulator.cells=32", "simulator.boxes=1", "simulator.z_min=6.7"]
    config = reion.load_config("ska-low", [*field, "telescope.wedge_degrees=0"])
    observing, keys = config.observation_model().to(torch.device("cpu")), [(index,) for index in range(4)]
    images = (
        observing.observed_image(torch.zeros(4, 32, 32, 32), keys),
        observing.measured(torch.zeros(4, 32, 32, 32), keys),
    )
    plain, tapered = (torch.fft.fft2(image, dim=(1, 2)).abs().square().mean((0, 3))[:6, 2:6] for image in images)
    assert (tapered < 1.5 * plain).all()


def test_the_error_of_the_cells_raises_the_power_of_simulated_skies_alone():
    support.need_module("tools21cm")
    plain = "telescope={wedge_degrees=0.0, primary_beam=false, taper=0.0, cell_error=0.8}"
    config = reion.load_config("ska-low", ["simulator.boxes=2", plain, "errors={gain_rms=0.0, max_noise_mk=0.0}"])
    observing, keys = config.observation_model().to(torch.device("cpu")), [(index,) for index in range(200)]
    phase = 2 * np.pi / 24 * torch.arange(48.0)
    sky = (2 * phase[:24, None, None] + 0 * phase[:24, None] + 6 * phase).cos().expand(200, 24, 24, 48)
    noise = observing.measured(0 * sky, keys)
    torch.testing.assert_close(observing.simulated(0 * sky, keys), noise)
    torch.testing.assert_close(observing.measured(sky, keys) - noise, sky, atol=1e-3, rtol=0)

    power = 2 * (observing.simulated(sky, keys) - noise).unflatten(-1, (2, 24)).square().mean((1, 2, 4))
    a = ((power - 1) / ((2 * np.pi / 24) ** 2 * (6**2 + 2**2 / 2))).numpy()
    assert 0.7 < a.max() < 0.8 and (a.max(1) < 1e-3).mean() == pytest.approx(0.1, abs=0.05)
    assert a.mean() == pytest.approx(0.8 * 0.45 * 0.625, rel=0.15) and np.abs(a[:, 0] - a[:, 1]).max() > 0.2
