"""The base classes of all compressors, from which a plug-in derives too.

A compressor turns an observation of any shape into the few summaries that an estimator is fitted to. Derive from
`Compressor` for fixed summary statistics, and from `Trained` for a network that learns to estimate the parameters.
"""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from hpc.errors import BadInput
from hpc.settings import Added, Settings
from hpc.training import Recipe
from reion.inference.calibration.reasons import DataCheck
from reion.inference.prior import Prior

MAX_SUMMARIES = 2048

Width = Annotated[int, Field(ge=1, le=4096)]


class Compressor(Settings):
    """The settings of one way to compress observations. Each field is a setting in the [compressor] table.

    Attributes:
        kind: the name by which the config chooses this compressor.
        keep_slice_means: whether the data are passed on without the simulator's removal of each slice's mean.
        trains: whether the network has weights to be trained. A fixed statistic sets it to False.
        description: what the report calls a compressor that trains.
        statistics_settings: if the network starts with fixed statistics, the settings that decide them. The
            statistics are then computed once and stored.
        data_check: the class of the check of the data, if that reads those same statistics.

    This one summarises any array by its mean and standard deviation:

    >>> class MeanAndSpread(nn.Module):
    ...     def forward(self, x):
    ...         return torch.stack([x.flatten(1).mean(1), x.flatten(1).std(1)], 1)
    >>> class Moments(Compressor):
    ...     trains = False
    ...
    ...     def network(self, shape, prior):
    ...         return MeanAndSpread()
    >>> Moments(kind="moments").network((4, 4), Prior({"a": [0, 1]}))(torch.ones(3, 4, 4)).shape
    torch.Size([3, 2])
    """

    kind: str
    keep_slice_means: bool = False

    trains: ClassVar[bool] = True
    description: ClassVar[str] = "a network"
    statistics_settings: ClassVar[tuple[str, ...]] = ()
    data_check: ClassVar[type[DataCheck] | None] = None

    @abstractmethod
    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        """Build an untrained module that maps observations (B, *shape) to summaries (B, k).

        Raise `BadInput` for a shape that it cannot take.
        """

    def values_to_reduce(self, shape: tuple[int, ...]) -> int:
        """Say how many of the summaries are raw values that the estimator has to reduce; 0 if they are ready for it."""
        return 0

    def summarise(self, network: Any, observed: Tensor, check: DataCheck) -> tuple[Tensor, Tensor]:
        """Return the summaries (B, k) of observations, and their statistics (B, m) for the check of the data."""
        return network(observed), check.statistics(observed)


class NoCompressor(Compressor):
    """Passes on the observation's values as they are, flattened."""

    trains = False

    def network(self, shape: tuple[int, ...], prior: Prior) -> nn.Module:
        count = torch.Size(shape).numel()
        if count > MAX_SUMMARIES:
            raise BadInput(
                f'compressor.kind = "none" would pass on {count} values a row (shape {shape}); '
                f'an estimator takes at most {MAX_SUMMARIES}. Use "auto", which compresses them'
            )
        return nn.Flatten()


class Regressor(nn.Module):
    """A network whose summaries are point estimates of θ, trained on their weighted absolute error.

    Only `head` has to be written. An observation passes through `network_inputs`, `features` and `head`, and the result
    is scaled to the prior's range. θ is float64, and so are the estimates where a parameter is large beside its range.

    Args:
        prior: a uniform prior, in which a parameter with any other prior is replaced by its quantile.
        loss_weights: the weight of each parameter's absolute error in the loss.

    >>> class Linear(Regressor):
    ...     def __init__(self, values, prior):
    ...         super().__init__(prior, loss_weights=(1 / prior.width).tolist())
    ...         self.layer = nn.Linear(values, len(prior))
    ...
    ...     def head(self, features):
    ...         return self.layer(features.flatten(1))
    >>> Linear(16, Prior({"a": [0, 1], "b": [10, 20]}))(torch.ones(3, 4, 4)).shape
    torch.Size([3, 2])
    """

    centre: Tensor
    half_width: Tensor
    loss_weights: Tensor

    def __init__(self, prior: Prior, loss_weights: list[float]) -> None:
        super().__init__()
        self.has_offset = bool(prior.offsets.any())
        for name, values in (
            ("centre", prior.low + prior.width / 2),
            ("half_width", prior.width / 2),
            ("loss_weights", loss_weights),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    def network_inputs(self, x: Tensor) -> Tensor:
        """Compute fixed statistics of observations (B, ...), which are not trained. The default passes them on."""
        return x

    def adapt(self, inputs: Tensor) -> None:
        """Set the scaling of the fixed statistics from examples of `network_inputs`, before training."""

    def features(self, x: Tensor) -> Tensor:
        """Apply the costly layers, such as 3D convolutions, if any. On a GPU they are trained in bfloat16."""
        return x

    def head(self, features: Tensor) -> Tensor:
        """Apply the last layers, always in float32, giving estimates (B, d) with the prior's edges at ±1."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.estimate(self.network_inputs(x))

    def estimate(self, x: Tensor) -> Tensor:
        """Estimate θ (B, d) from the result of `network_inputs`."""
        reduced = x.is_cuda and self.training and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=reduced):
            features = self.features(x)
        estimate = self.centre + self.half_width * self.head(features.to(x.dtype))
        return estimate if self.has_offset else estimate.to(x.dtype)

    def loss(self, x: Tensor, theta: Tensor) -> Tensor:
        """Return the mean weighted absolute error, from the result of `network_inputs` and the true θ (B, d)."""
        return ((self.estimate(x) - theta).abs() * self.loss_weights).sum(1).mean().to(x.dtype)


class Trained(Compressor):
    """A compressor whose `network` is a `Regressor`, which is trained on the simulations of `sets.compressor`.

    Example::

        class LinearCompressor(Trained):
            training: Recipe = Recipe(epochs=20)

            def network(self, shape, prior):
                return Linear(math.prod(shape), prior)  # the example of `Regressor`

    Attributes:
        training: the optimiser's settings and the rule for stopping. A subclass gives its default.
        backend: the library through which several ranks share their gradients.
        initial_weights: a run directory, a model file or a shipped model, whose network training starts from.
    """

    training: Recipe
    backend: Literal["auto", "horovod", "torch"] = "auto"
    initial_weights: Annotated[str | None, Added(edition=3, before=None), Field(min_length=1)] = None

    def require_cube(self, shape: tuple[int, ...], least: int = 1) -> None:
        """Raise `BadInput` unless observations are 3D, with at least `least` cells along each axis."""
        if len(shape) != 3:
            raise BadInput(f'compressor.kind = "{self.kind}" takes 3D data, but x has shape {shape}; use "auto"')
        if min(shape) < least:
            raise BadInput(f'compressor.kind = "{self.kind}" needs {least} cells per side, but x has shape {shape}')
