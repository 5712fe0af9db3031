"""Calling the user's function, in the process that it is given. Nothing here imports torch or h5py."""

import copy
import os
import pickle
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.child import ChildError, end_with_parent
from hpc.errors import BadInput
from hpc.streams import Key, stream
from reion.io.dataset import Dataset
from reion.io.formats.objects import read_object
from reion.simulators import generators
from reion.simulators.extras import split_extras
from reion.simulators.user_code import Code, NeedsMpi, load_function, module_text

FOLDERS = re.compile(r"""(?<![\w.:/)\]])/(?:[^\s/'"]+/)+""")  # of an absolute path
SECONDS_PER_BATCH = 0.02


class Returned(NamedTuple):
    x: np.ndarray | Dataset
    derived: dict[str, np.ndarray]


Outcome = Returned | str  # what the function returned, or why it failed


class Runner:
    """The loaded function. Each call starts in the same folder, with every generator seeded for its simulation."""

    def __init__(self, code: Code) -> None:
        generators.reseed(generators.global_generators(), ("import",))  # so that all ranks load the same model
        self.code, self.function = code, load_function(code)
        self.folder, self.is_warm = Path.cwd(), False
        self.own = generators.own_generators(self.function, code)
        self.restore_import_state = generators.save_states(self.generators)
        _one_torch_thread()

    @property
    def generators(self) -> list[Any]:
        shared = generators.global_generators()
        return [*shared[:2], *self.own, *shared[2:]]  # torch's come last, as torch may be imported at any time

    def simulate(self, key: Key, theta: list[float]) -> Outcome:
        if not self.is_warm and (outcome := self._warm_up(key, theta)) is not None:
            return outcome
        had_torch = "torch" in sys.modules
        generators.reseed(self.generators, key)
        outcome = self._call(theta, stream(*key))
        if not had_torch and _one_torch_thread():
            return self.simulate(key, theta)  # torch's generator was not there to be seeded
        return outcome

    def simulate_some(self, set_key: Key, rows: list[int], thetas: list[list[float]]) -> list[Outcome]:
        """Run the first of these simulations: at least one, and as many as take no more than a moment."""
        outcomes, deadline = [], time.monotonic() + SECONDS_PER_BATCH
        for row, theta in zip(rows, thetas):
            outcomes.append(self.simulate((*set_key, row), theta))
            if time.monotonic() > deadline:
                break
        return outcomes

    def _warm_up(self, key: Key, theta: list[float]) -> Outcome | None:
        """The first call may set up the model, from the generators as the import has left them.

        So it is not seeded, and its outcome stands only if it has drawn from nothing but `rng`.
        """
        self.restore_import_state()
        before = generators.snapshot(self.generators)
        outcome = self._call(theta, stream(*key))
        self.is_warm, self.own = True, generators.own_generators(self.function, self.code)
        _one_torch_thread()
        return outcome if generators.snapshot(self.generators) == before else None

    def _call(self, theta: list[float], rng: np.random.Generator) -> Outcome:
        self.rng = rng  # for `probe` to see whether it was used
        try:
            x, derived = split_extras(self.function(np.array(theta), rng))
            if type(x) is np.ndarray and x.dtype.kind in "fiub":
                return Returned(x.copy(), derived)  # the function may fill the same array at its next call
            return Returned(copy.deepcopy(_picklable(read_object(x, "x"))), derived)
        except SystemExit as error:
            raise ChildError(describe(error)) from None
        except Exception as error:
            return describe(error)
        finally:
            os.chdir(self.folder)

    def probe(self, key: Key, theta: list[float]) -> tuple[Outcome, str | None]:
        """Return one outcome and, if the function repeats its noise at every call, the cause."""
        self.restore_import_state()
        first_start = generators.snapshot(self.generators)
        with generators.seeding_lines(self.code) as lines:
            first = self.simulate(key, theta)
        first_end = generators.snapshot(self.generators)
        if isinstance(first, str) or generators.snapshot([self.rng.bit_generator]) != _unused(key):
            return first, None
        if not lines and first_end in (first_start, self._seeded(key)):
            return first, None  # it draws nothing
        second_start = self._seeded((*key, "again"))
        with generators.seeding_lines(self.code) as lines:
            second = self.simulate((*key, "again"), theta)
        if isinstance(second, str) or pickle.dumps(first.x) != pickle.dumps(second.x):
            return first, None
        ends = zip(self.generators, first_end, second_start, generators.snapshot(self.generators))
        moved = [(generator, end == earlier) for generator, earlier, start, end in ends if end != start]
        if not all(is_reseeded for _, is_reseeded in moved):
            return first, None  # it draws fresh numbers, and discrete outcomes may agree by chance
        if moved and all(generators.is_unused(generator) for generator, _ in moved):
            return first, next((line for line in lines if re.search(generators.SEEDS_OWN, line)), None)
        return first, lines[0] if lines else "something that it calls" if moved else None

    def _seeded(self, key: Key) -> list[str]:
        generators.reseed(self.generators, key)
        return generators.snapshot(self.generators)

    def loaded(self) -> tuple[dict[str, bytes], str | None]:
        """Return the user's files that have been read, and the text to fingerprint."""
        return self.code.sources, module_text(self.code)


def _unused(key: Key) -> list[str]:
    return generators.snapshot([stream(*key).bit_generator])


def _one_torch_thread() -> bool:
    """Whether torch has been imported. With one thread, its rounding does not depend on how a job was launched."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    return "torch" in sys.modules


def _picklable(data: Dataset) -> Dataset:
    """Objects that are not numbers are refused here, as the parent may not be able to load them."""
    for name in data.variables if not data.labels else ():
        if data.variables[name].values.dtype.kind == "O":
            data.get_real_values(name)
    return data


def describe(error: BaseException) -> str:
    """Describe an error and where it was raised, without the folders that are particular to this machine."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if isinstance(error, BadInput):
        return FOLDERS.sub("", str(error))
    what = (
        f"sys.exit({error.code!r}) was called" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
    )
    return f"{FOLDERS.sub('', what)} ({Path(frame.filename).name}, line {frame.lineno})"


_runners: list[Runner] = []  # in a child, its one runner


def start(code: Code) -> bool:
    """Load the function in this child. False if it needs the MPI job, and ChildError if it does not load."""
    end_with_parent()
    sys.dont_write_bytecode = True  # what the function imports only when it is called leaves no .pyc to go stale
    if not code.folders:
        from threadpoolctl import threadpool_limits

        threadpool_limits(1)  # a forked copy has lost OpenMP's threads, and would wait for them for ever
    try:
        _runners[:] = [Runner(code)]
    except NeedsMpi:
        return False
    except (Exception, SystemExit) as error:
        raise ChildError(describe(error)) from None
    return True


def call(method: str, *arguments: Any) -> Any:
    return getattr(_runners[0], method)(*arguments)
