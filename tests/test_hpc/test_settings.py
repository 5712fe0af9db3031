"""Editions of the defaults: what was stored under the first keeps its meaning and its fingerprint."""

from typing import Annotated

from pydantic import SerializeAsAny

from hpc.settings import Added, Changed, Settings, defaults_of, fingerprint


class Inner(Settings):
    rate: float = 0.1
    epochs: Annotated[int, Changed(edition=2, before=10)] = 20
    warm_up: Annotated[int, Added(edition=2, before=0)] = 5


class Outer(Settings):
    plain: Inner = Inner()
    tuned: Inner = Inner(rate=0.5, epochs=7, warm_up=9)
    retuned: Annotated[Inner, Changed(edition=2, before={"rate": 0.3})] = Inner(rate=0.7, epochs=99)
    several: list[SerializeAsAny[Settings]] = []


def read(table, edition):
    with defaults_of(edition):
        return Outer.model_validate(table)


def test_the_first_edition_has_the_old_defaults_at_every_depth():
    assert read({}, 1).identity(exclude={"several"}) == {
        "plain": {"rate": 0.1, "epochs": 10},
        "tuned": {"rate": 0.5, "epochs": 7},
        "retuned": {"rate": 0.3, "epochs": 10},
    }
    assert read({}, 2) == Outer()


def test_a_nested_table_changes_only_its_keys_of_its_editions_default():
    table = {"retuned": {"warm_up": 1}}
    assert read(table, 1).retuned == Inner(rate=0.3, epochs=10, warm_up=1)
    assert read(table, 2).retuned == Inner(rate=0.7, epochs=99, warm_up=1)


def test_an_added_setting_changes_a_fingerprint_only_when_it_is_used():
    stored = {"rate": 0.1, "epochs": 20}
    assert fingerprint(Inner(warm_up=0)) == fingerprint(stored) != fingerprint(Inner())
    assert Outer(several=[Inner(warm_up=0)]).identity(include={"several"}) == {"several": [stored]}
    assert Inner(warm_up=0).model_dump() == stored | {"warm_up": 0}


def test_a_module_first_imported_for_an_old_file_keeps_the_latest_defaults():
    with defaults_of(1):

        class Late(Settings):
            inner: Inner = Inner()

        assert Late.model_validate({}).inner.warm_up == 0
    assert Late.model_validate({}).inner == Late.model_validate({"inner": {}}).inner == Inner()
