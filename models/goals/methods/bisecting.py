"""The `bisecting` method: halves the loosest cluster again and again, and stops where mean CAP is best."""

from numpy.random import Generator

from models.arrays import Floats
from models.clustering.kmeans import bisections
from models.goals.methods.periodic import MAX_CLUSTERS, PeriodicMethod, Sessions


class BisectingMethod(PeriodicMethod):
    def centres(self, sessions: Sessions, random: Generator) -> Floats:
        return self.best_by_cap(bisections(sessions.documents, sessions.weights, MAX_CLUSTERS, random), sessions.space)
