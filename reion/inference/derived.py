"""The posterior of derived quantities: the named extras that a simulator returns beside its data.

A derived quantity q may be a function of the parameters θ, or depend on the simulator's random state, of which the data
x can tell more than θ does. Both are covered by learning p(q | θ, x), for then

    p(θ, q | x) = p(θ | x) p(q | θ, x)

holds with any estimator of p(θ | x). Each value of q becomes a normal score, a series in θ gives a first guess of that
score, and a small flow describes what the guess leaves over.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import stats
from scipy.special import ndtri
from torch import Tensor

from hpc.errors import BadInput
from hpc.streams import stream, torch_seed
from hpc.training import Data, Recipe, Trainer, split_by_group
from hpc.weights import flatten_state, under_prefix
from reion.inference.calibration.checks import INTERVALS, TOLERATED_MISS
from reion.inference.calibration.ranks import diagnose_ranks
from reion.inference.estimators.coordinates import Coordinates
from reion.inference.estimators.reduction.inputs import Reduction, reductions
from reion.inference.estimators.scaler import Scaler
from reion.inference.normal_scores import NormalScores, Trend
from reion.inference.prior import Prior
from reion.inference.residual_flow import ResidualFlow

MAX_DERIVED_VALUES = 64
RECIPE = Recipe(learning_rate=0.006, batch_size="auto", epochs=40, patience=40, schedule="cosine", clip_norm=2.0)
WEIGHT_DECAY_TIMES_SIMULATIONS, MAX_WEIGHT_DECAY = 500.0, 3.0  # with few simulations, stay near the regression
RESOLUTION = 1e-4  # of a normal score; without this much noise, an exact fit would have an infinite density
MAX_LATENT_DIRECTIONS = 8
MAX_FEATURE = 10.0  # in standard deviations
NOISE_EDGE = 1e-12
POINTS_AT_ONCE = 2**12
DRAWS_FOR_CALIBRATION = 200
WIDENINGS = np.geomspace(0.02, 30, 50)  # each is tried in turn, as a fraction of the posterior's width

Quantities = dict[str, np.ndarray]


class _ScoreParts(NamedTuple):
    """Drawn normal scores (..., m), before any widening: `median` + `deviation`, made from the noise `gaussian`."""

    median: np.ndarray
    deviation: np.ndarray
    gaussian: np.ndarray

    def widened(self, stretch: np.ndarray | float, blur: np.ndarray | float) -> np.ndarray:
        return self.median + stretch * self.deviation + blur * self.gaussian


@dataclass(frozen=True)
class DerivedPosterior:
    """The learned p(q | θ, x) of named quantities. Parameters are points `unit` of the prior's unit cube."""

    shapes: dict[str, tuple[int, ...]]
    coordinates: Coordinates
    normal: NormalScores
    trend: Trend
    reduction: Reduction
    scaler: Scaler
    flow: ResidualFlow
    stretch: np.ndarray  # (m,): calibration multiplies the scatter at fixed θ by this,
    blur: np.ndarray  # (m,): and adds this much, which also widens a value that θ alone decides

    @property
    def dimensions(self) -> int:
        """The number of values in all quantities together."""
        return len(self.stretch)

    @classmethod
    def fit(
        cls,
        unit: np.ndarray,
        summaries: np.ndarray,
        quantities: Quantities,
        groups: np.ndarray,
        seed: int,
        values_to_reduce: int = 0,
        prior: Prior | None = None,
    ) -> Self:
        """Learn from N simulations, on the CPU.

        Args:
            unit: (N, d) their parameters.
            summaries: (N, k) their compressed data.
            quantities: an array (N, ...) for each name.
            groups: (N,) the realisation of each simulation; none is shared between training and validation.
            seed: the key of all random choices.
            values_to_reduce: how many of the summaries are raw values, as the compressor says.
            prior: if it is given, quantities are learned more precisely in the tails of a normal prior.
        """
        shapes = {name: np.shape(array)[1:] for name, array in quantities.items()}
        _require_learnable(quantities, shapes, len(unit))
        coordinates = Coordinates.of(prior) if prior else Coordinates()
        points = coordinates.from_unit(unit.astype(float))
        summaries, values = summaries.astype(float), _side_by_side(quantities, shapes)
        key, rng = (seed, "derived"), stream(seed, "derived")
        training, validation = split_by_group(groups, RECIPE.validation_fraction, key)

        normal = NormalScores.fit(values)
        scores = normal.from_values(values)
        trend, guess = Trend.fit(points, values, scores, normal, coordinates.are_quantiles)
        guess += RESOLUTION * rng.standard_normal(guess.shape)
        residuals, (low, high) = scores - guess, normal.intervals(values)

        # The reduction keeps what its first argument moves, and the data may see q where θ does not.
        causes = np.column_stack([points, _latent_quantiles(residuals)])
        raw_values = values_to_reduce or summaries.shape[1]
        [(reduction, inputs)] = reductions(causes, summaries, raw_values, training, groups, coordinates, several=False)
        scaler = Scaler.fit(inputs.features[training], whiten=True)
        context = _context(points, guess, scaler(inputs.features))

        flow = _new_flow(values.shape[1], context.shape[1], seed)
        flow.start_from_regression(residuals[training], context[training])
        columns = [torch.tensor(array, dtype=torch.float32) for array in (low - guess, high - guess, context)]
        data = Data(lambda chosen: tuple(column[chosen] for column in columns), training, validation)
        decay = min(MAX_WEIGHT_DECAY, WEIGHT_DECAY_TIMES_SIMULATIONS / len(training))
        Trainer(flow, data, RECIPE.model_copy(update={"weight_decay": decay}), key).run()
        flow.fit_correlation(data.load(training[: 4 * POINTS_AT_ONCE]), rng)
        stretch, blur = np.ones(values.shape[1]), np.zeros(values.shape[1])
        return cls(shapes, coordinates, normal, trend, reduction, scaler, flow, stretch, blur)

    def at(self, unit: np.ndarray, summaries: np.ndarray, noise: np.ndarray) -> Quantities:
        """The quantities (M, ...) at points (M, d), for one observation's summaries (k,).

        They are a function of `noise` (M, dimensions), and draws of p(q | θ, x) if that is uniform on (0, 1).
        """
        parts = self._score_parts(unit[None], summaries[None], noise[None])
        return self._named(self.normal.to_values(parts.widened(self.stretch, self.blur)[0]))

    def draw(self, unit: np.ndarray, summaries: np.ndarray, rng: np.random.Generator) -> Quantities:
        """One draw of the quantities (B, n, ...) for each posterior draw (B, n, d) of B observations (B, k)."""
        values = np.empty((*unit.shape[:2], self.dimensions))
        batch = max(1, POINTS_AT_ONCE // unit.shape[1])
        for start in range(0, len(unit), batch):
            some = slice(start, start + batch)
            parts = self._score_parts(unit[some], summaries[some], rng.random(values[some].shape))
            values[some] = self.normal.to_values(parts.widened(self.stretch, self.blur))
        return self._named(values)

    def calibrated(self, unit: np.ndarray, summaries: np.ndarray, truths: Quantities, rng: np.random.Generator) -> Self:
        """This posterior, with each value that covers too little widened until it covers.

        Args:
            unit: (B, n, d) posterior draws for the simulations of the calibration set.
            summaries: (B, k) their compressed data.
            truths: their true quantities, (B, ...) for each name.
            rng: the source of the draws, and of the order of ties.
        """
        unit, truth = unit[:, :DRAWS_FOR_CALIBRATION], _side_by_side(truths, self.shapes)
        parts = self._score_parts(unit, summaries, rng.random((*unit.shape[:2], self.dimensions)))
        width_from_parameters = np.median(parts.median.std(1), 0)
        widening, tie_seed = np.zeros(self.dimensions), int(rng.integers(2**63))

        def diagnosis(columns: np.ndarray, extra: float) -> dict[str, Any]:
            own = _ScoreParts(*(part[..., columns] for part in parts))
            normal = NormalScores(self.normal.knots, self.normal.quantiles[columns], self.normal.discrete[columns])
            values = normal.to_values(own.widened(1 + extra, extra * width_from_parameters[columns]))
            return diagnose_ranks(values, truth[:, columns], stream(tie_seed))

        def least_widening(column: np.ndarray) -> float:
            shortfalls = []
            for extra in WIDENINGS:
                shortfalls.append(diagnosis(column, extra)["shortfall"])
                if shortfalls[-1] <= TOLERATED_MISS / 2:
                    return extra
            # No widening reaches a truth that lies beyond all training simulations.
            return WIDENINGS[np.argmax(np.array(shortfalls) <= min(shortfalls) + TOLERATED_MISS / 2)]

        for columns in self._named(np.arange(self.dimensions)).values():
            if diagnosis(columns.ravel(), 0)["undercovers"]:
                for column in columns.reshape(-1, 1):
                    if diagnosis(column, 0)["undercovers"]:
                        widening[column] = least_widening(column)
        return replace(self, stretch=1 + widening, blur=widening * width_from_parameters)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the JSON values from which `from_state` restores this posterior."""
        parts = {
            "coordinates": self.coordinates._asdict(),
            "normal": self.normal._asdict(),
            "trend": self.trend._asdict(),
            "reduction": self.reduction.arrays(),
            "scaler": self.scaler._asdict(),
            "widening": {"stretch": self.stretch, "blur": self.blur},
        }
        tensors = flatten_state({"flow": self.flow.state_dict()})
        for prefix, arrays in parts.items():
            tensors |= flatten_state({prefix: {name: torch.tensor(array.copy()) for name, array in arrays.items()}})
        # A list keeps the order of the quantities even where JSON keys are sorted.
        return tensors, {"quantities": [{"name": name, "shape": list(shape)} for name, shape in self.shapes.items()]}

    @classmethod
    def from_state(cls, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        """Restore a posterior from what `state` gave."""

        def arrays(prefix: str) -> dict[str, np.ndarray]:
            return {name: tensor.numpy() for name, tensor in under_prefix(prefix, tensors).items()}

        coordinates = Coordinates(**arrays("coordinates"))
        values, context = tensors["flow.skip.weight"].shape
        flow = _new_flow(values, context, seed=0)
        flow.load_state_dict(under_prefix("flow", tensors))
        return cls(
            shapes={quantity["name"]: tuple(quantity["shape"]) for quantity in settings["quantities"]},
            coordinates=coordinates,
            normal=NormalScores(**arrays("normal")),
            trend=Trend(**arrays("trend")),
            reduction=Reduction.from_arrays(arrays("reduction"), coordinates),
            scaler=Scaler(**arrays("scaler")),
            flow=flow,
            **arrays("widening"),
        )

    def _score_parts(self, unit: np.ndarray, summaries: np.ndarray, noise: np.ndarray) -> _ScoreParts:
        """The scores (B, n, m) at points (B, n, d), for summaries (B, k) and uniform noise (B, n, m)."""
        features = self.scaler(self.reduction(summaries.astype(float)).features)
        points = self.coordinates.from_unit(unit.reshape(-1, unit.shape[2]).astype(float))
        observation = np.arange(len(unit)).repeat(unit.shape[1])
        gaussian = self.flow.correlate(ndtri(noise.reshape(-1, self.dimensions).clip(NOISE_EDGE, 1 - NOISE_EDGE)))
        median, deviation = np.empty_like(gaussian), np.empty_like(gaussian)
        for start in range(0, len(points), POINTS_AT_ONCE):
            some = slice(start, start + POINTS_AT_ONCE)
            guess = self.trend(points[some], self.normal)
            context = _context(points[some], guess, features[observation[some]])
            residual, deviation[some] = self.flow.from_gaussian(gaussian[some], context)
            median[some] = guess + residual
        return _ScoreParts(*(part.reshape(noise.shape) for part in (median, deviation, gaussian)))

    def _named(self, values: np.ndarray) -> Quantities:
        """Split values (..., m) into the quantities."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        pieces = zip(self.shapes.items(), np.split(values, ends[:-1], -1))
        return {name: piece.reshape(values.shape[:-1] + shape) for (name, shape), piece in pieces}


def _side_by_side(quantities: Quantities, shapes: dict[str, tuple[int, ...]]) -> np.ndarray:
    arrays = [np.asarray(quantities[name], float) for name in shapes]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)


