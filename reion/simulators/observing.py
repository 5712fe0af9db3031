"""The observation model: what stands between a stored simulation and the data that an observer has."""

from typing import Any, Self

import torch
from torch import Tensor

from hpc.settings import Settings
from hpc.store import Rows
from hpc.streams import Key
from reion.inference.calibration.reasons import DataCheck
from reion.io.row_format import DataFormat


class ObservationModel:
    """This one changes nothing, which suits simulations that already have their noise.

    Simulations that are stored clean can be observed in many ways, by a subclass. Its methods take and give batches
    (B, *shape). `keys` name one random stream for each simulation, so that it always gets the same noise.
    """

    instrument: Settings | None = None  # adds noise
    errors: Any = None  # settings of systematic errors that are marginalised, with their number of `draws`

    @property
    def draws(self) -> int:
        """How often each simulation is observed for a compressor whose statistics are cached; 0 if not at random.

        With an instrument, 0 means that nothing is cached, and that noise is drawn anew in every step of a training.
        """
        return self.errors.draws if self.errors and not self.instrument else 0

    def to(self, device: torch.device) -> Self:
        """Get ready to work on a device."""
        return self

    def measured(self, x: Tensor, keys: list[Key] | None = None) -> Tensor:
        """What a compressor sees of real observations. With `keys`, they first get the instrument's noise."""
        return x

    def simulated(self, x: Tensor, keys: list[Key] | None = None, fresh_noise: bool = False) -> Tensor:
        """What it sees of simulations, with the noise and errors of their `keys` or, with `fresh_noise`, new ones."""
        return self.measured(x, keys)

    def for_training(self, x: Tensor, keys: list[Key], draw: int) -> Tensor:
        """As `simulated`, for one of the cached `draws`. The first is used for validation."""
        return self.simulated(x, [(*key, draw) for key in keys])

    def data_check(self, shape: tuple[int, ...], axes: Rows) -> DataCheck:
        """The statistics by which to tell whether an observation looks like the simulations, and what they mean."""
        names = DataFormat.from_axes(shape, axes).names
        return DataCheck(shape, names if len(shape) == 1 else ())

    def assumptions(self) -> list[str]:
        """Sentences for the report, which name the instrument and the errors."""
        return []

    def axes(self) -> Rows:
        """Arrays that join the simulator's axes in a model, so that observations can be checked against them."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """What a model file has to keep, so that it needs none of the libraries that describe the instrument."""
        return {}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Take that from all the tensors of a model file."""


def fresh_keys(count: int) -> list[Key]:
    """Draw keys from torch's generator, whose state a training's checkpoint holds."""
    return [(seed,) for seed in torch.randint(2**62, (count,)).tolist()]
