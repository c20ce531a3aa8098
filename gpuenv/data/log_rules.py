"""The errors that are recognised by a pattern alone, from `index_cache/log_rules.toml`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpuenv.data.tables import read_toml


class LogRule(NamedTuple):
    """An `[[explain]]` table. The file says what its keys mean."""

    patterns: Sequence[str]
    code: str
    cause: str
    package: str | None = None
    fix: str = ""
    manual: bool = False
    advice: Literal["torch", "compile"] | None = None
    not_after: str | None = None


def log_rules() -> list[LogRule]:
    return [LogRule(**table) for table in read_toml("log_rules.toml")["explain"]]


def build_hints() -> dict[str, str]:
    """Return the hint for each pattern in a compiler's error, in the order to try them."""
    return {table["pattern"]: table["hint"] for table in read_toml("log_rules.toml")["build"]}
