"""A River drift detector for the shares of a query's goals.

Its constants were tuned on the lists of AMBIENT and SemEval-2013, with simulated clicks (see docs/measurements.md).
Those that count something count clicked impressions.
"""

import math
from collections.abc import Iterable
from itertools import accumulate
from operator import mul
from typing import Final, NamedTuple

from msgspec import Struct, field
from river.base import DriftDetector

# Each goal has one CUSUM test for each of these changes in its odds.
_FACTORS: Final = (1 / 8, 1 / 3, 3.0, 8.0)
_STEPS: Final = tuple(factor - 1 for factor in _FACTORS)
# One test raises a false alarm about once in this many times its threshold, in impressions.
_RUN_LENGTH_PER_ODDS: Final = 16
# The likelihood ratio that an alarm needs, however little traffic there is.
_MIN_THRESHOLD: Final = 20_000
# The baseline needs this many impressions before it is tested against, and then covers about the latest `_MEMORY`.
_WARM_UP: Final = 100
_MEMORY: Final = 300
# A rebuild tests this many of the latest impressions again, in case a change is under way.
_RETESTED: Final = 120
_MIN_AFTER_CHANGE: Final = 15
_EM_STEPS: Final = 4
_TINY: Final = 1e-300
# While any test is above this likelihood ratio, new impressions are kept out of the baseline.
_WARNING_ODDS: Final = 8.0
# The assumed share of users who have none of the goals.
_NOISE_SHARE: Final = 0.03
_MIN_SHARE: Final = 0.01
# A sudden or a slow change is reported only if this share of the users has moved, however sure it is.
MIN_CHANGE: Final = 0.15
_MIN_SLOW_CHANGE: Final = 0.2


def distance(shares: Iterable[float], others: Iterable[float]) -> float:
    """The share of the users who must move, to turn one set of shares into the other."""
    return sum(abs(a - b) for a, b in zip(shares, others, strict=True)) / 2


class GoalLikelihoods(NamedTuple):
    """What the click model says of one impression, at the ranks that were shown."""

    clicks: list[float]
    """For each goal, the chance that one of its users makes exactly these clicks."""
    any_click: list[float]
    """For each goal, the chance that one of its users clicks at all."""
    noise: float = 0.0
    """The chance of these clicks from a user with none of the goals."""

    def log_chance(self, shares: list[float]) -> float:
        chance = sum(map(mul, shares, self.clicks)) + _NOISE_SHARE * self.noise + _TINY
        return math.log(chance / sum(map(mul, shares, self.any_click)))


class ShareCounts(Struct, array_like=True, gc=False):
    """Expected counts from which the goals' shares are estimated, corrected for position."""

    impressions: float = 0.0
    users: list[float] = []
    """For each goal, the impressions that are attributed to it."""
    exposures: list[float] = []
    """For each goal, the impressions weighted by how likely its users were to click on them."""

    @classmethod
    def of(cls, shares: list[float], impressions: float) -> "ShareCounts":
        return cls(impressions, [share * impressions for share in shares], [impressions] * len(shares))

    @classmethod
    def fitted(cls, impressions: list[tuple[GoalLikelihoods, float]], shares: list[float]) -> "ShareCounts":
        """Fits the counts to weighted impressions by EM, starting from these shares."""
        for _ in range(_EM_STEPS):
            counts = cls.of(shares, 3)
            for impression, weight in impressions:
                counts.count(impression, shares, weight)
            shares = counts.shares()
        return counts

    def count(
        self, x: GoalLikelihoods, shares: list[float], weight: float = 1.0
    ) -> tuple[float, list[float], list[float]]:
        """Adds an impression.

        Returns the chance that its user has a goal, and each goal's joint chance with these clicks and with any click.
        """
        clicks, any_clicks, noise = x
        joint = [*map(mul, shares, clicks)]
        visible = [*map(mul, shares, any_clicks)]
        chance = sum(joint) or _TINY
        has_goal = chance / (chance + _NOISE_SHARE * noise + _TINY)
        to_users = weight * has_goal / chance
        to_exposures = weight * has_goal / sum(visible)
        users = self.users
        exposures = self.exposures
        for goal, part in enumerate(joint):
            users[goal] += to_users * part
            exposures[goal] += to_exposures * any_clicks[goal]
        self.impressions += weight
        return has_goal, joint, visible

    def shares(self) -> list[float]:
        rates = [(users + 0.01) / (exposures + 1) for users, exposures in zip(self.users, self.exposures, strict=True)]
        total = sum(rates)
        return [rate / total for rate in rates]

    def plus(self, other: "ShareCounts", keep: float = 1.0) -> "ShareCounts":
        return ShareCounts(
            self.impressions * keep + other.impressions,
            [a * keep + b for a, b in zip(self.users, other.users, strict=True)],
            [a * keep + b for a, b in zip(self.exposures, other.exposures, strict=True)],
        )


