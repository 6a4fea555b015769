"""The `cuckoo` method: cuckoo search over k-means solutions, scored by Balanced BIC."""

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


class CuckooMethod(PeriodicMethod):
    def centres(self, sessions: Sessions, random: Generator) -> Floats:
        space, documents, weights = sessions
        # Sessions repeat the same few results, and as independent points would justify any number of goals.
        # So the points are the results, each as the mean of the sessions that resemble it.
        points = (space.results @ documents.T * weights) @ documents
        points = points[points.any(1)] / np.linalg.norm(points[points.any(1)], axis=1, keepdims=True)
        sides = _sides(points, random)
        found = np.array([points[sides == side].mean(0) for side in np.unique(sides)])
        # Balanced BIC is undefined for one cluster, so CAP is asked whether one would do.
        return self.best_by_cap([points.mean(0, keepdims=True), found], space)

    @staticmethod
    def text_clusters(vectors: dict[int, Vector]) -> list[list[int]]:
        slots = [slot for slot, vector in vectors.items() if vector]
        if not slots:
            return []
        sides = _sides(dense([vectors[slot] for slot in slots])[0], default_rng(0))
        return [[slots[row] for row in np.flatnonzero(sides == side)] for side in np.unique(sides)]


def _sides(points: Floats, random: Generator) -> Ints:
    """Searches in the main latent dimensions. Among all terms, every point is far from every centre."""
    most = min(_MAX_CLUSTERS, max(2, len(points) // _POINTS_A_CLUSTER))
    axes = np.linalg.svd(points, full_matrices=False)[2][:most]
    latent = points @ axes.T
    latent /= np.maximum(np.linalg.norm(latent, axis=1, keepdims=True), 1e-9)
    return nearest(latent, cuckoo_search(latent, np.ones(len(points)), most, random))
