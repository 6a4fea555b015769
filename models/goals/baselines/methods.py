"""The `kmeans`, `bisecting`, `fuzzy`, `distributional` and `cuckoo` methods."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import msgspec
import numpy as np
from numpy.random import Generator, default_rng

from models.arrays import Floats, Ints
from models.goals.baselines.clustering import (
    bisections,
    cuckoo_search,
    fuzzy_means,
    kmeans,
    memberships,
    merge_similar,
    nearest,
)
from models.goals.method import (
    ClickedImpression,
    ClickPattern,
    Cluster,
    Feedback,
    GoalMethod,
    ImpressionWindow,
    MethodContext,
    StoredWindow,
)
from models.goals.pseudo_documents import ResultSpace, session_feedback
from models.measures.metrics import cap
from models.text.vectors import Vector, dense

# The largest k that is tried. Each k costs a clustering at every refit.
MAX_CLUSTERS: Final = 5
# A refit waits until new impressions number this many times those already fitted.
_REFIT_GROWTH: Final = 0.5
_KEYWORDS_PER_RESULT: Final = 6
# Clusters merge while their Jensen-Shannon divergence is below this. A higher limit gives fewer goals.
_DIVERGENCE_LIMIT: Final = 0.6
_MAX_CUCKOO_CLUSTERS: Final = 6
_POINTS_PER_CLUSTER: Final = 3


class PseudoDocuments(NamedTuple):
    """A window's distinct pseudo-documents."""

    space: ResultSpace
    documents: Floats
    weights: Floats


class _State(msgspec.Struct, array_like=True, gc=False):
    window: StoredWindow = msgspec.field(default_factory=StoredWindow)
    clusters: list[Cluster] = []
    since_fit: int = 0
    fitted_on: float = 0.0


class PeriodicMethod(GoalMethod):
    """A subclass finds centres, and each result goes to the nearest. Between fits, sessions only move the shares."""

    def __init__(self, context: MethodContext | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._window = ImpressionWindow(self._state.window)

    @abstractmethod
    def centres(self, sessions: PseudoDocuments, random: Generator) -> Floats: ...

    def memberships(self, documents: Floats, centres: Floats) -> Floats:
        """How much each document counts for each centre."""
        return np.asarray(np.eye(len(centres))[nearest(documents, centres)])

    def patterns(self) -> list[ClickPattern]:
        return self._window.latest()

    def learn_many(self, impressions: Sequence[ClickedImpression]) -> None:
        self._window.extend(impressions)
        self._state.since_fit += len(impressions)
        for (shown, clicked), _ in impressions:
            if (goal := self.predict_one({shown[position]: 1 for position in clicked})) >= 0:
                self._state.clusters[goal].sessions += 1

    def decay(self, factor: float) -> None:
        self._window.decay(factor)
        self._state.fitted_on *= factor
        for cluster in self._state.clusters:
            cluster.sessions *= factor

    def refresh(self, final: bool = False) -> None:
        state = self._state
        if state.since_fit and (final or state.since_fit >= _REFIT_GROWTH * state.fitted_on):
            sessions = self._sessions()
            # The generator is seeded by the data, so that a replay repeats itself.
            state.clusters = self._fit(sessions, default_rng(len(self._window))) if len(sessions.weights) else []
            state.since_fit = 0
            state.fitted_on = float(sessions.weights.sum())

    def clusters(self) -> list[Cluster]:
        return self._state.clusters

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.replace(self._state, window=self._window.snapshot()))

    def best_by_cap(self, candidates: Iterable[Floats], space: ResultSpace) -> Floats:
        """The centres whose grouping has the highest mean CAP over the window; on a tie, the first."""
        patterns = self._window.pattern_weights()
        gamma = self.context.settings.cap_gamma

        def total_cap(centres: Floats) -> float:
            group_of = dict(zip(space.row, _nearest_centres(space, centres), strict=True))
            lists = {shown: [group_of.get(slot, -1) for slot in shown] for shown, _ in patterns}
            return sum(weight * cap(lists[shown], clicked).cap(gamma) for (shown, clicked), weight in patterns.items())

        return max(candidates, key=total_cap)

    def _sessions(self) -> PseudoDocuments:
        space = ResultSpace(self.context.vectors())
        weights = defaultdict[Feedback, float](float)
        for entry, weight in self._window:
            weights[session_feedback(*entry.pattern, entry.earlier, self.context.settings, space.row)] += weight
        documents = np.array([space.document(feedback) for feedback in weights]).reshape(len(weights), len(space.terms))
        informative = documents.any(1)
        return PseudoDocuments(space, documents[informative], np.array(list(weights.values()))[informative])

    def _fit(self, sessions: PseudoDocuments, random: Generator) -> list[Cluster]:
        centres = self.centres(sessions, random)
        space = sessions.space
        sizes = sessions.weights @ self.memberships(sessions.documents, centres)
        # A centre that no session is near must not take results from those that have sessions.
        centres = centres[sizes > 0]
        clusters = [Cluster(size, {}) for size in sizes[sizes > 0].tolist()]
        closeness = (space.results @ centres.T).tolist()
        for (slot, row), centre in zip(space.row.items(), _nearest_centres(space, centres), strict=True):
            if centre >= 0:
                clusters[centre].members[slot] = closeness[row][centre]
        return [cluster for cluster in clusters if cluster.members]


