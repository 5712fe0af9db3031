"""What an estimator's networks are given in place of the data, and the choices that are worth trying.

The data come as values and, for long or gridded data, statistics of their texture: see `compressors/auto.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpc.weights import flatten_state
from reion.inference.estimators.coordinates import Coordinates
from reion.inference.estimators.reduction.projection import BestFit, Projection, aligned, fit_projection
from reion.inference.estimators.reduction.stabiliser import Stabiliser
from reion.inference.whitening import triangular_whitener

MAX_TERMS, MAX_TERMS_OF_STATISTICS = 1000, 100
MAX_UNPROJECTED, MIN_SIMULATIONS_PER_VALUE = 16, 30  # so few values are passed on as they are
MAX_VALUES_TRIED_WHOLE = 128
MAX_COMPONENTS = 48
MAX_MATCHED_POINTS = 4000
MAX_FITTED_PARAMETERS = 12
MAX_FITTED_WIDTH = 0.1  # as a fraction of the cube, with the other parameters fixed


class Inputs(NamedTuple):
    """What the networks get for N observations: a first guess of each posterior, which may be empty, and features."""

    guess: np.ndarray  # (N, d + d (d + 1) / 2): the centre, and the lower triangle of T, where TᵀT is the precision
    features: np.ndarray  # (N, k)


class Choice(NamedTuple):
    """Which parts of the data the networks get."""

    values: bool = False
    components: bool = False
    statistics: bool = False
    best_fit: bool = False


@dataclass(frozen=True)
class Reduction:
    """A fitted map from the summaries of compressor `auto` (N, p) to the networks' inputs."""

    stabiliser: Stabiliser
    value_projection: Projection
    statistics_projection: Projection | None
    choice: Choice
    unfitted: np.ndarray  # (d,): the parameters that hardly move the mean of the values, such as the level of the noise
    coordinates: Coordinates

    def __call__(self, summaries: np.ndarray) -> Inputs:
        values, statistics = np.split(self.stabiliser(summaries), [len(self.value_projection.mean)], 1)
        components = self.value_projection(values)
        return self.inputs(
            values,
            components,
            self.statistics_projection(statistics) if self.statistics_projection else statistics,
            self.value_projection.best_fit(components, self.coordinates) if self.choice.best_fit else None,
        )

    def inputs(self, values: np.ndarray, components: np.ndarray, statistics: np.ndarray, fit: BestFit | None) -> Inputs:
        """Put together the parts of the data that `choice` names."""
        features = []
        if self.choice.values:
            features.append(values)
        if self.choice.components:
            features.append(components[:, :MAX_COMPONENTS])
        if self.choice.statistics:
            features.append(statistics[:, :MAX_COMPONENTS])
        if not self.choice.best_fit or fit is None:
            return Inputs(values[:, :0], np.column_stack(features))
        # The best fit of an unfitted parameter is only noise, so its guess is the prior.
        centre = np.where(self.unfitted, 0.5, fit.centre)
        covariance = np.where(self.unfitted | self.unfitted[:, None], np.eye(len(self.unfitted)) / 12, fit.covariance)
        factor = triangular_whitener(covariance)
        guess = np.column_stack([centre, factor[:, *np.tril_indices(len(self.unfitted))]])
        return Inputs(guess, np.column_stack([*features, centre.clip(-0.5, 1.5), np.log1p(fit.chi_squared)]))

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to be saved with a member's weights."""
        parts = {
            "stabiliser": self.stabiliser,
            "values": self.value_projection,
            "statistics": self.statistics_projection,
        }
        nested = {name: part._asdict() for name, part in parts.items() if part}
        return flatten_state({**nested, "choice": np.array(self.choice), "unfitted": self.unfitted})

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], coordinates: Coordinates) -> Reduction:
        """Rebuild a reduction from what `arrays` gave."""

        def projection(name: str) -> Projection:
            return Projection(*(arrays[f"{name}.{key}"] for key in Projection._fields))

        stabiliser = Stabiliser(*(arrays[f"stabiliser.{key}"] for key in Stabiliser._fields))
        statistics_projection = projection("statistics") if "statistics.mean" in arrays else None
        choice = Choice(*arrays["choice"].tolist())
        return cls(stabiliser, projection("values"), statistics_projection, choice, arrays["unfitted"], coordinates)


