"""A compressor applied to stored simulations or to observations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpc.devices import CPU, batch_that_fits
from hpc.store import Column, Rows
from hpc.streams import Key
from reion.inference.compressors.base import Compressor
from reion.inference.prior import Prior
from reion.simulators.observing import ObservationModel

VALUES_AT_ONCE = {"cpu": 2**21, "cuda": 2**27}  # a CPU is fastest on what its cache holds
BYTES_PER_VALUE = 100  # of x, with the networks' activations


class Compression:
    """From arrays (B, *shape) to their `summaries`, for the estimator, and `statistics`, for the data check.

    `keys` name a random stream for each array, from which the observation model draws its noise and errors.
    A network that estimates the parameters does so in `prior.flattened()`.
    """

    def __init__(
        self,
        observing: ObservationModel,
        compressor: Compressor,
        shape: tuple[int, ...],
        prior: Prior,
        device: torch.device = CPU,
    ) -> None:
        self.compressor, self.shape, self.device = compressor, shape, device
        self.network: Any = compressor.network(shape, prior.flattened()).to(device).eval()
        self.observing = observing.to(device)
        self.check = observing.data_check(shape, {})
        self.dtype = "float32" if compressor.trains else "float64"
        values = math.prod(shape)
        self.rows_at_once = max(1, VALUES_AT_ONCE[device.type] // values)
        if device.type == "cuda":
            self.rows_at_once = batch_that_fits(self.rows_at_once, BYTES_PER_VALUE * values, device)

    @property
    def columns(self) -> dict[str, Column]:
        return columns_of(self, self.shape)

    def observed(self, x: Tensor, keys: list[Key] | None = None, fresh_noise: bool = False) -> Tensor:
        """What the compressor sees of simulations: with the errors and the noise of their `keys`, or with new ones."""
        return self.observing.simulated(x.to(self.device).to(getattr(torch, self.dtype)), keys, fresh_noise)

    def __call__(self, x: np.ndarray, keys: list[Key] | None = None) -> Rows:
        """Compress observations, which get no errors. With `keys`, they get the instrument's noise."""
        return self._in_batches(lambda part, keys: self._summarise(self.observing.measured(part, keys)), x, keys)

    def of_simulations(self, x: np.ndarray, keys: list[Key]) -> Rows:
        """Compress simulations, which get the errors and the noise of their keys."""
        return self._in_batches(lambda part, keys: self._summarise(self.observed(part, keys)), x, keys)

    def network_inputs(self, x: np.ndarray, keys: list[Key] | None = None) -> Rows:
        """The fixed statistics that a network reads of simulations, under the name that the cache files use."""
        return self._in_batches(
            lambda part, keys: {"front": self.network.network_inputs(self.observed(part, keys))}, x, keys
        )

    def training_inputs(self, x: np.ndarray, keys: list[Key] | None = None) -> Rows:
        """As `network_inputs`, but (B, draws, ...) if there are several draws of the noise or the errors."""
        if not self.observing.draws:
            return self.network_inputs(x, keys)

        def derive(part: Tensor, keys: Any) -> dict[str, Tensor]:
            draws = (self.observing.for_training(part, keys, draw) for draw in range(self.observing.draws))
            return {"front": torch.stack([self.network.network_inputs(draw) for draw in draws], 1)}

        return self._in_batches(derive, x, keys or [(0,)] * len(x))

    def of_inputs(self, inputs: np.ndarray) -> Rows:
        """Compress from the network's inputs, for a compressor whose data check reads those too."""
        return self._in_batches(lambda part, _: self._summarise_inputs(part), inputs, None)

    def _summarise_inputs(self, inputs: Tensor) -> dict[str, Tensor]:
        return {"summaries": self.network.estimate(inputs), "statistics": self.network.check_statistics(inputs)}

    def _summarise(self, observed: Tensor) -> dict[str, Tensor]:
        if self.compressor.data_check:
            return self._summarise_inputs(self.network.network_inputs(observed))
        # TensorFloat-32 would leave the summaries three digits.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            summaries, statistics = self.compressor.summarise(self.network, observed, self.check)
        return {"summaries": summaries, "statistics": statistics}

    @torch.inference_mode()
    def _in_batches(
        self, derive: Callable[[Tensor, list[Key] | None], dict[str, Tensor]], x: np.ndarray, keys: list[Key] | None
    ) -> Rows:
        parts = (np.s_[start : start + self.rows_at_once] for start in range(0, len(x), self.rows_at_once))
        batches = [
            derive(torch.from_numpy(np.array(x[part], self.dtype)).to(self.device), keys and keys[part])
            for part in parts
        ]
        return {name: torch.cat([batch[name] for batch in batches]).cpu().numpy() for name in batches[0]}


def columns_of(derive: Callable[[np.ndarray, list[Key]], Rows], shape: tuple[int, ...]) -> dict[str, Column]:
    blank = derive(np.zeros((1, *shape), np.float32), [])
    return {name: Column(values.shape[1:], values.dtype.name) for name, values in blank.items()}
