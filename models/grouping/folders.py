"""A grouped list, before it is put in order."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Folder:
    id: str
    label: str
    results: list[str]
    """In the engine's order. It has those of its children too."""
    value: Callable[[str], float]
    """How well a result fits it: a cosine, or a classifier's margin."""
    share: float | None = None
    """Of the query's users, if clicks have shown it."""
    children: list["Folder"] = field(default_factory=list)
