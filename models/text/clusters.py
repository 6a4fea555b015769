"""Clusters TF-IDF vectors: a stream of them with River's TextClust, and one list of them by average linkage."""

import math
from collections.abc import Mapping
from functools import cache
from itertools import compress
from typing import Any, Final

import numpy as np

from models.text.vectors import Vector, dot, dot_products

Micro = tuple[float, Vector]
"""A micro-cluster: its weight, and the sum of the vectors that made it."""
# Snippets share few words, so this is low. Raising it gives more, smaller groups. It was tuned on AMBIENT.
_MERGE_COSINE: Final = 0.035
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

    def __init__(self, micros: list[Micro], learned: int) -> None:
        """`micros` came from `learned` vectors."""
        self._river = _text_clust()(
            fading_factor=0, tgap=_MERGE_EVERY, term_fading=False, micro_distance="cosine_distance"
        )
        self._river.n += learned
        # River numbers new micro-clusters from 0, so the loaded ones count down.
        for number, (weight, terms) in enumerate(micros, 1):
            self._river.micro_clusters[-number] = self._river.MicroCluster(terms, 0, weight, None, -number)

    def __len__(self) -> int:
        return len(self._river.micro_clusters)

    def learn(self, vector: Vector, min_cosine: float) -> None:
        """The vector joins the nearest cluster if that is close enough, and otherwise starts one."""
        self._river.radius = 1 - min_cosine
        self._river.learn_one(vector)

    def micros(self) -> list[Micro]:
        return [(float(micro.weight), micro.tf) for micro in self._river.micro_clusters.values()]


def text_clusters(vectors: Mapping[int, Vector], min_cosine: float = _MERGE_COSINE) -> list[list[int]]:
    """Joins groups of unit vectors while their mean cosine is high enough. Results without text are left out."""
    from scipy.cluster.hierarchy import fcluster, linkage

    names = [name for name, vector in vectors.items() if vector]
    if len(names) < 2:
        return [names] * len(names)
    distances = 1 - dot_products([vectors[name] for name in names])[np.triu_indices(len(names), 1)]
    numbers = fcluster(linkage(distances.clip(0), "average"), 1 - min_cosine, "distance").tolist()
    return [list(compress(names, map(number.__eq__, numbers))) for number in dict.fromkeys(numbers)]
