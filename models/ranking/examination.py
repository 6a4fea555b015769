"""How likely an app's users are to look at each position, for correcting click rates."""

from typing import Final

import numpy as np
from msgspec import Struct, field

from models.arrays import Floats

# Lower positions share the last one's propensity.
_POSITIONS: Final = 30
# These were tuned on simulated users who skim, or who stop at their first click. The prior weighs this many clicks.
_PRIOR: Final = np.arange(1, _POSITIONS + 1) ** -0.7
_PRIOR_CLICKS: Final = 20
_MEMORY: Final = 2000
ENOUGH_LISTS: Final = 30


class Examination(Struct, array_like=True, gc=False):
    """Each position's clicks, over those that its results' own click rates lead one to expect (stepwise EM)."""

    lists: int = 0
    clicks: list[float] = field(default_factory=lambda: [0.0] * _POSITIONS)
    expected: list[float] = field(default_factory=lambda: [0.0] * _POSITIONS)
    propensity: list[float] = field(default_factory=_PRIOR.tolist)

    def learn(self, appeal: Floats, clicked: list[int]) -> None:
        """`appeal` is how often each result of a list is clicked when it is examined, on any scale."""
        appeal = appeal[:_POSITIONS]
        clicked = [position for position in clicked if position < _POSITIONS]
        clicks, expected = np.array([self.clicks, self.expected]) * (1 - 1 / _MEMORY)
        clicks[clicked] += 1
        expected[: len(appeal)] += appeal * len(clicked) / (appeal @ self.propensity[: len(appeal)])
        rates = (clicks + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS / _PRIOR)
        self.lists += 1
        self.clicks = clicks.tolist()
        self.expected = expected.tolist()
        self.propensity = np.minimum.accumulate(rates / rates[0]).tolist()
