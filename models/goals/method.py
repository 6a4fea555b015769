"""The interface of a goal method, and the window of impressions that a method can keep.

Methods know a result only by its slot, a small number that the query's `ResultTable` gives it.
"""

import math
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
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

# These bound a window's impressions, and the numbers stored for them. A larger window gives steadier goals, and costs
# state and refit time.
MAX_WINDOW_IMPRESSIONS: Final = 1000
_MAX_CELLS: Final = 7500
# Ages are counted in sixteenths of a half-life, to be small to store. After 8 half-lives an impression is dropped.
_AGE_STEPS: Final = 16
_MAX_AGE: Final = 8 * _AGE_STEPS


ClickPattern = tuple[tuple[int, ...], tuple[int, ...]]
"""A clicked impression: the slots shown, and the positions clicked from the top down."""
NO_GOAL: Final = -1
# A method that is not listed here is looked for among the baselines. Its class is named after it, as in `RiverMethod`.
_MODULES: Final = {"mixture": "models.goals.mixture.method", "river": "models.goals.river"}


class Feedback(NamedTuple):
    """The results that a session clicked, and those that it skipped above a click."""

    clicked: tuple[int, ...] = ()
    skipped: tuple[int, ...] = ()


NO_FEEDBACK: Final = Feedback()
ClickedImpression = tuple[ClickPattern, Feedback]
"""Its clicks, and what its session did before it."""


class WindowEntry(Struct, gc=False):
    pattern: ClickPattern
    earlier: Feedback
    """The slots from the same session's earlier impressions."""
    added_at: int
    """The window's age when the impression was added."""

    @property
    def shown(self) -> tuple[int, ...]:
        return self.pattern[0]

    @property
    def clicked(self) -> tuple[int, ...]:
        return self.pattern[1]


class StoredWindow(Struct, array_like=True, gc=False):
    age: float = 0.0
    lists: list[tuple[int, ...]] = []
    entries: list[tuple[int, tuple[int, ...], Feedback, int]] = []
    """For each impression: an index into `lists`, the positions clicked, `earlier` and `added_at`."""


class ImpressionWindow:
    """A query's latest clicked impressions, with weights that decay.

    Equal lists are stored once, so a query whose list keeps changing has room for fewer impressions.
    """

    def __init__(
        self, stored: StoredWindow, max_entries: int = MAX_WINDOW_IMPRESSIONS, max_cells: int = _MAX_CELLS
    ) -> None:
        self._max_entries = max_entries
        self._max_cells = max_cells
        self._age = stored.age
        self._entries: deque[WindowEntry] = deque()
        self._lists: dict[tuple[int, ...], int] = {}
        self._cells = 0
        for number, clicked, earlier, added_at in stored.entries:
            self._append(WindowEntry((stored.lists[number], clicked), earlier, added_at))

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[tuple[WindowEntry, float]]:
        """Each impression with its weight, oldest first."""
        added_at = [entry.added_at for entry in self._entries]
        weights = {age: min(1.0, 2 ** ((age - self._age) / _AGE_STEPS)) for age in set(added_at)}
        return zip(self._entries, map(weights.__getitem__, added_at), strict=True)

    def latest(self) -> list[ClickPattern]:
        return [entry.pattern for entry in self._entries]

    def pattern_weights(self) -> dict[ClickPattern, float]:
        """The summed weight of each distinct impression."""
        weights: dict[ClickPattern, float] = {}
        for entry, weight in self:
            weights[entry.pattern] = weights.get(entry.pattern, 0.0) + weight
        return weights

    def extend(self, impressions: Iterable[ClickedImpression]) -> None:
        age = round(self._age)
        for pattern, earlier in impressions:
            self._append(WindowEntry(pattern, earlier, age))
        while len(self._entries) > self._max_entries or self._cells > self._max_cells:
            self._drop_oldest()

    def decay(self, factor: float) -> None:
        self._age -= _AGE_STEPS * math.log2(max(factor, 1e-9))
        while self._entries and self._age - self._entries[0].added_at > _MAX_AGE:
            self._drop_oldest()

    def snapshot(self) -> StoredWindow:
        numbers = {shown: number for number, shown in enumerate(self._lists)}
        entries = [
            (numbers[entry.pattern[0]], entry.pattern[1], entry.earlier, entry.added_at) for entry in self._entries
        ]
        return StoredWindow(self._age, list(numbers), entries)

    def _append(self, entry: WindowEntry) -> None:
        self._entries.append(entry)
        shown = entry.pattern[0]
        uses = self._lists[shown] = self._lists.get(shown, 0) + 1
        self._cells += _size(entry) + (len(shown) if uses == 1 else 0)

    def _drop_oldest(self) -> None:
        entry = self._entries.popleft()
        shown = entry.pattern[0]
        self._cells -= _size(entry)
        uses = self._lists[shown] = self._lists[shown] - 1
        if not uses:
            del self._lists[shown]
            self._cells -= len(shown)


