"""Finding the source files of a user's module and of the user's modules that it imports, without running any."""

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from hpc.settings import fingerprint
from reion.simulators.user_code import is_user_file


class ModuleSource(NamedTuple):
    path: Path
    tree: ast.Module

    def compute_hash(self) -> str:
        """Return a hash of the code, without its comments and layout."""
        return fingerprint([ast.unparse(self.tree)])

    def get_strings(self) -> set[str]:
        constants = (node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, str)}


def find_module_sources(names: Iterable[str], package: str = "") -> dict[str, ModuleSource]:
    """Return the sources of the user's modules among `names` and among all that those import, by module name.

    Imports inside functions count too. The modules of the top-level `package` count even if it is installed.
    """
    sources: dict[str, ModuleSource] = {}
    pending_names, visited_names = list(names), set()
    while pending_names:
        name = pending_names.pop()
        if name in visited_names:
            continue
        visited_names.add(name)
        parent_name = name.rpartition(".")[0]
        path = _find_source_path(name)
        if path is None or not (name.partition(".")[0] == package or is_user_file(name, str(path))):
            continue
        # Python itself reports a module that it cannot read, if that is ever imported.
        with contextlib.suppress(OSError, SyntaxError):
            sources[name] = ModuleSource(path, ast.parse(path.read_bytes()))
            pending_names += _list_imports(sources[name].tree, name if path.name == "__init__.py" else parent_name)
        if parent_name:
            pending_names.append(parent_name)
    return sources


def _list_imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield the absolute name of all that the import statements in `tree` may load as a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name != "__main__")
        elif isinstance(node, ast.ImportFrom) and node.module != "__main__":
            with contextlib.suppress(ImportError):  # a relative import outside a package
                base_name = resolve_name("." * node.level + (node.module or ""), package)
                yield base_name
                yield from (f"{base_name}.{alias.name}" for alias in node.names)


def _find_source_path(name: str) -> Path | None:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(_find_spec(name), "origin", None)
    return Path(origin) if origin and origin.endswith(".py") else None


def _find_spec(name: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, which would run the parent packages of `name`."""
    parent_name, search_path = name.rpartition(".")[0], None
    if parent_name:
        parent_spec = getattr(sys.modules.get(parent_name), "__spec__", None) or _find_spec(parent_name)
        search_path = parent_spec.submodule_search_locations if parent_spec else None
        if not search_path:
            return None
    # The search path of a namespace package cannot be computed before its parent is imported.
    with contextlib.suppress(KeyError):
        return next(filter(None, (finder.find_spec(name, search_path) for finder in sys.meta_path)), None)
    return None
