"""The calibration checks for posteriors that have draws but no density, such as those of derived quantities."""

from typing import Any

import numpy as np
from scipy import stats

from reion.inference.calibration.checks import diagnose
from reion.inference.calibration.scores import QUANTILES, Scores
from reion.inference.prior import Prior


def diagnose_ranks(draws: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
    """Apply `diagnose` to the ranks of true values (B, m) among their draws (B, n, m), with ties broken at random."""
    count, size, values = draws.shape
    below, tied = (draws < truth[:, None]).sum(1), (draws == truth[:, None]).sum(1)
    rank = (below + rng.random(below.shape) * (tied + 1)) / (size + 1)
    # Draws have no density, so the central interval of a value picked at random stands in for the joint regions.
    centrality = np.abs(2 * rank - 1)[np.arange(count), rng.integers(values, size=count)]
    median = (stats.rankdata(np.median(draws, 1), axis=0) - 0.5) / count
    scores = Scores(
        truth=truth,
        quantiles=np.repeat(median[:, None], len(QUANTILES), 1),
        rank=rank,
        hpd=centrality,
        tarp=centrality,
        log_score=np.zeros(count),
        converged=np.ones(count, bool),
    )
    return diagnose(scores, Prior({f"value {index}": [0, 1] for index in range(values)}))
