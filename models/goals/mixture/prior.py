"""The prior over groupings.

It favours goals whose results have similar text, or were clicked in one session on different impressions.
"""

import math
from typing import Final

import numpy as np
from scipy.special import gammaln

from models.arrays import Flags, Floats
from models.text.vectors import Vector, dot_products

# How much similar text counts against clicks. More helps queries with few clicks, and splits more goals whose text is
# mixed.
_TEXT_WEIGHT: Final = 9.0
# The similarity that counts neither for a goal nor against it. Results without text are given it.
NEUTRAL_AFFINITY: Final = 0.08
# These are in log odds: a cost for each goal, a reward for large groups, and a cost for each result in no goal.
_GOAL_COST: Final = 0.4
_SIZE_WEIGHT: Final = 0.5
_UNWANTED_COST: Final = 0.8
# Where users click once, no co-clicks hold a goal of mixed text together, so large groups are rewarded more.
_ONE_CLICK_SIZE_WEIGHT: Final = 0.8
# The chances that a session keeps its goal from one impression to the next. The prior averages over them.
_STAY_CHANCES: Final = (0.0, 0.5, 0.85)
# These blend an encoder and shared neighbours into the similarity of two results.
_ENCODER_SHARE: Final = 0.6
_NEIGHBOUR_WEIGHT: Final = 21.0


class Prior:
    """A goal's score depends only on sums over its results and its pairs, so all moves can be scored at once."""

    def __init__(self, affinity: Floats, links: Floats, co_click_strength: float) -> None:
        """`affinity` is the text similarity of each pair. `links` counts sessions that clicked them on two lists."""
        self._size_weight = float(np.interp(co_click_strength, (0, 1), (_ONE_CLICK_SIZE_WEIGHT, _SIZE_WEIGHT)))
        self._linked = bool(links.any())
        ends = links.sum(1)
        share = ends / max(ends.sum(), 1e-9)
        alike = affinity - np.diag(affinity.diagonal())
        self.singles = np.stack([np.ones(len(ends)), ends, share, share**2][: 4 if self._linked else 1])
        self.pairs = np.stack([alike, links][: 2 if self._linked else 1])
        self.of_each_alone = self.of_goals(self.singles, np.zeros(self.pairs.shape[:2]))

    def sums(self, members: Floats) -> tuple[Floats, Floats, Floats]:
        """For each group: sums over its results, sums over its pairs, and sums between it and each result."""
        ties = self.pairs @ members
        return self.singles @ members, (ties * members).sum(1), ties

    def of_goals(self, singles: Floats, pairs: Floats) -> Floats:
        """The log prior of goals with these sums. An empty goal scores 0."""
        size = np.maximum(singles[0], 1)
        others = size - 1
        similarity = np.sqrt(np.maximum(pairs[0], 0) / np.maximum(size * others, 1)) - NEUTRAL_AFFINITY**0.5
        score = self._size_weight * gammaln(size) + _TEXT_WEIGHT * others * similarity - _GOAL_COST
        if self._linked:
            score = score + _stickiness(singles, pairs[1])
        return np.where(singles[0] > 0.5, score, 0.0)

    def resembles_goal(self, members: Floats) -> Flags:
        """For each result, whether its text is closer to the rest of its goal than no text would be."""
        others = members @ members.sum(0) - 1
        return np.asarray(((self.pairs[0] @ members) * members).sum(1) > NEUTRAL_AFFINITY * others + 1e-9)

    def of_unwanted(self, count: int) -> float:
        """The log prior of leaving this many results in no goal."""
        return self._size_weight * math.lgamma(count + 1) - _UNWANTED_COST * count


def _stickiness(singles: Floats, inside: Floats) -> Floats:
    """The log odds that sessions return to this goal on later impressions more often than by chance."""
    _, ends, share, squares = singles
    by_chance = ((share**2 - squares) / np.maximum(share - squares, 1e-9)).clip(1e-3, 1)
    # A link is counted from both its ends.
    odds = [
        (inside * np.log(stay / by_chance + 1 - stay) + (ends - inside) * math.log(1 - stay)) / 2
        for stay in _STAY_CHANCES
    ]
    return np.asarray(np.logaddexp.reduce(odds) - np.log(len(odds)) * (ends > 1e-6))


class TextPrior:
    """How similar the text of each pair of a query's results is."""

    def __init__(self, vectors: dict[int, Vector], embeddings: Floats | None = None) -> None:
        self.vectors = vectors
        self._row = {slot: row for row, slot in enumerate(vectors)}
        cosines = dot_products(list(vectors.values()))
        np.fill_diagonal(cosines, 0)
        # Snippets are short: two on one subject may share no word with each other, yet both do with a third.
        through_others = cosines @ cosines * (_NEIGHBOUR_WEIGHT / max(len(vectors), 20))
        alike = cosines + through_others
        if embeddings is not None and len(vectors) > 2:
            alike = (1 - _ENCODER_SHARE) * alike + _ENCODER_SHARE * _on_the_same_scale(embeddings)
        has_text = [bool(vector) for vector in vectors.values()]
        self._affinity = np.where(np.outer(has_text, has_text), alike, NEUTRAL_AFFINITY)

    def affinity(self, slots: list[int]) -> Floats:
        rows = [self._row[slot] for slot in slots]
        return self._affinity[np.ix_(rows, rows)]


def _on_the_same_scale(embeddings: Floats) -> Floats:
    """Rescales an encoder's cosines by how far each pair stands out, since it finds all of a query's results alike."""
    cosines = embeddings @ embeddings.T
    pairs = cosines[np.triu_indices(len(cosines), 1)]
    return np.asarray(NEUTRAL_AFFINITY * np.exp(np.minimum((cosines - pairs.mean()) / max(pairs.std(), 0.05), 2.5)))
