"""What all members of an estimator share: the split of the simulations, the inputs, and any first stage."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from hpc.devices import CPU
from hpc.streams import stream, torch_seed
from hpc.training import Data, History, Recipe, Trainer, split_by_group
from reion.inference.estimators.base import Estimator, Member, Neural
from reion.inference.estimators.coordinates import Coordinates
from reion.inference.estimators.reduction.inputs import Inputs, Reduction, reductions
from reion.inference.estimators.scaler import Scaler, require_variation
from reion.inference.prior import Prior

MIN_GAIN = 0.02  # in nats, beyond its standard error, for less simple inputs to be preferred
MIN_SCORE = -20.0  # keeps one stray simulation from deciding
# With few simulations, a first stage stays near its first guess.
WEIGHT_DECAY_TIMES_SIMULATIONS, MAX_WEIGHT_DECAY = 500.0, 3.0


@dataclass(frozen=True)
class Preparation:
    """The simulations as the members are trained on them. `prepare` makes it."""

    estimator: Estimator
    seed: int
    device: torch.device
    coordinates: Coordinates
    unit: np.ndarray  # (N, d): the parameters in those coordinates
    training: np.ndarray  # the indices of the training simulations
    validation: np.ndarray
    reduction: Reduction | None
    scaler: Scaler
    x: np.ndarray  # (N, g + k): the first guess, if there is one, and the scaled features
    first_stage: nn.Module | None = None
    histories: tuple[History, ...] = ()  # the losses of every first stage that was tried

    def new_member(self, index: int) -> Member:
        """Build an unfitted member, with the trained first stage if there is one yet."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(torch_seed(self.seed, "member", index))
            member = self.estimator.member(index, self.unit.shape[1], self.scaler.matrix.shape[1]).to(self.device)
        member.adapt(self.unit[self.training], self.x[self.training])
        if self.first_stage is not None:
            member.first_stage = self.first_stage
        return member

    def data(self) -> Data:
        """Put the simulations on the device, to be loaded in batches (unit, x)."""
        columns = [torch.tensor(values, dtype=torch.float32, device=self.device) for values in (self.unit, self.x)]

        def load(indices: np.ndarray) -> tuple[Tensor, ...]:
            return tuple(column.index_select(0, torch.as_tensor(indices, device=self.device)) for column in columns)

        return Data(load, self.training, self.validation)


def prepare(
    estimator: Estimator,
    seed: int,
    unit: np.ndarray,
    summaries: np.ndarray,
    groups: np.ndarray,
    device: torch.device = CPU,
    values_to_reduce: int = 0,
    prior: Prior | None = None,
) -> Preparation:
    """Split the simulations, reduce and scale their summaries, and train the first stage if there is one.

    Args:
        estimator: the settings of the estimator whose members are to be fitted.
        seed: decides the split and the networks' first weights.
        unit: (N, d) the simulations' parameters, as points of the prior's unit cube.
        summaries: (N, p) their summaries.
        groups: (N,) their realisations. Simulations that share one stay on the same side of the split.
        device: where the networks are trained.
        values_to_reduce: how many of the summaries are raw values, as the compressor's method of that name says.
        prior: the prior whose quantiles `unit` holds. With it, posteriors are more accurate in a normal prior's tails.
    """
    training = validation = np.arange(len(unit))
    if isinstance(estimator, Neural):
        training, validation = split_by_group(groups, estimator.training.validation_fraction, (seed, "estimator"))
    require_variation(summaries[training])
    recipe = estimator.first_stage_recipe
    coordinates = Coordinates.of(prior) if prior and estimator.linear_in_normal_parameters else Coordinates()
    if not coordinates.are_quantiles and not values_to_reduce and summaries.shape == unit.shape:
        coordinates = coordinates.suited_to(unit[training], summaries[training])
    unit = coordinates.from_unit(unit)

    def candidate(reduction: Reduction | None, inputs: Inputs) -> Preparation:
        scaler = Scaler.fit(inputs.features[training], estimator.whiten)
        x = np.hstack([inputs.guess, estimator.training_summaries(scaler(inputs.features), stream(seed, "summaries"))])
        return Preparation(estimator, seed, device, coordinates, unit, training, validation, reduction, scaler, x)

    if values_to_reduce and isinstance(estimator, Neural):
        offered = reductions(
            unit, summaries, values_to_reduce, training, groups, coordinates, several=recipe is not None
        )
        candidates = [candidate(*pair) for pair in offered]
    else:
        if values_to_reduce:
            # Such an estimator describes the values themselves, and the scaler leaves out constant columns.
            summaries = summaries * (np.arange(summaries.shape[1]) < values_to_reduce)
        candidates = [candidate(None, Inputs(summaries[:, :0], summaries))]
    return _with_best_first_stage(candidates, recipe) if recipe else candidates[0]


def _with_best_first_stage(candidates: list[Preparation], recipe: Recipe) -> Preparation:
    """Train each candidate's first stage, and keep the simplest that no other clearly beats in validation."""
    decay = min(MAX_WEIGHT_DECAY, WEIGHT_DECAY_TIMES_SIMULATIONS / len(candidates[0].training))
    recipe, histories = recipe.model_copy(update={"weight_decay": decay}), []
    best, best_scores = candidates[0], None
    for candidate in candidates:
        stage, data = candidate.new_member(0).first_stage, candidate.data()
        assert stage is not None
        histories.append(Trainer(stage, data, recipe, (candidate.seed, "first stage")).run())
        scores = stage.requires_grad_(False)(*data.load(data.validation_rows))[0].clamp(min=MIN_SCORE).cpu().numpy()
        if best_scores is None or _is_clear_gain(scores - best_scores):
            best, best_scores = replace(candidate, first_stage=stage), scores
    return replace(best, histories=tuple(histories))


def _is_clear_gain(gains: np.ndarray) -> bool:
    """Whether the mean gain in log density, over the validation simulations, is beyond chance and worth having."""
    return bool(gains.mean() > MIN_GAIN + gains.std() / len(gains) ** 0.5)
