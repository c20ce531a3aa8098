"""Looking things up in a user's TOML file, where any value can have the wrong type."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gpuenv.base.errors import InputError
from gpuenv.base.text import listing


def _wrong_type(keys: Iterable[str], expected: str) -> InputError:
    return InputError(f"`{'.'.join(keys)}` must be {expected}", hints=["correct that entry"])


def table_at(table: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    for depth, key in enumerate(keys, start=1):
        table = table.get(key, {})
        if not isinstance(table, Mapping):
            raise _wrong_type(keys[:depth], "a table")
    return table


def text_at(table: Mapping[str, Any], *keys: str) -> str | None:
    value = table_at(table, *keys[:-1]).get(keys[-1])
    if value is not None and not isinstance(value, str):
        raise _wrong_type(keys, "text")
    return value


def texts_at(table: Mapping[str, Any], *keys: str) -> list[str]:
    """A list of strings; one string counts as a list of one."""
    value = table_at(table, *keys[:-1]).get(keys[-1], [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise _wrong_type(keys, "a list of strings")
    return list(values)


def tables_at(table: Mapping[str, Any], *keys: str) -> list[Mapping[str, Any]]:
    """A list of tables; one table counts as a list of one."""
    value = table_at(table, *keys[:-1]).get(keys[-1], [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, Mapping) for item in values):
        raise _wrong_type(keys, "a table or a list of tables")
    return list(values)


def unknown_choice(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    hint = f"choose from {listing(choices)}" if choices else f"drop `--{kind}`: the file has none"
    return InputError(f"there is no {kind} `{name}`", hints=[hint])
