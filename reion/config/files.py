"""From a TOML file, the files that it extends and `--set` overrides to one dict of tables."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from hpc.files import read_json
from hpc.settings import FIRST_EDITION, current_edition
from reion.config.parts import KINDS, find_part, kind_key, load_plugins
from reion.config.sections import default_kind
from reion.likelihoods.base import PUBLISHED_TABLE
from reion.presets import preset_path, presets, shipped_models
from reion.simulators.base import Simulator

MAX_DEPTH = 20  # of tables and lists within each other; real configs reach 5
MAX_EXTENDS_DEPTH = 100  # of configs that extend each other; real chains reach 3
KEY_PART = re.compile(r""""([^"]*)"|'([^']*)'|([^.\s](?:[^.]*[^.\s])?)""")
NOT_UTF8 = re.compile("[\\udc80-\\udcff]")  # how Python hands over such bytes of a command line

Tables = dict[str, Any]


def read_tables(source: Mapping[str, Any] | str | Path, overrides: Iterable[str] = ()) -> Tables:
    """The tables of a dict, a TOML file, a preset or a config.json, with the overrides applied and paths absolute."""
    if isinstance(source, Mapping):
        path, given = Path.cwd() / "the config", _as_toml(source)
    else:
        path = Path(source) if os.path.isfile(source) else preset_path(str(source))  # noqa: PTH113
        given = _read(path)
    tables: Tables = {}
    beside_campaign: Tables = {}  # what has been said of [estimator] since the campaign was last stated
    for file, layer in _layers(path, given):
        _import_plugins(layer, file.parent)
        tables = _extended(tables, layer)
        _anchor_paths(tables, file.parent)
        beside_campaign = _noting_estimator(beside_campaign, layer)
    if tables.get("defaults", current_edition.get()) == FIRST_EDITION or path.suffix == ".json":
        beside_campaign = {}  # stored configs have both, and so may the files of the runs that began then
    changes = [_parsed(override) for override in overrides]
    changes = [(keys, _loaded(value, Path.cwd()) if keys == ["plugins"] else value) for keys, value in changes]
    _drop_replaced_kinds(tables, [_nested(keys, value) for keys, value in changes])
    for keys, value in changes:
        _override(tables, keys, value)
        beside_campaign = _noting_estimator(beside_campaign, _nested(keys, value))
    _anchor_paths(tables, Path.cwd())
    _require_effect(beside_campaign, tables)
    return tables


