"""Online pairwise logistic regression."""

from collections.abc import Mapping
from typing import Final

import numpy as np
from msgspec import Struct

from models.arrays import Flags, Floats
from models.ranking.features import Feature

_PAGE_WEIGHT: Final = 2.0
_MEMORY_PAGES: Final = 5000


class StoredWeights(Struct, array_like=True, gc=False):
    names: list[str] = []
    weights: list[float] = []
    precision: bytes = b""


class Pairwise:
    """Keeps a Gaussian belief about the weights and takes one Newton step a page, so a few hundred pages teach it."""

    def __init__(self, table: Mapping[str, Feature], stored: StoredWeights) -> None:
        """What was stored for features that are still in the table is kept."""
        self.names = list(table)
        self.weights = np.array([feature.start for feature in table.values()])
        self._prior = np.diag([feature.spread**-2 for feature in table.values()])
        self._precision = self._prior.copy()
        if old := [n for n, name in enumerate(stored.names) if name in table]:
            new = [self.names.index(stored.names[n]) for n in old]
            self.weights[new] = np.array(stored.weights)[old]
            self._precision[np.ix_(new, new)] = np.frombuffer(stored.precision).reshape(len(stored.names), -1)[
                np.ix_(old, old)
            ]

    def learn(self, matrix: Floats, good: Flags) -> None:
        """Each good result should score above each of the others."""
        differences = (matrix[good][:, None] - matrix[~good]).reshape(-1, len(self.names))
        wrong = 1 / (1 + np.exp(np.clip(differences @ self.weights, -30, 30)))
        # A page's pairs are far from independent, so they share one weight.
        weight = _PAGE_WEIGHT * np.sqrt(good.sum()) / len(differences)
        self._precision += (self._prior - self._precision) / _MEMORY_PAGES
        self._precision += weight * (differences.T * (wrong * (1 - wrong))) @ differences
        self.weights = self.weights + np.linalg.solve(self._precision, weight * wrong @ differences)

    def snapshot(self) -> StoredWeights:
        return StoredWeights(self.names, self.weights.tolist(), self._precision.tobytes())
