"""The `kmeans` method: k-means on pseudo-documents, with the K that gives the best mean CAP."""

from numpy.random import Generator

from models.arrays import Floats
from models.clustering.kmeans import kmeans
from models.goals.methods.periodic import MAX_CLUSTERS, PeriodicMethod, Sessions


class KmeansMethod(PeriodicMethod):
    def centres(self, sessions: Sessions, random: Generator) -> Floats:
        space, documents, weights = sessions
        return self.best_by_cap((kmeans(documents, weights, k, random) for k in range(1, MAX_CLUSTERS + 1)), space)
