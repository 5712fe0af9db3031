"""`NameMapping`: the user's --map and --drop, or `simulator.map` and `simulator.drop`, for every reader."""

import copy
import json
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hpc.errors import BadInput
from reion.io.dataset import UNIT_KEYS, UNIT_KEYWORD, Dataset, Variable, find_declared_unit
from reion.io.units import parse_unit


class ErrorHint(NamedTuple):
    """How the user maps or drops a name in one interface, for error messages."""

    option_names: str
    format_map: Callable[[str, str], str]
    format_drop: Callable[[str], str]


def _quote_toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def build_config_hint(section: str) -> ErrorHint:
    """Return the hint for the settings `map` and `drop` of a config's `section`."""
    return ErrorHint(
        f"{section}.map or {section}.drop",
        lambda name, target: f"{section}.map = {{ {_quote_toml(name)} = {_quote_toml(target)} }}",
        lambda name: f"{section}.drop = [{_quote_toml(name)}]",
    )


COMMAND_LINE_HINT = ErrorHint(
    "--map or --drop",
    lambda name, target: f"--map {shlex.quote(f'{name}={target}')}",
    lambda name: f"--drop {shlex.quote(name)}",
)
PYTHON_HINT = ErrorHint(
    "map= or drop=", lambda name, target: f"map={{{name!r}: {target!r}}}", lambda name: f"drop=[{name!r}]"
)
CONFIG_HINT = build_config_hint("simulator")