def _require_learnable(quantities: Quantities, shapes: dict[str, tuple[int, ...]], simulations: int) -> None:
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    if sum(sizes.values()) > MAX_DERIVED_VALUES:
        listed = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise BadInput(f"the derived quantities may have at most {MAX_DERIVED_VALUES} values in all, but {listed}")
    if not sizes or not all(sizes.values()):
        raise BadInput(f"every derived quantity needs at least one value, but their shapes are {shapes}")
    for name, array in quantities.items():
        if np.shape(array)[:1] != (simulations,) or np.asarray(array).dtype.kind not in "biuf":
            raise BadInput(f"the derived quantity {name} must hold real numbers for each of {simulations} simulations")
        bad = np.flatnonzero(~np.isfinite(array).reshape(simulations, -1).all(1))
        if len(bad):
            raise BadInput(f"the derived quantity {name} is not finite in {len(bad)} simulations, first in {bad[0]}")


def _new_flow(values: int, context: int, seed: int) -> ResidualFlow:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch_seed(seed, "derived"))
        return ResidualFlow(values, context)


def _context(unit: np.ndarray, guess: np.ndarray, features: np.ndarray) -> np.ndarray:
    """What the flow is conditioned on, with every column of order one."""
    return np.column_stack([(unit - 0.5) * 12**0.5, guess, features.clip(-MAX_FEATURE, MAX_FEATURE)])


