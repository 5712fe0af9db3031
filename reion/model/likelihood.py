"""A user's explicit likelihood, as the samplers and the rounds need it."""

import functools
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hpc.errors import BadInput
from hpc.store import Rows
from reion.config import Config
from reion.config.user_modules import import_users_module
from reion.inference.prior import Prior
from reion.inference.products import LogLikelihood
from reion.inference.rounds.terms import SimulatedTerm, Term
from reion.model.likelihood_hash import compute_likelihood_hash
from reion.simulators.builder import DERIVED, SetBuilder
from reion.simulators.runner import describe

# Takes the values (M, ...) of the parameters and the derived quantities by name, and gives ln L (M,).
Likelihood = Callable[[Mapping[str, np.ndarray]], Any]


def find_likelihood(likelihood: Likelihood | str) -> Likelihood:
    """A function as it is, or one that is named as "module:name" or "file.py:name"."""
    return _import_likelihood(likelihood)[1] if isinstance(likelihood, str) else likelihood


def _import_likelihood(likelihood: str) -> tuple[ModuleType, Likelihood]:
    module_name, _, name = likelihood.rpartition(":")
    if not module_name:
        raise BadInput(f'the likelihood {likelihood!r} should have the form "file.py:name" or "module:name"')
    module: Any = import_users_module(module_name)
    try:
        return module, functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise BadInput(f"{module_name} has no function {name}") from None


def in_unit_cube(likelihood: Likelihood, prior: Prior, fixed: Mapping[str, float]) -> LogLikelihood:
    """The same likelihood, for points (M, d) of the prior's unit cube and their derived quantities."""

    def log_likelihood(unit: np.ndarray, derived: Rows) -> np.ndarray:
        values = dict(zip(prior.names, prior.from_unit(unit).T)) | derived
        values |= {name: np.full(len(unit), value) for name, value in fixed.items()}
        try:
            result = np.asarray(likelihood(values), float)
        except Exception as error:
            raise BadInput(
                f"the likelihood failed with {describe(error)}. It is given a dict with an array of values for "
                f"each of: {', '.join(values)}"
            ) from error
        if result.shape == (len(unit),) and len(bad := np.flatnonzero(np.isnan(result) | (result == np.inf))):
            point = ", ".join(f"{name} = {column[bad[0]]}" for name, column in values.items())
            raise BadInput(f"the log likelihood is {result[bad[0]]} at {point}; return -inf for an impossible point")
        return result

    return log_likelihood


class FunctionTerm(SimulatedTerm):
    """A user's likelihood of the parameters and of all the simulator's derived quantities."""

    title, quantity = "your own likelihood", "the derived quantities"

    def __init__(self, function_name: str, builder: SetBuilder) -> None:
        module, self.function = _import_likelihood(function_name)
        self.prior = builder.prior
        self.shapes = {name: builder.columns[DERIVED + name].shape for name in builder.derived_names}
        if not self.shapes:
            raise BadInput(
                "likelihoods.function needs a simulator with derived quantities. "
                "A function returns them as the pair (x, {name: value})"
            )
        self.content_hash = compute_likelihood_hash(self.function, module, self.prior, self.shapes)

    def contents(self) -> list[np.ndarray]:
        return [np.array([*self.shapes, self.content_hash])]

    def observe(self, quantities: Rows) -> np.ndarray:
        return np.hstack([quantities[name].reshape(len(quantities[name]), -1) for name in self.shapes])

    def log_likelihood(self, values: np.ndarray, theta: np.ndarray) -> np.ndarray:
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1], 1)
        derived = {name: part.reshape(-1, *shape) for (name, shape), part in zip(self.shapes.items(), parts)}
        result = in_unit_cube(self.function, self.prior, self.prior.fixed)(self.prior.to_unit(theta), derived)
        if result.shape != (len(theta),):
            raise BadInput(f"the log likelihood has shape {result.shape} for {len(theta)} points; give one value each")
        return result


# A command opens its simulator once. It keeps one term, so that its cache keys hold even if a file changes meanwhile.
_function_terms: WeakKeyDictionary[SetBuilder, FunctionTerm] = WeakKeyDictionary()


def terms_of(config: Config, builder: SetBuilder) -> dict[str, Term]:
    """Return the terms of a config's [likelihoods], with their data read."""
    if config.likelihoods is None:
        return {}
    terms = config.likelihoods.terms(builder)
    if config.likelihoods.function:
        if builder not in _function_terms:
            _function_terms[builder] = FunctionTerm(config.likelihoods.function, builder)
        terms["function"] = _function_terms[builder]
    return terms
