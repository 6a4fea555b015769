"""The running comparisons of our order with the engine's."""

import math
from typing import Final, Literal

from msgspec import Struct

_MEMORY_PAGES: Final = 500
_ARM_MEMORY_PAGES: Final = 100_000
_EARNED: Final = 0.5
_HARMFUL: Final = -2.0

Trust = Literal["cautious", "learned", "engine"]
"""Which weights serve: the prior's, those learned, or none at all."""


class Guard(Struct, array_like=True, gc=False):
    """Scores the learned order on each page before that page is learned from, whether or not it is being served."""

    trust: Trust = "cautious"
    pages: float = 0.0
    gain: float = 0.0
    squares: float = 0.0

    def update(self, gain: float) -> None:
        keep = 1 - 1 / _MEMORY_PAGES
        self.pages, self.gain, self.squares = (
            self.pages * keep + 1,
            self.gain * keep + gain,
            self.squares * keep**2 + gain**2,
        )
        # In standard errors. The constant keeps one lucky page from deciding.
        lead = self.gain / math.sqrt(self.squares + 0.25)
        if lead >= _EARNED:
            self.trust = "learned"
        elif lead <= _HARMFUL or (lead < 0 and self.trust == "learned"):
            self.trust = "engine"

    def mean_and_error(self) -> tuple[float, float]:
        return self.gain / max(self.pages, 1), math.sqrt(self.squares) / max(self.pages, 1)


class Arm(Struct, gc=False):
    """What became of the pages of one arm: faded sums."""

    pages: float = 0.0
    satisfied: float = 0.0
    reciprocal_rank: float = 0.0
    squares: float = 0.0

    def update(self, first_satisfied_rank: int) -> None:
        """The rank is 0 for a page with no satisfied click."""
        keep, score = 1 - 1 / _ARM_MEMORY_PAGES, first_satisfied_rank and 1 / first_satisfied_rank
        self.pages, self.satisfied = self.pages * keep + 1, self.satisfied * keep + bool(score)
        self.reciprocal_rank, self.squares = self.reciprocal_rank * keep + score, self.squares * keep + score**2

    def mrr_and_error(self) -> tuple[float, float]:
        mean = self.reciprocal_rank / self.pages
        return mean, math.sqrt(max(self.squares / self.pages - mean**2, 0) / self.pages)
