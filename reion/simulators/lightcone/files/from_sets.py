"""Reading reion's own sets of simulations."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from hpc.errors import BadInput
from hpc.settings import FIRST_EDITION, defaults_of, explain
from reion.inference.prior import Prior
from reion.io.dataset import Dataset, Variable, flatten_attributes
from reion.io.observations import require_finished
from reion.simulators.lightcone.engines.py21cmfast_options import as_21cmfast, with_defaults
from reion.simulators.lightcone.files.trained import simulator_options
from reion.simulators.lightcone.files.variables import create_variable
from reion.simulators.lightcone.settings import LightconeSettings

SETTINGS = {"R_BUBBLE_MAX": "r_max_mpc", "apply_rsds": "rsd"}


def is_set(attributes: Mapping[str, Any]) -> bool:
    return "format_version" in attributes and "config" in attributes and "identity" in attributes


def list_set_variables(dataset: Dataset) -> list[Variable]:
    """List a set's lightcones with their grid, their physics and their parameters."""
    source_name, attributes = dataset.source_name, dataset.attributes
    arrays = {name: variable.values for name, variable in dataset.variables.items()}
    if "x" not in arrays:
        raise BadInput(
            f"{source_name} keeps only summaries (design.summaries_only), which belong to the compressor of its own "
            "run; simulate the set again with its lightcones"
        )
    require_finished(dataset)
    variables = [Variable("x", arrays["x"], canonical_name="brightness")]
    tables = json.loads(attributes["config"])
    if tables["simulator"]["kind"] != "lightcone":
        return variables
    try:
        with defaults_of(tables.get("defaults", FIRST_EDITION)):
            simulator, prior = LightconeSettings.model_validate(tables["simulator"]), Prior(tables["prior"])
    except ValidationError as error:
        raise BadInput(f"{source_name} has settings that cannot be read: {explain(error)}") from None
    varied = dict(map(as_21cmfast, prior.distributions, prior.with_fixed(arrays["theta"][()]).T))
    options = with_defaults(simulator_options(simulator) | varied)
    for option, switch in ("apply_rsds", simulator.rsd), ("include_dvdr_in_tau21", simulator.velocity_gradient):
        if switch == "random":
            options[option] = [0, 1]
    if not simulator.template:
        del options["ZPRIME_STEP_FACTOR"]
    return [
        *variables,
        create_variable("redshifts", arrays["redshifts"]),
        create_variable("box_mpc", simulator.box_mpc),
        *flatten_attributes(simulator.cosmology.model_dump()),
        *(create_variable(setting, value, setting) for setting, value in simulator.effective_conventions.items()),
        *(
            create_variable("theta" if key in varied else SETTINGS.get(key, key), value, key)
            for key, value in options.items()
        ),
    ]
