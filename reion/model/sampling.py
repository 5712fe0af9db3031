"""From checked observations to posteriors: each on its own, or multiplied by others and by an explicit likelihood."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from hpc.store import Rows
from hpc.streams import stream
from reion.inference.calibration.correction import Correction, Frames
from reion.inference.products import corrected_density, joint_posterior
from reion.inference.samplers.base import IMPOSSIBLE, Draws
from reion.inference.samplers.direct import Direct
from reion.model.likelihood import Likelihood, in_unit_cube
from reion.model.posteriors import MISFIT_PREFIX, Posteriors
from reion.model.repeats import validate_distinct_observations
from reion.model.trained import Checked, TrainedModel
from reion.reporting.goodness_of_fit import describe_misfits
from reion.verdict import UNCHECKED, UNSAFE

DRAW_RANGE = (100, 10**6)
DRAWS_FOR_NORMALISATION = 20_000
# The small errors of a learned density add up in a product. For a learned posterior, 20 have given a bias of 0.9σ.
MAX_CHECKED_PRODUCT = 10
MIN_TAIL_PROBABILITY = 1e-3  # beyond it, a product rests on a tail that hardly any simulation has trained

# For some observations, by their numbers: the log density (n,) of each draw in the prior's units, up to a constant.
LogPosteriors = dict[int, np.ndarray]


class Request(NamedTuple):
    """How posteriors are to be drawn; `Model.infer` describes each of these."""

    draws: int | None = None
    raw: bool = False
    add_noise: bool = False
    likelihood: Likelihood | None = None
    joint: bool = False
    chain_count: int = 0  # how many of the first usable posteriors need the log density of their draws

    def check(self, model: TrainedModel) -> None:
        if self.draws is not None and not 1 <= self.draws <= DRAW_RANGE[1]:
            raise BadInput(f"draws = {self.draws} must be between 1 and {DRAW_RANGE[1]:,}")
        if self.joint and model.config.prior_likelihoods:
            raise BadInput("each posterior of this model holds its prior_likelihoods, so a product would repeat them")
        nuisances = [name for name in model.config.parameters.names if name not in model.prior.names]
        if self.joint and nuisances:
            raise BadInput(
                f"this model marginalises {', '.join(nuisances)} for each observation on its own, but observations of "
                "one universe share them; fit a model that has them among its `targets`"
            )

    def correction(self, model: TrainedModel) -> Correction:
        return Correction() if self.raw else model.correction


def draw_posteriors(model: TrainedModel, stack: Any, request: Request, first: int = 0) -> Posteriors:
    """The posteriors of a stack (N, *shape), whose first observation has the number `first`."""
    names = [f"observation {first + index}" for index in range(len(stack))]
    return draw_posteriors_with_densities(model, stack, request, first, names)[0]


def draw_posteriors_with_densities(
    model: TrainedModel, stack: Any, request: Request, first: int, names: Sequence[str]
) -> tuple[Posteriors, LogPosteriors]:
    """As `draw_posteriors`, with the log densities for `request.chain_count`. `names` (N,) label `stack` in errors."""
    verdict = model.verdicts.raw if request.raw else model.verdict
    if request.joint and len(stack) > MAX_CHECKED_PRODUCT:
        if model.ensemble.estimator.learns_the_prior:
            raise BadInput(
                f"{len(stack)} posteriors of {model.ensemble.estimator.kind} cannot be multiplied, as its "
                f"small errors would add up to a wrong result; allowed: up to {MAX_CHECKED_PRODUCT}. "
                'Fit estimator.kind = "delfi", which learns the likelihood'
            )
        verdict = verdict if verdict in UNSAFE else UNCHECKED
    batch = model.config.posterior.batch
    starts = range(0, len(stack), batch)
    batches = (model.check(stack[start : start + batch], first + start, request.add_noise) for start in starts)
    if request.joint or request.likelihood:
        checked = Checked(*map(np.concatenate, zip(*batches)))
        if request.joint:
            statistics = _compute_noise_free_statistics(model, stack) if request.add_noise else checked.statistics
            validate_distinct_observations(stack, statistics, model.novelty, names)
        groups = [np.arange(len(stack))] if request.joint else np.arange(len(stack))[:, None]
        parts = [
            _product(model, Checked(*(field[own] for field in checked)), request, first + int(own[0])) for own in groups
        ]
    else:
        parts = [_separate(model, checked, request, first + start) for start, checked in zip(starts, batches)]

    def joined(tables: list[Rows]) -> Rows:
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    arrays: dict[str, Any] = joined([part.arrays for part in parts])
    log_posteriors = {index: values for part in parts for index, values in part.log_posteriors.items()}
    if misfits := describe_misfits(model.fit_results):
        reasons = [reason or f"{MISFIT_PREFIX}, {misfits}" for reason in arrays["reason"]]
        arrays["reason"], log_posteriors = np.array(reasons, object), {}
    posteriors = Posteriors(
        flagged=arrays["reason"] != "",
        **arrays | {"reason": arrays["reason"].tolist()},
        prior=model.prior,
        derived=joined([part.derived for part in parts]),
        quantities=model.quantities,
        own=joined([part.own for part in parts]),
        verdict=verdict,
        checked_on=model.verdicts.simulations,
    )
    return posteriors, log_posteriors


def _compute_noise_free_statistics(model: TrainedModel, stack: Any) -> np.ndarray:
    """Return the statistics (N, m) of `stack` without added noise, which would hide a repeated simulation."""
    return np.concatenate([model.compression(stack[index : index + 1])["statistics"] for index in range(len(stack))])


class _Part(NamedTuple):
    """The fields of `Posteriors`, for some of the observations."""

    arrays: Rows
    derived: Rows
    own: Rows
    log_posteriors: LogPosteriors


def _separate(model: TrainedModel, checked: Checked, request: Request, first: int) -> _Part:
    sampler, correction = model.config.posterior, request.correction(model)
    rng = stream(model.config.seed, "infer", first)
    density = replace(model.ensemble.given(checked.summaries).tempered(correction.power), only_points_wanted=True)
    # A sampler could spend minutes on the arbitrary density of a hopeless observation.
    result = sampler.sample_unless(checked.hopeless, density, request.draws or sampler.draws, rng)
    unit = correction.move(result.unit, Frames.of(result.unit))
    arrays = {
        "samples": model.prior.from_unit(unit),
        "converged": result.converged,
        "r_hat": result.r_hat,
        "effective_size": result.effective_size,
        "p_value": checked.p_value,
        "reason": checked.reason,
    }
    own = model.quantities.infer(unit, rng) if model.quantities else {}
    derived = model.derived.draw(unit, checked.summaries, rng) if model.derived else {}
    log_posteriors = {}
    for row in np.flatnonzero(result.converged & (checked.reason == ""))[: request.chain_count]:
        row_density = model.ensemble.given(checked.summaries[[row]])
        corrected = corrected_density(row_density, correction, Draws(*(field[[row]] for field in result)))
        log_posteriors[first + int(row)] = corrected(unit[row], 0) + model.prior.log_density(arrays["samples"][row])
    return _Part(arrays, derived, own, log_posteriors)


def _product(model: TrainedModel, checked: Checked, request: Request, first: int) -> _Part:
    """One posterior from all these observations and the likelihood."""
    count, sampler, rng = len(checked.summaries), model.config.posterior, stream(model.config.seed, "infer", first)
    worst = int(checked.p_value.argmin())
    # Of many observations, one in a hundred is flagged by chance.
    p_value = np.minimum(1, count * checked.p_value[[worst]])
    reason = checked.reason[worst] if model.novelty.flags(p_value)[0] or checked.hopeless.any() else ""
    if reason and count > 1:
        reason = f"in observation {first + worst}, {reason}"
    # A derived quantity may depend on the random state, which each observation has of its own.
    derived = model.derived if count == 1 else None
    if checked.hopeless.any():
        part = _separate(model, Checked(*(field[[checked.hopeless.argmax()]] for field in checked)), request, first)
        arrays = part.arrays | {"reason": np.array([reason], object)}
        return _Part(arrays, part.derived if derived else {}, part.own, {})
    likelihood = request.likelihood and in_unit_cube(request.likelihood, model.prior, model.config.parameters.fixed)
    result = joint_posterior(
        model.ensemble.given(checked.summaries),
        request.correction(model),
        sampler,
        request.draws or sampler.draws,
        rng,
        likelihood,
        (lambda unit, noise: derived.at(unit, checked.summaries[0], noise)) if derived else None,
        derived.dimensions if derived else 0,
    )
    if not reason and result.tail_probability < MIN_TAIL_PROBABILITY:
        p_value = np.array([result.tail_probability])
        reason = "the terms disagree: their product lies far out in the tail of a learned posterior"
    arrays = {
        "samples": model.prior.from_unit(result.unit[None]),
        "converged": np.array([result.converged]),
        "r_hat": np.array([result.r_hat]),
        "effective_size": np.array([result.effective_size]),
        "p_value": p_value,
        "reason": np.array([reason], object),
    }
    own = model.quantities.infer(result.unit[None], rng) if model.quantities else {}
    log_posteriors = {}
    if request.chain_count and result.converged and not reason:
        log_posteriors[first] = result.log_density + model.prior.log_density(arrays["samples"][0])
    return _Part(arrays, {name: values[None] for name, values in result.derived.items()}, own, log_posteriors)


def log_posterior(model: TrainedModel, theta: np.ndarray, checked: Checked, correction: Correction) -> np.ndarray:
    """The normalised log density (N,) of one observation's posterior at parameters (N, d), in their own units."""
    density, rng = model.ensemble.given(checked.summaries), stream(model.config.seed, "log_prob")
    draws = Direct(sampler="direct").sample(density.tempered(correction.power), DRAWS_FOR_NORMALISATION, rng)
    in_cube = corrected_density(density, correction, draws)(model.prior.to_unit(theta).clip(0, 1), 0)
    return np.where(in_cube > IMPOSSIBLE, in_cube + model.prior.log_density(theta), -np.inf)
