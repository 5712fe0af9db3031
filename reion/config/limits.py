"""Limits on the products of settings, each far above real use. They are checked before any work."""

from collections.abc import Iterator

import numpy as np

from hpc.errors import BadInput
from hpc.settings import Settings
from reion.config.config import Config
from reion.inference.design import SETS, TEST_SETS
from reion.inference.samplers.base import Sampler
from reion.simulators.base import SizeLimit

MAX_THETA_VALUES = 2 * 10**8  # in one set; every rank holds them all
MAX_NETWORKS = 10**4
MAX_STORED_DRAW_VALUES = 25 * 10**9  # 100 GB under stages/
MAX_CORRECTION_VALUES = 5 * 10**8  # held at once while a correction is fitted
SIMULATIONS_FOR_CORRECTION = 2000
MAX_CHAIN_VALUES = 10**9  # of one observation
MAX_DRAW_VALUES = 10**7  # of one observation
MAX_LAYER_WEIGHTS = 10**9
MIN_FLOATS_IN_RANGE = 10**4
MAGNITUDES = (1e-100, 1e100)  # beyond them, the squares in a variance leave float64's range


def require_within_limits(config: Config) -> None:
    prior = config.parameters
    for name in prior.names:
        _require_resolved(name, *prior.ranges[name])
    for factors, limit in _products(config):
        total = np.prod(list(factors.values()), dtype=object)
        if total > limit:
            spelled = " × ".join(f"{name} ({value:,})" for name, value in factors.items())
            raise BadInput(f"{spelled} = {total:,} is too large; allowed: up to {limit:,}")


def _require_resolved(name: str, low: float, high: float) -> None:
    size = max(abs(low), abs(high))
    if not MAGNITUDES[0] <= size <= MAGNITUDES[1]:
        raise BadInput(
            f"prior.{name} = {[low, high]} must have a size between {MAGNITUDES[0]:g} and {MAGNITUDES[1]:g}; "
            "use other units, or the logarithm"
        )
    floats = (high - low) / np.spacing(size)
    if floats < MIN_FLOATS_IN_RANGE:
        raise BadInput(
            f"prior.{name} = {[low, high]} is too narrow for float64, which has {floats:,.0f} steps in it where "
            f"{MIN_FLOATS_IN_RANGE:,} are needed; infer the offset from {low} instead"
        )


def _products(config: Config) -> Iterator[SizeLimit]:
    parameters, sets = {"parameters": len(config.parameters)}, config.sets
    for name in SETS:
        yield SizeLimit({f"sets.{name}": getattr(sets, name)} | parameters, MAX_THETA_VALUES)

    seeds = {"campaign.seeds": len(config.campaign.seeds)} if config.campaign.seeds else {}
    networks = sum(estimator.members for estimator in config.estimators)
    yield SizeLimit({"networks of the estimators": networks} | seeds, MAX_NETWORKS)

    # A draw is stored with its log density.
    draws = {"calibration.draws": config.calibration.draws, "parameters + 1": len(config.inferred) + 1}
    held_out = [name for name in ("calibration", *TEST_SETS, "mocks") if getattr(sets, name)]
    rows = {" + ".join(f"sets.{name}" for name in held_out): sum(getattr(sets, name) for name in held_out)}
    estimators = {"campaign.estimators": len(config.estimators)} if config.campaign.estimators else {}
    yield SizeLimit(rows | draws | estimators | seeds, MAX_STORED_DRAW_VALUES)
    if config.calibration.correct:
        count = min(sets.calibration, SIMULATIONS_FOR_CORRECTION)
        yield SizeLimit(
            {"simulations of sets.calibration that fit the correction": count} | draws, MAX_CORRECTION_VALUES
        )

    yield from config.simulator.size_limits(config.parameters.ranges)
    if filters := getattr(config.compressor, "filters", None):
        widest = max(before * after for before, after in zip([1, *filters], filters))
        kernel = {"kernel³": getattr(config.compressor, "kernel", 3) ** 3}
        yield SizeLimit({"neighbouring compressor.filters, multiplied": widest} | kernel, MAX_LAYER_WEIGHTS)
    yield from _of_sampler("posterior", config.posterior, parameters)
    for section, table in config.setup.sections.items():
        for key, value in table if isinstance(table, Settings) else ():
            if isinstance(value, Sampler):
                yield from _of_sampler(f"{section}.{key}", value, parameters)


def _of_sampler(key: str, sampler: Sampler, parameters: dict[str, int]) -> Iterator[SizeLimit]:
    settings = dict(sampler)
    for name in ("draws", "particles"):
        if name in settings:
            yield SizeLimit({f"{key}.{name}": settings[name]} | parameters, MAX_DRAW_VALUES)
    if "steps" in settings:
        chains = {f"{key}.{name}": settings[name] for name in ("walkers", "chains", "steps") if name in settings}
        yield SizeLimit(chains | {f"2^{key}.extensions": 2 ** settings["extensions"]} | parameters, MAX_CHAIN_VALUES)
