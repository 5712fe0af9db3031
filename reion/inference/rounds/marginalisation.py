"""The average of a likelihood over the errors of its predictions, L(x) = ∫ N(ε; 0, 1) L(x + F ε) dε.

Where the data are more precise than the predictions, almost no draw of ε from N(0, 1) contributes. So the integral is
importance-sampled from a mixture of N(0, 1) and the distribution of ε given the data, as a quadratic model of ln L has
it. The nodes are fixed, which makes the result a smooth function of x. Their number is set by comparison with a much
larger sample.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtri
from scipy.stats import qmc

from reion.inference.rounds.error_model import ErrorModel
from reion.inference.samplers.base import IMPOSSIBLE

NODE_COUNTS, REFERENCE_NODE_COUNT = (8, 16, 32, 64, 128, 256, 512), 2048
DEFENSIVE_FRACTION = 0.25  # of the nodes follow N(0, 1), for points at which the quadratic model fails
TARGET_ERROR, MAX_ERROR = 0.03, 0.15  # the mean absolute error of ln L over the posterior
MAX_NEWTON_STEPS, NEWTON_TOLERANCE = 12, 0.01
DIFFERENCE_STEP = 3**0.5  # in standard deviations, as in three-point Gauss–Hermite quadrature
MAX_BATCH_ELEMENTS = 2**16


class ErrorProposal(NamedTuple):
    """The Gaussian of ε given the data at a point x: its mean is `intercept` + x[columns] @ `slope`.

    Its axes are the columns of `rotation`, and it has the standard deviations `scales` along them.
    """

    intercept: np.ndarray  # (r,)
    slope: np.ndarray  # (k, r)
    rotation: np.ndarray  # (r, r)
    scales: np.ndarray  # (r,)

    @classmethod
    def fit(cls, model: ErrorModel, points: np.ndarray, start: np.ndarray | None = None) -> ErrorProposal | None:
        """Expand ln L around the most likely ε of the most central of the points; None if ln L is not finite there.

        The search for that ε begins at `start` (r,), by default at zero.
        """
        used, factor = points[:, model.columns], model.factor
        spread = used.std(0)
        distances = np.square((used - np.median(used, 0)) / np.where(spread > 0, spread, 1)).sum(1)
        anchor = points[distances.argmin()]
        has_error = factor.any(1)
        exact_steps = np.where(spread > 0, spread / 10, 1e-9)
        mean, covariance_root = np.zeros(model.rank) if start is None else start, np.eye(model.rank)
        for iteration in range(MAX_NEWTON_STEPS):
            steps = np.where(has_error, DIFFERENCE_STEP * np.linalg.norm(factor @ covariance_root, axis=1), exact_steps)
            offset = factor @ mean
            gradient, hessian = model.differentiate(anchor, offset, steps)
            if not np.isfinite(hessian).all():
                return None
            curvatures, rotation = np.linalg.eigh(-factor.T @ hessian @ factor)
            scales = (1 + curvatures.clip(min=0)) ** -0.5
            covariance_root = rotation * scales
            covariance = covariance_root @ covariance_root.T
            newton_step = covariance @ (factor.T @ gradient - mean)
            if iteration and np.abs(newton_step @ rotation / scales).max() < NEWTON_TOLERANCE:
                break
            mean = mean + newton_step / (2 if iteration else 1)  # full steps oscillate around the kink of a limit
        slope = hessian @ factor @ covariance
        return cls(mean - anchor[model.columns] @ slope, slope, rotation, scales)

    def compute_means(self, model: ErrorModel, points: np.ndarray) -> np.ndarray:
        """Return the mean of ε (M, r) at points (M, n + d)."""
        return self.intercept + points[:, model.columns] @ self.slope


class ErrorIntegral:
    """The estimate of ln L(x) from `node_count` nodes. Without a `proposal`, all of them follow N(0, 1)."""

    def __init__(self, model: ErrorModel, proposal: ErrorProposal | None, node_count: int) -> None:
        self.model, self.proposal, self.node_count = model, proposal, node_count
        self.defensive_count = int(DEFENSIVE_FRACTION * node_count) if proposal else node_count
        uniform = qmc.Sobol(model.rank, seed=node_count).random(node_count // 2)
        normal = ndtri(uniform.clip(1e-12))
        self.nodes = np.stack([normal, -normal], 1).reshape(node_count, model.rank)

    @classmethod
    def select(cls, model: ErrorModel, points: np.ndarray) -> ErrorIntegral:
        """Return the cheapest integral within TARGET_ERROR at points of the posterior, or else the most accurate."""
        proposal = ErrorProposal.fit(model, points)
        reference = cls(model, proposal, REFERENCE_NODE_COUNT).evaluate(points)
        proposals, candidates = [None, proposal] if proposal else [None], []
        for node_count in NODE_COUNTS:
            for candidate_proposal in proposals:
                integral = cls(model, candidate_proposal, node_count)
                error = _compare_estimates(integral.evaluate(points), reference)
                if error <= TARGET_ERROR:
                    return integral
                candidates.append((error, integral))
        return min(candidates, key=lambda candidate: candidate[0])[1]

    def measure_error(self, points: np.ndarray) -> float:
        """Return the mean absolute error of ln L at points of the posterior, up to a constant.

        The reference has its own proposal and nodes. If a few of its nodes carry all the weight, that counts as error.
        So does a different result from a proposal that was fitted from another start, which reveals several modes in ε.
        """
        estimate = self.evaluate(points)
        reference, sampling_error = _compute_reference(self.model, points)
        errors = [_compare_estimates(estimate, reference), sampling_error]
        if self.proposal:
            mean = self.proposal.compute_means(self.model, points).mean(0)
            reference, sampling_error = _compute_reference(self.model, points, -np.copysign(1, mean))
            errors += [_compare_estimates(estimate, reference)] if sampling_error < MAX_ERROR / 2 else []
        return max(errors)

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return ln L (M,) at points (M, n + d)."""
        return logsumexp(self.compute_log_terms(points), 0) - np.log(self.node_count)

    def compute_log_terms(self, points: np.ndarray) -> np.ndarray:
        """Return the logarithm (node_count, M) of each node's likelihood times its importance weight."""
        model, proposal, split = self.model, self.proposal, self.defensive_count
        if proposal is None:
            return self._evaluate_nodes(points, self.nodes @ model.factor.T, 0)

        # From here on, ε is in the proposal's axes.
        factor, scales = model.factor @ proposal.rotation, proposal.scales
        means = proposal.compute_means(model, points) @ proposal.rotation
        defensive, adapted = self.nodes[:split], self.nodes[split:] * scales
        log_likelihoods = np.vstack(
            [
                self._evaluate_nodes(points, defensive @ factor.T, 0),
                self._evaluate_nodes(points, adapted @ factor.T, means @ factor.T),
            ]
        )
        square_norms = np.square(self.nodes).sum(1, keepdims=True)
        square_differences = np.vstack(
            [
                square_norms[:split] - _compute_square_distances(defensive / scales, means / scales),
                _compute_square_distances(adapted, -means) - square_norms[split:],
            ]
        )
        log_density_ratios = square_differences / 2 - np.log(scales).sum()  # of the proposal to N(0, 1)
        log_mixture = np.logaddexp(np.log(DEFENSIVE_FRACTION), np.log(1 - DEFENSIVE_FRACTION) + log_density_ratios)
        return log_likelihoods - log_mixture

    def _evaluate_nodes(
        self, points: np.ndarray, node_offsets: np.ndarray, point_offsets: np.ndarray | float
    ) -> np.ndarray:
        """Return ln L (K, M) at points (M, n + d) plus `node_offsets` (K, k) plus `point_offsets` (M, k)."""
        batch_size = max(1, MAX_BATCH_ELEMENTS // points.size)
        batches = np.split(node_offsets[:, None], range(batch_size, len(node_offsets), batch_size))
        return np.vstack([self.model.evaluate(points, batch + point_offsets) for batch in batches]).clip(min=IMPOSSIBLE)


def _compute_reference(
    model: ErrorModel, points: np.ndarray, start: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """Return ln L (M,) from many nodes, up to a constant, and the mean of its effective sample size to the power −½."""
    integral = ErrorIntegral(model, ErrorProposal.fit(model, points, start), REFERENCE_NODE_COUNT)
    log_terms = integral.compute_log_terms(points)
    log_total = logsumexp(log_terms, 0)
    return log_total, float(np.exp(logsumexp(2 * (log_terms - log_total), 0) / 2).mean())


def _compute_square_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared distances (K, M) between the rows of `first` (K, r) and those of `second` (M, r)."""
    return np.square(first).sum(1)[:, None] - 2 * first @ second.T + np.square(second).sum(1)


def _compare_estimates(estimate: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean absolute difference of two estimates of ln L, up to a constant. No point counts more than 1."""
    differences = estimate - reference
    return float(np.abs(differences - np.median(differences)).clip(max=1).mean())
