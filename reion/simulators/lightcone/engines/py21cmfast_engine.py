"""The `21cmfast` engine. A crash or a leak in its C code costs a child process, not the rank."""

import importlib.util
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hpc.child import Child
from hpc.devices import CPU
from hpc.errors import BadInput
from hpc.streams import Key
from reion.simulators.lightcone.engines.initial import fine_field
from reion.simulators.lightcone.engines.py21cmfast_box import simulate_box
from reion.simulators.lightcone.geometry import Geometry


def require_21cmfast() -> None:
    if importlib.util.find_spec("py21cmfast") is None:
        raise BadInput(
            'simulator.engine = "21cmfast", but 21cmFAST is not installed; install it with `make env`, or use "torch"'
        )


class Py21cmfastEngine:
    """Simulates the boxes of lightcones with 21cmFAST itself."""

    device = CPU
    max_parameter_sets = 8  # more would save little time, and its C code needs the memory

    def __init__(self, geometry: Geometry, device: torch.device = CPU) -> None:
        self.geometry, self.field, self.child = geometry, fine_field(geometry, CPU), Child()

    def boxes(self, tvir_and_zeta: np.ndarray, key: Key) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
        """Yield what `TorchEngine.boxes` does, starting from the same initial density."""
        for box, redshifts in enumerate(self.geometry.snapshot_redshifts):
            density = self.field.draw((*key, box)).numpy()
            fields = self.child.call(simulate_box, self.geometry, redshifts, density, tvir_and_zeta)
            for index, (brightness, neutral) in enumerate(torch.from_numpy(fields)):
                yield index, slice(box, box + 1), brightness, neutral
