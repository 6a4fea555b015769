"""Clusters text with River's TextClust, wrapped so that it takes TF-IDF vectors and can be stored as plain data."""

from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np

from models.arrays import Floats
from models.text.vectors import Vector, dot_products, total

_NEVER: Final = 2**62

Micro = tuple[float, Vector]
"""A micro-cluster: its weight, and the sum of the vectors that made it."""
Linkage = Callable[[Floats, Floats], Floats]
# Micro-clusters take texts within this cosine distance, and merge down to this mean cosine. Snippets share few words,
# so the second is low. Raising it gives more, smaller groups.
_RADIUS: Final = 0.7
_MERGE_COSINE: Final = 0.035
_TAG_WEIGHT: Final = 1e-6


class MicroClusters:
    """TextClust with its own decay turned off. To decay the clusters, load scaled copies of them.

    River's decay deletes every term that weighs under about 1, which is all of a TF-IDF vector. After a pause it also
    decays the new vector along with the old ones.
    """

    def __init__(self, radius: float, micros: list[Micro] | None = None) -> None:
        # River's clusterers take half a second to import, and most commands cluster nothing.
        from river.cluster import TextClust

        self._river: Any = TextClust(radius, fading_factor=0, tgap=_NEVER, term_fading=False, auto_merge=False)
        self._load(micros or [])

    def __len__(self) -> int:
        return len(self._river.micro_clusters)

    def learn(self, vector: Vector) -> None:
        self._river.learn_one(vector)

    def micros(self) -> list[Micro]:
        return [(float(micro.weight), micro.tf) for micro in self._river.micro_clusters.values()]

    def _load(self, micros: list[Micro]) -> None:
        # River numbers new micro-clusters from 0, so the loaded ones count down.
        for number, (weight, terms) in enumerate(micros, 1):
            self._river.micro_clusters[-number] = self._river.MicroCluster(terms, 0, weight, None, -number)


def centre_cosine(products: Floats, _: Floats) -> Floats:
    lengths = np.sqrt(products.diagonal())
    return np.asarray(products / np.outer(lengths, lengths))


def mean_cosine(products: Floats, weights: Floats) -> Floats:
    return products / np.outer(weights, weights)


def merged(micros: list[Micro], linkage: Linkage, threshold: float) -> list[Micro]:
    """Merges the two closest clusters until none are close. River's own macro step needs to be told their number."""
    products = dot_products([terms for _, terms in micros])
    weights = np.array([weight for weight, _ in micros])
    groups = {index: [index] for index in range(len(micros))}
    open_pairs = np.triu(np.ones(products.shape, bool), 1)
    while len(groups) > 1:
        similarity = np.where(open_pairs, linkage(products, weights), -1)
        keep, drop = divmod(int(similarity.argmax()), len(micros))
        if similarity[keep, drop] < threshold:
            break
        products[keep] += products[drop]
        products[:, keep] += products[:, drop]
        weights[keep] += weights[drop]
        open_pairs[drop] = open_pairs[:, drop] = False
        groups[keep] += groups.pop(drop)
    return [(float(weights[first]), total(micros[n][1] for n in group)) for first, group in groups.items()]


def text_clusters(vectors: Mapping[int, Vector], min_cosine: float = _MERGE_COSINE) -> list[list[int]]:
    """River makes tight micro-clusters, which then join by their mean cosine. Results without text are left out."""
    river = MicroClusters(_RADIUS)
    names = {f"#{number}": name for number, name in enumerate(vectors)}
    for tag, name in names.items():
        if vectors[name]:
            # River does not say which cluster took a vector, so each carries a tag too faint to affect distances.
            river.learn(vectors[name] | {tag: _TAG_WEIGHT})
    macros = merged(river.micros(), mean_cosine, min_cosine)
    return [[name for tag, name in names.items() if tag in terms] for _, terms in macros]
