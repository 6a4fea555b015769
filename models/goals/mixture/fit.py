"""The likelihood of a query's impressions under one grouping of its results, and EM for the other parameters.

The first axis of most arrays here has three cases: the user stopped at the last click, read on and clicked no more, or
clicked nothing at all. Only clicked impressions are kept, so the likelihood is conditional on a click. The third case
supplies that condition.
"""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Final

import numpy as np

from models.arrays import Floats, Ints
from models.goals.method import ClickPattern
from models.goals.mixture.click_model import (
    RANKS,
    ClickModelParams,
    ExpectedCounts,
    chance_at_random,
    factor_table,
    role,
)

# The group of the results that belong to no goal, and of the users who want nothing on the list.
UNWANTED: Final = 0
# These bounds keep every factor above 0, so that its logarithm is finite.
MAX_CLICK_CHANCE: Final = 0.95
_STOP_RANGE: Final = 0.01, 0.995
# Once this share of the impressions have several clicks, co-clicks are trusted in full.
_ENOUGH_MULTI_CLICKS: Final = 0.1
# The app's chances of stopping weigh as much as this many of the query's own clicks.
_STOP_PRIOR: Final = 60.0
# Pseudo-counts for the groups' weights: one for each group, and one shared out by the goals' sizes.
_WEIGHT_PRIOR: Final = 0.1
_SIZE_PRIOR: Final = 8.0
# Where users click once, a goal could otherwise take any weight that suits its results' popularity.
_ONE_CLICK_SIZE_PRIOR: Final = 35.0
# Users who want nothing, and careless clicks by the rest, explain the same data. This favours the second reading.
_UNWANTED_DISCOUNT: Final = 0.8


class ClickMatrix:
    """A query's clicked impressions as arrays, with a row for each distinct pattern and a column for each result."""

    def __init__(self, patterns: Mapping[ClickPattern, float], known: Collection[int]) -> None:
        """Slots that are no longer `known` are left out, and so are patterns that have no other click."""
        kept = [(shown, hits) for shown, hits in patterns if any(shown[position] in known for position in hits)]
        lists = {shown: n for n, shown in enumerate(dict.fromkeys(shown for shown, _ in kept))}
        self.slots = sorted({slot for shown in lists for slot in shown if slot in known})
        column = {slot: n for n, slot in enumerate(self.slots)}
        width = len(column)
        # One spare column takes the unknown results.
        positions = np.full((len(lists), width + 1), -1)
        for shown, row in lists.items():
            positions[row, [column.get(slot, width) for slot in shown]] = range(len(shown))
        clicked = np.zeros((len(kept), width + 1), bool)
        clicks = [(row, column.get(shown[n], width)) for row, (shown, hits) in enumerate(kept) for n in hits]
        clicked[tuple(np.array(clicks, np.intp).reshape(-1, 2).T)] = True
        position = positions[[lists[shown] for shown, _ in kept], :width]

        self.weight = np.array([patterns[pattern] for pattern in kept])
        self.shown = position >= 0
        self.rank = np.clip(position, 0, RANKS - 1)
        self.clicked = clicked[:, :width]
        last = np.where(self.clicked, position, -1).max(1, keepdims=True, initial=-1)
        first = np.where(self.clicked, position, 2**31).min(1, keepdims=True, initial=2**31)
        self.role = role(position, self.clicked, first, last)
        self.last_click = self.shown & (position == last)
        self.later_click = self.clicked & (position > first)
        self.below_last_click = position > last
        self.multi_click_share = float(self.weight @ self.later_click.any(1) / max(self.weight.sum(), 1e-9))
        self.co_click_strength = min(1.0, self.multi_click_share / _ENOUGH_MULTI_CLICKS)
        """From 0 to 1: how far the impressions can show which results are wanted together."""
        self.at_random = np.array([chance_at_random(len(shown), len(hits)) for shown, hits in kept])


