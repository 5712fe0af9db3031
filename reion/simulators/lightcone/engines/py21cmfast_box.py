"""One box of a lightcone from py21cmfast 4. This runs in a child process, and imports no torch."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from reion.cosmology.grids import REFINEMENT
from reion.simulators.lightcone.geometry import Geometry


def geometry_inputs(geometry: Geometry) -> dict[str, Any]:
    """Return the grid and the cosmology under the names of 21cmFAST's inputs."""
    cosmology = geometry.cosmology
    return {
        "HII_DIM": geometry.cells,
        "DIM": REFINEMENT * geometry.cells,
        "BOX_LEN": geometry.box_mpc,
        "OMm": cosmology.omega_m,
        "OMb": cosmology.omega_b,
        "hlittle": cosmology.h,
        "POWER_INDEX": cosmology.n_s,
        "SIGMA_8": cosmology.sigma_8,
    }


@contextmanager
def quietly() -> Iterator[None]:
    """Silence 21cmFAST's advice on settings, such as R_BUBBLE_MAX, which would be repeated for every box."""
    import py21cmfast

    with warnings.catch_warnings(action="ignore"), py21cmfast.config.use(ignore_R_BUBBLE_MAX_error=True):
        yield


def inputs_for(geometry: Geometry) -> Any:
    """Return 21cmFAST's inputs for one box of the constant-efficiency model."""
    import py21cmfast

    return py21cmfast.InputParameters.from_template(
        "const-zeta",
        random_seed=1,  # unused: the initial density is given
        node_redshifts=(),
        R_BUBBLE_MAX=geometry.r_max_mpc,
        M_MIN_in_Mass=False,  # with the template's True, T_vir would change nothing
        **geometry_inputs(geometry),
    )


def simulate_box(
    geometry: Geometry, redshifts: np.ndarray, density: np.ndarray, tvir_and_zeta: np.ndarray
) -> np.ndarray:
    """Return the brightness in mK and the neutral fraction, (N, 2, slices, n, n), for N parameter sets (T_vir, ζ).

    Only the single-field functions are called; they write no disk cache.
    """
    import py21cmfast

    gc.collect()  # the last box's fields are held by reference cycles, and look like a leak
    snapshots, weights = geometry.blend
    slices = np.zeros((len(tvir_and_zeta), 2, *[geometry.cells] * 3), np.float32)
    with quietly():
        inputs = inputs_for(geometry)
        initial = py21cmfast.compute_initial_conditions(inputs=inputs, initial_density=density)
        for snapshot, redshift in enumerate(redshifts):
            weight = (weights * (snapshots == snapshot)).sum(1)[:, None, None]
            perturbed = py21cmfast.perturb_field(redshift=redshift, initial_conditions=initial)
            for index, (tvir, zeta) in enumerate(tvir_and_zeta):
                ionized = py21cmfast.compute_ionization_field(
                    perturbed_field=perturbed,
                    initial_conditions=initial,
                    inputs=inputs.evolve_input_structs(ION_Tvir_MIN=np.log10(tvir), HII_EFF_FACTOR=zeta),
                )
                brightness = py21cmfast.brightness_temperature(ionized_box=ionized, perturbed_field=perturbed)
                slices[index, 0] += weight * brightness.get("brightness_temp")
                slices[index, 1] += weight * ionized.get("neutral_fraction")
    return slices
