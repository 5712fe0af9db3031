"""From a file, a preset or a dict to a checked config, and to the further configs of its campaign."""

import copy
import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpc.errors import BadInput
from hpc.settings import FIRST_EDITION, LATEST_EDITION, defaults_of, explain
from reion.config.config import SIMULATORS_SECTIONS, Config
from reion.config.files import merged, read_tables
from reion.config.limits import require_within_limits
from reion.config.parts import load_plugins
from reion.reporting.text import flat_settings

ConfigSource = Config | Mapping[str, Any] | str | Path


def _validated(tables: Mapping[str, Any]) -> Config:
    edition = tables.get("defaults")
    try:
        with defaults_of(edition if isinstance(edition, int) else LATEST_EDITION):
            config = Config.model_validate(dict(tables))
    except ValidationError as error:
        raise BadInput(explain(error)) from None
    except UnicodeEncodeError as error:  # pydantic cannot pass on a message that names a file in Latin-1
        raise BadInput(error.object) from None
    config._given = copy.deepcopy(dict(tables))
    return config


def parse_config(tables: Mapping[str, Any]) -> Config:
    """The config of work that is yet to be done."""
    plugins = tables.get("plugins")
    load_plugins(plugins if isinstance(plugins, list) else ())
    config = _validated(tables)
    require_within_limits(config)
    variations(config)  # so that a mistake in one is found before any work
    return config


def stored_config(tables: Mapping[str, Any]) -> Config:
    """The config in a model, a set or a run's config.json.

    Limits that came later do not apply to it, and the plug-ins that it names are not imported.
    """
    return _validated({"defaults": FIRST_EDITION, **tables})


def load_config(source: ConfigSource, overrides: Iterable[str] = (), edition: int = LATEST_EDITION) -> Config:
    """Read and check a config.

    Args:
        source: a TOML file, a preset's name, a run's config.json, or a dict with the tables of such a file. A dict's
            paths are relative to the working folder, and its `simulator.function` may be the function itself.
        overrides: changes of the form "simulator.cells=32", with the value in TOML.
        edition: of the defaults that settings take where they are left out, unless the config names its own.

    Returns:
        A frozen config, which every call takes in place of a name.

    >>> load_config({"extends": "demo", "sets": {"test": 50}}, ["seed=2"]).sets.test
    50
    """
    if isinstance(source, Config):
        if overrides:
            raise BadInput("overrides apply to a file, a preset or a dict; pass them to the load_config that made this")
        return _continuing(source, edition)
    if not isinstance(source, Mapping | str | os.PathLike):
        raise BadInput(
            f"the config is of type {type(source).__name__}; allowed: a file, a preset, a dict or a Config. "
            "21cmFAST's InputParameters go into a dict, as simulator.template"
        )
    with defaults_of(edition):
        tables = read_tables(source, overrides)
    return parse_config(tables if edition == LATEST_EDITION else {"defaults": edition} | tables)


def _continuing(config: Config, edition: int) -> Config:
    """A config with the edition of the defaults that a run began with, unless it names its own."""
    if edition == config.defaults or not config._given or "defaults" in config._given:
        return config
    if parse_config(config._given) != config:
        return config  # a copy with changes, which the user's tables lack
    return parse_config(config._given | {"defaults": edition})


def variations(config: Config) -> dict[str, Config]:
    """The other configs that a campaign tries on the same simulations, under labels that say what they change.

    They are each compressor under each way of observing, the config's own included.
    """
    campaign = config.campaign
    if not (campaign.compressors or campaign.observing):
        return {}
    if config.design.summaries_only:
        raise BadInput("campaign.compressors and campaign.observing need whole simulations, not design.summaries_only")
    if others := {name for table in campaign.observing for name in table} - set(SIMULATORS_SECTIONS):
        raise BadInput(f"campaign.observing cannot change {min(others)}; allowed: {', '.join(SIMULATORS_SECTIONS)}")
    base = merged(config.model_dump(mode="json"), {"campaign": {"compressors": [], "observing": []}})
    found = {"": parse_config(base)}
    for observing, compressor in itertools.product([{}, *campaign.observing], [{}, *campaign.compressors]):
        tables = merged(base, observing)
        keeps_kind = compressor.get("kind", config.compressor.kind) == config.compressor.kind
        tables["compressor"] = merged(tables["compressor"], compressor) if keeps_kind else compressor
        changes = flat_settings(observing | {"compressor": compressor})
        with_defaults = [name for name, table in observing.items() if table == {}]
        label = " ".join([*with_defaults, *(f"{key}={text}" for key, text in changes.items())])
        try:
            varied = parse_config(tables)
        except BadInput as error:
            raise BadInput(f"campaign, with {label}: {error}") from None
        if varied not in found.values():
            found[label] = varied
    del found[""]
    return found
