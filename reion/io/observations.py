"""What all readers of observations share: the user's options, and the checks on a stack of observations."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from hpc.row_status import DONE
from hpc.store import BLOCK_BYTES
from reion.io.dataset import Dataset

NETCDF_FILL = np.float32(9.969209968386869e36)  # what netCDF stores for a masked value, unless told otherwise


class ReadOptions(NamedTuple):
    """What the user says about observations whose files leave it out, or say it in a way that is not understood."""

    redshifts: tuple[float, ...] = ()  # of quasars
    resolution: float | None = None
    normalised: bool = False
    mapped: Mapping[str, str] = {}  # from a name or a unit in the file to the one that it stands for
    dropped: tuple[str, ...] = ()  # names and units in the file that are to be left out
    noise_free: bool = False  # they are clean simulations, to which noise will be added

    def require_no_spectrum_options(self, kind: str) -> None:
        """Refuse the options that describe spectra, for a simulator of another `kind`."""
        if self.redshifts or self.resolution is not None or self.normalised:
            raise BadInput(f"--redshift, --resolution and --normalised describe spectra, not a {kind} observation")


class Observations(NamedTuple):
    """A named stack of observations. It is opened only when it is needed, as there may be thousands of files."""

    label: str
    open: Callable[[], Any]


def as_stack(x: Any, shape: tuple[int, ...], origin: str) -> Any:
    """Return `x` with a leading axis of observations, each of the given shape. A stack in a file stays on disk."""
    if x.shape == shape or (shape == (1,) and len(x.shape) <= 1):
        x = np.reshape(x[()], (-1, *shape))
    if x.shape[1:] != shape or not len(x):
        raise wrong_shape(origin, x.shape, shape)
    return x


def wrong_shape(origin: str, given: tuple[int, ...], shape: tuple[int, ...]) -> BadInput:
    """Build the error for an observation whose shape is not the model's."""
    return BadInput(
        f"{origin} has shape {given}, but the model was trained on {shape}; "
        "give one observation of that shape, or a stack of them along the first axis"
    )


def require_finite(stack: Any, origin: str) -> None:
    """Refuse a stack with a NaN, an infinity or a masked value. It is read in blocks, so it need not fit in memory."""
    step = max(1, BLOCK_BYTES // np.asarray(stack[0]).nbytes)
    for start in range(0, len(stack), step):
        values = stack[start : start + step]
        bad = np.argwhere(~np.isfinite(values) | (values == NETCDF_FILL))
        if len(bad):
            first, *index = bad[0].tolist()
            raise BadInput(
                f"{origin}: observation {start + first} is NaN or infinite at index {tuple(index)}, or is masked there"
            )


def require_finished(dataset: Dataset) -> None:
    """Refuse one of reion's own sets if any of its simulations is pending or has failed."""
    status = dataset.variables.get("status")
    if "format_version" in dataset.attributes and status and (status.values[:] != DONE).any():
        raise BadInput(f"{dataset.source_name} has pending or failed rows; save its rows with status 1 to another file")
