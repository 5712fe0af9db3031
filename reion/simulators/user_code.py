"""Loading the user's function from exactly the source text that is fingerprinted, even if its file changes later."""

import ast
import contextlib
import dis
import hashlib
import importlib.util
import inspect
import pkgutil
import re
import site
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
IMPORTS_MPI = re.compile(rb"^\s*(from|import) mpi4py", re.MULTILINE)


class NeedsMpi(BaseException):
    """The user's code imports mpi4py, so it has to run in the job's own processes, which alone know their ranks."""


class Code(NamedTuple):
    """What a process needs to load the user's function."""

    name: str  # "module:function"
    folders: tuple[str, ...] = ()  # to import from; empty for a function that the process already has
    sources: dict[str, bytes] = {}  # the user's files, by their paths, as they were when first read
    known_file: str | None = None  # where the calling process has loaded that module from
    outside_job: bool = False  # whether the loading process is the child of an MPI rank

    @property
    def module(self) -> str:
        return self.name.partition(":")[0]

    def owns(self, module: str, path: str) -> bool:
        """Return whether a module is the user's own, and not a library's."""
        return module.partition(".")[0] == self.module.partition(".")[0] or is_user_file(module, path)


def is_user_file(module: str, path: str) -> bool:
    """Return whether the module in the file `path` belongs neither to an installed library nor to this program."""
    return module.partition(".")[0] not in ("hpc", "reion") and path.startswith("/") and not path.startswith(LIBRARIES)


class SourceLoader(SourceFileLoader):
    """Compiles the text that was first read, since the file may have changed and a .pyc may be stale."""

    def __init__(self, name: str, path: str, code: Code) -> None:
        super().__init__(name, path)
        self.sources, self.outside_job = code.sources, code.outside_job

    def get_code(self, fullname: str) -> CodeType:
        if self.path not in self.sources:
            self.sources[self.path] = self.get_data(self.path)
        if self.outside_job and IMPORTS_MPI.search(self.sources[self.path]):
            raise NeedsMpi
        return self.source_to_code(self.sources[self.path], self.path)


class _Finder:
    """An import hook that loads the user's own modules through `SourceLoader`."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None and name == self.code.module and self.code.known_file:
            spec = importlib.util.spec_from_file_location(name, self.code.known_file)
        if spec and isinstance(spec.loader, SourceFileLoader) and self.code.owns(name, spec.loader.path):
            spec.loader = SourceLoader(name, spec.loader.path, self.code)
        return spec


def load_function(code: Code) -> Callable:
    """Import the user's function.

    If `code.folders` is set, its module is loaded afresh, and the user's files that it imports are added to
    `code.sources`.
    """
    if not code.folders:
        return pkgutil.resolve_name(code.name)
    sys.path[:0] = code.folders
    if code.module.partition(".")[0] not in sys.stdlib_module_names:
        sys.modules.pop(code.module, None)
    with import_from_sources(code):
        return pkgutil.resolve_name(code.name)


@contextlib.contextmanager
def import_from_sources(code: Code) -> Iterator[None]:
    """Within the block, the user's modules are compiled from their source, which is added to `code.sources`."""
    sys.meta_path.insert(0, finder := _Finder(code))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def module_text(code: Code) -> str | None:
    """Return a loaded module's code without its comments and layout, or None if it has no source file."""
    module = sys.modules[code.module]
    try:
        source = code.sources.get(getattr(module, "__file__", "")) or inspect.getsource(module)
    except OSError, TypeError:
        return None
    return ast.unparse(ast.parse(source))


def definitions(function: Any, seen: set[str]) -> Iterator[str]:
    """Yield the text to fingerprint for a function that has no file, as in a notebook.

    That is its code, and the global functions, numbers and arrays that it uses. `seen` holds the names already done.
    """
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return
    yield get_function_text(function)
    instructions = iterate_instructions(function.__code__)
    for name in sorted({step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}):
        if name in seen:
            continue
        seen.add(name)
        value = function.__globals__.get(name)
        if isinstance(value, int | float | np.number) or (isinstance(value, str) and not Path(value).is_absolute()):
            yield f"{name} = {value}"
        elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
            yield f"{name} = {hashlib.sha256(value.tobytes()).hexdigest()}"
        elif callable(value) and getattr(value, "__module__", None) == function.__module__:
            yield from definitions(value, seen)


def get_function_text(function: FunctionType) -> str:
    """Return a function's code without its comments and layout, or its bytecode if it has no source."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    except OSError, SyntaxError:
        instructions = iterate_instructions(function.__code__)
        return repr([(step.opname, step.argrepr) for step in instructions if not isinstance(step.argval, CodeType)])


def iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode of a function and of the functions nested in it."""
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from iterate_instructions(step.argval)
