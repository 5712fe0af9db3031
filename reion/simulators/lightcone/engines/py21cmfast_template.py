"""21cmFAST's own evolving lightcone, for any of its templates. This runs in a child process, and imports no torch."""

import dataclasses
import gc
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from reion.simulators.lightcone.engines.py21cmfast_box import geometry_inputs, quietly
from reion.simulators.lightcone.engines.py21cmfast_options import modern, template_options, with_defaults
from reion.simulators.lightcone.geometry import Geometry, margin_slices, node_redshifts

SHARED = ("initial_conditions", "perturbed_field", "halo_catalog")  # depend on no astrophysical parameter


@dataclasses.dataclass(frozen=True)
class Physics:
    """A template of 21cmFAST, the options that change it, and which effects of peculiar velocities to apply."""

    template: str
    options: dict[str, Any]
    rsd: bool
    velocity_gradient: bool = False
    node_shift: float = 0.0


def rename_inputs(section: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return inputs under their names in 21cmFAST 4.3.

    It still takes the published names, but beside a template that has the new ones they fail or are ignored.
    """
    renamed = {}
    for name, value in given.items():
        current, setting = modern(name, value)
        if setting is None:
            continue
        if current in renamed:
            raise ValueError(f"{section} names {current} twice, once as {name}")
        renamed[current] = setting
    return renamed


def inputs_for(geometry: Geometry, physics: Physics, parameters: dict[str, float], seed: int) -> Any:
    """Return 21cmFAST's inputs for one lightcone, with snapshots that span it and its margins."""
    import attrs
    import py21cmfast

    varied, options = rename_inputs("the prior", parameters), rename_inputs("simulator.options", physics.options)
    allowed = [field.alias for field in attrs.fields(py21cmfast.AstroParams)]
    if unknown := [name for name in varied if name not in allowed]:
        raise ValueError(
            f"prior.{unknown[0]} is not an astrophysical parameter of 21cmFAST; allowed: {', '.join(allowed)}"
        )
    fixed = geometry_inputs(geometry)
    for name, value in physics.options.items():
        current, _ = modern(name, value)
        if current in varied or (current in fixed and current != "DIM"):
            raise ValueError(f"simulator.options.{name} is already set by the prior or by the lightcone's settings")
    changes = fixed | options | varied
    # 21cmFAST rejects a radius above the box length, although it never filters at more than 0.62 of that.
    radius = with_defaults({**(template_options(physics.template) or {}), **changes})["R_BUBBLE_MAX"]
    changes["R_BUBBLE_MAX"] = min(radius, geometry.box_mpc)
    inputs = py21cmfast.InputParameters.from_template(physics.template, random_seed=seed, **changes)
    # A model with a memory comes with redshifts, which start where heating does.
    step, highest = inputs.simulation_options.ZPRIME_STEP_FACTOR, max(inputs.node_redshifts, default=0)
    return inputs.clone(node_redshifts=tuple(node_redshifts(geometry, step, highest, shift=physics.node_shift)))


def validate_inputs(geometry: Geometry, physics: Physics, parameters: dict[str, float]) -> None:
    """Raise 21cmFAST's own error if it rejects these inputs. Nothing is simulated."""
    with quietly():
        inputs_for(geometry, physics, parameters, seed=1)


def simulate_lightcone(
    geometry: Geometry,
    physics: Physics,
    parameters: dict[str, float],
    seed: int,
    density: np.ndarray | None = None,
    at_each_node: Callable[[Any], None] = lambda coeval: None,
    halo_cache: str | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the brightness in mK, (n, n, slices), and each slice's mean neutral fraction.

    Args:
        density: the initial density on the fine grid, with the line of sight first as in the torch engine. Without it,
            21cmFAST draws its own from the seed.
        at_each_node: is called with each of 21cmFAST's coeval boxes.
        halo_cache: a folder that keeps the density and the haloes, for other parameter sets with this seed.
    """
    import py21cmfast
    from astropy import units
    from py21cmfast.rsds import apply_rsds, include_dvdr_in_tau21

    gc.collect()
    with quietly(), nullcontext(halo_cache) if halo_cache else tempfile.TemporaryDirectory() as cache:
        inputs, margin = inputs_for(geometry, physics, parameters, seed), margin_slices(geometry)
        cosmology = inputs.cosmo_params.cosmo
        cells = np.arange(-margin, geometry.shape[-1] + margin, dtype=float)
        cells[-1] += 0.01  # 21cmFAST truncates distances from this one, and rounding would repeat or skip slices
        quantities = ["brightness_temp", "neutral_fraction"]
        if physics.rsd or physics.velocity_gradient:
            quantities.append("los_velocity")
        if physics.velocity_gradient and inputs.astro_options.USE_TS_FLUCT:
            quantities.append("tau_21")
        lightconer = py21cmfast.RectilinearLightconer(
            lc_distances=cosmology.comoving_distance(geometry.z_min) + cells * geometry.cell_mpc * units.Mpc,
            cosmo=cosmology,
            quantities=tuple(quantities),
        )
        initial = None
        if density is not None:
            line_of_sight_last = np.ascontiguousarray(np.moveaxis(density, 0, -1))
            initial = py21cmfast.compute_initial_conditions(inputs=inputs, initial_density=line_of_sight_last)
        # Velocities are applied afterwards: asked to do that itself, 21cmFAST runs CLASS for seconds to find a margin.
        for *_, coeval, lightcone in py21cmfast.generate_lightcone(  # noqa: B007
            lightconer=lightconer,
            inputs=inputs,
            initial_conditions=initial,
            include_dvdr_in_tau21=False,
            write=py21cmfast.CacheConfig.off(**dict.fromkeys(SHARED, halo_cache is not None)),
            cache=py21cmfast.OutputCache(cache),
            regenerate=False,
        ):
            at_each_node(coeval)
        fields = lightcone.lightcones
        brightness = fields["brightness_temp"]
        if "los_velocity" in quantities:
            motion = fields["los_velocity"], lightcone.lightcone_redshifts, inputs
            if physics.velocity_gradient:
                brightness = include_dvdr_in_tau21(brightness, *motion, periodic=False, tau_21=fields.get("tau_21"))
            if physics.rsd:
                brightness = apply_rsds(brightness, *motion, periodic=False)
    return brightness[..., margin:-margin], fields["neutral_fraction"].mean((0, 1))[margin:-margin]