def _size(entry: WindowEntry) -> int:
    return 4 + len(entry.pattern[1]) + len(entry.earlier.clicked) + len(entry.earlier.skipped)


ClickVector = dict[Any, int]
"""An impression as River takes it: each slot from the top down, with 1 if it was clicked and 0 if not."""


class Cluster(Struct, gc=False):
    sessions: float
    """The decayed number of feedback sessions that wanted it."""
    members: dict[int, float]
    """The slot of each of its results, with how much that result is wanted."""


@dataclass(frozen=True)
class MethodContext:
    """What a method may ask about its query and its app."""

    vectors: Callable[[], dict[int, Vector]] = dict
    """Gives each slot's TF-IDF vector. It returns the same object until a vector changes, so methods can cache."""
    click_stats: ClickModelStats = field(default_factory=ClickModelStats)
    """The statistics that all of the app's queries share."""
    settings: GoalSettings = field(default_factory=GoalSettings)
    embeddings: Callable[[], Floats | None] = lambda: None
    """A row for each of the vectors, if there is an encoder."""


class GoalMethod(Clusterer):
    """A River clusterer of one query's impressions. The constructor takes back what `snapshot` gave."""

    def __init__(self, context: MethodContext | None = None, state: bytes = b"") -> None:
        self.context = context or MethodContext()
        self.state = state

    @property
    def needs_refit(self) -> bool:
        """Whether recent impressions fit so badly that a `refresh` should not wait."""
        return False

    @property
    def is_proven(self) -> bool:
        """Whether the clusters have beaten one goal on impressions that they were not fitted on."""
        return False

    def learn_one(self, x: ClickVector, earlier: Feedback = NO_FEEDBACK) -> None:
        """Learns from one impression, and from what its session did before it."""
        if any(x.values()):
            self.learn_many([(pattern_of(x), earlier)])

    @abstractmethod
    def learn_many(self, impressions: Sequence[ClickedImpression]) -> None:
        """Learns from the clicked impressions of one tick, oldest first."""

    @abstractmethod
    def decay(self, factor: float) -> None:
        """Multiplies the weight of everything learned so far by the factor."""

    @abstractmethod
    def clusters(self) -> list[Cluster]:
        """The goals as of the last `refresh`. No result is in two."""

    @abstractmethod
    def snapshot(self) -> bytes: ...

    @staticmethod
    def text_clusters(vectors: dict[int, Vector]) -> list[list[int]]:
        """Groups the results of a query that has too few clicks."""
        return text_clusters(vectors)

    def patterns(self) -> list[ClickPattern]:
        """The clicked impressions that the method still holds, oldest first."""
        return []

    def click_model(self) -> MixtureModel | None:
        """How the query's results are clicked, if the method has fitted that."""
        return None

    def refresh(self, final: bool = False) -> None:
        """Reclusters, unless there is too little new data to be worth it. A `final` call always reclusters."""

    def predict_one(self, x: ClickVector) -> int:
        """The index into `clusters()` of the goal that has most of the clicked results, or `NO_GOAL`."""
        hits = [sum(x.get(slot, 0) for slot in cluster.members) for cluster in self.clusters()]
        return hits.index(max(hits)) if any(hits) else NO_GOAL


def pattern_of(x: ClickVector) -> ClickPattern:
    return tuple(x), tuple(compress(count(), x.values()))


def method_class(name: str) -> type[GoalMethod]:
    """Finds a method by its name. It is imported on first use, so a run loads only its own method."""
    module = import_module(_MODULES.get(name, "models.goals.baselines.methods"))
    found: type[GoalMethod] = getattr(module, f"{name.title()}Method")
    return found


def open_method(context: MethodContext, state: bytes = b"") -> GoalMethod:
    return method_class(context.settings.goal_method)(context, state)
