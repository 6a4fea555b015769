"""The `river` method: River's TextClust on each feedback session's pseudo-document."""

from typing import Final

import msgspec

from models.goals.method import NO_FEEDBACK, ClickVector, Cluster, Feedback, GoalMethod, MethodContext
from models.goals.pseudo_documents import ResultSpace, identity_term
from models.text.clusters import Micro, MicroClusters, centre_cosine, merged
from models.text.vectors import dot, strongest, unit

# A session joins a micro-cluster within this cosine distance, and micro-clusters this similar make one goal. Raising
# the first or lowering the second gives fewer, broader goals.
_RADIUS: Final = 0.75
_MERGE_COSINE: Final = 0.33
# These three bound a query's state.
_MAX_MICRO_CLUSTERS: Final = 24
_TERMS_PER_CLUSTER: Final = 60
# A result that no cluster has a click on needs text this similar to join one.
_MIN_TEXT_COSINE: Final = 0.1
_MIN_WEIGHT: Final = 0.1
# A cluster of no more sessions than this is noise.
_NOISE_SESSIONS: Final = 2.0


class RiverMethod(GoalMethod):
    """Micro-clusters take sessions as they arrive, and those that resemble each other make one goal."""

    def __init__(self, context: MethodContext | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._river = MicroClusters(_RADIUS, msgspec.msgpack.decode(state, type=list[Micro]) if state else [])
        self._space: ResultSpace | None = None

    def learn_one(self, x: ClickVector, earlier: Feedback = NO_FEEDBACK) -> None:
        clicked = [position for position, hit in enumerate(x.values()) if hit]
        if not clicked:
            return
        if self._space is None or self._space.vectors is not self.context.vectors():
            self._space = ResultSpace(self.context.vectors(), self.context.settings)
        space = self._space
        document = space.document(space.feedback(list(x), clicked, earlier))
        self._river.learn({space.terms[column]: float(document[column]) for column in document.nonzero()[0]})
        if len(self._river) > 2 * _MAX_MICRO_CLUSTERS:
            self.decay(1.0)

    def decay(self, factor: float) -> None:
        heaviest = sorted(self._river.micros(), key=lambda micro: -micro[0])[:_MAX_MICRO_CLUSTERS]
        decayed = [
            (weight * factor, {term: value * factor for term, value in strongest(terms, _TERMS_PER_CLUSTER).items()})
            for weight, terms in heaviest
            if weight * factor > _MIN_WEIGHT
        ]
        self._river = MicroClusters(_RADIUS, decayed)

    def clusters(self) -> list[Cluster]:
        macros = [m for m in merged(self._river.micros(), centre_cosine, _MERGE_COSINE) if m[0] > _NOISE_SESSIONS]
        clusters = [Cluster(weight, {}) for weight, _ in macros]
        for slot, vector in self.context.vectors().items() if macros else ():
            clicks = [terms.get(identity_term(slot), 0.0) for _, terms in macros]
            if not any(clicks):
                # The clicked-and-skipped form drops any term that only one of several clicked results has.
                clicks = [max(0.0, dot(vector, unit(terms)) - _MIN_TEXT_COSINE) for _, terms in macros]
            if most := max(clicks):
                clusters[clicks.index(most)].members[slot] = most
        return [cluster for cluster in clusters if cluster.members]

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(self._river.micros())
