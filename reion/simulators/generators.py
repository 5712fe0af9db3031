"""Controlling the random generators that a user's function may draw from instead of its `rng` argument.

They are found and reseeded for each simulation, so that results are reproducible. The module also detects a function
that seeds them itself, which would give every simulation the same noise.
"""

import collections
import functools
import gc
import hashlib
import linecache
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from hpc.streams import Key
from reion.simulators.user_code import Code

MAX_OBJECTS_SEARCHED = 100_000
MAX_ITEMS_SEARCHED = 2000  # of one container, so that a long list of data does not use up the search
TWISTER_WORDS = 624  # the length of a Mersenne Twister's state
# These patterns match source lines that seed a global generator, and lines that make a generator with a fixed seed.
SEEDS_GLOBAL = r"\b(random\.seed|torch\.manual_seed)\((?!\))"
SEEDS_OWN = (
    r"\b(default_rng|RandomState|Random|PCG64\w*|MT19937|Philox|SFC64|SeedSequence|PRNGKey|random\.key|srand\w*"
    r"|(?<!torch\.)manual_seed)\((?!\)|rng\)|None\))|\b(random_state|random_seed|seed|rng)=(\d+|[A-Z_]*SEED)\s*[,)]"
)


def global_generators() -> list[Any]:
    """Return the global generators of numpy, of Python and, if it is imported, of torch on the CPU and each GPU."""
    generators = [np.random.mtrand._rand, random._inst]  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        generators += [torch.default_generator, *torch.cuda.default_generators]
    return generators


def own_generators(function: Any, code: Code) -> list[Any]:
    """Find the generators that the function or the user's modules keep between calls.

    They are found by following references, in an order that is the same in every process.
    """
    kinds: tuple[type, ...] = (np.random.RandomState, np.random.BitGenerator, random.Random)
    if "torch" in sys.modules:
        kinds += (sys.modules["torch"].Generator,)
    namespaces = {name: vars(module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)}
    user_modules = {name for name, namespace in namespaces.items() if code.owns(name, namespace.get("__file__") or "")}
    if code.module != "__main__":
        user_modules.discard("__main__")
    seen = {id(namespace) for name, namespace in namespaces.items() if name not in user_modules} | set(
        map(id, global_generators())
    )
    # All that the function reaches comes first, so that other modules cannot change the order of its generators.
    found, waiting, later = (
        [],
        collections.deque([function]),
        [namespaces[name] for name in sorted(user_modules, reverse=True)],
    )
    while (waiting or later) and len(seen) < MAX_OBJECTS_SEARCHED:
        item = waiting.popleft() if waiting else later.pop()
        kind = type(item)
        if id(item) in seen or issubclass(kind, int | float | str | ModuleType | CodeType | FrameType):
            continue
        seen.add(id(item))
        if issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom):
            found.append(item)
        elif not issubclass(kind, type) or item.__module__ in user_modules:
            waiting.extend(gc.get_referents(item)[:MAX_ITEMS_SEARCHED])
    return found


def reseed(generators: list[Any], key: Key) -> None:
    """Give each generator a stream of its own, which depends only on the key and on its position in the list."""
    for position, generator in enumerate(generators):
        digest = hashlib.sha256(repr((key, position)).encode()).digest()
        if isinstance(generator, np.random.RandomState) and isinstance(generator._bit_generator, np.random.MT19937):
            generator.seed(np.frombuffer(digest, "<u4"))
        elif isinstance(generator, np.random.RandomState | np.random.BitGenerator):
            bits: Any = getattr(generator, "_bit_generator", generator)
            bits.state = type(bits)(int.from_bytes(digest, "little")).state
        elif isinstance(generator, random.Random):
            generator.seed(int.from_bytes(digest, "little"))
        else:
            generator.manual_seed(int.from_bytes(digest[:8], "little"))


def state_of(generator: Any) -> Any:
    """Return the state of a generator of numpy, Python or torch."""
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def save_states(generators: list[Any]) -> Callable[[], None]:
    """Save the generators' states, and return a function that restores them."""
    states = list(map(state_of, generators))

    def restore() -> None:
        for generator, state in zip(generators, states):
            if isinstance(generator, np.random.BitGenerator):
                generator.state = state
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)

    return restore


def snapshot(generators: list[Any]) -> list[str]:
    """Return the generators' states in a form that can be compared with ==."""

    def plain(state: Any) -> Any:
        if isinstance(state, dict):
            return {key: plain(value) for key, value in state.items()}
        return state.tolist() if hasattr(state, "tolist") else state

    return [repr(plain(state_of(generator))) for generator in generators]


def is_unused(generator: Any) -> bool:
    """Return whether nothing has been drawn since the generator was last seeded, as far as its state shows."""
    if isinstance(generator, random.Random):
        return generator.getstate()[1][0] == 2**31 and generator.getstate()[1][-1] == TWISTER_WORDS
    if isinstance(generator, np.random.RandomState) and isinstance(generator._bit_generator, np.random.MT19937):
        _, words, position, *_ = generator.get_state()
        from_number = np.random.RandomState(int(words[0])).get_state()[1]  # type: ignore[index]
        return position == TWISTER_WORDS and (words[0] == 2**31 or np.array_equal(words, from_number))
    if hasattr(generator, "initial_seed"):
        fresh = type(generator)(generator.device).manual_seed(generator.initial_seed())
        return bool((fresh.get_state() == generator.get_state()).all())
    return False


@contextmanager
def seeding_lines(code: Code) -> Iterator[list[str]]:
    """Trace the block, and collect each line of the user's code that seeds a generator, with its file and number."""
    found: list[str] = []

    @functools.cache
    def lines_of(function: CodeType) -> dict[int, str]:
        """Return the lines of a function that look as if they seed a generator, by line number."""
        numbers = {number for *_, number in function.co_lines() if number and number != function.co_firstlineno}
        lines = {n: linecache.getline(function.co_filename, n).partition("#")[0].strip() for n in numbers}
        return {n: line for n, line in lines.items() if re.search(f"{SEEDS_GLOBAL}|{SEEDS_OWN}", line)}

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and (line := lines_of(frame.f_code).pop(frame.f_lineno, None)):
            found.append(f"`{line}` ({Path(frame.f_code.co_filename).name}, line {frame.f_lineno})")
        return on_line if lines_of(frame.f_code) else None

    def on_call(frame: FrameType, *_: Any) -> Any:
        is_own = code.owns(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)
        return on_line if is_own and lines_of(frame.f_code) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield found
    finally:
        sys.settrace(before)
