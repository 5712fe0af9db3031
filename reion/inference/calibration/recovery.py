"""How well point estimates recover the true parameters: Table 2 of Zhao et al. (2022)."""

from typing import Any

import numpy as np

from reion.inference.prior import Prior

LOGARITHMIC = "log10_"


def fractional_errors(estimate: np.ndarray, truth: np.ndarray, names: list[str]) -> np.ndarray:
    """Return (estimate − truth) / truth (N, d). For a parameter named log10_*, it is that of the linear value.

    >>> fractional_errors(np.array([[2.0, 3.0]]), np.array([[1.0, 2.0]]), ["log10_a", "b"])
    array([[9. , 0.5]])
    """
    columns = []
    for name, error, true in zip(names, (estimate - truth).T, truth.T):
        linear = np.divide(error, true, out=np.zeros_like(error), where=true != 0)
        columns.append(10 ** error.clip(max=300) - 1 if name.startswith(LOGARITHMIC) else linear)
    return np.stack(columns, 1)


def recovery(estimate: np.ndarray, truth: np.ndarray, names: list[str], prior: Prior | None = None) -> dict[str, Any]:
    """Return R², and the 16th and 84th percentiles of the fractional error, for each parameter.

    Estimates and truths are (N, d), in the parameters' own units. For a parameter whose `prior` is log-uniform, R² is
    that of the logarithm, since otherwise the highest decade alone would decide it.
    """
    spread = np.quantile(fractional_errors(estimate, truth, names), [0.16, 0.84], axis=0).T
    estimate, truth = estimate.astype(float), truth.astype(float)
    for axis, name in enumerate(names):
        if prior and (edges := prior.distributions[name].log_uniform):
            estimate[:, axis], truth[:, axis] = np.log(estimate[:, axis].clip(min=edges[0])), np.log(truth[:, axis])
    r2 = 1 - np.square(estimate - truth).mean(0) / truth.var(0).clip(min=1e-300)
    return {"r2": dict(zip(names, r2.tolist())), "fractional_error_68": dict(zip(names, spread.tolist()))}
