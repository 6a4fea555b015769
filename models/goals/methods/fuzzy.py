"""The `fuzzy` method: fuzzy c-means, in which a session can count partly for several goals. K is chosen by CAP."""

from numpy.random import Generator

from models.arrays import Floats
from models.clustering.kmeans import fuzzy_means, kmeans, memberships
from models.goals.methods.periodic import MAX_CLUSTERS, PeriodicMethod, Sessions


class FuzzyMethod(PeriodicMethod):
    def centres(self, sessions: Sessions, random: Generator) -> Floats:
        space, documents, weights = sessions
        starts = (kmeans(documents, weights, k, random) for k in range(1, MAX_CLUSTERS + 1))
        return self.best_by_cap((fuzzy_means(documents, weights, start) for start in starts), space)

    def memberships(self, documents: Floats, centres: Floats) -> Floats:
        return memberships(documents, centres)
