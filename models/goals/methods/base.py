"""What a goal method takes and gives."""

from typing import Protocol

from msgspec import Struct

from models.text.vectors import Vector


class Search(Struct, array_like=True, gc=False):
    """One page, with results named by their slots."""

    shown: list[int]
    clicked: list[int]
    """Positions in `shown`, in the order of the clicks."""


class Cluster(Struct, gc=False):
    sessions: float
    """The faded number of feedback sessions that wanted it."""
    members: dict[int, float]
    """Its results' slots, each with how much it is wanted."""


class GoalMethod(Protocol):
    def learn(self, search: Search, vectors: dict[int, Vector]) -> None: ...

    def fade(self, factor: float) -> None: ...

    def clusters(self, vectors: dict[int, Vector], min_sessions: float) -> list[Cluster]:
        """The goals with enough support. No result is in two, and slots without a vector have been evicted."""

    def snapshot(self) -> bytes:
        """Plain data that the constructor takes back."""