class NameMapping:
    """Renames and drops names and units, and records which of its entries have matched something.

    Names ignore case. Units do not, since mK is not MK, but they ignore notation: `km/s` matches `km s-1`.

    Args:
        mapped: from a name or a unit in a file to the one that it stands for.
        dropped: the names and units to leave out.
        hint: the interface in which the user gave them.
        defaults: a mapping whose entries apply too, with lower priority. They need not match anything.
    """

    def __init__(
        self,
        mapped: Mapping[str, str] | None = None,
        dropped: Iterable[str] = (),
        hint: ErrorHint = COMMAND_LINE_HINT,
        defaults: NameMapping | None = None,
    ) -> None:
        self.hint = hint
        self.targets: dict[str, str | None] = {**(mapped or {}), **dict.fromkeys(dropped)}  # None if dropped
        self.unmatched = set(self.targets)
        overridden = {entry.lower() for entry in self.targets}
        if defaults:
            self.targets |= {key: value for key, value in defaults.targets.items() if key.lower() not in overridden}
        self._case_sensitive_entries: set[str] = set()
        self._name_entries: set[str | None] = set()  # these match a unit only by its exact text

    def bind(self, names: Iterable[str], units: Iterable[str] = ()) -> NameMapping:
        """Return this mapping for one file with these `names` and `units`, and record the entries that match them.

        An entry that the file has in exactly that case matches no other case, so the unit `K` is not the array `k`.
        """
        names, units = set(names), set(units)
        bound = copy.copy(self)  # it shares `unmatched`
        bound._case_sensitive_entries = self.targets.keys() & (names | units)
        bound._name_entries = set(map(bound._find_name_entry, names))
        for unit in units:
            bound._find_unit_entry(unit)
        return bound

    def bind_dataset(self, dataset: Dataset) -> NameMapping:
        """Return `bind` of the names and the units in `dataset`."""
        return self.bind(*_list_names_and_units(dataset))

    def _find_name_entry(self, name: str) -> str | None:
        candidates = [entry for entry in self.targets if entry not in self._case_sensitive_entries]
        entries = [name] if name in self.targets else [entry for entry in candidates if entry.lower() == name.lower()]
        self.unmatched.difference_update(entries)
        return next(iter(entries), None)

    def _find_unit_entry(self, unit: str) -> str | None:
        if not unit:
            return None
        entries = [unit]
        if unit not in self.targets:
            candidates = [entry for entry in self.targets if entry not in self._name_entries]
            entries = [entry for entry in candidates if parse_unit(entry, strict=True) == parse_unit(unit, strict=True)]
        self.unmatched.difference_update(entries)
        return next(iter(entries), None)

    def has_entry(self, name: str) -> bool:
        """Return whether `name` is mapped or dropped."""
        return self._find_name_entry(name) is not None

    def get_target(self, name: str) -> str | None:
        """Return what `name` is mapped to, as the user wrote it, or None if it is not mapped."""
        entry = self._find_name_entry(name)
        return None if entry is None else self.targets[entry]

    def is_dropped(self, name: str) -> bool:
        """Return whether `name` is dropped. For a path such as "group/name", see `map_variable`."""
        return self.has_entry(name) and self.get_target(name) is None

    def map_name(self, name: str) -> str:
        """Return what `name` stands for: its target, itself if it has no entry, or "" if it is dropped."""
        return (self.get_target(name) or "") if self.has_entry(name) else name

    def map_unit(self, unit: str) -> str:
        """Return what `unit` stands for: its target, itself if it has no entry, or "" if it is dropped."""
        entry = self._find_unit_entry(unit)
        return unit if entry is None else self.targets[entry] or ""

    def map_variable(self, variable: Variable) -> Variable | None:
        """Return `variable` with its unit and dimensions mapped, or None if it or one of its groups is dropped."""
        if any(map(self.is_dropped, list_path_names(variable.name))):
            return None
        dimensions = tuple(map(self.map_name, variable.dimensions))
        return replace(variable, unit=self.map_unit(variable.unit), dimensions=dimensions)

    def map_dataset(self, dataset: Dataset) -> Dataset:
        """Return a copy of `dataset` with this mapping applied, in lower case. Dropping `units` drops every unit."""
        if not self.targets:
            return dataset
        bound = self.bind_dataset(dataset)
        drops_all_units = any(map(bound.is_dropped, UNIT_KEYS))

        def map_key(name: str) -> str:
            return bound.map_name(name).lower() if bound.has_entry(name) else name

        def map_unit(unit: str) -> str:
            return "" if drops_all_units else bound.map_unit(unit)

        def map_variables(variables: Mapping[str, Variable]) -> dict[str, Variable]:
            mapped: dict[str, Variable] = {}
            for name, variable in variables.items():
                if map_key(name) in mapped:
                    raise BadInput(f"{dataset.source_name} has two arrays or columns for `{map_key(name)}`; drop one")
                if not bound.is_dropped(name):
                    dimensions = tuple(map(map_key, variable.dimensions))
                    mapped[map_key(name)] = replace(variable, unit=map_unit(variable.unit), dimensions=dimensions)
            return mapped

        attributes = {key: value for key, value in dataset.attributes.items() if not bound.is_dropped(key)}
        attributes |= {key: map_unit(unit) for key, unit in _find_unit_keywords(attributes).items()}
        return replace(
            dataset,
            variables=map_variables(dataset.variables),
            coordinates=map_variables(dataset.coordinates),
            attributes=attributes,
            is_named=dataset.is_named or (dataset.is_table and any(map(bound.get_target, dataset.variables))),
            labels=[map_key(label) or label for label in dataset.labels],
            label_units=[map_unit(unit) for unit in dataset.label_units],
        )

    def validate_all_matched(self) -> None:
        """Raise BadInput if an entry has matched nothing so far, since it is probably a typing error."""
        if self.unmatched:
            raise BadInput(f"{self.hint.option_names} names `{'`, `'.join(sorted(self.unmatched))}`, which no file has")


def list_path_names(path: str) -> set[str]:
    """Return the names by which an entry can refer to a variable or to its groups.

    >>> sorted(list_path_names("a/b/c"))
    ['a', 'a/b', 'a/b/c', 'b', 'c']
    """
    parts = path.split("/")
    return {*parts, *("/".join(parts[:end]) for end in range(1, len(parts) + 1))}


def _find_unit_keywords(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each attribute that declares one unit, such as `units` or `k_unit`."""
    units = {key: find_declared_unit({"units": attributes[key]}) for key in attributes if UNIT_KEYWORD.fullmatch(key)}
    return {key: unit for key, unit in units.items() if unit}


def _list_names_and_units(dataset: Dataset) -> tuple[set[str], set[str]]:
    """Return the names and the units in `dataset` that an entry could refer to."""
    variables = [*dataset.variables.values(), *dataset.coordinates.values()]
    units = {variable.unit for variable in variables} | {*dataset.label_units}
    units |= {*_find_unit_keywords(dataset.attributes).values()}
    names = {*dataset.variables, *dataset.coordinates, *dataset.labels, *dataset.attributes}
    for variable in variables:
        names |= {*variable.dimensions, *(variable.values.dtype.names or ())}
    return names | set(UNIT_KEYS if any(units) else ()), units
