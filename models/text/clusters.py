"""Clusters text with River's TextClust, wrapped so that it takes TF-IDF vectors and can be stored as plain data."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, Final

import numpy as np

from models.text.vectors import Vector, dot, dot_products, total

_NEVER: Final = 2**62

Micro = tuple[float, Vector]
"""A micro-cluster: its weight, and the sum of the vectors that made it."""
# Micro-clusters take texts that have this cosine, and merge down to this mean cosine. Snippets share few words,
# so the second is low. Raising it gives more, smaller groups.
_JOIN_COSINE: Final = 0.3
_MERGE_COSINE: Final = 0.035
_TAG_WEIGHT: Final = 1e-6
# Merging compares every pair of clusters, so River does it only once in this many vectors.
_MERGE_EVERY: Final = 10


@cache
def _text_clust() -> Any:
    # River's clusterers take half a second to import, and most commands cluster nothing.
    from river.cluster import TextClust

    class CosineTextClust(TextClust):
        """River's own distance ignores the words that no cluster has yet, so one shared word can join any texts."""

        class Distances(TextClust.Distances):
            def cosine_distance(self, one: Any, other: Any, _idf: object) -> float:
                return 1 - dot(one.tf, other.tf) / math.hypot(*one.tf.values()) / math.hypot(*other.tf.values())

    return CosineTextClust


class MicroClusters:
    """TextClust with its own decay turned off. To decay the clusters, load scaled copies of them.

    River's decay deletes every term that weighs under about 1, which is all of a TF-IDF vector. After a pause it also
    decays the new vector along with the old ones.
    """

    def __init__(self, micros: list[Micro] | None = None, learned: int = 0, merges: bool = False) -> None:
        """`micros` came from `learned` vectors. With `merges`, clusters that grow close together become one."""
        self._river = _text_clust()(
            fading_factor=0,
            tgap=_MERGE_EVERY if merges else _NEVER,
            term_fading=False,
            micro_distance="cosine_distance" if merges else "tfidf_cosine_distance",
        )
        self._river.n += learned
        self._load(micros or [])

    def __len__(self) -> int:
        return len(self._river.micro_clusters)

    def learn(self, vector: Vector, min_cosine: float) -> None:
        """The vector joins the nearest cluster if that is close enough, and otherwise starts one."""
        self._river.radius = 1 - min_cosine
        self._river.learn_one(vector)

    def micros(self) -> list[Micro]:
        return [(float(micro.weight), micro.tf) for micro in self._river.micro_clusters.values()]

    def _load(self, micros: list[Micro]) -> None:
        # River numbers new micro-clusters from 0, so the loaded ones count down.
        for number, (weight, terms) in enumerate(micros, 1):
            self._river.micro_clusters[-number] = self._river.MicroCluster(terms, 0, weight, None, -number)


def _merged(micros: list[Micro], threshold: float) -> list[Vector]:
    """Merges clusters by their mean cosine until none are close. River's macro step needs to be told their number."""
    products = dot_products([terms for _, terms in micros])
    weights = np.array([weight for weight, _ in micros])
    groups = {index: [index] for index in range(len(micros))}
    open_pairs = np.triu(np.ones(products.shape, bool), 1)
    while len(groups) > 1:
        similarity = np.where(open_pairs, products / np.outer(weights, weights), -1)
        keep, drop = divmod(int(similarity.argmax()), len(micros))
        if similarity[keep, drop] < threshold:
            break
        products[keep] += products[drop]
        products[:, keep] += products[:, drop]
        weights[keep] += weights[drop]
        open_pairs[drop] = open_pairs[:, drop] = False
        groups[keep] += groups.pop(drop)
    return [total(micros[n][1] for n in group) for group in groups.values()]


def text_clusters(vectors: Mapping[int, Vector], min_cosine: float = _MERGE_COSINE) -> list[list[int]]:
    """River makes tight micro-clusters, which then join by their mean cosine. Results without text are left out."""
    river = MicroClusters()
    names = {f"#{number}": name for number, name in enumerate(vectors)}
    for tag, name in names.items():
        if vectors[name]:
            # River does not say which cluster took a vector, so each carries a tag too faint to affect distances.
            river.learn(vectors[name] | {tag: _TAG_WEIGHT}, _JOIN_COSINE)
    return [[name for tag, name in names.items() if tag in terms] for terms in _merged(river.micros(), min_cosine)]
