"""Units of time, and the description of a setting, from which its option, variable and TOML line are made."""

from collections.abc import Sequence
from dataclasses import field
from typing import Final, TypeVar

T = TypeVar("T")

SECOND: Final = 1000
MINUTE: Final = 60 * SECOND
HOUR: Final = 60 * MINUTE
DAY: Final = 24 * HOUR


def setting(default: T, about: str, *, choices: Sequence[str] = (), most: float = 100, secret: bool = False) -> T:
    """A dataclass field that users can set. A name ending in `_ms` is a duration."""
    return field(default=default, repr=not secret, metadata={"about": about, "choices": choices, "most": most})
