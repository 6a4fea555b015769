"""The `distributional` method: a cluster for each keyword, merged while their keyword distributions are alike."""

from typing import Final

import numpy as np
from numpy.random import Generator

from models.arrays import Floats
from models.clustering.distributions import merge_similar
from models.goals.methods.periodic import PeriodicMethod, Sessions

_KEYWORDS_A_RESULT: Final = 6
_DIVERGENCE_LIMIT: Final = 0.6


class DistributionalMethod(PeriodicMethod):
    def centres(self, sessions: Sessions, random: Generator) -> Floats:
        space, documents, weights = sessions
        dictionary = np.unique(np.argsort(-space.results, axis=1, kind="stable")[:, :_KEYWORDS_A_RESULT])
        keywords = documents[:, dictionary] + 1e-12
        strongest = keywords.argmax(1)
        shares = (np.unique(strongest)[:, None] == strongest) * weights
        merged = np.array([shares[group].sum(0) for group in merge_similar(shares @ keywords, _DIVERGENCE_LIMIT)])
        return np.asarray(merged @ documents / merged.sum(1, keepdims=True))