class LikelihoodTerms:
    """The parts of the likelihood that stay fixed while groupings are tried.

    In each case, wanting a result multiplies a pattern's chance by `lift_level + lift_slope × its attractiveness`.
    """

    def __init__(self, matrix: ClickMatrix, params: ClickModelParams, stops: Floats) -> None:
        self.matrix = matrix
        self.params = params
        self.propensity = params.propensity[matrix.rank] * matrix.shown
        self.attractiveness_prior = 1 / params.attractiveness_variance
        self.size_prior = float(np.interp(matrix.co_click_strength, (0, 1), (_ONE_CLICK_SIZE_PRIOR, _SIZE_PRIOR)))
        self.max_attractiveness = MAX_CLICK_CHANCE / params.wanted
        self.clicks = matrix.weight @ matrix.clicked
        unwanted, wanted = (np.array(factor_table(row)).T.take(matrix.role, 1) for row in np.clip(stops, *_STOP_RANGE))
        ones = np.ones(matrix.role.shape)
        level = np.stack([wanted[0], wanted[0], ones])
        slope = np.stack([*wanted[1:], -ones]) * self.propensity
        if_unwanted = level + np.stack([*unwanted[1:], -ones]) * self.propensity * params.unwanted
        self.log_if_all_unwanted = np.log(if_unwanted).sum(2, keepdims=True)
        self.lift_level = level / if_unwanted
        self.lift_slope = slope * params.wanted / if_unwanted
        self.fitting_penalty = 0.5 * np.log1p(self.clicks / self.attractiveness_prior)
        """For each result, the cost in log posterior of having fitted its attractiveness."""
        self.propensity_if_stopped = self.propensity * ~matrix.below_last_click

    def click_rates(self) -> Floats:
        """Each result's clicks per examination, smoothed by one click at the query's mean rate."""
        examinations = self.matrix.weight @ self.propensity
        return np.asarray((self.clicks + 1) / (examinations + examinations.sum() / self.clicks.sum()))

    def attractiveness(self, clicks: Floats, examinations: Floats) -> Floats:
        """The posterior mean for wanted results that had these counts."""
        prior = self.attractiveness_prior
        return np.minimum((clicks + prior) / (examinations * self.params.wanted + prior), self.max_attractiveness)


