"""How an app's users browse, whatever they are looking for. Learned across its queries."""

import math
from collections.abc import Sequence
from functools import cache
from math import comb
from operator import mul
from typing import Final, NamedTuple

import numpy as np
from msgspec import Struct, field

from models.arrays import Floats

RANKS: Final = 30
"""Results further down are taken to be looked at as often as the last of these."""

_USUAL_ATTENTION: Final = np.arange(1, RANKS + 1) ** -0.5
_USUAL_WANTED: Final = 0.65
_USUAL_UNWANTED: Final = 0.04
_USUAL_STOP: Final = 0.35
_USUAL_APPEAL_VARIANCE: Final = 0.08
_PRIOR_CLICKS: Final = 10.0
_MEMORY_SESSIONS: Final = 1500.0
_SMOOTHING: Final = np.exp(-0.5 * (np.subtract.outer(*[np.log(np.arange(1, RANKS + 1))] * 2) / 0.2) ** 2)


class ExpectedCounts(NamedTuple):
    """What one query's fit says about browsing. First axes are (unwanted, wanted)."""

    clicks: Floats
    """By rank."""
    chances: Floats
    """By rank: how often a user got that far, times the result's appeal."""
    stops: Floats
    """After a first click, and after a later one."""
    stop_chances: Floats
    attractiveness: Floats
    """The summed variance of results' log appeal, and the number of results."""


class ClickModelParams(NamedTuple):
    propensity: Floats
    """The chance of looking at each rank, relative to the first."""
    unwanted: float
    """The chance of clicking a result that one looks at and does not want."""
    wanted: float
    stops: Floats
    attractiveness_variance: float


class ClickModelStats(Struct, array_like=True, dict=True):
    """Running averages of the queries' tallies: stepwise EM."""

    sessions: float = 0.0
    totals: list[float] = field(default_factory=lambda: [0.0] * (4 * RANKS + 10))

    def __post_init__(self) -> None:
        self._habits: ClickModelParams | None = None
        self._attention: list[float] = []

    def add(self, tally: ExpectedCounts, of_sessions: float, new_sessions: float) -> None:
        """A query is fitted again and again, so its tally counts only for the sessions that are new."""
        # Early tallies were made with guessed habits, so they are forgotten faster.
        keep = np.exp(-new_sessions / min(_MEMORY_SESSIONS, 100 + self.sessions / 4))
        self.include(tally, new_sessions / of_sessions, keep)
        self.sessions += new_sessions

    def include(self, tally: ExpectedCounts, weight: float = 1.0, keep: float = 1.0) -> None:
        flat = np.concatenate([part.ravel() for part in tally])
        self.totals = (np.array(self.totals) * keep + flat * weight).tolist()
        self._habits, self._attention = None, []

    def params(self) -> ClickModelParams:
        if self._habits is None:
            self._habits = self._estimate()
        return self._habits

    def propensity(self) -> list[float]:
        if not self._attention:
            self._attention = self.params().propensity.tolist()
        return self._attention

    def _estimate(self) -> ClickModelParams:
        totals = np.array(self.totals)
        clicks, chances = totals[: 4 * RANKS].reshape(2, 2, RANKS)
        stops, stop_chances = totals[4 * RANKS : -2].reshape(2, 2, 2)
        usual, propensity = np.array([_USUAL_UNWANTED, _USUAL_WANTED]), _USUAL_ATTENTION
        for _ in range(3):
            rates = usual * (clicks.sum(1) + _PRIOR_CLICKS) / (usual * (chances @ propensity) + _PRIOR_CLICKS)
            expected = _SMOOTHING @ (rates @ chances * _USUAL_ATTENTION)
            propensity = _USUAL_ATTENTION * (_SMOOTHING @ clicks.sum(0) + _PRIOR_CLICKS) / (expected + _PRIOR_CLICKS)
        wanted = float(np.clip(rates[1] * propensity[0], 0.2, 0.85))
        return ClickModelParams(
            np.minimum(propensity / propensity[0], 1.0),
            float(np.clip(rates[0] * propensity[0], 0.01, wanted / 8)),
            wanted,
            (stops + 3 * _USUAL_STOP) / (stop_chances + 3),
            float(np.clip((totals[-2] + 5 * _USUAL_APPEAL_VARIANCE) / (totals[-1] + 5), 0.03, 1.0)),
        )


@cache
def chance_at_random(shown: int, clicks: int) -> float:
    """That a user who clicks blindly, a few times more often than many, clicks just these results."""
    return 1 / clicks / sum(1 / count for count in range(1, shown + 1)) / min(comb(shown, clicks), 10**100)


class MixtureModel(Struct, array_like=True, gc=False):
    """Group 0 is the users who want nothing here, and the last group those who click at random."""

    goal_of: dict[int, int]
    """By slot, for results that belong to a goal."""
    attractiveness: dict[int, float]
    weights: list[float]
    propensity: list[float]
    unwanted: float
    wanted: float
    stops: list[list[float]]

    def log_likelihood(self, shown: Sequence[int], clicked: Sequence[int]) -> float:
        """Of these clicks, given that there were any."""
        joint, any_click = self.chances(shown, clicked)
        return math.log(sum(joint) / any_click)

    def chances(self, shown: Sequence[int], clicked: Sequence[int]) -> tuple[list[float], float]:
        """The chance of these clicks jointly with each group, and the chance of any click on this list."""
        clicks, any_click = self.by_group(shown, clicked)
        return list(map(mul, self.weights, clicks)), sum(map(mul, self.weights, any_click))

    def by_group(self, shown: Sequence[int], clicked: Sequence[int]) -> tuple[list[float], list[float]]:
        """For a user of each group, the chance of these clicks, and of any click on this list.

        The same sums as `Fit`, for one page, where plain Python is faster than numpy.
        """
        groups = len(self.weights) - 1
        stopped, went_on, passed = [1.0] * groups, [1.0] * groups, [1.0] * groups
        first, last = clicked[0], clicked[-1]
        all_stopped = all_went_on = all_passed = 1.0
        for position, slot in enumerate(shown):
            propensity = self.propensity[position if position < RANKS else -1]
            chance, goal = propensity * self.unwanted, self.goal_of.get(slot)
            own = propensity * self.wanted * self.attractiveness[slot] if goal else 0.0
            all_passed *= 1.0 - chance
            lift = (1.0 - own) / (1.0 - chance)
            if goal:
                passed[goal] *= lift
            if position in clicked:
                stop, own_stop = self.stops[0][position > first], self.stops[1][position > first]
                all_went_on *= chance * (1.0 - stop)
                all_stopped *= chance * (stop if position == last else 1.0 - stop)
                if goal:
                    going_on = (1.0 - own_stop) / (1.0 - stop)
                    went_on[goal] *= own / chance * going_on
                    stopped[goal] *= own / chance * (own_stop / stop if position == last else going_on)
                continue
            all_went_on *= 1.0 - chance
            if goal:
                went_on[goal] *= lift
            if position < last:
                all_stopped *= 1.0 - chance
                if goal:
                    stopped[goal] *= lift
        clicks = [all_stopped * s + all_went_on * g for s, g in zip(stopped, went_on, strict=True)]
        return [*clicks, chance_at_random(len(shown), len(clicked))], [*[1.0 - all_passed * p for p in passed], 1.0]
