"""The base of every table of settings, and how stored settings outlive new ones.

Defaults come in numbered editions. A setting that an edition adds, or whose default it changes, says so:

    smoothing: Annotated[float, Added(edition=2, before=0.0)] = 1.5

Settings that are read under an earlier edition then take the value `before` where they state none.
"""

import contextvars
import hashlib
import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_serializer, model_validator

FIRST_EDITION, LATEST_EDITION = 1, 3

current_edition = contextvars.ContextVar("edition of the defaults", default=LATEST_EDITION)


@dataclass(frozen=True, kw_only=True, eq=False)
class Changed:
    """Marks a setting whose default was `before` until `edition`."""

    edition: int
    before: Any


class Added(Changed):
    """Marks a setting that came with `edition`. At the value `before`, everything works as it did without it."""


@contextmanager
def defaults_of(edition: int) -> Iterator[None]:
    """Within the block, settings are read with the defaults of that edition."""
    token = current_edition.set(edition)
    try:
        yield
    finally:
        current_edition.reset(token)


class Settings(BaseModel):
    """Frozen and keyword-only. Unknown keys, NaN, and `true` or "3" for a number are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)

    @classmethod
    def model_validate(cls, table: Any, **options: Any) -> Self:  # type: ignore[override]
        """Read a table under the present edition.

        Settings that code constructs always have the latest, even if their module is first imported meanwhile.
        """
        options["context"] = {"edition": current_edition.get()}
        return super().model_validate(table, **options)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_over_defaults(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            if key not in cls.model_fields:
                raise ValueError(f"{key} = {brief(value)} is not a setting; allowed: {', '.join(cls.model_fields)}")
        edition = (info.context or {}).get("edition", LATEST_EDITION)
        defaults = cls._earlier_defaults(edition, Changed)
        # A table given for a nested setting changes only its own keys of that setting's default.
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Settings) and (name in given or edition < LATEST_EDITION):
                defaults.setdefault(name, field.default._stated(edition))
        tables = [key for key, value in given.items() if isinstance(value, dict) and cls._is_nested(key, defaults)]
        return defaults | given | {key: defaults[key] | given[key] for key in tables}

    @classmethod
    def _is_nested(cls, name: str, defaults: dict[str, Any]) -> bool:
        return isinstance(cls.model_fields[name].default, Settings) and isinstance(defaults[name], dict)

    def _stated(self, edition: int) -> dict[str, Any]:
        """The values that were given to construct these settings, less those that came after `edition`."""
        names = self.model_fields_set - self._earlier_defaults(edition, Added).keys()
        values = {name: value for name, value in self if name in names}
        return {
            name: value._stated(edition) if isinstance(value, Settings) else value for name, value in values.items()
        }

    @classmethod
    def _earlier_defaults(cls, edition: int, kind: type[Changed]) -> dict[str, Any]:
        """Of several changes since `edition`, the first knows the default that held then."""
        newest_first = sorted(cls._marks(kind), key=lambda pair: -pair[1].edition)
        return {name: mark.before for name, mark in newest_first if mark.edition > edition}

    @classmethod
    def _marks(cls, kind: type[Changed]) -> list[tuple[str, Changed]]:
        return [(name, m) for name, field in cls.model_fields.items() for m in field.metadata if isinstance(m, kind)]

    @model_serializer(mode="wrap")
    def _without_idle_additions(self, dump: Any, info: Any) -> Any:
        values = dump(self)
        if info.context == "identity":
            for name, mark in self._marks(Added):
                if name in values and values[name] == mark.before:
                    del values[name]
        return values

    def identity(self, **selection: Any) -> dict[str, Any]:
        """These settings as JSON values that stay the same when a later edition adds settings.

        `selection` is pydantic's `include` or `exclude`.
        """
        return self.model_dump(mode="json", context="identity", **selection)


def brief(value: Any) -> str:
    """A value for a message, with long lists cut short."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 300
    return shortener.repr(value)


def explain(error: ValidationError) -> str:
    """One line a mistake, with the key, its value and what is allowed.

    A check on a whole table starts its message with the key at fault, so the table's name leads into it.
    """
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            lines.append(f"{key} is required")
        elif problem["type"] == "value_error" and isinstance(problem["input"], dict | Settings):
            lines.append(f"{key}.{message}".lstrip("."))
        else:
            lines.append(f"{key} = {brief(problem['input'])}: {message.replace('Input should', 'it should')}")
    return "\n".join(lines)


def fingerprint(*inputs: Any) -> str:
    """A short name that changes when any of the inputs (settings or JSON values) does.

    >>> fingerprint({"a": 1, "b": 2}) == fingerprint({"b": 2, "a": 1}) != fingerprint({"a": 1})
    True
    """
    text = json.dumps(inputs, sort_keys=True, default=lambda settings: settings.identity())
    return hashlib.sha256(text.encode()).hexdigest()[:16]
