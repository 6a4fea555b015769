"""A River drift detector for the shares of a query's goals."""

import math
from itertools import accumulate
from operator import mul
from typing import Final, NamedTuple

from msgspec import Struct, field
from river.base import DriftDetector

_FACTORS: Final = (1 / 8, 1 / 3, 3.0, 8.0)
"""The changes in one goal's odds that are tested for."""
_STEPS: Final = tuple(factor - 1 for factor in _FACTORS)
_PAGES_A_FALSE_ALARM: Final = 16
"""One test raises a false alarm about once in this many times its threshold."""
_LEAST_ODDS: Final = 20_000
_WARM_UP_PAGES: Final = 100
_MEMORY_PAGES: Final = 300
_RETESTED_PAGES: Final = 120
_LEAST_AFTER_PAGES: Final = 15
_EM_STEPS: Final = 4
_TINY: Final = 1e-300
_CALM: Final = 8.0
_STRAY_SHARE: Final = 0.03
_LEAST_SHARE: Final = 0.01
_LEAST_CHANGE: Final = 0.15
_LEAST_SLOW_CHANGE: Final = 0.2


class GoalLikelihoods(NamedTuple):
    """What a click model says of one page, at the ranks that were shown."""

    clicks: list[float]
    """For each goal, the chance that its users click exactly so."""
    any_click: list[float]
    """For each goal, the chance that they click at all."""
    stray: float = 0.0
    """The chance of these clicks from a user with none of the goals."""

    def log_chance(self, shares: list[float]) -> float:
        chance = sum(map(mul, shares, self.clicks)) + _STRAY_SHARE * self.stray + _TINY
        return math.log(chance / sum(map(mul, shares, self.any_click)))


class ShareCounts(Struct, array_like=True, gc=False):
    """By goal: the pages put down to it, and how many chances it had to be seen."""

    pages: float = 0.0
    found: list[float] = []
    chances: list[float] = []

    @classmethod
    def of(cls, shares: list[float], pages: float) -> "ShareCounts":
        return cls(pages, [share * pages for share in shares], [pages] * len(shares))

    @classmethod
    def fitted(cls, pages: list[tuple[GoalLikelihoods, float]], shares: list[float]) -> "ShareCounts":
        """By EM from these shares, on weighted pages."""
        for _ in range(_EM_STEPS):
            tally = cls.of(shares, 3)
            for page, weight in pages:
                tally.count(page, shares, weight)
            shares = tally.shares()
        return tally

    def count(
        self, x: GoalLikelihoods, shares: list[float], weight: float = 1.0
    ) -> tuple[float, list[float], list[float]]:
        """Adds a page. Gives the chance that it has a goal, and each one's odds with and without the clicks."""
        clicks, any_clicks, stray = x
        joint, visible = [*map(mul, shares, clicks)], [*map(mul, shares, any_clicks)]
        chance = sum(joint) or _TINY
        known = chance / (chance + _STRAY_SHARE * stray + _TINY)
        to_found, to_chances = weight * known / chance, weight * known / sum(visible)
        found, chances = self.found, self.chances
        for goal, part in enumerate(joint):
            found[goal] += to_found * part
            chances[goal] += to_chances * any_clicks[goal]
        self.pages += weight
        return known, joint, visible

    def shares(self) -> list[float]:
        rates = [(found + 0.01) / (chances + 1) for found, chances in zip(self.found, self.chances, strict=True)]
        total = sum(rates)
        return [rate / total for rate in rates]

    def plus(self, other: "ShareCounts", keep: float = 1.0) -> "ShareCounts":
        return ShareCounts(
            self.pages * keep + other.pages,
            [a * keep + b for a, b in zip(self.found, other.found, strict=True)],
            [a * keep + b for a, b in zip(self.chances, other.chances, strict=True)],
        )


class DetectorState(Struct, array_like=True, gc=False):
    seen: int = 0
    """Pages since the last change."""
    usual: ShareCounts = field(default_factory=ShareCounts)
    suspect: ShareCounts = field(default_factory=ShareCounts)
    """The pages since all tests were last calm. They are kept out of `usual` until they are cleared."""
    anchor: ShareCounts = field(default_factory=ShareCounts)
    """`usual` as it stood soon after the last change."""
    odds: list[float] = []

    @classmethod
    def expecting(cls, shares: list[float]) -> "DetectorState":
        usual = ShareCounts.of(shares, 3)
        return cls(0, usual, ShareCounts.of(shares, 0), usual, [1.0] * (len(shares) * len(_FACTORS)))


