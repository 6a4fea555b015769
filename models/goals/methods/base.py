"""What a goal method takes and gives."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress, count
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from river.base import Clusterer

from models.arrays import Floats
from models.goals.mixture.browsing import Browsing
from models.goals.mixture.sample import Pattern
from models.goals.pseudo_documents import NOTHING_EARLIER, Earlier
from models.goals.settings import GoalSettings
from models.goals.text_clusters import text_clusters
from models.text.vectors import Vector

if TYPE_CHECKING:
    from models.goals.mixture.model import Model

Search = dict[Any, int]
"""A page: the slot of each result, from the top down, and 1 if it was clicked or else 0."""

NO_GOAL = -1


class Cluster(Struct, gc=False):
    sessions: float
    """The faded number of feedback sessions that wanted it."""
    members: dict[int, float]
    """Its results' slots, each with how much it is wanted."""


@dataclass(frozen=True)
class Context:
    vectors: Callable[[], dict[int, Vector]] = dict
    """The vector of each result that the query still knows. The same object, until any of them changes."""
    browsing: Browsing = field(default_factory=Browsing)
    """Shared by an app's queries."""
    settings: GoalSettings = field(default_factory=GoalSettings)
    embeddings: Callable[[], Floats | None] = lambda: None
    """A row for each of the vectors, if there is an encoder."""
    pause: Callable[[], None] = lambda: None
    """To be called between the steps of long work."""


class GoalMethod(Clusterer):
    """A River clusterer of one query's searches. `snapshot()` gives plain data that the constructor takes back."""

    def __init__(self, context: Context | None = None, state: bytes = b"") -> None:
        self.context = context or Context()
        self.state = state

    @property
    def surprised(self) -> bool:
        """Whether recent pages fit so badly that a `refresh` should not wait."""
        return False

    @abstractmethod
    def learn_one(self, x: Search, earlier: Earlier = NOTHING_EARLIER) -> None: ...

    @abstractmethod
    def fade(self, factor: float) -> None: ...

    @abstractmethod
    def clusters(self) -> list[Cluster]:
        """The goals as of the last `refresh`. No result is in two."""

    @abstractmethod
    def snapshot(self) -> bytes: ...

    @staticmethod
    def text_clusters(vectors: dict[int, Vector]) -> list[list[int]]:
        """How it groups a list whose query has too few clicks."""
        return text_clusters(vectors)

    def pages(self) -> list[Pattern]:
        """The clicked pages that it remembers, oldest first: their slots, and the positions clicked."""
        return []

    def click_model(self) -> "Model | None":
        """How the query's results are clicked, if the method has fitted that."""
        return None

    def refresh(self, final: bool = False) -> None:
        """The macro step, which a method may skip while it has little to gain. A `final` one is never skipped."""

    def predict_one(self, x: Search) -> int:
        """The index into `clusters()` of the goal that has most of the clicked results, or `NO_GOAL`."""
        hits = [sum(slot in cluster.members for slot in clicked_slots(x)) for cluster in self.clusters()]
        return hits.index(max(hits)) if any(hits) else NO_GOAL


def clicked_slots(x: Search) -> list[int]:
    return [slot for slot, clicked in x.items() if clicked]


def pattern_of(x: Search) -> Pattern:
    return tuple(x), tuple(compress(count(), x.values()))
