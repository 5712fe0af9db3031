"""The hashes of a plug-in's code, which the stages' cache keys and a model's file record.

None of them depends on comments, on layout or on the directory of the files.
"""

from hpc.settings import fingerprint
from reion.config.definitions import Definitions
from reion.config.module_sources import find_module_sources
from reion.simulators.user_code import definitions

# Keys of a dict of hashes, beside the names of imported modules. They are stored in models.
MODULE_KEY, DEFINITIONS_KEY = "its module", "its definitions"


class ModuleCode:
    """The code of a class in a module: that module and the user's modules that it imports, as they were registered."""

    def __init__(self, hashes: dict[str, str]) -> None:
        self.hashes = hashes

    def get_hashes(self) -> dict[str, str]:
        return self.hashes

    def get_cache_inputs(self) -> dict[str, str]:
        imported_hashes = {name: value for name, value in self.hashes.items() if name != MODULE_KEY}
        return _create_cache_inputs(self.hashes[MODULE_KEY], imported_hashes)


class ScriptCode:
    """The code of a class in a script or a notebook: its methods, and the definitions and values that they use."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.method_lines = [
            line for method in vars(cls).values() if callable(method) for line in definitions(method, set())
        ]
        self.file_hashes = _compute_module_hashes(cls.__module__)  # for `--plugin script.py`
        self._read_definitions()

    def _read_definitions(self) -> None:
        self.definitions = Definitions(self.cls)
        sources = find_module_sources(self.definitions.module_names)
        self.imported_hashes = {name: source.compute_hash() for name, source in sources.items()}

    def _get_lines(self) -> set[str]:
        """Read the definitions again only after an assignment, so that a method's own cache or counter is no change."""
        if self.definitions.has_reassigned_global():
            self._read_definitions()
        return self.definitions.lines

    def get_hashes(self) -> dict[str, str]:
        return self.file_hashes | {DEFINITIONS_KEY: fingerprint(sorted(self._get_lines()))} | self.imported_hashes

    def get_cache_inputs(self) -> dict[str, str]:
        further_lines = sorted(self._get_lines() - set(self.method_lines))
        return _create_cache_inputs(
            fingerprint(self.method_lines), [*further_lines, *sorted(self.imported_hashes.items())]
        )


def read_plugin_code(cls: type) -> ModuleCode | ScriptCode:
    hashes = _compute_module_hashes(cls.__module__) if cls.__module__ != "__main__" else None
    return ModuleCode(hashes) if hashes else ScriptCode(cls)


def list_changed_code(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    """Return the keys whose hashes differ. A module that is installed on one side only has no hash on that side."""
    keys = stored.keys() & current.keys()
    if DEFINITIONS_KEY in keys:
        keys.discard(MODULE_KEY)  # the rest of a script does not count
    elif MODULE_KEY not in keys:
        return ["its form, as it has moved between a notebook and a module"]
    return sorted(key for key in keys if stored[key] != current[key])


def _create_cache_inputs(code_hash: str, dependencies: dict | list) -> dict[str, str]:
    return {"code": code_hash} | ({"dependencies": fingerprint(dependencies)} if dependencies else {})


def _compute_module_hashes(module_name: str) -> dict[str, str]:
    """Return the hashes of a loaded module and of the user's modules that it imports; none if it has no source file."""
    package = module_name.partition(".")[0]
    hashes = {name: source.compute_hash() for name, source in find_module_sources([module_name], package).items()}
    if module_name not in hashes:
        return {}
    module_hash = hashes.pop(module_name)
    # Relative names, because a package has another name when it is loaded by the path of its __init__.py.
    return {MODULE_KEY: module_hash} | {_get_relative_name(name, package): value for name, value in hashes.items()}


def _get_relative_name(name: str, package: str) -> str:
    top_level_name, _, remainder = name.partition(".")
    return f".{remainder}" if top_level_name == package else name
