"""Methods that cluster a window of pseudo-documents afresh from time to time."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Final, NamedTuple

import msgspec
import numpy as np
from numpy.random import Generator, default_rng

from models.arrays import Floats
from models.clustering.kmeans import nearest
from models.goals.methods.base import Cluster, Context, GoalMethod, Search, pattern_of
from models.goals.pseudo_documents import NOTHING_EARLIER, Earlier, Space
from models.goals.window import StoredWindow, Window
from models.measures.cap import cap

MAX_CLUSTERS: Final = 5
_REFIT_GROWTH: Final = 0.5


class Sessions(NamedTuple):
    """A window's distinct pseudo-documents."""

    space: Space
    documents: Floats
    weights: Floats


class _State(msgspec.Struct, array_like=True, gc=False):
    window: StoredWindow = msgspec.field(default_factory=StoredWindow)
    clusters: list[Cluster] = []
    since_fit: int = 0
    fitted_on: float = 0.0


class PeriodicMethod(GoalMethod):
    """A subclass finds centres, and each result goes to the nearest. Between fits, sessions only move the shares."""

    def __init__(self, context: Context | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._window = Window(self._state.window)

    @abstractmethod
    def centres(self, sessions: Sessions, random: Generator) -> Floats: ...

    def memberships(self, documents: Floats, centres: Floats) -> Floats:
        """How much each document counts for each centre."""
        return np.asarray(np.eye(len(centres))[nearest(documents, centres)])

    def pages(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        return self._window.latest()

    def learn_one(self, x: Search, earlier: Earlier = NOTHING_EARLIER) -> None:
        if any(x.values()):
            self._window.add(pattern_of(x), earlier)
            self._state.since_fit += 1
            if (goal := self.predict_one(x)) >= 0:
                self._state.clusters[goal].sessions += 1

    def fade(self, factor: float) -> None:
        self._window.fade(factor)
        self._state.fitted_on *= factor
        for cluster in self._state.clusters:
            cluster.sessions *= factor

    def refresh(self, final: bool = False) -> None:
        state = self._state
        if state.since_fit and (final or state.since_fit >= _REFIT_GROWTH * state.fitted_on):
            sessions = self._sessions()
            # Seeded by the data, so that a replay repeats itself.
            state.clusters = self._fit(sessions, default_rng(len(self._window))) if len(sessions.weights) else []
            state.since_fit, state.fitted_on = 0, float(sessions.weights.sum())

    def clusters(self) -> list[Cluster]:
        return self._state.clusters

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.replace(self._state, window=self._window.snapshot()))

    def best_by_cap(self, candidates: Iterable[Floats], space: Space) -> Floats:
        """The centres whose grouping has the highest mean CAP over the window; on a tie, the first."""
        pages, gamma = self._window.patterns(), self.context.settings.cap_gamma

        def total_cap(centres: Floats) -> float:
            group_of = dict(zip(space.row, _places(space, centres), strict=True))
            lists = {shown: [group_of.get(slot, -1) for slot in shown] for shown, _ in pages}
            return sum(weight * cap(lists[shown], clicked).cap(gamma) for (shown, clicked), weight in pages.items())

        return max(candidates, key=total_cap)

    def _sessions(self) -> Sessions:
        space, weights = Space(self.context.vectors(), self.context.settings), defaultdict[Earlier, float](float)
        for page, weight in self._window:
            weights[space.feedback(page.shown, page.clicked, page.earlier)] += weight
        documents = np.array([space.document(feedback) for feedback in weights]).reshape(len(weights), len(space.terms))
        telling = documents.any(1)
        return Sessions(space, documents[telling], np.array(list(weights.values()))[telling])

    def _fit(self, sessions: Sessions, random: Generator) -> list[Cluster]:
        centres, space = self.centres(sessions, random), sessions.space
        clusters = [
            Cluster(size, {}) for size in (sessions.weights @ self.memberships(sessions.documents, centres)).tolist()
        ]
        closeness = (space.results @ centres.T).tolist()
        for (slot, row), place in zip(space.row.items(), _places(space, centres), strict=True):
            if place >= 0:
                clusters[place].members[slot] = closeness[row][place]
        return [cluster for cluster in clusters if cluster.members]


def _places(space: Space, centres: Floats) -> list[int]:
    """Each result's nearest centre by cosine, or -1 if it has nothing in common with any."""
    cosines = space.results @ centres.T / np.linalg.norm(centres, axis=1)
    return list(np.where(cosines.max(1) > 1e-3, cosines.argmax(1), -1).tolist())
