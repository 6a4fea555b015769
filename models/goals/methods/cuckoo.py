"""The `cuckoo` method: cuckoo search over k-means solutions, scored by Balanced BIC. It needs no clicks to judge K."""

from typing import Final

import numpy as np
from numpy.random import Generator, default_rng

from models.arrays import Floats, Ints
from models.clustering.cuckoo import cuckoo_search
from models.clustering.kmeans import nearest
from models.goals.methods.periodic import PeriodicMethod, Sessions
from models.text.vectors import Vector, dense

_MAX_CLUSTERS: Final = 6
_POINTS_A_CLUSTER: Final = 3
_DIMENSIONS: Final = 6


class CuckooMethod(PeriodicMethod):
    def centres(self, sessions: Sessions, random: Generator) -> Floats:
        space, documents, weights = sessions
        # Sessions repeat the same few results. Counted as independent points, they would justify any number of goals.
        sides = _sides(documents, weights * (len(space.results) / weights.sum()), random)
        shares = (np.unique(sides)[:, None] == sides) * weights
        return np.asarray(shares @ documents / shares.sum(1, keepdims=True))

    @staticmethod
    def text_clusters(vectors: dict[int, Vector]) -> list[list[int]]:
        slots = [slot for slot, vector in vectors.items() if vector]
        if not slots:
            return []
        sides = _sides(dense([vectors[slot] for slot in slots])[0], np.ones(len(slots)), default_rng(0))
        return [[slots[row] for row in np.flatnonzero(sides == side)] for side in np.unique(sides)]


def _sides(points: Floats, weights: Floats, random: Generator) -> Ints:
    """Searches in the main latent dimensions. Among all terms, every point is far from every centre."""
    most = min(_MAX_CLUSTERS, max(2, int(weights.sum()) // _POINTS_A_CLUSTER))
    axes = np.linalg.svd(points * np.sqrt(weights)[:, None], full_matrices=False)[2][: min(most, _DIMENSIONS)]
    latent = points @ axes.T
    latent /= np.maximum(np.linalg.norm(latent, axis=1, keepdims=True), 1e-9)
    return nearest(latent, cuckoo_search(latent, weights, most, random))