class DetectorState(Struct, array_like=True, gc=False):
    seen: int = 0
    """The impressions since the last change."""
    baseline: ShareCounts = field(default_factory=ShareCounts)
    pending: ShareCounts = field(default_factory=ShareCounts)
    """The impressions since all tests were last below the warning level. They are not yet in `baseline`."""
    reference: ShareCounts = field(default_factory=ShareCounts)
    """`baseline` as it stood soon after the last change."""
    odds: list[float] = []
    """Each test's likelihood ratio, by goal and then by factor."""

    @classmethod
    def expecting(cls, shares: list[float]) -> "DetectorState":
        baseline = ShareCounts.of(shares, 3)
        return cls(0, baseline, ShareCounts.of(shares, 0), baseline, [1.0] * (len(shares) * len(_FACTORS)))


class ShareDetector(DriftDetector):
    """CUSUM tests find a sudden change, and comparing the baseline with the reference finds a slow one.

    Each impression is judged given its own list, so a new order or a missing result changes nothing. `run_length` is
    the average run length: the number of impressions that should pass between false alarms. After a detection, `before`
    and `after` hold the shares.
    """

    def __init__(self, state: DetectorState, run_length: float = 1e6) -> None:
        super().__init__()
        self.state = state
        self.run_length = run_length
        self.before: list[float] = []
        self.after: list[float] = []
        self._weights: list[float] = []

    @property
    def is_warm(self) -> bool:
        return self.state.seen >= _WARM_UP

    def expected_shares(self) -> list[float]:
        return [max(share, _MIN_SHARE) for share in self.state.baseline.shares()]

    def update(self, x: GoalLikelihoods) -> None:  # type: ignore[override]
        self.update_many([(x, 1)])

    def update_many(self, impressions: Iterable[tuple[GoalLikelihoods, int]]) -> None:
        """Takes a tick's impressions, each with the number of times that it came, and then tests them as one."""
        state = self.state
        self._drift_detected = False
        weights = self._weights = self._weights or self.expected_shares()
        pending = state.pending
        odds = state.odds
        for x, times in impressions:
            has_goal, joint, visible = pending.count(x, weights, times)
            state.seen += times
            if state.seen < _WARM_UP:
                continue
            chance = sum(joint) or _TINY
            any_click = sum(visible)
            test = 0
            no_goal = 1.0 - has_goal
            # The literals in this loop are floats, because Python's fast path for arithmetic needs two floats.
            for goal, part in enumerate(joint):
                observed = part / chance
                expected = visible[goal] / any_click
                for step in _STEPS:
                    odds[test] *= (no_goal + has_goal * (1.0 + step * observed) / (1.0 + step * expected)) ** times
                    test += 1
        state.odds = [one if one > 1.0 else 1.0 for one in odds]
        highest = max(state.odds)
        if highest > _WARNING_ODDS and math.log(highest) > self._log_threshold():
            if not self._report_if_changed(state.baseline, pending, MIN_CHANGE):
                state.odds = [1.0] * len(state.odds)
                self._accept_pending()
        elif pending.impressions >= _MEMORY:
            # These impressions are about to join the baseline, so their odds against it no longer mean anything.
            state.odds = [1.0] * len(state.odds)
            self._accept_pending()
        elif highest < _WARNING_ODDS and (pending.impressions >= 8 or pending.impressions >= state.seen / 8):
            self._accept_pending()

    def rebuild(self, latest: list[GoalLikelihoods], shares: list[float], same_goals: bool) -> None:
        """Rebuilds the state from the latest impressions, because a new click model changes what a share means."""
        old = self.state
        new = DetectorState.expecting(shares)
        latest = latest[max(len(latest) - old.seen, 0) :]
        retested = min(max(int(old.pending.impressions), _RETESTED), max(len(latest) - _WARM_UP, 0))
        new.seen = len(latest) - retested
        older = latest[: new.seen]
        newer = latest[new.seen :]
        # Equal impressions are usually one cached object, and summing their weights makes the fit faster.
        weights: dict[int, tuple[GoalLikelihoods, float]] = {}
        for age, x in enumerate(reversed(older)):
            weights[id(x)] = x, weights.get(id(x), (x, 0.0))[1] + math.exp(-age / _MEMORY)
        new.baseline = new.reference = ShareCounts.fitted(list(weights.values()), shares)
        if same_goals and old.seen > len(latest) > _MEMORY:
            # The reference's impressions are gone, so it is corrected by as much as the recent ones have been.
            recent = ShareCounts.fitted([(x, 1.0) for x in newer], new.baseline.shares())
            now = new.baseline.plus(recent, math.exp(-retested / _MEMORY)).shares()
            moved = zip(old.reference.users, now, old.baseline.plus(old.pending).shares(), strict=True)
            users = [count * new_share / old_share for count, new_share, old_share in moved]
            new.reference = ShareCounts(old.reference.impressions, users, old.reference.exposures)
            new.seen = old.seen - retested
        elif new.seen > _MEMORY:
            new.reference = ShareCounts.fitted([(x, 1.0) for x in latest[:_MEMORY]], new.baseline.shares())
        self.state = new
        self._weights = []
        self._drift_detected = False
        for x in newer:
            self.update(x)
            if self.drift_detected:
                return

    def reset(self) -> None:
        """Drops the pending impressions and the evidence that they gave."""
        self.state.odds = [1.0] * len(self.state.odds)
        self.state.pending = ShareCounts.of(self.state.baseline.users, 0)

    def refine_estimate(self, impressions: list[GoalLikelihoods]) -> int:
        """After a detection, estimates `after` from only those of the latest impressions that follow the change.

        Returns how many those are.
        """
        impressions = impressions[: -_MEMORY - 1 : -1]
        count = _MIN_AFTER_CHANGE
        for _ in range(2 * bool(impressions)):
            gains = list(accumulate(x.log_chance(self.after) - x.log_chance(self.before) for x in impressions))
            count = max(gains.index(max(gains)) + 1, _MIN_AFTER_CHANGE)
            self.after = ShareCounts.fitted([(x, 1.0) for x in impressions[:count]], self.after).shares()
        return count

    def _log_threshold(self) -> float:
        """The threshold, raised for the baseline's own error, which is large early on and adds up over a long run."""
        state = self.state
        early = max(2 * _MEMORY / max(state.seen - state.pending.impressions, _WARM_UP) - 1, 0)
        long_run = state.pending.impressions / 2 / state.baseline.impressions
        return math.log(self._threshold()) * (1 + long_run) + 2 * early

    def _threshold(self) -> float:
        # With two goals, a rise of one is a fall of the other.
        tests = len(self.state.odds) if len(self.state.odds) > 2 * len(_FACTORS) else len(_FACTORS)
        return max(self.run_length * tests / _RUN_LENGTH_PER_ODDS, _MIN_THRESHOLD)

    def _accept_pending(self) -> None:
        state = self.state
        self._weights = []
        state.baseline = state.baseline.plus(state.pending, math.exp(-state.pending.impressions / _MEMORY))
        state.pending = ShareCounts.of(state.baseline.users, 0)
        if state.seen <= _MEMORY:
            state.reference = state.baseline
        else:
            error = 0.5 * math.sqrt(1 / state.reference.impressions + 0.5 / state.baseline.impressions)
            sure = error * math.sqrt(2 * math.log(self._threshold()))
            self._report_if_changed(state.reference, state.baseline, max(sure, _MIN_SLOW_CHANGE))

    def _report_if_changed(self, old: ShareCounts, new: ShareCounts, minimum: float) -> bool:
        before = old.shares()
        after = new.shares()
        if distance(before, after) < minimum:
            return False
        self.before = before
        self.after = after
        self._drift_detected = True
        self.state = DetectorState.expecting(after)
        self._weights = []
        return True
