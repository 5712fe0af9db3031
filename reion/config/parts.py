"""Every kind of part that a config can name: those that are built in, and those that plug-ins have registered."""

import functools
import importlib.metadata
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hpc.errors import BadInput
from hpc.settings import Settings
from reion.config.plugin_code import ModuleCode, ScriptCode, read_plugin_code
from reion.config.user_modules import import_users_module
from reion.inference.compressors.base import Compressor
from reion.inference.estimators.base import Estimator
from reion.inference.samplers.base import Sampler
from reion.simulators import packages
from reion.simulators.base import Simulator

ENTRY_POINT_GROUP = "reion.plugins"
PLUGIN_ADVICE = "If a plug-in has it, install that, or name it in `plugins` or, for a stored model, with --plugin"
BASES = {"simulator": Simulator, "compressor": Compressor, "estimator": Estimator, "posterior": Sampler}
_FOR_ANY_DATA = {
    "simulator": {
        "python": "reion.simulators.function:Function",
        "table": "reion.simulators.table:Table",
    },
    "compressor": {
        "auto": "reion.inference.compressors.auto:Auto",
        "none": "reion.inference.compressors.base:NoCompressor",
    },
    "estimator": {
        "delfi": "reion.inference.estimators.delfi:Delfi",
        "bnre": "reion.inference.estimators.bnre:Bnre",
        "npe": "reion.inference.estimators.npe:Npe",
        "gaussian": "reion.inference.estimators.gaussian:Gaussian",
    },
    "posterior": {
        "direct": "reion.inference.samplers.direct:Direct",
        "grid": "reion.inference.samplers.grid:Grid",
        "smc": "reion.inference.samplers.smc:Smc",
        "emcee": "reion.inference.samplers.emcee:Emcee",
        "nuts": "reion.inference.samplers.nuts:Nuts",
    },
}
KINDS = {
    section: {kind: name for package in packages() for kind, name in package.parts.get(section, {}).items()} | kinds
    for section, kinds in _FOR_ANY_DATA.items()
}

_registered: dict[str, dict[str, Any]] = {section: {} for section in BASES}
_code_by_class: dict[type, ModuleCode | ScriptCode] = {}  # also of classes that have since been registered anew


def kind_key(section: str) -> str:
    return "sampler" if section == "posterior" else "kind"


def find_part(section: str, kind: Any) -> Any:
    """The settings class of a kind, or None. Only plug-ins that are installed are imported to find it."""
    if not isinstance(kind, str):
        return None
    if kind in KINDS[section]:
        return pkgutil.resolve_name(KINDS[section][kind])
    if kind not in _registered[section]:
        _load_installed_plugins()
    return _registered[section].get(kind)


def part_class(section: str, table: dict[str, Any]) -> Any:
    """The settings class that a table of the config names."""
    key = kind_key(section)
    kind = table.get(key)
    if (found := find_part(section, kind)) is None:
        allowed = ", ".join([*KINDS[section], *_registered[section]])
        if kind is None:
            raise ValueError(f"{key} is required; allowed: {allowed}")
        raise ValueError(f"{key} = {kind!r} is unknown; allowed: {allowed}. {PLUGIN_ADVICE}")
    return found


def is_plugin(part: Settings) -> bool:
    return type(part) in _code_by_class


def get_plugin_code(part: Settings) -> ModuleCode | ScriptCode:
    return _code_by_class[type(part)]


def register[Part: type[Settings]](kind: str) -> Callable[[Part], Part]:
    """A class decorator that lets a config name a simulator, compressor, estimator or sampler of your own.

    The class's fields are its settings. A change to the code of its module, or of your modules that it imports, counts
    as a change of those settings.

    Args:
        kind: what the config's `kind`, or for a sampler its `sampler`, has to say.

    Example::

        @reion.register("moments")
        class Moments(reion.plugins.Statistic):
            def compute(self, x):
                return [x.mean(), x.std()]
    """

    def add(cls: Part) -> Part:
        section = next((name for name, base in BASES.items() if issubclass(cls, base)), None)
        if section is None:
            raise BadInput(f"{cls.__name__} has to derive from one of the classes in reion.plugins")
        if inspect.isabstract(cls):
            raise BadInput(f"{cls.__name__} still lacks {', '.join(sorted(cls.__abstractmethods__))}")
        earlier = _registered[section].get(kind, cls)
        if kind in KINDS[section] or earlier.__module__ != cls.__module__:
            raise BadInput(f"{cls.__name__} cannot be registered as {kind!r}, which is another {section}'s name")
        code = _code_by_class[cls] = read_plugin_code(cls)
        cls.identity = lambda self, **selection: Settings.identity(self, **selection) | code.get_cache_inputs()  # type: ignore[method-assign]
        _registered[section][kind] = cls
        return cls

    return add


@functools.cache
def _load_installed_plugins() -> None:
    load_plugins(entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))


def load_plugins(names: Iterable[str | Path]) -> None:
    """Import modules or .py files that the user has named, so that they register their parts."""
    for name in names:
        import_users_module(str(name))