class Fit:
    """One grouping with its parameters. Making it is the E-step, and `em_step` gives the next."""

    def __init__(self, terms: LikelihoodTerms, groups: Ints, weights: Floats, attractiveness: Floats) -> None:
        """`groups` gives each result's group, from 0 to K. `weights` has one more entry, for random clickers."""
        self.terms = terms
        self.groups = groups
        self.weights = weights / weights.sum()
        self.attractiveness = attractiveness
        matrix = terms.matrix
        self.members = _members_by_group(len(weights) - 1)[groups]
        """A row for each result, with a 1 in the column of its goal."""
        self.lift = terms.lift_level + terms.lift_slope * attractiveness
        """How many times likelier each pattern is if its user wants this result."""
        self.cases = np.exp(terms.log_if_all_unwanted + np.log(self.lift) @ self.members)
        self.pattern_chance = (self.cases[0] + self.cases[1]) @ self.weights[:-1] + matrix.at_random * self.weights[-1]
        self.click_chance = 1 - self.cases[2] @ self.weights[:-1]
        self.log_likelihood = float(matrix.weight @ np.log(self.pattern_chance / self.click_chance))

        self.weighted = self.cases * self.weights[:-1]

        per_pattern = matrix.weight / self.pattern_chance
        self._per_click = matrix.weight / self.click_chance
        self.users = self.weighted * np.array([per_pattern, per_pattern, self._per_click])[:, :, None]
        """Expected numbers of users by case, pattern and group. Those of the third case were never recorded."""
        self._clickers = self.users[0] + self.users[1]

    def sessions(self) -> Floats:
        """The expected number of impressions in each group, and last of the random clickers."""
        matrix = self.terms.matrix
        at_random = (matrix.weight / self.pattern_chance) @ matrix.at_random * self.weights[-1]
        return np.concatenate([self._clickers.sum(0), [at_random]])

    def em_step(self) -> "Fit":
        """The same grouping, with better weights and attractiveness."""
        # While clicks are few, a goal that has more results is taken to have more users.
        sizes = np.bincount(self.groups, minlength=len(self.weights))
        sizes[UNWANTED] = 0
        by_size = sizes * (self.terms.size_prior / max(int(np.count_nonzero(self.groups)), 1))
        population = np.concatenate([self._per_click @ (1 - self.cases[2]), [self._per_click.sum()]])
        weights = (self.sessions() + _WEIGHT_PRIOR + by_size) / (population + self.terms.size_prior)
        weights[UNWANTED] *= _UNWANTED_DISCOUNT
        return Fit(self.terms, self.groups, weights, self.terms.attractiveness(*self.own_clicks_and_examinations()))

    def examinations(self) -> Floats:
        """How often each group's users are expected to have examined each result."""
        terms = self.terms
        stopped, read_on, unrecorded = self.users
        return np.asarray(terms.propensity_if_stopped.T @ stopped + terms.propensity.T @ (read_on + unrecorded))

    def own_clicks_and_examinations(self) -> tuple[Floats, Floats]:
        """Each result's counts, from the users of its own goal only."""
        clicks = self.terms.matrix.clicked.T @ self._clickers
        return (clicks * self.members).sum(1), (self.examinations() * self.members).sum(1)

    def log_attractiveness_prior(self, attractiveness: Floats) -> Floats:
        """A gamma prior, less a penalty for having fitted the value. The argument has a row for each result."""
        strength = self.terms.attractiveness_prior
        prior: Floats = (strength * (np.log(attractiveness) - attractiveness + 1)).T - self.terms.fitting_penalty
        return prior.T

    def attractiveness_spread(self) -> Floats:
        """The summed variance of the results' log attractiveness, and the number of results."""
        own_clicks, _ = self.own_clicks_and_examinations()
        variance = np.log(self.attractiveness) ** 2 + 1 / (own_clicks + self.terms.attractiveness_prior)
        # The attractiveness of a goal's only result cannot be told from the goal's weight, so it is left out.
        identifiable = self.members @ (self.members.sum(0) > 1)
        return np.array([variance @ identifiable, identifiable.sum()])

    def expected_counts(self) -> ExpectedCounts:
        matrix = self.terms.matrix
        wanting = self.users @ self.members.T
        # The axes are: whether the user wants the result, case, pattern, result.
        users = np.stack([self.users.sum(2, keepdims=True) - wanting, wanting])
        clicks = (users[:, 0] + users[:, 1]) * matrix.clicked
        exposures = (users.sum(1) - users[:, 0] * matrix.below_last_click) * matrix.shown
        exposures[1] *= self.attractiveness
        ranks = matrix.rank.ravel()
        first_or_later = np.stack([~matrix.later_click, matrix.later_click]).reshape(2, -1).T
        return ExpectedCounts(
            np.array([np.bincount(ranks, part.ravel(), RANKS) for part in clicks]),
            np.array([np.bincount(ranks, part.ravel(), RANKS) for part in exposures]),
            (users[:, 0] * matrix.last_click).reshape(2, -1) @ first_or_later,
            clicks.reshape(2, -1) @ first_or_later,
            self.attractiveness_spread(),
        )


@cache
def _members_by_group(groups: int) -> Floats:
    """Unwanted results are members of no goal."""
    return np.diag(np.arange(groups) != UNWANTED).astype(float)


def query_stops(counts: ExpectedCounts, params: ClickModelParams) -> Floats:
    """A query's own chances of stopping, since one answer ends some searches while others invite browsing."""
    stops: Floats = (counts.stops + _STOP_PRIOR * params.stops) / (counts.stop_opportunities + _STOP_PRIOR)
    return np.clip(stops, *_STOP_RANGE)
