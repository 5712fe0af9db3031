"""Cross-validation of an estimator on its training set, for runs whose calibration set is too small to correct it.

An estimator fitted to a few hundred simulations is often too narrow, and a few dozen calibration simulations cannot
show it. So the estimator is fitted again without one fold of its training set at a time, and the posteriors of the
omitted simulations are pooled with those of the calibration set. Those fits have fewer simulations than the delivered
estimator, so a widening that suffices for them tends to be conservative.
"""

import math

import numpy as np

from hpc.store import Rows
from hpc.streams import stream
from reion.inference.estimators.base import Neural
from reion.pipeline.fit import FitTask, fit_members, uneven_parameters
from reion.pipeline.folder import Run, Variant
from reion.pipeline.posteriors import HeldOut
from reion.verdict import MIN_SIMULATIONS_TO_FIT

MAX_TRAINING_SIMULATIONS = 2000  # exclusive; a table of this size is left with a calibration set of over 200


def count_folds_to_fit(run: Run, variant: Variant) -> int:
    """Return how many folds bring the held-out simulations to MIN_SIMULATIONS_TO_FIT, or 0 if none are to be fitted."""
    settings, training_size = run.config.calibration, run.size(variant.estimator.training_set)
    missing_count = MIN_SIMULATIONS_TO_FIT - run.size("calibration")
    is_requested = settings.correct and (run.size("calibration") or run.size("test"))
    is_small = missing_count > 0 and 0 < training_size < MAX_TRAINING_SIMULATIONS
    if not (is_requested and is_small and isinstance(variant.estimator, Neural)):
        return 0
    return min(settings.folds, math.ceil(missing_count * settings.folds / training_size))


def assign_folds(groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold (N,) of each simulation. Simulations with the same value in `groups` share a fold."""
    labels, group_indices = np.unique(groups, return_inverse=True)
    return (stream(seed, "folds").permutation(len(labels)) % fold_count)[group_indices]


def cross_validate(run: Run, variant: Variant, sets: dict[str, Rows]) -> list[HeldOut]:
    """Fit `variant` without each fold in turn, and return the posteriors of those folds. Collective.

    The list is empty if the run needs no cross-validation, or if its training set is not drawn from the prior.
    """
    set_name, fold_count = variant.estimator.training_set, run.config.calibration.folds
    simulations, fit_count = sets[set_name], count_folds_to_fit(run, variant)
    if not fit_count or uneven_parameters(run, simulations, grid_is_even=False):
        return []
    folds = assign_folds(simulations["group"], fold_count, variant.seed)
    tasks = {}
    for fold in np.unique(folds)[:fit_count].tolist():
        paths = [
            run.stage_path("fold", "safetensors", path.name, fold_count, fold) for path in run.member_paths(variant)
        ]
        tasks[fold] = FitTask(variant, _select_rows(simulations, folds != fold), paths)
    fit_members(run, list(tasks.values()), "cross-validation")
    return [
        HeldOut(run, variant, set_name, _select_rows(simulations, folds == fold), task.member_paths)
        for fold, task in tasks.items()
    ]


def _select_rows(simulations: Rows, mask: np.ndarray) -> Rows:
    return {column: simulations[column][mask] for column in ("theta", "summaries", "group")}
