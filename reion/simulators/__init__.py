"""Simulators. Each package here owns one kind of data, and says in its `PACKAGE` what it adds to the program."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import NamedTuple


class Package(NamedTuple):
    """What a simulator's package adds. Classes are named as "module:Class", and imported when they are needed."""

    parts: Mapping[str, Mapping[str, str]]  # by section of the config, the class of each kind
    sections: str = ""  # settings whose fields are further top-level tables of the config
    comparisons: Mapping[str, str] = {}  # other methods that are tried on the mocks: their key in the metrics, and name
    attributes: tuple[str, ...] = ()  # that its own quantities add to models and results; None for other simulators
    config_converter: str = ""  # a function (object, theta) -> (tables, theta), or None if the object is not its kind


@functools.cache
def packages() -> list[Package]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return [importlib.import_module(f"{__name__}.{name}").PACKAGE for name in names]


def is_own_attribute(name: str) -> bool:
    return any(name in package.attributes for package in packages())


def comparisons() -> dict[str, str]:
    return {key: name for package in packages() for key, name in package.comparisons.items()}