def _as_toml(value: Any, depth: int = 0) -> Any:
    """A copy of Python's values in the types that TOML has. A function is named as "module:name"."""
    if depth > MAX_DEPTH:
        raise _too_deep("the config")
    if isinstance(value, Mapping):
        return {key: _as_toml(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_toml(item, depth + 1) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if callable(value):
        name = getattr(value, "__qualname__", "<")
        if "<" in name:
            raise BadInput(f"{value!r} cannot be named in a config; define it with `def`, outside any other function")
        return f"{value.__module__}:{name}"
    return str(value) if isinstance(value, Path) else value


def _import_plugins(tables: Tables, folder: Path) -> None:
    if "plugins" in tables:
        tables["plugins"] = _loaded(tables["plugins"], folder)


def _loaded(plugins: Any, folder: Path) -> Any:
    """Import plug-ins, which the other tables may need, and return their names with paths made absolute."""
    if not isinstance(plugins, list) or not all(isinstance(name, str) for name in plugins):
        return plugins  # checking the config names the mistake
    names = [str((folder / Path(name).expanduser()).resolve()) if name.endswith(".py") else name for name in plugins]
    load_plugins(names)
    return names


def _layers(path: Path, tables: Tables, children: tuple[Path, ...] = ()) -> list[tuple[Path, Tables]]:
    """A file's tables, after those of the files that it extends."""
    if path.resolve() in children:
        raise BadInput(f"{path} extends itself")
    if "extends" not in tables:
        return [(path, tables)]
    if len(children) == MAX_EXTENDS_DEPTH:
        raise BadInput(f"the chain of `extends` from {children[0]} is too long; allowed: up to {MAX_EXTENDS_DEPTH}")
    name = str(tables.pop("extends"))
    beside = path.parent / os.path.expanduser(name)  # noqa: PTH111
    base = beside if name not in presets() and os.path.isfile(beside) else preset_path(name)  # noqa: PTH113
    return [*_layers(base, _read(base), (*children, path.resolve())), (path, tables)]


def _read(path: Path) -> Tables:
    try:
        if path.suffix == ".json":
            tables = {"defaults": FIRST_EDITION} | read_json(path)
        else:
            tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise BadInput(f"{path} is neither TOML in UTF-8 nor a run's own JSON config: {error}") from None
    _require_shallow(tables, path)
    return tables


def _parsed(override: str) -> tuple[list[str], Any]:
    """An override's key, split at its dots, and its value.

    >>> _parsed('prior."m.1" = [0, 1]')
    (['prior', 'm.1'], [0, 1])
    """
    key, equals, text = (part.strip() for part in override.partition("="))
    keys = ["".join(alternatives) for alternatives in KEY_PART.findall(key)]
    if not equals or not keys:
        raise BadInput(f"--set {override!r} must have the form KEY=VALUE, such as sets.test=200")
    may_be_path = keys[0] == "simulator" and not NOT_UTF8.search(key)
    if NOT_UTF8.search(override) and not may_be_path:
        raise BadInput(f"--set {override!a} is not text in UTF-8")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except RecursionError:
        raise _too_deep(f"--set {key}") from None
    except ValueError:
        value = text  # a word whose quotes the shell has taken
    _require_shallow(_nested(keys, value), f"--set {key[:80]}")
    return keys, value


def _nested(keys: list[str], value: Any) -> Tables:
    for key in reversed(keys):
        value = {key: value}
    return value


def _too_deep(source: Path | str) -> BadInput:
    return BadInput(f"{source} nests lists or tables more than {MAX_DEPTH} deep")


def _require_shallow(tables: Tables, source: Path | str) -> None:
    level: list[Any] = [tables]
    for _ in range(MAX_DEPTH):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [value for container in containers for value in container]
    if level:
        raise _too_deep(source)


def _table(tables: Tables, name: str) -> Tables:
    """A table that is missing or mistyped counts as empty here; checking the config then names it."""
    return tables[name] if isinstance(tables.get(name), dict) else {}


def _simulator_class(tables: Tables) -> type[Simulator]:
    return find_part("simulator", _table(tables, "simulator").get("kind")) or Simulator


def _drop_replaced_kinds(tables: Tables, changes: list[Tables]) -> None:
    """Empty each section to which the changes give another kind than it has, by name or by default."""
    simulator = _simulator_class(tables)
    for section in KINDS:
        table, key = _table(tables, section), kind_key(section)
        kinds = [_table(change, section)[key] for change in changes if key in _table(change, section)]
        if kinds and kinds[-1] != table.get(key, default_kind(section, simulator, tables) or kinds[-1]):
            table.clear()


def _extended(base: Tables, changes: Tables) -> Tables:
    _drop_replaced_kinds(base, [changes])
    if "prior" in changes:
        base.pop("prior", None)  # its order and its names are one whole
    return merged(base, changes)


def merged(base: Any, changes: Any) -> Any:
    """Nested tables, changed key by key."""
    if not isinstance(changes, dict):
        return changes
    base = base if isinstance(base, dict) else {}
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def _override(tables: Tables, keys: list[str], value: Any) -> None:
    *sections, name = keys
    for section in sections:
        if tables.get(section) is None:
            tables[section] = {}
        tables = tables[section]
        if not isinstance(tables, dict):
            raise BadInput(f"--set {'.'.join(keys)}: {section} is a value, not a table")
    tables[name] = value


def _anchor_paths(tables: Tables, folder: Path) -> None:
    """Make the paths that are still relative absolute. Those of earlier files already are."""
    simulator, kind = _table(tables, "simulator"), _simulator_class(tables)
    for key in kind.path_settings:
        value = simulator.get(key, kind.model_fields[key].default)
        if value and isinstance(value, str):
            simulator[key] = _absolute(value, folder, f"simulator.{key}")
    template = simulator.get("template")
    # Before edition 3, the path as written is part of a set's identity.
    is_anchored = tables.get("defaults", current_edition.get()) not in (1, 2)
    if is_anchored and isinstance(template, str) and template.endswith(".toml"):
        simulator["template"] = _absolute(template, folder, "simulator.template")
    for container, key_or_index in data_paths(tables):
        name = key_or_index if isinstance(key_or_index, str) else f"table[{key_or_index}]"
        container[key_or_index] = _absolute(container[key_or_index], folder, name)


def _absolute(path: str, folder: Path, key: str) -> str:
    try:
        return str((folder / Path(path).expanduser()).resolve())
    except (ValueError, RuntimeError) as error:
        raise BadInput(f"{key} = {path!r} is not a path: {error}") from None


def data_paths(tables: Tables) -> list[tuple[Any, str | int]]:
    """Return where settings outside the simulator name files of data: each as a table and key, or a list and index."""
    likelihoods = _table(tables, "likelihoods")
    terms = [
        _table(section, name) for section in (likelihoods, _table(tables, "prior_likelihoods")) for name in section
    ]
    places = [(term, key) for term in terms for key in ("table", "windows")]
    places += [(_table(tables, name), "table") for name in tables if name not in ("simulator", "prior")]
    places.append((_table(tables, "rounds"), "observation"))
    if ".py:" in str(likelihoods.get("function")):
        places.append((likelihoods, "function"))
    for compressor in [tables.get("compressor"), *_get_list(_table(tables, "campaign"), "compressors")]:
        if isinstance(compressor, dict) and str(compressor.get("initial_weights")) not in shipped_models():
            places.append((compressor, "initial_weights"))
    entries: list[tuple[Any, str | int]] = [(table, key) for table, key in places if key in table]
    for term in terms:
        sources = _get_list(term, "table")
        entries += [(sources, index) for index, source in enumerate(sources) if source != PUBLISHED_TABLE]
    return [(container, key) for container, key in entries if isinstance(container[key], str) and container[key]]


def _get_list(table: Tables, key: str) -> list[Any]:
    """A list that is missing or mistyped counts as empty here; checking the config then names it."""
    return table[key] if isinstance(table.get(key), list) else []


def _noting_estimator(noted: Tables, change: Tables) -> Tables:
    earlier = {} if "estimators" in _table(change, "campaign") else noted
    return merged(earlier, _table(change, "estimator"))


def _require_effect(estimator: Tables, tables: Tables) -> None:
    """A campaign is fitted in place of [estimator], which may then only repeat what the campaign says of its kind."""
    campaign = _table(tables, "campaign").get("estimators")
    if not estimator or not campaign or not isinstance(campaign, list):
        return
    entries = [entry for entry in campaign if isinstance(entry, dict)]
    alike = [entry for entry in entries if entry.get("kind") == estimator.get("kind", entry.get("kind"))]
    if not alike or any(merged(entry, estimator) != entry for entry in alike):
        raise BadInput(
            f"estimator = {estimator} would have no effect, because campaign.estimators are fitted in its place; "
            "put these settings into the entries of campaign.estimators, or set campaign.estimators = []"
        )
