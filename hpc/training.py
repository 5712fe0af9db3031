"""The one training loop: for one process or a team of ranks, resumable at any step."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hpc.errors import JobError, Stopped
from hpc.normalisation import TeamBatchNorm
from hpc.settings import Added, Settings
from hpc.signals import stop_requested
from hpc.streams import Key, stream, torch_seed
from hpc.team import ALONE, Team
from hpc.weights import flatten_state, is_whole, load_weights, save_weights, under_prefix

SECONDS_BETWEEN_CHECKPOINTS = 10.0
WARM_UP_FRACTION = 0.05

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": functools.partial(torch.optim.AdamW, betas=(0.9, 0.99), fused=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, alpha=0.9, eps=1e-7),  # Keras's constants
}

Batch = tuple[Tensor, ...]


class Recipe(Settings):
    """How a network is trained.

    Attributes:
        optimizer: AdamW, or RMSprop with Keras's constants.
        learning_rate: the highest learning rate of the schedule.
        weight_decay: the optimiser's weight decay.
        batch_size: the size of a whole batch, however many ranks share it. "auto" grows with the training set.
        epochs: the most passes over the training set.
        patience: training stops after this many epochs without a new lowest validation loss.
        schedule: "plateau" multiplies the rate by `plateau_factor` after `plateau_epochs` without progress,
            "cosine" warms up and then falls to 0 at the last epoch, and "constant" does neither.
        average_epochs: if not 0, a moving average of the weights over this many epochs is validated and kept.
        clip_norm: if not 0, the largest norm of a gradient.
        fine_tune_fraction: the share of the epochs, at the end, in which dropout is off and batch normalisation
            keeps its statistics.
        validation_fraction: the share of the groups of examples that is held out for validation.
    """

    optimizer: Literal["adam", "rmsprop"] = "adam"
    learning_rate: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    batch_size: Annotated[int, Field(ge=2)] | Literal["auto"] = 32
    epochs: int = Field(100, ge=1)
    patience: int = Field(20, ge=1)
    schedule: Literal["plateau", "cosine", "constant"] = "plateau"
    plateau_epochs: int = Field(5, ge=1)
    plateau_factor: float = Field(0.1, gt=0, le=1)
    average_epochs: float = Field(0.0, ge=0)
    clip_norm: float = Field(0.0, ge=0)
    fine_tune_fraction: Annotated[float, Added(edition=2, before=0.0), Field(ge=0, lt=1)] = 0.0
    validation_fraction: float = Field(0.1, gt=0, lt=1)

    def rows_per_batch(self, training_rows: int) -> int:
        """Return the batch size. With "auto" it grows with the set, which costs a small network little per step."""
        if self.batch_size == "auto":
            return int(np.clip(min(training_rows / 32, 3 * math.sqrt(training_rows)), 16, 2048))
        return self.batch_size


@dataclass(frozen=True)
class Data:
    """The examples to train on, which are the rows of some table.

    Attributes:
        load: turns the indices of examples into a batch, which is a tuple of tensors.
        training_rows: the indices of the examples that are trained on.
        validation_rows: the indices of those that decide when to stop.
        streamed: whether `load` runs in a thread, one batch ahead of the network, as suits reading from disk.
    """

    load: Callable[[np.ndarray], Batch]
    training_rows: np.ndarray
    validation_rows: np.ndarray
    streamed: bool = False

    def batches(self, row_lists: list[np.ndarray]) -> Iterator[Batch]:
        """Load one batch for each array of indices."""
        if not self.streamed or not row_lists:
            yield from map(self.load, row_lists)
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self.load, row_lists[0])
            for rows in row_lists[1:]:
                batch, ahead = ahead.result(), reader.submit(self.load, rows)
                yield batch
            yield ahead.result()


@dataclass
class History:
    """The mean losses of the finished epochs, and how far the next epoch has come."""

    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    step: int = 0
    loss_sum: float = 0.0

    @property
    def epochs_since_best(self) -> int:
        return len(self.validation) - 1 - int(np.argmin(self.validation)) if self.validation else 0


def split_by_group(groups: np.ndarray, fraction: float, key: Key) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training and the validation examples, so that no group has examples in both."""
    names = np.unique(groups)
    count = int(np.clip(round(fraction * len(names)), 1, len(names) - 1))
    held_out = np.isin(groups, stream(*key, "split").permutation(names)[:count])
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)


