"""A query's latest clicked pages: the bounded, fading summary that macro steps work on."""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from itertools import compress, count
from typing import Any, Final, NamedTuple

from msgspec import Struct
from river.base import Clusterer

from models.arrays import Floats
from models.goals.mixture.click_model import ClickModelStats, MixtureModel
from models.goals.settings import GoalSettings
from models.text.clusters import text_clusters
from models.text.vectors import Vector

MAX_WINDOW_IMPRESSIONS: Final = 1000
_MAX_CELLS: Final = 7500
_AGE_STEPS: Final = 16
_FADED_AWAY: Final = 8 * _AGE_STEPS


ClickPattern = tuple[tuple[int, ...], tuple[int, ...]]
"""The slots shown, and the positions clicked from the top down."""


class Feedback(NamedTuple):
    """Slots from the same session's earlier pages."""

    clicked: tuple[int, ...] = ()
    skipped: tuple[int, ...] = ()


NO_FEEDBACK: Final = Feedback()


class WindowEntry(Struct, gc=False):
    pattern: ClickPattern
    earlier: Feedback
    born: int
    """The window's age when it came, in sixteenths of a half-life."""

    @property
    def shown(self) -> tuple[int, ...]:
        return self.pattern[0]

    @property
    def clicked(self) -> tuple[int, ...]:
        return self.pattern[1]


class StoredWindow(Struct, array_like=True, gc=False):
    age: float = 0.0
    lists: list[tuple[int, ...]] = []
    pages: list[tuple[int, tuple[int, ...], Feedback, int]] = []


class ImpressionWindow:
    """Equal lists are stored once, so a query whose list keeps changing remembers fewer pages."""

    def __init__(
        self, stored: StoredWindow, max_pages: int = MAX_WINDOW_IMPRESSIONS, max_cells: int = _MAX_CELLS
    ) -> None:
        self._max_pages, self._max_cells = max_pages, max_cells
        self._age = stored.age
        self._pages: deque[WindowEntry] = deque()
        self._lists: dict[tuple[int, ...], int] = {}
        self._cells = 0
        for number, clicked, earlier, born in stored.pages:
            self._append(WindowEntry((stored.lists[number], clicked), earlier, born))

    def __len__(self) -> int:
        return len(self._pages)

    def __iter__(self) -> Iterator[tuple[WindowEntry, float]]:
        """Each page with its weight, oldest first."""
        born = [page.born for page in self._pages]
        weights = {age: min(1.0, 2 ** ((age - self._age) / _AGE_STEPS)) for age in set(born)}
        return zip(self._pages, map(weights.__getitem__, born), strict=True)

    def latest(self) -> list[ClickPattern]:
        return [page.pattern for page in self._pages]

    def patterns(self) -> dict[ClickPattern, float]:
        """The summed weight of each distinct page."""
        weights: dict[ClickPattern, float] = {}
        for page, weight in self:
            weights[page.pattern] = weights.get(page.pattern, 0.0) + weight
        return weights

    def add(self, pattern: ClickPattern, earlier: Feedback = NO_FEEDBACK) -> None:
        self._append(WindowEntry(pattern, earlier, round(self._age)))
        while len(self._pages) > self._max_pages or self._cells > self._max_cells:
            self._drop_oldest()

    def decay(self, factor: float) -> None:
        self._age -= _AGE_STEPS * math.log2(max(factor, 1e-9))
        while self._pages and self._age - self._pages[0].born > _FADED_AWAY:
            self._drop_oldest()

    def snapshot(self) -> StoredWindow:
        numbers = {shown: number for number, shown in enumerate(self._lists)}
        pages = [(numbers[page.pattern[0]], page.pattern[1], page.earlier, page.born) for page in self._pages]
        return StoredWindow(self._age, list(numbers), pages)

    def _append(self, page: WindowEntry) -> None:
        self._pages.append(page)
        shown = page.pattern[0]
        uses = self._lists[shown] = self._lists.get(shown, 0) + 1
        self._cells += _size(page) + (len(shown) if uses == 1 else 0)

    def _drop_oldest(self) -> None:
        page = self._pages.popleft()
        shown = page.pattern[0]
        self._cells -= _size(page)
        uses = self._lists[shown] = self._lists[shown] - 1
        if not uses:
            del self._lists[shown]
            self._cells -= len(shown)


