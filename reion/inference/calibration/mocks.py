"""Posteriors at known parameter values, over several realisations: Table 3 of Zhao et al. (2022)."""

from typing import Any

import numpy as np


def describe_mock(samples: np.ndarray, truth: list[float], parameters: list[str]) -> dict[str, Any]:
    """The error bars and the real errors, from draws (realisations, n, d). σ is half the 68% interval."""
    low, median, high = np.quantile(samples, [0.16, 0.5, 0.84], axis=1)
    results = {
        "truth": truth,
        "first": np.stack([low[0], median[0], high[0]], 1).tolist(),
        "mean_sigma": ((high - low) / 2).mean(0).tolist(),
        "rms_error": np.sqrt(np.square(median - truth).mean(0)).tolist(),
    }
    return {"realisations": len(samples)} | {key: dict(zip(parameters, values)) for key, values in results.items()}