def _batches_of(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Split indices into batches of `size`. Those left over are spread among the batches, so that none is tiny."""
    return np.array_split(rows, max(1, len(rows) // size))


class Trainer:
    """Minimises `network.loss(*batch)`, a mean over examples, and keeps the weights that validate best.

    Shuffling and dropout are keyed by (key, epoch, step), so on a CPU a resumed run repeats an unbroken one bit
    for bit. On a GPU it takes the same steps with other rounding, as any two runs there do: cuDNN picks its
    algorithms by timing them, and some add in no fixed order.
    """

    def __init__(
        self,
        network: nn.Module,
        data: Data,
        recipe: Recipe,
        key: Key,
        team: Team = ALONE,
        checkpoint: Path | None = None,
    ) -> None:
        self.network, self.data, self.recipe, self.key, self.team = network, data, recipe, key, team
        self.loss: Callable[..., Tensor] = network.loss  # type: ignore[assignment]
        self.parameters = list(network.parameters())
        self.device = self.parameters[0].device
        self.batch_size = recipe.rows_per_batch(len(data.training_rows))
        self.history = History()
        self.best = self._copy_of_weights()
        self.average = [parameter.detach().clone() for parameter in self.parameters if recipe.average_epochs]
        self.optimizer = OPTIMIZERS[recipe.optimizer](self.parameters, weight_decay=recipe.weight_decay)
        for layer in network.modules():
            if isinstance(layer, TeamBatchNorm):
                layer.team = team
        self.checkpoint, self.saved_at = checkpoint, time.monotonic()
        self._resume()

    def run(self, on_epoch: Callable[[History], None] = lambda history: None) -> History:
        """Train to the end, from the checkpoint if there is one, and leave the best weights in the network."""
        history, recipe = self.history, self.recipe
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            while len(history.training) < recipe.epochs and history.epochs_since_best < recipe.patience:
                started = time.monotonic()
                training_loss = self._train_epoch()
                self._swap_average()
                validation_loss = self._validate()
                if not math.isfinite(validation_loss + training_loss):
                    raise JobError("the loss is no longer finite; try a lower learning_rate")
                history.training.append(training_loss)
                history.validation.append(validation_loss)
                history.seconds.append(time.monotonic() - started)
                history.step, history.loss_sum = 0, 0.0
                if history.epochs_since_best == 0:
                    self.best = self._copy_of_weights()
                self._swap_average()
                on_epoch(history)
        self.network.load_state_dict(self.best)
        self.network.eval()
        return history

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.network.state_dict().items()}

    def _swap_average(self) -> None:
        """Exchange the network's weights with their moving average; a second call undoes it."""
        for parameter, average in zip(self.parameters, self.average):
            parameter.data, average.data = average.data, parameter.data

    def _learning_rate(self, part_of_epoch: float) -> float:
        recipe, losses = self.recipe, self.history.validation
        if recipe.schedule == "cosine":
            done = (len(losses) + part_of_epoch) / recipe.epochs
            return recipe.learning_rate * min(done / WARM_UP_FRACTION, (1 + math.cos(math.pi * done)) / 2)
        rate, best, stalled = recipe.learning_rate, math.inf, 0
        for loss in losses if recipe.schedule == "plateau" else ():
            best, stalled = (loss, 0) if loss < best else (best, stalled + 1)
            if stalled == recipe.plateau_epochs:
                rate, stalled = rate * recipe.plateau_factor, 0
        return rate

    def _train_epoch(self) -> float:
        history, team = self.history, self.team
        epoch = len(history.training)
        order = stream(*self.key, "order", epoch).permutation(self.data.training_rows)
        steps = _batches_of(order, self.batch_size)
        shares = [rows[team.rank :: team.size] for rows in steps]
        first_seed = torch_seed(*self.key, "dropout", epoch, team.rank) // 2
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
        self.network.train()
        if epoch >= (1 - self.recipe.fine_tune_fraction) * self.recipe.epochs:
            for layer in self.network.modules():
                if isinstance(layer, (TeamBatchNorm, nn.Dropout, nn.Dropout3d)):
                    layer.eval()
        for batch in self.data.batches(shares[history.step :]):
            step = history.step
            generator.manual_seed(first_seed + step)
            self.optimizer.param_groups[0]["lr"] = self._learning_rate((step + 0.5) / len(steps))
            self.optimizer.zero_grad()
            loss = self.loss(*batch) * (len(shares[step]) / len(steps[step]))
            loss.backward()
            mean_loss, stopping = self._share_gradients(loss.detach())
            if self.recipe.clip_norm:
                nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm, foreach=True)
            self.optimizer.step()
            if self.average:
                span = min(self.recipe.average_epochs * len(steps), (epoch * len(steps) + step) / 4)
                # This is the update of torch's AveragedModel, whose own bookkeeping makes it 3 times as slow.
                get_ema_multi_avg_fn(span / (1 + span))(self.average, [p.data for p in self.parameters], step)
            history.step, history.loss_sum = step + 1, history.loss_sum + mean_loss
            if stopping or time.monotonic() - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                self._save()
            if stopping:
                stop_requested.set()
                raise Stopped("training stopped on a signal")
        return history.loss_sum / len(steps)

    def _share_gradients(self, loss: Tensor) -> tuple[float, bool]:
        """Sum the gradients over the team, and return the batch's loss and whether any rank was told to stop."""
        if self.team.size == 1:
            return float(loss), stop_requested.is_set()
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        loss_and_stop = torch.stack([loss, loss.new_tensor(stop_requested.is_set())])
        total = self.team.sum(torch.cat([*(gradient.flatten() for gradient in gradients), loss_and_stop]))
        for gradient, summed in zip(gradients, total[:-2].split([g.numel() for g in gradients])):
            gradient.copy_(summed.view(gradient.shape))
        return float(total[-2]), bool(total[-1])

    @torch.no_grad()
    def _validate(self) -> float:
        rows = stream(*self.key, "validation").permutation(self.data.validation_rows)
        own = _batches_of(rows, self.batch_size)[self.team.rank :: self.team.size]
        self.network.eval()
        total = torch.zeros(1, dtype=torch.float64, device=self.device)
        for batch in self.data.batches(own):
            total += self.loss(*batch) * len(batch[0])
        return float(self.team.sum(total)) / len(rows)

    def _save(self) -> None:
        self.saved_at = time.monotonic()
        if self.checkpoint is None or self.team.rank != 0:
            return
        state = {
            "network": self.network.state_dict(),
            "best": self.best,
            "average": dict(enumerate(self.average)),
            "optimizer": self.optimizer.state_dict()["state"],
        }
        newest, older = checkpoint_files(self.checkpoint)
        if newest.exists():
            newest.replace(older)
        save_weights(newest, flatten_state(state), asdict(self.history))

    def _resume(self) -> None:
        path = next(filter(is_whole, checkpoint_files(self.checkpoint)), None) if self.checkpoint else None
        if path is None:
            return
        tensors, history = load_weights(path)
        self.history, self.best = History(**history), under_prefix("best", tensors)
        self.network.load_state_dict(under_prefix("network", tensors))
        for index, average in enumerate(self.average):
            average.copy_(tensors[f"average.{index}"])
        state = {}
        for index, parameter in enumerate(self.parameters):
            saved = under_prefix(f"optimizer.{index}", tensors)
            # The fused optimiser needs its moments in the memory layout of their parameter.
            moments = {k: torch.empty_like(parameter).copy_(v) for k, v in saved.items() if k != "step"}
            state[index] = saved | moments
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


def checkpoint_files(checkpoint: Path) -> tuple[Path, Path]:
    """Return the paths of the newest checkpoint, and of the one before it that stands in if that is damaged."""
    return checkpoint, checkpoint.with_suffix(".older")


def discard_checkpoints(checkpoint: Path) -> None:
    """Delete the checkpoints of a training that has finished."""
    for path in checkpoint_files(checkpoint):
        path.unlink(missing_ok=True)
