"""Running a config's simulator at given parameters."""

import os
import pkgutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hpc.devices import threads
from hpc.errors import BadInput
from hpc.ranks import world
from hpc.store import Rows
from reion.api.arguments import convert_integer, convert_theta
from reion.config import Config, ConfigSource, load_config
from reion.simulators import packages
from reion.simulators.builder import DERIVED


def _convert_config(config: Any, theta: Any) -> tuple[Any, Any]:
    """Return `config` and `theta`, with another code's inputs converted to tables by the package that knows them."""
    if not isinstance(config, Config | Mapping | str | os.PathLike):
        for package in packages():
            if package.config_converter and (
                converted := pkgutil.resolve_name(package.config_converter)(config, theta)
            ):
                return converted
    return config, theta


def forward(config: ConfigSource, theta: Any = None, seed: int = 0) -> dict[str, np.ndarray]:
    """Simulate at given parameters, in this process, and leave no files.

    Each simulation has a random realisation of its own. They are as a run stores them, so without the noise of any
    instrument that is added later.

    Args:
        config: a config, a dict of its tables, a file or a preset; or 21cmFAST's `InputParameters`, as the template.
        theta: (N, d) values of the free parameters, inside the prior; or a dict or a table of them by name.
            With `InputParameters` they must be named, or left out for one simulation at its own values.
        seed: keys the random numbers, in place of the config's seed.

    Returns:
        Arrays (N, ...): `x`, and whatever else the simulator gives, such as its derived quantities.

    >>> forward(load_config("demo", ["simulator.boxes=2"]), [[4.7, 1.5]])["x"].shape
    (1, 16, 16, 32)
    """
    config, theta = _convert_config(config, theta)
    config = load_config(config)
    prior = config.parameters
    if not config.simulator.takes_any_parameters:
        raise BadInput(f'simulator.kind = "{config.simulator.kind}" only holds simulations, and cannot make new ones')
    points, seed = convert_theta(theta, prior), convert_integer("seed", seed)
    if len(outside := np.argwhere((points < prior.low) | (points > prior.high))):
        row, column = outside[0]
        name = prior.names[column]
        raise BadInput(
            f"{name} = {points[row, column]} in row {row} lies outside its prior, {list(prior.ranges[name])}"
        )
    with tempfile.TemporaryDirectory() as own_folder, threads(1), ExitStack() as stack:
        builder = config.simulator.open(config.setup._replace(seed=seed), Path(world().on_root(lambda: own_folder)))
        builder.prepare("forward")
        stack.enter_context(builder.while_simulating())
        rows = np.arange(len(points))
        simulations: list[Rows] = []
        for group in [rows] if builder.takes_any_rows else rows[:, None]:
            for outcome in builder.simulate("forward", group, points[group]):
                if isinstance(outcome, str):
                    raise BadInput(f"the simulation at {points[len(simulations)].tolist()} failed: {outcome}")
                simulations.append(outcome)
        world().barrier()
    return {name.removeprefix(DERIVED): np.stack([one[name] for one in simulations]) for name in simulations[0]}
