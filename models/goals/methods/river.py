"""The `river` method: River's TextClust on each feedback session's pseudo-document."""

from typing import Any, Final

import msgspec
import numpy as np
from river.cluster import TextClust

from models.goals.methods.base import Cluster, Search
from models.goals.pseudo_documents import clicked_document, identity_term, result_document
from models.text.vectors import Vector, dot_products, strongest, total

_RADIUS: Final = 0.75
_MERGE_COSINE: Final = 0.33
_MAX_MICRO_CLUSTERS: Final = 24
_TERMS_A_CLUSTER: Final = 80
_FADED_AWAY: Final = 0.1
_NEVER: Final = 2**62

_Micro = tuple[float, Vector]


class RiverMethod:
    """Micro-clusters take sessions as they arrive, and those that resemble each other make one goal.

    TextClust's own fading is off. It deletes every term that weighs under about 1, which is all of a TF-IDF
    vector, and after a pause it fades the new session along with the old ones.
    """

    def __init__(self, snapshot: bytes = b"") -> None:
        self._documents: dict[int, Vector] = {}
        self._documents_of: dict[int, Vector] | None = None
        self._load(msgspec.msgpack.decode(snapshot, type=list[_Micro]) if snapshot else [])

    def learn(self, search: Search, vectors: dict[int, Vector]) -> None:
        if vectors is not self._documents_of:
            self._documents, self._documents_of = {}, vectors
        slots = [slot for position in search.clicked if (slot := search.shown[position]) in vectors]
        for slot in slots:
            if slot not in self._documents:
                self._documents[slot] = result_document(slot, vectors[slot])
        if slots:
            self._river.learn_one(clicked_document([self._documents[slot] for slot in slots]))
            if len(self._river.micro_clusters) > 2 * _MAX_MICRO_CLUSTERS:
                self.fade(1.0)

    def fade(self, factor: float) -> None:
        heaviest = sorted(self._micros(), key=lambda micro: -micro[0])[:_MAX_MICRO_CLUSTERS]
        self._load(
            [
                (weight * factor, {term: value * factor for term, value in strongest(terms, _TERMS_A_CLUSTER).items()})
                for weight, terms in heaviest
                if weight * factor > _FADED_AWAY
            ]
        )

    def clusters(self, vectors: dict[int, Vector], min_sessions: float) -> list[Cluster]:
        macros = [macro for macro in _merged(self._micros()) if macro[0] >= min_sessions]
        clusters = [Cluster(weight, {}) for weight, _ in macros]
        for slot in vectors if macros else ():
            clicks = [terms.get(identity_term(slot), 0.0) for _, terms in macros]
            if most := max(clicks):
                clusters[clicks.index(most)].members[slot] = most
        return [cluster for cluster in clusters if cluster.members]

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(self._micros())

    def _micros(self) -> list[_Micro]:
        return [(float(micro.weight), micro.tf) for micro in self._river.micro_clusters.values()]

    def _load(self, micros: list[_Micro]) -> None:
        river: Any = TextClust(_RADIUS, fading_factor=0, tgap=_NEVER, term_fading=False, auto_merge=False)
        # River numbers new micro-clusters from 0, so the loaded ones count down.
        for number, (weight, terms) in enumerate(micros, 1):
            river.micro_clusters[-number] = river.MicroCluster(terms, 0, weight, None, -number)
        self._river: Any = river


def _merged(micros: list[_Micro]) -> list[_Micro]:
    """Joins the two closest centres until none are close. River's own macro step must be told how many to make."""
    products = dot_products([terms for _, terms in micros])
    groups = [[index] for index in range(len(micros))]
    while len(groups) > 1:
        lengths = np.sqrt(products.diagonal())
        similarity = np.triu(products / np.outer(lengths, lengths), 1)
        keep, drop = divmod(int(similarity.argmax()), len(groups))
        if similarity[keep, drop] < _MERGE_COSINE:
            break
        products[keep] += products[drop]
        products[:, keep] += products[:, drop]
        products = np.delete(np.delete(products, drop, 0), drop, 1)
        groups[keep] += groups.pop(drop)
    return [(sum(micros[i][0] for i in group), total(micros[i][1] for i in group)) for group in groups]
