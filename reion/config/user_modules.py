"""Importing the modules that a user names as plug-ins or likelihoods, and again when their files have changed."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hpc.errors import BadInput
from reion.config.file_access import find_named_files, get_file_state, record_opened_files, select_data_files
from reion.config.module_sources import find_module_sources
from reion.simulators.runner import describe
from reion.simulators.user_code import Code, SourceLoader, import_from_sources


class _ImportRecord(NamedTuple):
    module: ModuleType
    module_names: set[str]  # it and its imports, less those that the calling program had imported itself
    file_states: dict[Path, Any]  # of its sources and data files, when they were read

    def is_current(self) -> bool:
        return all(get_file_state(path) == state for path, state in self.file_states.items())


_records: dict[str, _ImportRecord] = {}  # by module name, or by the absolute path of a file


def import_users_module(name: str) -> ModuleType:
    """Return a module by its name, or by the path of its .py file.

    It is run once, and again only if its code or data files have changed. One that the calling program has imported
    itself is returned as it is.
    """
    try:
        key = str(Path(name).expanduser().resolve()) if name.endswith(".py") else name
        _unload_changed_modules()
        if key not in _records:
            return _import_module(key)
        return _records[key].module if key.endswith(".py") else importlib.import_module(key)
    except Exception as error:
        raise BadInput(f"{name} does not load: {describe(error)}") from None


def watch_data_files(module: ModuleType, paths: Iterable[Path]) -> None:
    """Have `module` run again if one of `paths` changes, because it may keep what it has read from them."""
    for record in _records.values():
        if record.module is module:
            record.file_states.update({path: get_file_state(path) for path in paths if path not in record.file_states})


def _unload_changed_modules() -> None:
    """Unload each module whose files have changed, with the modules that it imports."""
    for key, record in list(_records.items()):
        if record.is_current():
            continue
        del _records[key]
        for name in record.module_names:
            sys.modules.pop(name, None)


def _import_module(key: str) -> ModuleType:
    reloadable_names = {name for record in _records.values() for name in record.module_names}
    preloaded_names = sys.modules.keys() - reloadable_names
    is_file = key.endswith(".py")
    module_name = Path(key).stem if is_file else key
    if module_name in preloaded_names and (not is_file or getattr(sys.modules[module_name], "__file__", None) == key):
        return sys.modules[module_name]

    importlib.invalidate_caches()
    code = Code(f"reion_plugin_{module_name}" if is_file else module_name, sources={})
    with record_opened_files() as opened, import_from_sources(code):
        module = _execute_file(Path(key), code) if is_file else importlib.import_module(key)
    sources = find_module_sources([module.__name__], module.__name__.partition(".")[0])
    paths = {source.path for source in sources.values()} | select_data_files(opened.read)
    for source in sources.values():
        paths |= find_named_files(source.get_strings(), [source.path.parent])
    file_states = {path: get_file_state(path) for path in paths - opened.written}
    _records[key] = _ImportRecord(module, (sources.keys() - preloaded_names) | {module.__name__}, file_states)
    return module


def _execute_file(path: Path, code: Code) -> ModuleType:
    loader = SourceLoader(code.module, str(path), code)
    spec: Any = importlib.util.spec_from_file_location(code.module, path, loader=loader)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    loader.exec_module(module)
    return module
