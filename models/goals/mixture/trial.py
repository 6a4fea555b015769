"""Tests a split against one goal, on impressions that it was not fitted on.

Each click that follows another in its session is predicted twice. One goal expects any of the results on offer, by how
often each is clicked. The split expects the same, but mostly within the goal of the click before. The evidence is the
log of the ratio of their chances, summed as impressions close.

First clicks are not scored. Where users click once, two goals and one goal give the same clicks, and a split could win
only by fitting the results' popularity more closely.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Final

from msgspec import Struct

from models.goals.method import ClickedImpression, ClickPattern
from models.goals.mixture.click_model import RANKS, MixtureModel

# A split is proven at odds of 50 to 1, and stays so until the odds are even.
PROOF: Final = math.log(50)
# Where nearly everybody clicks once, the few who click again speak for all the rest, so their case must be stronger.
_PROOF_BY_FEW: Final = 2 * PROOF
# The bounds stop an old verdict from outweighing what users do now.
_MIN_EVIDENCE: Final = -5.0
_MAX_EVIDENCE: Final = 20.0
# No one user may decide the test, whichever way they click.
_MAX_STEP: Final = 2.5
# The split claims that a user keeps to one goal this often. A lower chance would prove mere leanings too, and a plain
# split later. It was tuned on samples of merged Yandex queries.
_STAY_CHANCE: Final = 0.8


class Trial(Struct, array_like=True, gc=False):
    """A refit replaces the split and keeps the evidence, so more data only ever adds to the case for a true split."""

    split: MixtureModel
    rates: dict[int, float]
    """The one-goal rival: each slot's clicks per examination, when the split was fitted."""
    evidence: float = 0.0
    is_proven: bool = False

    @property
    def is_settled(self) -> bool:
        return self.evidence > _MAX_EVIDENCE - _MAX_STEP

    def update(self, impressions: Mapping[ClickedImpression, int], by_few: bool) -> None:
        """Takes a tick's impressions, each with the number of times that it came."""
        evidence = self.evidence
        for (pattern, earlier), times in impressions.items():
            if earlier.clicked or len(pattern[1]) > 1:
                evidence += times * self._step(pattern, earlier.clicked)
        self.evidence = min(max(evidence, _MIN_EVIDENCE), _MAX_EVIDENCE)
        needed = _PROOF_BY_FEW if by_few else PROOF
        self.is_proven = self.evidence > (0.0 if self.is_proven else needed)

    def _step(self, pattern: ClickPattern, earlier: Sequence[int]) -> float:
        """`earlier` holds the slots that the session clicked on earlier lists."""
        shown, clicked = pattern
        # A result that is in no goal says nothing of how the others are grouped.
        goal_of = self.split.goal_of
        placed = [position for position in clicked if shown[position] in goal_of]
        step = sum(self._log_ratio(shown[a], shown[b], enumerate(shown[a + 1 :], a + 1)) for a, b in pairwise(placed))
        # A return to a result that the session has already clicked is a habit, and shows no goal.
        if placed and earlier and earlier[-1] in goal_of and shown[placed[0]] not in earlier:
            on_offer = [(position, slot) for position, slot in enumerate(shown) if slot not in earlier]
            step += self._log_ratio(earlier[-1], shown[placed[0]], on_offer)
        return min(max(step, -_MAX_STEP), _MAX_STEP)

    def _log_ratio(self, before: int, chosen: int, on_offer: Iterable[tuple[int, int]]) -> float:
        """`on_offer` gives the position and slot of each result that could have been chosen."""
        model = self.split
        goal = model.goal_of[before]
        inside = 0.0
        everywhere = 0.0
        for position, slot in on_offer:
            if other := model.goal_of.get(slot):
                chance = self.rates[slot] * model.propensity[min(position, RANKS - 1)]
                everywhere += chance
                inside += chance * (other == goal)
        if not inside:
            return 0.0
        return math.log(1 - _STAY_CHANCE + _STAY_CHANCE * (model.goal_of[chosen] == goal) * everywhere / inside)