def reductions(
    unit: np.ndarray,
    summaries: np.ndarray,
    values: int,
    training: np.ndarray,
    groups: np.ndarray,
    coordinates: Coordinates,
    several: bool,
) -> list[tuple[Reduction, Inputs]]:
    """Fit the reductions that are worth trying, simplest first, and give each with the inputs of all simulations.

    Args:
        unit: (N, d) the parameters, in the members' coordinates.
        summaries: (N, p), whose first `values` columns are values and whose others are statistics.
        training: the indices of the simulations to fit to.
        groups: (N,) the realisation of each simulation.
        coordinates: says how the prior is spread over the cube.
        several: whether the caller can choose among reductions. If not, the one that loses least is given.
    """
    uniform = coordinates.are_quantiles
    stabiliser = Stabiliser.fit(unit[training], summaries[training], uniform)
    data, statistics = np.split(stabiliser(summaries), [values], 1)
    choices = _choices(values, statistics.shape[1] > 0, len(training), unit.shape[1], several)
    fold_of_simulation = np.unique(groups[training], return_inverse=True)[1] % (10 if len(training) < 2000 else 4)
    folds = [np.flatnonzero(fold_of_simulation == fold) for fold in np.unique(fold_of_simulation)]

    def project(block: np.ndarray, max_terms: int, fitted: bool) -> tuple[Projection, np.ndarray, BestFit | None]:
        """Fit a projection, and give each simulation's components and best fit from a fold that has not seen it."""
        whole, partial = fit_projection(unit[training], block[training], folds, max_terms, uniform)
        parts = [(np.delete(np.arange(len(block)), training), whole), *((training[r], fit) for r, fit in partial)]
        parts = [(indices, projection) for indices, projection in parts if len(indices)]
        order = np.argsort(np.concatenate([indices for indices, _ in parts]))
        matched_at = None if uniform else unit[training[:MAX_MATCHED_POINTS]]
        components = np.concatenate(
            [aligned(projection, whole, block[indices], matched_at) for indices, projection in parts]
        )[order]
        if not fitted:
            return whole, components, None
        fits = [projection.best_fit(projection(block[indices]), coordinates) for indices, projection in parts]
        return whole, components, BestFit(*(np.concatenate(field)[order] for field in zip(*fits)))

    value_projection, components, fit = project(data, MAX_TERMS, choices[-1].best_fit)
    statistics_projection, unfitted = None, np.zeros(unit.shape[1], bool)
    if statistics.shape[1]:
        statistics_projection, statistics, _ = project(statistics, MAX_TERMS_OF_STATISTICS, fitted=False)
    if fit is not None:
        precisions = np.linalg.inv(fit.covariance[training]).diagonal(axis1=1, axis2=2)
        unfitted = np.quantile(precisions, 0.75, axis=0) < MAX_FITTED_WIDTH**-2
    offered = [
        Reduction(stabiliser, value_projection, statistics_projection, choice, unfitted, coordinates)
        for choice in choices
    ]
    return [(reduction, reduction.inputs(data, components, statistics, fit)) for reduction in offered]


def _choices(values: int, has_statistics: bool, simulations: int, parameters: int, several: bool) -> list[Choice]:
    """List the choices of inputs that suit data of this size, simplest first."""
    learnable = values <= max(2 * parameters, simulations / MIN_SIMULATIONS_PER_VALUE)
    plain = Choice(values=True) if learnable and values <= MAX_UNPROJECTED else Choice(components=True)
    full = plain._replace(statistics=has_statistics)
    if not several:
        return [full]
    choices = [plain, full]
    if learnable and values <= MAX_VALUES_TRIED_WHOLE:
        choices.append(Choice(values=True, statistics=has_statistics))
    if parameters <= MAX_FITTED_PARAMETERS:
        choices += [Choice(best_fit=True), full._replace(best_fit=True)]
    return list(dict.fromkeys(choices))