def _latent_quantiles(residuals: np.ndarray) -> np.ndarray:
    """The main directions in which the scores vary at fixed θ, as coordinates (N, ≤ 8) that are uniform on (0, 1)."""
    directions = np.linalg.svd(residuals - residuals.mean(0), full_matrices=False)[0][:, :MAX_LATENT_DIRECTIONS]
    return (stats.rankdata(directions, axis=0) - 0.5) / len(residuals)


def diagnose_derived(draws: Quantities, truths: Quantities, rng: np.random.Generator) -> dict[str, dict[str, Any]]:
    """Check the posteriors of derived quantities by the same rules as those of the parameters.

    Args:
        draws: for each name, n posterior draws (B, n, ...) for each of B simulations.
        truths: for each name, the true values (B, ...).
        rng: the source of the order of ties.

    Returns:
        For each name, the `coverage` of the central 68% and 95% intervals and their `mean_sigma` (half the width of
        the 68% interval), both averaged over its values, the `p_value` of its ranks' uniformity, and a `verdict`.
    """
    results = {}
    for name, array in draws.items():
        values = np.asarray(array, float).reshape(*array.shape[:2], -1)
        diagnosis = diagnose_ranks(values, np.asarray(truths[name], float).reshape(len(values), -1), rng)
        coverage = diagnosis["intervals"]["coverage"]
        low, high = np.quantile(values, [0.16, 0.84], axis=1)
        results[name] = {
            "coverage": {label: float(np.mean(list(coverage[label].values()))) for label in INTERVALS},
            "p_value": diagnosis["p_value"],
            "mean_sigma": float((high - low).mean() / 2),
            "verdict": diagnosis["verdict"],
        }
    return results
