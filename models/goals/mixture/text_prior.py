"""What the text says of a query's results: River's clusters, and how alike each pair is."""

from typing import Final

import numpy as np

from models.arrays import Floats, Ints
from models.goals.mixture.prior import NEUTRAL_AFFINITY
from models.goals.text_clusters import text_clusters
from models.text.vectors import Vector, dot_products

_RIVER_BOND: Final = 0.03
_ENCODER_SHARE: Final = 0.6
_NEIGHBOUR_WEIGHT: Final = 9.0


class TextPrior:
    def __init__(self, vectors: dict[int, Vector], embeddings: Floats | None = None) -> None:
        self.vectors = vectors
        self.clusters = text_clusters(vectors)
        self._row = {slot: row for row, slot in enumerate(vectors)}
        number_of = {slot: number for number, cluster in enumerate(self.clusters, 1) for slot in cluster}
        self._numbers = numbers = np.array([number_of.get(slot, 0) for slot in vectors], np.intp)
        cosines = dot_products(list(vectors.values()))
        np.fill_diagonal(cosines, 0)
        # Snippets are short: two on one subject may share no word with each other, yet both do with a third.
        through_others = cosines @ cosines * (_NEIGHBOUR_WEIGHT / max(len(vectors), 20))
        alike = cosines + through_others + _RIVER_BOND * (numbers[:, None] == numbers)
        if embeddings is not None and len(vectors) > 2:
            alike = (1 - _ENCODER_SHARE) * alike + _ENCODER_SHARE * _on_the_same_scale(embeddings)
        self._affinity = np.where(np.outer(numbers, numbers), alike, NEUTRAL_AFFINITY)

    def affinity(self, slots: list[int]) -> Floats:
        rows = [self._row[slot] for slot in slots]
        return self._affinity[np.ix_(rows, rows)]

    def groups(self, slots: list[int]) -> Ints:
        """Each result's cluster, counted from 1; 0 if it has no text."""
        return self._numbers[[self._row[slot] for slot in slots]]


def _on_the_same_scale(embeddings: Floats) -> Floats:
    """An encoder finds all of a query's results alike. What counts is how far a pair stands out from the rest."""
    cosines = embeddings @ embeddings.T
    pairs = cosines[np.triu_indices(len(cosines), 1)]
    return np.asarray(NEUTRAL_AFFINITY * np.exp(np.minimum((cosines - pairs.mean()) / max(pairs.std(), 0.05), 2.5)))
