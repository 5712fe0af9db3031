"""A prior that [prior_likelihoods] has narrowed: p(θ | d) ∝ p(θ) L(d | θ), for measurements d with a closed form.

Every set is drawn from it. A learned posterior is then p(θ | x, d), and its checks on held-out sets hold as usual.
"""

import functools

import numpy as np

from hpc.errors import BadInput, JobError
from hpc.streams import Key, stream
from reion.inference.rounds.explicit import ExplicitPosterior
from reion.inference.rounds.goodness_of_fit import assess_fit
from reion.inference.rounds.terms import ClosedFormTerm, digests_of
from reion.inference.samplers.base import Draws
from reion.inference.samplers.smc import Smc
from reion.likelihoods.settings import Likelihoods
from reion.reporting.goodness_of_fit import FitResults
from reion.simulators.builder import SetBuilder

MIN_DRAWS, DRAWS_PER_SIMULATION = 8000, 3  # a subset of a sampler's draws is closer to independent


class NarrowedPrior:
    """Opening one reads the measurements. `identity` changes whenever they do."""

    def __init__(self, likelihoods: Likelihoods, builder: SetBuilder) -> None:
        terms = likelihoods.terms(builder, "prior_likelihoods")
        simulated = [name for name, term in terms.items() if not isinstance(term, ClosedFormTerm)]
        if simulated or likelihoods.function:
            raise BadInput(
                f"prior_likelihoods.{[*simulated, 'function'][0]} needs simulations, so it cannot choose them; "
                "multiply the posterior by it with `reion infer --likelihood`"
            )
        self.titles = [term.title for term in terms.values()]
        self.identity = digests_of(terms)
        self.posterior = ExplicitPosterior(builder.prior, terms)

    @functools.cached_property
    def fit_results(self) -> FitResults:
        """The goodness of fit of the measurements, which depends on no seed of the run."""
        rng = stream(0, "fit of prior likelihoods")
        return assess_fit(self.posterior, lambda density, count: Smc(sampler="smc").sample(density, count, rng))

    def _sample(self, count: int, rng: np.random.Generator) -> Draws:
        draws = Smc(sampler="smc").sample(self.posterior.density(), max(MIN_DRAWS, count), rng)
        if not draws.converged[0]:
            raise JobError("the sampler has not converged on prior_likelihoods; check their tables against the prior")
        return draws

    def draw(self, count: int, key: Key) -> np.ndarray:
        """Return parameters (count, d)."""
        rng = stream(*key, "narrowed prior")
        unit = self._sample(DRAWS_PER_SIMULATION * count, rng).unit[0]
        return self.posterior.prior.from_unit(rng.permutation(unit)[:count])

    def information_gain(self, theta: np.ndarray, seed: int) -> float:
        """Return the mean of ln p(θ | d) / p(θ) at some parameters (N, d), in nats."""
        log_evidence = self._sample(MIN_DRAWS, stream(seed, "evidence")).log_norm[0]
        return float(self.posterior.log_likelihood(self.posterior.prior.to_unit(theta)).mean() - log_evidence)
