"""Goodness-of-fit tests of explicit likelihoods: of each one alone, and for a conflict with the others."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, stats

from hpc.errors import BadInput
from reion.inference.rounds.error_model import ErrorModel
from reion.inference.rounds.explicit import PILOT_DRAW_COUNT, ExplicitPosterior, SampleFunction
from reion.inference.rounds.marginalisation import ErrorProposal
from reion.inference.samplers.base import IMPOSSIBLE

MIN_P_VALUE = 1e-3  # of one likelihood; below it, the result is flagged
DIFFERENCE_STEP, MAX_ITERATIONS = 1e-4, 300
RANK_TOLERANCE = 1e-8  # of the largest curvature


class _SampledPosterior(NamedTuple):
    """Draws (n, d) from the posterior of some terms, and ln L (n,) at each."""

    posterior: ExplicitPosterior
    unit: np.ndarray
    log_likelihoods: np.ndarray

    @property
    def dimensionality(self) -> float:
        """The number of parameters that the data constrain, 2 Var(ln L) (Handley & Lemos 2019)."""
        return min(2 * float(self.log_likelihoods.var()), self.unit.shape[1])


def assess_fit(posterior: ExplicitPosterior, sample: SampleFunction) -> list[dict[str, Any]]:
    """Return the tests of each term, as JSON values. A test that does not apply has None.

    `chi_squared`, `degrees_of_freedom` and `alone_p_value` describe the best fit to that term alone. `conflict_p_value`
    compares it with all other terms together. `p_value` is the smaller of the two, with Bonferroni's correction.
    """

    @functools.cache
    def sample_terms(names: frozenset[str]) -> _SampledPosterior:
        selected = posterior.select_terms(names).marginalise_roughly()
        unit = sample(selected.density(), PILOT_DRAW_COUNT).unit[0]
        return _SampledPosterior(selected, unit, selected.density()(unit, 0))

    all_names, results = frozenset(posterior.terms), []
    for name, term in posterior.terms.items():
        alone = sample_terms(frozenset([name]))
        chi_squared = degrees_of_freedom = alone_p_value = conflict_p_value = None
        if statistic := _compute_best_fit(name, alone):
            chi_squared, degrees_of_freedom = statistic
            alone_p_value = float(stats.chi2.sf(chi_squared, degrees_of_freedom))
        if len(all_names) > 1:
            conflict_p_value = _compute_conflict(alone, sample_terms(all_names - {name}), sample_terms(all_names))
        p_values = [p_value for p_value in (alone_p_value, conflict_p_value) if p_value is not None]
        p_value = min(1.0, len(p_values) * min(p_values)) if p_values else None
        results.append(
            {
                "name": name,
                "title": term.title,
                "p_value": p_value,
                "flagged": p_value is not None and p_value < MIN_P_VALUE,
                "chi_squared": chi_squared,
                "degrees_of_freedom": degrees_of_freedom,
                "alone_p_value": alone_p_value,
                "conflict_p_value": conflict_p_value,
                "excluded_rows": term.excluded_row_count,
            }
        )
    return results


def _compute_conflict(first: _SampledPosterior, second: _SampledPosterior, joint: _SampledPosterior) -> float:
    """Return the p-value of the suspiciousness S of two data sets (Handley & Lemos 2019).

    ln S = ⟨ln L⟩ of the joint posterior minus those of the separate ones, and d − 2 ln S follows χ² with d degrees of
    freedom, where d is the number of parameters that both constrain. It needs no normalisation of L.
    """
    log_suspiciousness = joint.log_likelihoods.mean() - first.log_likelihoods.mean() - second.log_likelihoods.mean()
    shared_dimensionality = max(1.0, first.dimensionality + second.dimensionality - joint.dimensionality)
    return float(stats.chi2.sf(shared_dimensionality - 2 * log_suspiciousness, shared_dimensionality))


def _compute_best_fit(name: str, sampled: _SampledPosterior) -> tuple[float, float] | None:
    """Return the smallest χ² of one term, including |ε|² of the simulator's errors, and its degrees of freedom.

    A limit is a degree of freedom only where the best fit violates it (the conditional test of Cox & Shi 2023).
    """
    posterior, log_likelihoods = sampled.posterior, sampled.log_likelihoods
    term, model = posterior.terms[name], posterior.error_model
    best_unit = sampled.unit[[log_likelihoods.argmax()]]
    values = posterior.predict(name, best_unit)
    # In many dimensions the best draw is still below the maximum, which is half the dimensionality above the mean.
    shortfall = max(0.0, 2 * (log_likelihoods.mean() - log_likelihoods.max()) + sampled.dimensionality)

    if term.compute_deviations(values) is None:
        statistic = _compute_deviance(model, sampled, values.shape[1]) if model else None
        return statistic and (max(0.0, statistic[0] - shortfall), statistic[1])

    def compute_chi_squared(points: np.ndarray) -> np.ndarray:
        deviations: Any = term.compute_deviations(points[:, : values.shape[1]])
        return np.square(deviations).sum(1)

    if model is None:
        point, chi_squared = values, compute_chi_squared(values)[0]
    else:
        point, chi_squared = _profile_errors(model, posterior.predict_points(best_unit), compute_chi_squared)
    constraint_count = np.count_nonzero(term.compute_deviations(point[:, : values.shape[1]]))  # type: ignore[arg-type]
    return max(0.0, float(chi_squared - shortfall)), max(1.0, float(constraint_count - sampled.dimensionality))


def _profile_errors(
    model: ErrorModel, point: np.ndarray, compute_chi_squared: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, float]:
    """Minimise χ²(x + F ε) + |ε|² over ε at the point x (1, n + d). Return x + F ε and the minimum."""
    if not model.rank:
        return point, float(compute_chi_squared(point)[0])
    start, basis = np.zeros(model.rank), np.eye(model.rank)
    if proposal := ErrorProposal.fit(model, point):  # a preconditioner, for data far more precise than the simulator
        start = proposal.compute_means(model, point)[0]
        basis = (proposal.rotation * proposal.scales).T

    def compute_objective(coordinates: np.ndarray) -> np.ndarray:
        errors = start + coordinates @ basis
        return compute_chi_squared(model.add_offsets(point, errors @ model.factor.T)) + np.square(errors).sum(1)

    solution, minimum = _find_minimum(compute_objective, np.full((model.rank, 2), [-np.inf, np.inf]))
    return model.add_offsets(point, model.factor @ (start + solution @ basis)), minimum


def _compute_deviance(model: ErrorModel, sampled: _SampledPosterior, value_count: int) -> tuple[float, float] | None:
    """Return the deviance of a black-box likelihood, and its degrees of freedom; None if it has no regular maximum.

    The deviance is twice the gain in ln L when the simulated values are set freely instead of by the model. Its degrees
    of freedom are the rank of the Hessian there. None are subtracted for the parameters, so the test is conservative.
    """
    is_value, points = model.columns < value_count, sampled.posterior.predict_points(sampled.unit)
    if not is_value.any():
        return None
    best_point = points[[sampled.log_likelihoods.argmax()]]
    (fitted,), minimum = _profile_errors(model, best_point, lambda shifted: -2 * model.function(shifted))
    if minimum >= -IMPOSSIBLE:
        return None
    scales = np.hypot(np.linalg.norm(model.factor, axis=1), points[:, model.columns].std(0)).clip(min=1e-12)
    # The data may lie beyond the bounds that the simulations suggest, but the function may be undefined there.
    no_bounds = np.where(np.arange(points.shape[1]) < value_count, [[-np.inf], [np.inf]], model.bounds)
    for candidate in (replace(model, bounds=no_bounds), model):
        with contextlib.suppress(BadInput), np.errstate(all="ignore"):
            if saturated := _fit_saturated_model(candidate, fitted, scales, is_value):
                return minimum - saturated[0], saturated[1]
    return None


def _fit_saturated_model(
    model: ErrorModel, start: np.ndarray, scales: np.ndarray, is_value: np.ndarray
) -> tuple[float, float] | None:
    """Return the minimum of −2 ln L over the values and the Hessian's rank; None if that minimum is not regular.

    `scales` (k,) and `is_value` (k,) describe `model.columns`.
    """
    basis = np.diag(scales)[is_value]
    bounds = ((model.bounds - start)[:, model.columns] / scales).T[is_value]
    solution, minimum = _find_minimum(lambda coordinates: -2 * model.evaluate(start, coordinates @ basis), bounds)
    maximum = model.add_offsets(start, solution @ basis)

    def compute_curvatures(point: np.ndarray) -> np.ndarray:
        first, middle, last = (model.evaluate(point, step * basis) for step in (0, 0.01, 0.02))
        return 2 * middle - first - last

    # A predicted σ makes a singularity at zero, where ln L is convex or has a peak far narrower than at `start`.
    curvatures = compute_curvatures(maximum)
    is_concave = curvatures >= -1e-9 * (1 + abs(minimum))
    is_narrow = curvatures > 1 + 100 * np.abs(compute_curvatures(start))
    is_still_rising = -2 * model.evaluate(start, 2 * solution[None] @ basis)[0] < minimum - 0.1
    if not is_concave.all() or is_narrow.any() or is_still_rising:
        return None
    hessian = basis @ model.differentiate(maximum, np.zeros(len(scales)), scales)[1] @ basis.T
    if not np.isfinite(hessian).all():
        return minimum, float(len(basis))
    return minimum, max(1.0, float(np.linalg.matrix_rank(hessian, rtol=RANK_TOLERANCE, hermitian=True)))


def _find_minimum(objective: Callable[[np.ndarray], np.ndarray], bounds: np.ndarray) -> tuple[np.ndarray, float]:
    """Minimise a function of rows (M, k) from the origin, within `bounds` (k, 2). Return the solution and its value."""
    steps = DIFFERENCE_STEP * np.eye(len(bounds))

    def compute_value_and_gradient(coordinates: np.ndarray) -> tuple[float, np.ndarray]:
        values = objective(coordinates + np.vstack([steps[:1] * 0, steps, -steps])).clip(max=-IMPOSSIBLE)
        forward, backward = np.split(values[1:], 2)
        return values[0], (forward - backward) / (2 * DIFFERENCE_STEP)

    options = {"maxiter": MAX_ITERATIONS}
    result = optimize.minimize(
        compute_value_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return result.x, float(result.fun)
