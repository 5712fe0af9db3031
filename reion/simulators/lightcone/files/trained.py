"""What a model was trained on, in the form in which a file's metadata is compared with it."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from hpc.errors import BadInput
from reion.cosmology.grids import REFINEMENT
from reion.io.cosmology_check import Difference
from reion.simulators.lightcone.engines.py21cmfast_options import modern, template_options
from reion.simulators.lightcone.geometry import Geometry
from reion.simulators.lightcone.settings import LightconeSettings
from reion.simulators.lightcone.telescope import Telescope


@dataclasses.dataclass(frozen=True)
class TrainedLightcones:
    """The geometry, the simulator's settings, the prior's ranges and any telescope that a model was trained with."""

    geometry: Geometry
    simulator: LightconeSettings
    prior: dict[str, list[float]]
    telescope: Telescope | None = None


def simulator_options(simulator: LightconeSettings) -> dict[str, Any]:
    """Return the options in which a simulator's physics differs from 21cmFAST's defaults, named as in version 4.3."""
    template = template_options(simulator.template or "const-zeta")
    if template is None:
        raise BadInput(f"the template {simulator.template} is needed to check what a file states; put it at that path")
    given = dict(modern(*item) for item in simulator.options.items())
    velocities = {"apply_rsds": simulator.rsd, "include_dvdr_in_tau21": simulator.velocity_gradient}
    # In a comparison, NaN matches anything.
    options = {**template, **given} | {name: math.nan if on == "random" else on for name, on in velocities.items()}
    options["HIRES_TO_LOWRES_FACTOR"] = given.get("DIM", REFINEMENT * simulator.cells) / simulator.cells
    if simulator.template:
        return options | {"template": "21cmFAST's evolving box"}
    joined = {"R_BUBBLE_MAX": simulator.r_max_mpc, "M_MIN_in_Mass": False, "snapshots": simulator.snapshots}
    return options | joined | {"template": "joined boxes"}


def refuse_differences(source_name: str, differences: Iterable[Difference]) -> None:
    """Raise one error that lists all the differences, if there are any."""
    texts = list(dict.fromkeys(f"\n  `{name}` {text}" for name, text in differences))
    if texts:
        raise BadInput(
            f"{source_name} is not what the model was trained on:{''.join(texts)}\n"
            "Train a model with these settings or, if an entry is wrong or harmless, waive it with --drop NAME"
        )
