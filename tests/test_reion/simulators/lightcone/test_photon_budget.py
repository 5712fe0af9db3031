"""The evolving box against the global photon budget: its mean emissivity, and its history under photon conservation."""

import re
from pathlib import Path

import numpy as np
import pytest

import reion
from hpc.errors import BadInput
from reion.config.loading import stored_config
from reion.simulators.lightcone.evolving import photon_conservation
from reion.simulators.lightcone.evolving.realisation import Realisation
from reion.simulators.lightcone.evolving.sources import Galaxies

RARE_SOURCES = {"F_STAR10": -1.0, "ALPHA_STAR": 0.6, "ALPHA_ESC": 0.0, "M_TURN": 9.6}
THETA = np.array([-0.9])


def create_config(options, edition=3, **simulator):
    table = {"kind": "lightcone", "template": "Park19", "options": options, "cells": 16, "boxes": 1, "z_min": 6.0}
    return reion.load_config({"simulator": table | simulator, "prior": {"F_ESC10": [-2, 0]}}, edition=edition)


def compute_emissivity_ratios(cell_mpc, **simulator):
    """Return the box means of the stellar Lyα flux and the X-ray field near z = 10, relative to uniform sources."""
    config = create_config(RARE_SOURCES | {"ZPRIME_STEP_FACTOR": 1.1}, box_mpc=16 * cell_mpc, **simulator)
    builder = config.open_simulator(Path())
    engine, parameters = builder.engine, builder.job("test", 0, THETA).parameters
    realisation = Realisation(engine.box, (1,))
    (universe,) = engine.universes([parameters], realisation)
    node = int(np.abs(engine.redshifts - 10).argmin())
    for snapshot in realisation.snapshots(node + 1):
        universe.advance(snapshot)
    light = universe.heating[0].backgrounds(node, universe.gas.electrons)
    weights = engine.shells.past_nodes(node)
    star_formation = Galaxies(builder.geometry.cosmology, parameters).mean_star_formation(engine.redshifts)
    uniform_flux = engine.shells.lyman_alpha[node] @ weights @ star_formation[node - np.arange(weights.shape[1])]
    flux = light.lyman_alpha_flux * float(light.lyman_alpha.mean())
    return flux / uniform_flux, float(light.x_ray_patterns[0].clamp(min=0).mean())


@pytest.mark.parametrize("cell_mpc", [2.0, 4.0])
def test_the_mean_emissivity_is_the_global_one_at_any_cell_size(cell_mpc):
    assert compute_emissivity_ratios(cell_mpc) == pytest.approx((1, 1), abs=0.01)
    assert compute_emissivity_ratios(cell_mpc, emissivity_normalisation="21cmfast-4.3")[0] > 1.3


def compute_history_residuals(options, **simulator):
    """Return x_HI − max(0, 1 − n̄) at each node, in a box of 128 Mpc."""
    options = RARE_SOURCES | {"USE_TS_FLUCT": False, "Z_HEAT_MAX": 15.0} | options
    builder = create_config(options, box_mpc=128.0, **simulator).open_simulator(Path())
    (row,) = builder.simulate("test", np.arange(1), THETA[None])
    z, cosmology = builder.axes["history_redshifts"], builder.geometry.cosmology
    photons = Galaxies(cosmology, builder.job("test", 0, THETA).parameters).mean_photons(cosmology.growth(z), z)
    assert photons[0] < 0.01 and photons[-1] > 1
    return row["derived.neutral_fraction"] - (1 - photons).clip(min=0)


@pytest.mark.parametrize("radius", [8.0, 15.0, 50.0])
def test_photon_conservation_follows_the_photon_count_at_any_radius(radius):
    options = {"R_BUBBLE_MAX": radius, "INHOMO_RECO": False}
    assert compute_history_residuals(options).max() > 0.1
    assert np.abs(compute_history_residuals(options | {"PHOTON_CONS": True})).max() < 0.03


def test_with_recombinations_reionization_is_not_ahead_of_the_photon_count():
    options = {"R_BUBBLE_MAX": 50.0, "PHOTON_CONS": True}
    assert compute_history_residuals(options).min() > -0.01
    assert compute_history_residuals(options, photon_calibration="21cmfast-4.3").min() < -0.05


@pytest.mark.parametrize("seed", range(5))
def test_a_constant_delay_is_recovered(seed):
    rng, z = np.random.default_rng(seed), np.linspace(20, 3.5, 1000)
    delay, end = rng.uniform(0.1, 1), rng.uniform(6, 9)
    photons, calibration = np.exp(end - z), (1 - np.exp(end - z - delay)).clip(min=0)
    source_redshifts = photon_conservation.compute_source_redshifts(z, photons, calibration)
    np.testing.assert_allclose((z - source_redshifts)[photons > 0.005], delay, atol=0.02)


def test_a_box_without_photons_has_no_delay():
    z = np.linspace(20, 3.5, 50)
    np.testing.assert_array_equal(photon_conservation.compute_source_redshifts(z, np.zeros(50), np.ones(50)), z)


def test_stored_configs_keep_their_physics_and_their_identity():
    config = create_config({"PHOTON_CONS": True}, edition=2)
    tables = config.model_dump(mode="json")
    conventions = {name: tables["simulator"].pop(name) for name in ("emissivity_normalisation", "photon_calibration")}
    assert set(conventions.values()) == {"21cmfast-4.3"} and stored_config(tables) == config
    assert config.open_simulator(Path()).identity("test")["simulator"].keys() <= tables["simulator"].keys()


@pytest.mark.parametrize(
    ("options", "is_same"),
    [({}, False), ({"USE_TS_FLUCT": False, "PHOTON_CONS": True}, False), ({"USE_TS_FLUCT": False}, True)],
)
def test_the_edition_changes_a_sets_identity_only_where_it_changes_the_physics(options, is_same):
    old, new = (create_config(options, edition).open_simulator(Path()).identity("test") for edition in (2, 3))
    assert (old == new) == is_same


def test_the_21cmfast_engine_states_its_normalisation_and_rejects_the_other():
    simulator = create_config({}, engine="21cmfast").simulator
    assert simulator.emissivity_normalisation == "21cmfast-4.3" and "than the global mean" in simulator.caveat
    with pytest.raises(BadInput, match=re.escape('emissivity_normalisation = "global" needs engine = "torch"')):
        create_config({}, engine="21cmfast", emissivity_normalisation="global")