def _size(page: WindowEntry) -> int:
    return 4 + len(page.pattern[1]) + len(page.earlier.clicked) + len(page.earlier.skipped)


ClickVector = dict[Any, int]
"""A page: the slot of each result, from the top down, and 1 if it was clicked or else 0."""

NO_GOAL = -1
_MODULES: Final = {"mixture": "models.goals.mixture.method", "river": "models.goals.river"}


class Cluster(Struct, gc=False):
    sessions: float
    """The faded number of feedback sessions that wanted it."""
    members: dict[int, float]
    """Its results' slots, each with how much it is wanted."""


@dataclass(frozen=True)
class MethodContext:
    vectors: Callable[[], dict[int, Vector]] = dict
    """The vector of each result that the query still knows. The same object, until any of them changes."""
    click_stats: ClickModelStats = field(default_factory=ClickModelStats)
    """Shared by an app's queries."""
    settings: GoalSettings = field(default_factory=GoalSettings)
    embeddings: Callable[[], Floats | None] = lambda: None
    """A row for each of the vectors, if there is an encoder."""


class GoalMethod(Clusterer):
    """A River clusterer of one query's searches. `snapshot()` gives plain data that the constructor takes back."""

    def __init__(self, context: MethodContext | None = None, state: bytes = b"") -> None:
        self.context = context or MethodContext()
        self.state = state

    @property
    def needs_refit(self) -> bool:
        """Whether recent pages fit so badly that a `refresh` should not wait."""
        return False

    @abstractmethod
    def learn_one(self, x: ClickVector, earlier: Feedback = NO_FEEDBACK) -> None: ...

    @abstractmethod
    def decay(self, factor: float) -> None: ...

    @abstractmethod
    def clusters(self) -> list[Cluster]:
        """The goals as of the last `refresh`. No result is in two."""

    @abstractmethod
    def snapshot(self) -> bytes: ...

    @staticmethod
    def text_clusters(vectors: dict[int, Vector]) -> list[list[int]]:
        """How it groups a list whose query has too few clicks."""
        return text_clusters(vectors)

    def pages(self) -> list[ClickPattern]:
        """The clicked pages that it remembers, oldest first: their slots, and the positions clicked."""
        return []

    def click_model(self) -> MixtureModel | None:
        """How the query's results are clicked, if the method has fitted that."""
        return None

    def refresh(self, final: bool = False) -> None:
        """The macro step, which a method may skip while it has little to gain. A `final` one is never skipped."""

    def predict_one(self, x: ClickVector) -> int:
        """The index into `clusters()` of the goal that has most of the clicked results, or `NO_GOAL`."""
        hits = [sum(slot in cluster.members for slot in clicked_slots(x)) for cluster in self.clusters()]
        return hits.index(max(hits)) if any(hits) else NO_GOAL


def clicked_slots(x: ClickVector) -> list[int]:
    return [slot for slot, clicked in x.items() if clicked]


def pattern_of(x: ClickVector) -> ClickPattern:
    return tuple(x), tuple(compress(count(), x.values()))


def method_class(name: str) -> type[GoalMethod]:
    """Imported on first use, so that a run pays only for its own method."""
    found: type[GoalMethod] = getattr(
        import_module(_MODULES.get(name, "models.goals.baselines.methods")), f"{name.title()}Method"
    )
    return found


def open_method(context: MethodContext, state: bytes = b"") -> GoalMethod:
    return method_class(context.settings.goal_method)(context, state)