def _nearest_centres(space: ResultSpace, centres: Floats) -> list[int]:
    """Each result's nearest centre by cosine, or -1 if it has nothing in common with any."""
    cosines = space.results @ centres.T / np.linalg.norm(centres, axis=1)
    return list(np.where(cosines.max(1) > 1e-3, cosines.argmax(1), -1).tolist())


class KmeansMethod(PeriodicMethod):
    """k-means, with the k that gives the best mean CAP."""

    def centres(self, sessions: PseudoDocuments, random: Generator) -> Floats:
        space, documents, weights = sessions
        return self.best_by_cap((kmeans(documents, weights, k, random) for k in range(1, MAX_CLUSTERS + 1)), space)


class BisectingMethod(PeriodicMethod):
    """Halves the loosest cluster again and again, and keeps the step with the best mean CAP."""

    def centres(self, sessions: PseudoDocuments, random: Generator) -> Floats:
        return self.best_by_cap(bisections(sessions.documents, sessions.weights, MAX_CLUSTERS, random), sessions.space)


class FuzzyMethod(PeriodicMethod):
    """Fuzzy c-means, in which a session can count partly for several goals. CAP chooses k."""

    def centres(self, sessions: PseudoDocuments, random: Generator) -> Floats:
        space, documents, weights = sessions
        starts = (kmeans(documents, weights, k, random) for k in range(1, MAX_CLUSTERS + 1))
        return self.best_by_cap((fuzzy_means(documents, weights, start) for start in starts), space)

    def memberships(self, documents: Floats, centres: Floats) -> Floats:
        return memberships(documents, centres)


class DistributionalMethod(PeriodicMethod):
    """Starts with a cluster for each keyword, and merges clusters whose keyword distributions are alike."""

    def centres(self, sessions: PseudoDocuments, random: Generator) -> Floats:
        space, documents, weights = sessions
        dictionary = np.unique(np.argsort(-space.results, axis=1, kind="stable")[:, :_KEYWORDS_PER_RESULT])
        keywords = documents[:, dictionary] + 1e-12
        strongest = keywords.argmax(1)
        shares = (np.unique(strongest)[:, None] == strongest) * weights
        merged = np.array([shares[group].sum(0) for group in merge_similar(shares @ keywords, _DIVERGENCE_LIMIT)])
        return np.asarray(merged @ documents / merged.sum(1, keepdims=True))


class CuckooMethod(PeriodicMethod):
    """Cuckoo search over k-means solutions, scored by Balanced BIC."""

    def centres(self, sessions: PseudoDocuments, random: Generator) -> Floats:
        space, documents, weights = sessions
        # Sessions repeat the same few results, and as independent points would justify any number of goals.
        # So the points are the results, each as the mean of the sessions that resemble it.
        points = (space.results @ documents.T * weights) @ documents
        points = points[points.any(1)] / np.linalg.norm(points[points.any(1)], axis=1, keepdims=True)
        labels = _cuckoo_labels(points, random)
        found = np.array([points[labels == label].mean(0) for label in np.unique(labels)])
        # Balanced BIC is undefined for one cluster, so CAP is asked whether one would do.
        return self.best_by_cap([points.mean(0, keepdims=True), found], space)

    @staticmethod
    def text_clusters(vectors: dict[int, Vector]) -> list[list[int]]:
        slots = [slot for slot, vector in vectors.items() if vector]
        if not slots:
            return []
        labels = _cuckoo_labels(dense([vectors[slot] for slot in slots])[0], default_rng(0))
        return [[slots[row] for row in np.flatnonzero(labels == label)] for label in np.unique(labels)]


def _cuckoo_labels(points: Floats, random: Generator) -> Ints:
    """Clusters in the main latent dimensions, because over all terms every point is far from every centre."""
    most = min(_MAX_CUCKOO_CLUSTERS, max(2, len(points) // _POINTS_PER_CLUSTER))
    axes = np.linalg.svd(points, full_matrices=False)[2][:most]
    latent = points @ axes.T
    latent /= np.maximum(np.linalg.norm(latent, axis=1, keepdims=True), 1e-9)
    return nearest(latent, cuckoo_search(latent, np.ones(len(points)), most, random))
