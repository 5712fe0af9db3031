"""Gaussian random fields on periodic grids."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from hpc.devices import cores_of_rank
from hpc.streams import Key, stream

CELLS_PER_SLAB = {"cpu": 2**17, "cuda": 2**24}


def frequencies(cells: int) -> np.ndarray:
    """The integer frequencies of a transform, in its order."""
    return np.rint(np.fft.fftfreq(cells, 1 / cells)).astype(np.int64)


def on_modes(function: Callable[[np.ndarray], np.ndarray], cells: int, box_mpc: float) -> Tensor:
    """Evaluate a function of |k|, in 1/Mpc, on the (n, n, n/2 + 1) modes of a real field; it is 0 at k = 0."""
    squares = frequencies(cells).astype(np.int32) ** 2
    k = 2 * np.pi / box_mpc * np.sqrt(np.arange(1, 3 * squares.max() + 1))
    table = np.concatenate([[0], function(k)]).astype(np.float32)
    return torch.from_numpy(table[squares[:, None, None] + squares[:, None] + squares[: cells // 2 + 1]])


def slabs(count: int, cells_each: int, device: torch.device) -> list[slice]:
    """Split an axis into pieces that stay in a CPU's cache, or that take about 1 GB of scratch on a GPU."""
    size = max(1, CELLS_PER_SLAB[device.type] // cells_each)
    return [slice(start, start + size) for start in range(0, count, size)]


class WhiteNoise:
    """Standard normal arrays that depend on their key alone, because they are always drawn on the host.

    For a GPU, they can be drawn ahead on the rank's other cores, into memory that it copies from without waiting.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.threads = ThreadPoolExecutor(cores_of_rank()) if device.type == "cuda" else None
        self.ahead: dict[Key, tuple[Tensor, Future]] = {}

    def draw_ahead(self, keys: list[Key]) -> None:
        """Start on these keys, in order, and give up any others."""
        if self.threads is None:
            return
        for key in self.ahead.keys() - set(keys):
            self.ahead.pop(key)[1].cancel()
        for key in keys:
            if key not in self.ahead:
                noise = torch.empty(self.shape, dtype=torch.float32, pin_memory=True)
                self.ahead[key] = noise, self.threads.submit(_fill, noise, key)

    def __call__(self, key: Key) -> Tensor:
        if key in self.ahead:
            noise, drawing = self.ahead.pop(key)
            drawing.result()
        else:
            _fill(noise := torch.empty(self.shape, dtype=torch.float32), key)
        return noise.to(self.device, non_blocking=True)


def _fill(noise: Tensor, key: Key) -> None:
    stream(*key).standard_normal(dtype=np.float32, out=noise.numpy())


class GaussianField:
    """Draws the modes of a real field with a given power spectrum.

    δ(x) = Σ δ_k exp(ikx) with ⟨|δ_k|²⟩ = P(k) / V. The Nyquist planes are empty, because a
    derivative of theirs has no sign.
    """

    def __init__(
        self, power: Callable[[np.ndarray], np.ndarray], cells: int, box_mpc: float, device: torch.device
    ) -> None:
        amplitude = on_modes(lambda k: np.sqrt(power(k) / (2 * box_mpc**3)), cells, box_mpc)
        if cells % 2 == 0:
            for axis in range(3):
                amplitude.select(axis, cells // 2).zero_()
        self.cells, self.amplitude = cells, amplitude.to(device)
        self.noise = WhiteNoise((*amplitude.shape, 2), device)

    def modes(self, key: Key) -> Tensor:
        """The (n, n, n/2 + 1) complex modes of a key, which are the same on every device."""
        modes = torch.view_as_complex(self.noise(key).mul_(self.amplitude[..., None]))
        # The plane k_z = 0 holds both k and −k, which must be conjugates.
        mirrored = modes[..., 0].flip(0, 1).roll((1, 1), (0, 1)).conj()
        modes[..., 0] = (modes[..., 0] + mirrored) * 0.5**0.5
        return modes

    def draw(self, key: Key) -> Tensor:
        """Return the field (n, n, n) of a key in real space."""
        return torch.fft.irfftn(self.modes(key), s=(self.cells,) * 3, norm="forward")
