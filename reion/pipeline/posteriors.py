"""The posteriors of a held-out set under one estimator: sampled over the pool, stored, and scored."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hpc.campaign import fill
from hpc.pool import spread
from hpc.progress import progress
from hpc.ranks import world
from hpc.store import Column, Rows, Store
from hpc.streams import stream
from reion.config.parts import part_class
from reion.inference.calibration.agreement import MAX_ERRORS, quantile_gap
from reion.inference.calibration.correction import Correction, Frames
from reion.inference.calibration.scores import Scores, score
from reion.inference.samplers.base import Draws
from reion.pipeline.fit import load_ensemble
from reion.pipeline.folder import Run, Variant

DRAWS_AT_ONCE = 2**19


class HeldOut:
    """The posteriors of a set that the estimator was not fitted to.

    `rows` is the summarised set. The draws for each power of the density have a file of their own.
    `member_paths` replaces the variant's weights files, for `rows` that are a fold of the training set.
    """

    def __init__(
        self, run: Run, variant: Variant, name: str, rows: Rows, member_paths: list[Path] | None = None
    ) -> None:
        self.run, self.variant, self.name = run, variant, name
        self.member_paths = member_paths or run.member_paths(variant)
        self.truth = run.prior.to_unit(rows["theta"])
        self.density = load_ensemble(run, variant, self.member_paths).given(rows["summaries"])

    def _path(self, power: float) -> Path:
        run = self.run
        sampler = run.config.posterior.identity(exclude={"draws"})
        members = [path.name for path in self.member_paths]
        inputs = members, run.digest(self.name), sampler, run.config.calibration.draws, power
        return run.stage_path(f"posteriors-{self.name}", "h5", *inputs)

    def sample(self, power: float, label: str) -> None:
        """Draw from every posterior, raised to `power`. Collective; the draws do not depend on the number of ranks."""
        sampler, count = self.run.config.posterior, self.run.config.calibration.draws
        rows, path = np.arange(len(self.truth)), self._path(power)
        columns = {
            "unit": Column((count, self.truth.shape[1]), "float32"),
            "log_density": Column((count,), "float32"),
            "log_norm": Column((), "float64"),
            "converged": Column((), "uint8"),
            "r_hat": Column((), "float32"),
            "effective_size": Column((), "float32"),
        }
        world().on_root(lambda: Store.ensure(path, {"row": rows}, columns))

        def compute(batch: np.ndarray) -> Iterator[Rows]:
            rng = stream(self.variant.seed, self.name, "posterior", batch[0])
            draws = sampler.sample(self.density.select(batch).tempered(power), count, rng)
            return (dict(zip(Draws._fields, row)) for row in zip(*draws))

        fill(Store(path), compute, rows // sampler.batch, f"posteriors, {self.name} set, {label}")

    def draws(self, power: float, rows: np.ndarray) -> Draws:
        stored = Store(self._path(power)).read(rows)
        return Draws(*(stored[name] for name in Draws._fields))

    def samples(self, correction: Correction, rows: np.ndarray) -> np.ndarray:
        """Return corrected draws (simulations, n, d), in the prior's units."""
        unit = self.draws(correction.power, rows).unit
        return self.run.prior.from_unit(correction.move(unit, Frames.of(unit)))

    def blocks(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split the simulations' numbers into parts whose draws fit in memory."""
        return np.array_split(rows, min(len(rows), len(rows) * self.run.config.calibration.draws // DRAWS_AT_ONCE + 1))

    def scores(self, correction: Correction) -> Scores:
        rng = stream(self.run.config.seed, self.name, "scores")
        parts = [
            score(self.draws(correction.power, rows), self.density.select(rows), self.truth[rows], correction, rng)
            for rows in self.blocks(np.arange(len(self.truth)))
        ]
        return Scores.joined(parts)


def cross_checks(run: Run, test: Rows) -> list[tuple[int, dict[str, Any]]]:
    """Compare other samplers with the run's own, for the first variant of each kind that asks. Collective.

    Returns the variant's number and one result for each sampler and observation.
    """
    settings, kinds = run.config.calibration, [variant.estimator.kind for variant in run.variants]
    tasks = [
        (kinds.index(kind), name, row)
        for kind, names in settings.cross_check.items()
        for name in names
        for row in range(min(settings.cross_check_rows, len(test["theta"])))
    ]
    results: dict[tuple[int, str, int], dict[str, Any]] = {}

    def work(task: tuple[int, str, int]) -> dict[tuple[int, str, int], dict[str, Any]]:
        index, name, row = task
        held_out, rows = HeldOut(run, run.variants[index], "test", test), np.array([row])
        sampler = part_class("posterior", {"sampler": name})(sampler=name)
        other = sampler.sample(held_out.density.select(rows), settings.draws, stream(run.config.seed, name, row))
        gap, converged = float(quantile_gap(held_out.draws(1.0, rows), other)[0]), bool(other.converged[0])
        return {task: {"sampler": name, "row": row, "converged": converged, "gap": gap, "agrees": gap < MAX_ERRORS}}

    def record(result: dict[tuple[int, str, int], dict[str, Any]]) -> None:
        results.update(result)
        advance(1)

    if tasks:
        with progress("cross-checks", len(tasks)) as advance:
            spread(work, tasks, record)
    return world().on_root(lambda: [(task[0], results[task]) for task in tasks])