class ShareDetector(DriftDetector):
    """CUSUM tests find a sudden change. A comparison with the anchor finds a slow one.

    Each page is judged given its own list, so a new order or a missing result changes nothing.
    """

    def __init__(self, state: DetectorState, pages_between_false_alarms: float = 1e6) -> None:
        super().__init__()
        self.state = state
        self.pages_between_false_alarms = pages_between_false_alarms
        self.before: list[float] = []
        self.after: list[float] = []
        self._weights: list[float] = []

    @property
    def settled(self) -> bool:
        return self.state.seen >= _WARM_UP_PAGES

    def update(self, x: GoalLikelihoods) -> None:  # type: ignore[override]
        state, self._drift_detected = self.state, False
        weights = self._weights = self._weights or [max(share, _LEAST_SHARE) for share in state.usual.shares()]
        suspect = state.suspect
        known, joint, visible = suspect.count(x, weights)
        state.seen += 1
        if state.seen >= _WARM_UP_PAGES:
            # Float literals, because Python's quick arithmetic is for two floats.
            chance, any_click, odds, test, unknown = sum(joint) or _TINY, sum(visible), state.odds, 0, 1.0 - known
            for goal, part in enumerate(joint):
                found, usual = part / chance, visible[goal] / any_click
                for step in _STEPS:
                    grown = odds[test] * (unknown + known * (1.0 + step * found) / (1.0 + step * usual))
                    odds[test] = grown if grown > 1.0 else 1.0
                    test += 1
        highest = max(state.odds)
        if highest > _CALM and math.log(highest) > self._bar():
            if not self._changed(state.usual, suspect, _LEAST_CHANGE):
                state.odds = [1.0] * len(state.odds)
                self._clear_suspects()
        elif suspect.pages >= _MEMORY_PAGES:
            # These pages are about to become the usual, against which their odds say nothing.
            state.odds = [1.0] * len(state.odds)
            self._clear_suspects()
        elif highest < _CALM and (suspect.pages >= 8 or suspect.pages >= state.seen / 8):
            self._clear_suspects()

    def reread(self, pages: list[GoalLikelihoods], shares: list[float], same_goals: bool) -> None:
        """The click model has changed, and with it what shares mean. `pages` are the latest, under the new model."""
        old, new = self.state, DetectorState.expecting(shares)
        pages = pages[max(len(pages) - old.seen, 0) :]
        retested = min(max(int(old.suspect.pages), _RETESTED_PAGES), max(len(pages) - _WARM_UP_PAGES, 0))
        weights: dict[int, tuple[GoalLikelihoods, float]] = {}
        for age, page in enumerate(reversed(pages[: len(pages) - retested])):
            weights[id(page)] = page, weights.get(id(page), (page, 0.0))[1] + math.exp(-age / _MEMORY_PAGES)
        new.usual = new.anchor = ShareCounts.fitted(list(weights.values()), shares)
        new.seen = len(pages) - retested
        if same_goals and old.seen > len(pages) > _MEMORY_PAGES:
            # The anchor's pages are gone, so it is corrected by as much as the recent ones have been.
            recent = ShareCounts.fitted([(page, 1.0) for page in pages[len(pages) - retested :]], new.usual.shares())
            now = new.usual.plus(recent, math.exp(-retested / _MEMORY_PAGES)).shares()
            moved = zip(old.anchor.found, now, old.usual.plus(old.suspect).shares(), strict=True)
            new.anchor = ShareCounts(old.anchor.pages, [n * a / b for n, a, b in moved], old.anchor.chances)
            new.seen = old.seen - retested
        elif new.seen > _MEMORY_PAGES:
            new.anchor = ShareCounts.fitted([(page, 1.0) for page in pages[:_MEMORY_PAGES]], new.usual.shares())
        self.state, self._weights, self._drift_detected = new, [], False
        for page in pages[len(pages) - retested :]:
            self.update(page)
            if self.drift_detected:
                return

    def reset(self) -> None:
        """Drops the evidence gathered since the tests were last calm."""
        self.state.odds, self.state.suspect = [1.0] * len(self.state.odds), ShareCounts.of(self.state.usual.found, 0)

    def sharpen(self, pages: list[GoalLikelihoods]) -> None:
        """After a detection, estimates `after` from only those of the latest pages that follow the change."""
        pages = pages[: -_MEMORY_PAGES - 1 : -1]
        for _ in range(2 * bool(pages)):
            gains = list(accumulate(page.log_chance(self.after) - page.log_chance(self.before) for page in pages))
            since = pages[: max(gains.index(max(gains)) + 1, _LEAST_AFTER_PAGES)]
            self.after = ShareCounts.fitted([(page, 1.0) for page in since], self.after).shares()

    def _bar(self) -> float:
        """The usual shares are an estimate too. Their error is large while they are young, and adds up over a run."""
        state = self.state
        youth = max(2 * _MEMORY_PAGES / max(state.seen - state.suspect.pages, _WARM_UP_PAGES) - 1, 0)
        return math.log(self._threshold()) * (1 + state.suspect.pages / 2 / state.usual.pages) + 2 * youth

    def _threshold(self) -> float:
        # With two goals, a rise of one is a fall of the other.
        tests = len(self.state.odds) if len(self.state.odds) > 2 * len(_FACTORS) else len(_FACTORS)
        return max(self.pages_between_false_alarms * tests / _PAGES_A_FALSE_ALARM, _LEAST_ODDS)

    def _clear_suspects(self) -> None:
        state, self._weights = self.state, []
        state.usual = state.usual.plus(state.suspect, math.exp(-state.suspect.pages / _MEMORY_PAGES))
        state.suspect = ShareCounts.of(state.usual.found, 0)
        if state.seen <= _MEMORY_PAGES:
            state.anchor = state.usual
        else:
            error = 0.5 * math.sqrt(1 / state.anchor.pages + 0.5 / state.usual.pages)
            sure = error * math.sqrt(2 * math.log(self._threshold()))
            self._changed(state.anchor, state.usual, max(sure, _LEAST_SLOW_CHANGE))

    def _changed(self, old: ShareCounts, new: ShareCounts, least: float) -> bool:
        before, after = old.shares(), new.shares()
        if sum(abs(a - b) for a, b in zip(before, after, strict=True)) / 2 < least:
            return False
        self.before, self.after, self._drift_detected = before, after, True
        self.state, self._weights = DetectorState.expecting(after), []
        return True
