"""Units, and the description of a setting, from which its option, variable and TOML line are made."""

from collections.abc import Sequence
from dataclasses import field
from typing import Final, TypeVar

T = TypeVar("T")

SECOND: Final = 1000
MINUTE: Final = 60 * SECOND
HOUR: Final = 60 * MINUTE
DAY: Final = 24 * HOUR
MEGABYTE: Final = 10**6


def setting(default: T, about: str, *, choices: Sequence[str] = (), most: float = 100, secret: bool = False) -> T:
    """A dataclass field that users can set. A name ending in `_ms` is a duration, and one in `_bytes` a size."""
    return field(default=default, repr=not secret, metadata={"about": about, "choices": choices, "most": most})


def name_of(field_name: str) -> str:
    """A setting's name, as users write it."""
    return field_name.removesuffix("_ms").removesuffix("_bytes").replace("_", "-")
