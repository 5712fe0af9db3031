"""What stands in for a simulator between its runs: a few small networks, fitted to all the simulations so far."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hpc.streams import Key, torch_seed
from hpc.training import Data, Recipe, Trainer

MEMBERS, WIDTH, DEPTH = 4, 48, 3
STEPS, BATCH = 2000, 96
RECIPE = Recipe(learning_rate=0.01, weight_decay=0.05, schedule="cosine", batch_size=BATCH)
MIN_RANGE_FOR_LOGARITHM = 30.0  # the ratio of a positive value's largest to its smallest
MIN_SCALE = 0.02  # of a value's spread over all simulations
MIN_SHARE_AT_A_BOUND = 0.03
QUADRATIC_BELOW = 0.1  # the loss is linear for larger errors, so that far and rough regions do not rule it


class Emulator(nn.Module):
    """Predicts the mean of n simulated values from d parameters, in the prior's unit cube.

    Inputs and outputs are scaled by their spread in the region of interest, and outputs far from it are compressed.
    A value that often sits at its lowest or its highest, as a neutral fraction does at 0, is cut off there.

    >>> unit = np.random.default_rng(0).random((200, 1))
    >>> hinge = Emulator.fit(unit, np.maximum(unit - 0.5, 0), np.arange(200), key=(0,), steps=500)
    >>> np.allclose(hinge.mean(np.array([[0.3], [0.8]])), [[0.0], [0.3]], atol=0.005)
    True
    """

    input_centre: Tensor
    input_scale: Tensor
    is_logarithm: Tensor
    centre: Tensor
    scale: Tensor
    low: Tensor  # as the networks give values; −∞ where there is no bound
    high: Tensor

    def __init__(self, parameters: int, values: int) -> None:
        super().__init__()
        sizes = list(itertools.pairwise([parameters, *[WIDTH] * DEPTH, values]))
        self.weights = nn.ParameterList(torch.randn(MEMBERS, m, n) / (2 * m) ** 0.5 for m, n in sizes)
        self.biases = nn.ParameterList(0.3 * torch.randn(MEMBERS, 1, n) for _, n in sizes)
        for name in ("input_centre", "input_scale"):
            self.register_buffer(name, torch.zeros(parameters, dtype=torch.float64))
        for name in ("centre", "scale", "low", "high"):
            self.register_buffer(name, torch.zeros(values, dtype=torch.float64))
        self.register_buffer("is_logarithm", torch.zeros(values, dtype=torch.bool))

    @classmethod
    def fit(cls, unit: np.ndarray, values: np.ndarray, focus: np.ndarray, key: Key, steps: int = STEPS) -> Emulator:
        """Fit to points (N, d) and their values (N, n). The rows `focus` are those of the region of interest."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(torch_seed(*key))
            emulator = cls(unit.shape[1], values.shape[1])
        columns = emulator._adapt(torch.tensor(unit), torch.tensor(values, dtype=torch.float64), torch.tensor(focus))
        epochs = -(-steps // max(1, len(unit) // BATCH))
        data = Data(lambda rows: tuple(column[rows] for column in columns), np.arange(len(unit)), focus[:BATCH])
        Trainer(emulator, data, RECIPE.model_copy(update={"epochs": epochs, "patience": epochs}), key).run()
        return emulator.requires_grad_(False)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Emulator:
        with torch.random.fork_rng(devices=[]):
            emulator = cls(len(state["input_centre"]), len(state["centre"]))
        emulator.load_state_dict(state)
        return emulator.requires_grad_(False)

    def _adapt(self, unit: Tensor, values: Tensor, focus: Tensor) -> tuple[Tensor, Tensor]:
        """Set the scalings, and return the networks' inputs and targets."""
        self.input_centre, self.input_scale = unit[focus].mean(0), unit[focus].std(0)
        lowest, highest = values.aminmax(dim=0)
        self.is_logarithm = (lowest > 0) & (highest > MIN_RANGE_FOR_LOGARITHM * lowest)
        values = values.log().where(self.is_logarithm, values)
        self.centre = values[focus].median(0).values
        self.scale = torch.maximum(values[focus].std(0), MIN_SCALE * values.std(0)).clamp(min=1e-300)
        targets = ((values - self.centre) / self.scale).asinh().float()
        for name, end, unbounded in (("low", targets.amin(0), -torch.inf), ("high", targets.amax(0), torch.inf)):
            is_bound = (targets == end).sum(0) > max(1, MIN_SHARE_AT_A_BOUND * len(targets))
            setattr(self, name, end.double().where(is_bound, unbounded))
        return self._inputs(unit), targets

    def _inputs(self, unit: Tensor) -> Tensor:
        return ((unit - self.input_centre) / self.input_scale).float()

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.expand(MEMBERS, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases)):
            hidden = torch.baddbmm(bias, functional.silu(hidden) if layer else hidden, weight)
        return hidden

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        error = self(inputs) - targets
        is_past_bound = ((targets == self.low) & (error < 0)) | ((targets == self.high) & (error > 0))
        return functional.smooth_l1_loss(error * ~is_past_bound, torch.zeros_like(error), beta=QUADRATIC_BELOW)

    def _as_values(self, outputs: Tensor) -> np.ndarray:
        values = outputs.clamp(-20, 20).double().clamp_(self.low, self.high).sinh_().mul_(self.scale).add_(self.centre)
        if self.is_logarithm.any():
            values = values.clamp(max=700).exp_().where(self.is_logarithm, values)
        return values.numpy()

    def members(self, unit: np.ndarray) -> np.ndarray:
        """Return each network's values (MEMBERS, M, n) at points (M, d). They differ where simulations are few."""
        return self._as_values(self(self._inputs(torch.tensor(unit))))

    def mean(self, unit: np.ndarray) -> np.ndarray:
        """Return the best estimate (M, n)."""
        return self._as_values(self(self._inputs(torch.tensor(unit))).mean(0))
