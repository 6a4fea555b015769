"""A fitted mixture as plain data, and what it says of one page."""

import math
from collections.abc import Sequence
from operator import mul

from msgspec import Struct

from models.goals.mixture.browsing import RANKS
from models.goals.mixture.sample import chance_at_random


class Model(Struct, array_like=True, gc=False):
    """Group 0 is the users who want nothing here, and the last group those who click at random."""

    goal_of: dict[int, int]
    """By slot, for results that belong to a goal."""
    appeal: dict[int, float]
    weights: list[float]
    attention: list[float]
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
            attention = self.attention[position if position < RANKS else -1]
            chance, goal = attention * self.unwanted, self.goal_of.get(slot)
            own = attention * self.wanted * self.appeal[slot] if goal else 0.0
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
