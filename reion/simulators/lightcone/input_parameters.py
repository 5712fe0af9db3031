"""A config for 21cmFAST's `InputParameters`, where `reion.forward` is given them in place of one."""

from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.simulators.lightcone.engines.py21cmfast_options import as_21cmfast, has_galaxies
from reion.simulators.lightcone.evolving.inputs import PARAMETERS, all_options, check_options
from reion.simulators.lightcone.settings import LightconeSettings
from reion.simulators.lightcone.template_files import expand_template, is_input_parameters

MAX_LENGTH_MPC = 2500.0  # from the default z_min, this ends near z = 30
PRIOR_MARGIN = 1e-3  # gives a range to a parameter that has one value


def convert_to_config(inputs: Any, theta: Any) -> tuple[dict[str, Any], Any] | None:
    """Return the tables of a config with `inputs` as its template, and `theta`; None for any other object.

    The engine is torch if it has the physics. The prior spans `theta`, which must name its parameters. If `theta` is
    None, there is one simulation, at the values in `inputs`.
    """
    if not is_input_parameters(inputs):
        return None
    try:
        simulator = expand_template({"kind": "lightcone", "engine": "21cmfast", "template": inputs}, None)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if theta is None:
        options = all_options(simulator["template"], simulator["options"])
        name = "F_ESC10_ACG" if has_galaxies(options) else "HII_EFF_FACTOR"
        theta = {name: options[name]}
    prior = _create_prior(theta)
    has_parameters = all(as_21cmfast(name, 0.0)[0] in PARAMETERS for name in prior)
    engine = "torch" if has_parameters and _is_in_torch(simulator) else "21cmfast"
    default_boxes = LightconeSettings.model_fields["boxes"].default
    boxes = max(1, min(default_boxes, int(MAX_LENGTH_MPC / simulator["box_mpc"])))
    table = {"kind": "lightcone", "engine": engine, "template": inputs, "boxes": boxes}
    return {"simulator": table, "prior": prior}, theta


def _is_in_torch(simulator: dict[str, Any]) -> bool:
    try:
        check_options(simulator["template"], simulator["options"])
    except ValueError:
        return False
    return True


def _create_prior(theta: Any) -> dict[str, list[float]]:
    """Return ranges that span the named values of `theta`, and exceed the torch engine's only where those do."""
    names = list(getattr(getattr(theta, "dtype", None), "names", None) or getattr(theta, "keys", tuple)())
    if not names or not all(isinstance(name, str) for name in names):
        raise BadInput('InputParameters have no prior, so theta must name its parameters, as in {"F_ESC10": [-1.2]}')
    prior = {}
    for name in names:
        try:
            values = np.asarray(theta[name], float)
            low, high = float(values.min()), float(values.max())
        except (TypeError, ValueError) as error:
            raise BadInput(f"theta[{name!r}] is not an array of numbers: {error}") from None
        _, lowest, highest = PARAMETERS.get(as_21cmfast(name, 0.0)[0], ("", -np.inf, np.inf))
        prior[name] = [min(low, max(low - PRIOR_MARGIN, lowest)), max(high, min(high + PRIOR_MARGIN, highest))]
    return prior
