"""--map and --drop match names in any case, units in any notation, and nothing else."""

import shlex
import tomllib

import numpy as np
import pytest

from hpc.errors import BadInput
from reion.io.dataset import Variable
from reion.io.name_mapping import COMMAND_LINE_HINT, CONFIG_HINT, NameMapping


def test_names_ignore_case_and_units_ignore_notation():
    mapping = NameMapping({"Band": "freq_MHz"}, ["km/s", "mK"])
    assert [mapping.map_name(name) for name in ("BAND", "other")] == ["freq_MHz", "other"]
    assert [mapping.map_unit(unit) for unit in ("km s-1", "m/s", "mK", "MK")] == ["", "m/s", "", "MK"]


@pytest.mark.parametrize(("entry", "expected"), [("K", ("k", "")), ("k", ("", "K"))])
def test_a_unit_and_an_array_that_differ_in_case_are_distinct(entry, expected):
    mapping = NameMapping(dropped=[entry]).bind(["k"], ["K"])
    assert (mapping.map_name("k"), mapping.map_unit("K")) == expected


def test_dropping_a_group_drops_its_variables():
    mapping = NameMapping({"band": "frequency", "K_RJ": "K"}, ["run/extra"])
    assert mapping.map_variable(Variable("run/extra/seeing", np.ones(2))) is None
    mapped = mapping.map_variable(Variable("run/cube", np.ones(2), "K_RJ", ("band",)))
    assert (mapped.unit, mapped.dimensions) == ("K", ("frequency",))


def test_only_the_users_entries_must_match_in_some_file():
    mapping = NameMapping({"a": "x"}, ["b"], defaults=NameMapping({"A": "y", "c": "z"}))
    assert mapping.bind(["A"]).map_name("A") == "x"
    with pytest.raises(BadInput, match="names `b`, which no file has"):
        mapping.validate_all_matched()
    mapping.bind(["B"])
    mapping.validate_all_matched()


def test_hints_quote_names_for_the_shell_and_for_toml():
    name = 'it\'s "σ" $HOME'
    assert shlex.split(COMMAND_LINE_HINT.format_map(name, "x")) == ["--map", f"{name}=x"]
    assert tomllib.loads(CONFIG_HINT.format_drop(name)) == {"simulator": {"drop": [name]}}
