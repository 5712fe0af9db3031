"""Describing the code and the values that a user's function or class can reach, so that a change to any is noticed."""

import contextlib
import dis
import functools
import hashlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from hpc.settings import fingerprint
from reion.simulators.user_code import get_function_text, is_user_file, iterate_instructions

MAX_DEPTH = 100  # of references from one object to the next, well within Python's recursion limit
# The attributes through which an object of these types refers to what it calls.
WRAPPER_ATTRIBUTES = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    property: ("fget",),
    functools.cached_property: ("func",),
}


class Definitions:
    """What `root` reaches through globals, closures, default arguments, containers and attributes.

    Attributes:
        lines: the code of each of the user's functions, and "name = value" for each value.
        strings: all strings and paths among the values and the functions' constants; some may name data files.
        module_names: the modules that the functions import when they are called.
        directories: those of the functions' source files.
    """

    def __init__(self, root: Any, package: str = "") -> None:
        """The code of the top-level `package` counts as the user's even if it is installed."""
        self.strings: set[str] = set()
        self.module_names: set[str] = set()
        self.directories: set[Path] = set()
        self._package = package
        self._visited: dict[int, Any] = {}  # by id; holding the objects keeps their ids distinct
        self._globals: list[tuple[dict[str, Any], str, Any]] = []  # the namespace, name and value of each
        self._assigned_names: set[str] = set()  # the globals to which the functions themselves assign
        self.lines = set(self._describe("", root, 0))

    def has_reassigned_global(self) -> bool:
        """Return whether other code has since assigned to a global that the functions use."""
        return any(
            namespace.get(name) is not value and name not in self._assigned_names
            for namespace, name, value in self._globals
        )

    def _is_user_module(self, name: str | None) -> bool:
        if name is None or name == "__main__" or name.partition(".")[0] == self._package:
            return True
        if name.partition(".")[0] in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(name), "__file__", None)
        return path is None or is_user_file(name, path)

    def _describe(self, name: str, value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, str | os.PathLike):
            self.strings.add(str(value))
            if not Path(str(value)).is_absolute():  # a directory may be moved
                yield f"{name} = {value}"
        elif value is None or isinstance(value, int | float | complex | bytes | range | slice | np.generic):
            yield f"{name} = {value!s}"
        elif type(value) is np.ndarray and value.dtype.kind != "O":
            yield f"{name} = {hashlib.sha256(value.tobytes()).hexdigest()}"
        elif depth > MAX_DEPTH or isinstance(value, ModuleType | logging.Logger):
            return
        elif isinstance(value, list | tuple):
            # One line for all items, so that a list which grows at each call has no part that seems constant.
            yield f"{name} = {fingerprint(list(self._describe_once(name, value, depth)))}"
        elif isinstance(value, set | frozenset):
            yield from self._describe(name, sorted(value, key=repr), depth + 1)
        else:
            yield from self._describe_once(name, value, depth)

    def _describe_once(self, name: str, value: Any, depth: int) -> Iterator[str]:
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        is_definition = isinstance(value, FunctionType | BuiltinFunctionType | type | np.ufunc)
        if is_definition and not self._is_user_module(getattr(value, "__module__", None) or "builtins"):
            yield f"{name} = {value.__name__}"
            return
        if isinstance(value, FunctionType):
            yield get_function_text(value)
        for member_name, member in self._list_members(name, value):
            yield from self._describe(member_name, member, depth + 1)

    def _list_members(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Yield each object that `value` refers to, with a name for it."""
        if isinstance(value, FunctionType):
            yield from self._list_function_members(value)
        elif isinstance(value, type):
            yield from self._list_class_members(value)
        elif isinstance(value, dict):
            yield from ((f"{name}[{_format_key(key)}]", item) for key, item in list(value.items()))
        elif isinstance(value, list | tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        else:
            yield from ((f"{name}.{key}", member) for key, member in self._get_attributes(value).items())

    def _list_function_members(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        instructions = list(iterate_instructions(function.__code__))
        self.directories.add(Path(function.__code__.co_filename).absolute().parent)
        operands = {step.argval for step in instructions if isinstance(step.argval, str)}
        self.strings |= {step.argval for step in instructions if step.opcode in dis.hasconst} & operands
        self.module_names |= {step.argval for step in instructions if step.opname == "IMPORT_NAME" and step.argval}
        self._assigned_names |= {step.argval for step in instructions if step.opname == "STORE_GLOBAL"}

        global_names = sorted({step.argval for step in instructions if step.opname == "LOAD_GLOBAL"})
        self._globals += [(function.__globals__, name, function.__globals__.get(name)) for name in global_names]
        members = {name: function.__globals__[name] for name in global_names if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                members[f"{function.__name__}.{name}"] = cell.cell_contents
        for name, member in members.items():
            yield name, member
            if isinstance(member, ModuleType) and self._is_user_module(member.__name__):
                yield from ((f"{name}.{key}", vars(member)[key]) for key in sorted(operands & vars(member).keys()))
        for key in ("__defaults__", "__kwdefaults__", "__dict__"):
            if member := getattr(function, key):
                yield f"{function.__name__}.{key}", member

    def _list_class_members(self, cls: type) -> Iterator[tuple[str, Any]]:
        for base in cls.__mro__:
            if not self._is_user_module(base.__module__):
                continue
            for key, member in vars(base).items():
                is_method = isinstance(member, FunctionType) and member.__code__.co_filename != "<string>"
                is_generated = key.startswith(("__", "_abc_")) or key in ("model_config", "identity")
                if not is_generated or (is_method and key in ("__init__", "__call__", "__post_init__")):
                    yield f"{base.__name__}.{key}", member

    def _get_attributes(self, value: Any) -> dict[str, Any]:
        """Return the attributes of an object. Of a library's object, only the public ones and its array of values."""
        for kind, keys in WRAPPER_ATTRIBUTES.items():
            if isinstance(value, kind):
                return {key: getattr(value, key) for key in keys}
        state: Any = None
        with contextlib.suppress(TypeError):  # the type is compiled, and hides its state
            state = object.__getstate__(value)
        instance_attributes, slots = state if isinstance(state, tuple) else (state, None)
        attributes = (instance_attributes or {}) | (slots or {})
        if self._is_user_module(type(value).__module__):
            return attributes | {"__class__": type(value)}
        attributes = {key: member for key, member in attributes.items() if not key.startswith("_")}
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            attributes["__wrapped__"] = value.__wrapped__
        if hasattr(type(value), "__array__"):
            with contextlib.suppress(Exception):  # such as a tensor on a GPU
                array = np.asarray(value)
                attributes["__array__"] = array.tolist() if array.dtype.kind == "O" else array
        return attributes


def _format_key(key: Any) -> str:
    """Return a dict's key as text that is the same in every process, which an object's address is not."""
    return type(key).__name__ if " at 0x" in repr(key) else repr(key)
