"""The `river` method: River's TextClust on each feedback session's pseudo-document."""

from collections.abc import Sequence
from typing import Final

import msgspec

from models.goals.methods.base import Cluster, Context, GoalMethod, Search, clicked_slots
from models.goals.micro_clusters import Micro, MicroClusters, centre_cosine, merged
from models.goals.pseudo_documents import clicked_document, identity_term, result_document
from models.text.vectors import Vector, strongest

_RADIUS: Final = 0.75
_MERGE_COSINE: Final = 0.33
_MAX_MICRO_CLUSTERS: Final = 24
_TERMS_A_CLUSTER: Final = 50
_FADED_AWAY: Final = 0.1
_STRAY_SESSIONS: Final = 2.0


class RiverMethod(GoalMethod):
    """Micro-clusters take sessions as they arrive, and those that resemble each other make one goal."""

    def __init__(self, context: Context | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._river = MicroClusters(_RADIUS, msgspec.msgpack.decode(state, type=list[Micro]) if state else [])
        self._documents: dict[int, Vector] = {}
        self._documents_of: dict[int, Vector] | None = None

    def learn_one(self, x: Search, earlier: Sequence[int] = ()) -> None:
        vectors = self.context.vectors()
        if vectors is not self._documents_of:
            self._documents, self._documents_of = {}, vectors
        slots = [slot for slot in clicked_slots(x) if slot in vectors]
        for slot in slots:
            if slot not in self._documents:
                self._documents[slot] = result_document(slot, vectors[slot])
        if slots:
            self._river.learn(clicked_document([self._documents[slot] for slot in slots]))
            if len(self._river) > 2 * _MAX_MICRO_CLUSTERS:
                self.fade(1.0)

    def fade(self, factor: float) -> None:
        heaviest = sorted(self._river.micros(), key=lambda micro: -micro[0])[:_MAX_MICRO_CLUSTERS]
        faded = [
            (weight * factor, {term: value * factor for term, value in strongest(terms, _TERMS_A_CLUSTER).items()})
            for weight, terms in heaviest
            if weight * factor > _FADED_AWAY
        ]
        self._river = MicroClusters(_RADIUS, faded)

    def clusters(self) -> list[Cluster]:
        macros = [m for m in merged(self._river.micros(), centre_cosine, _MERGE_COSINE) if m[0] > _STRAY_SESSIONS]
        clusters = [Cluster(weight, {}) for weight, _ in macros]
        for slot in self.context.vectors() if macros else ():
            clicks = [terms.get(identity_term(slot), 0.0) for _, terms in macros]
            if most := max(clicks):
                clusters[clicks.index(most)].members[slot] = most
        return [cluster for cluster in clusters if cluster.members]

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(self._river.micros())
