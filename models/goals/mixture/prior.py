"""What speaks for a grouping apart from clicks on one page: its text, and sessions' moves from page to page."""

from typing import Final

import numpy as np
from scipy.special import gammaln

from models.arrays import Flags, Floats

_TEXT_WEIGHT: Final = 10.5
NEUTRAL_AFFINITY: Final = 0.05
_GOAL_COST: Final = 0.4
_SIZE_WEIGHT: Final = 0.5
_UNWANTED_BONUS: Final = -0.8
_LOYALTIES: Final = (0.0, 0.5, 0.85)


class Prior:
    """A goal's score depends only on sums over its results and over its pairs, so every move is scored at once."""

    def __init__(self, affinity: Floats, links: Floats) -> None:
        """`affinity` is how alike each pair's text is. `links` counts sessions that clicked both on two pages."""
        self._linked = bool(links.any())
        self.informed = self._linked or bool((affinity != NEUTRAL_AFFINITY).any())
        ends = links.sum(1)
        share = ends / max(ends.sum(), 1e-9)
        alike = affinity - np.diag(affinity.diagonal())
        self.singles = np.stack([np.ones(len(ends)), ends, share, share**2][: 4 if self._linked else 1])
        self.pairs = np.stack([alike, links][: 2 if self._linked else 1])

    def sums(self, members: Floats) -> tuple[Floats, Floats, Floats]:
        """For each group: sums over its results, sums over its pairs, and each result's sums with it."""
        ties = self.pairs @ members
        return self.singles @ members, (ties * members).sum(1), ties

    def of_goals(self, singles: Floats, pairs: Floats) -> Floats:
        """The log prior of goals with these sums. An empty goal scores 0."""
        size = np.maximum(singles[0], 1)
        likeness = np.sqrt(np.maximum(pairs[0], 0) / np.maximum(size * (size - 1), 1)) - NEUTRAL_AFFINITY**0.5
        score = _SIZE_WEIGHT * gammaln(size) + _TEXT_WEIGHT * (size - 1) * likeness - _GOAL_COST
        if self._linked:
            score = score + _loyalty(singles, pairs[1])
        return np.where(singles[0] > 0.5, score, 0.0)

    def resembles_goal(self, members: Floats) -> Flags:
        """For each result, whether its text is closer to the rest of its goal than no text would be."""
        others = members @ members.sum(0) - 1
        return np.asarray(((self.pairs[0] @ members) * members).sum(1) > NEUTRAL_AFFINITY * others + 1e-9)

    def of_unwanted(self, count: float) -> float:
        return float(_SIZE_WEIGHT * gammaln(count + 1) + _UNWANTED_BONUS * count)


def _loyalty(singles: Floats, inside: Floats) -> Floats:
    """Log odds that sessions stay in this goal from page to page more than by chance, against not at all."""
    _, ends, share, squares = singles
    by_chance = np.clip((share**2 - squares) / np.maximum(share - squares, 1e-9), 1e-3, 1)
    # A link is counted from both its ends.
    odds = [
        (inside * np.log(stay / by_chance + 1 - stay) + (ends - inside) * np.log(1 - stay)) / 2 for stay in _LOYALTIES
    ]
    return np.asarray(np.logaddexp.reduce(odds) - np.log(len(odds)) * (ends > 1e-6))
