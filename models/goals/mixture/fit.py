"""The likelihood of a query's pages under one grouping of its results, and EM for the rest of the parameters.

A user reads down the list, clicks with chance attention × (wanted × appeal, or unwanted), and may stop after a click.
So a page's chance is a product over its results in each of three cases, which are the first axis of the arrays here:
the user stopped at the last click; went on and clicked no more; or would have clicked nothing at all.

Only clicked pages are kept, so the likelihood is conditional on a click. That is what the third case is for.
"""

from typing import Final

import numpy as np

from models.arrays import Floats, Ints
from models.goals.mixture.browsing import RANKS, Habits, Tally
from models.goals.mixture.sample import Sample

UNWANTED: Final = 0
"""The group of results that belong to no goal, and of users who want nothing on the page."""
MAX_CLICK_CHANCE: Final = 0.95
_STOP_RANGE: Final = 0.01, 0.995
_STOP_PRIOR: Final = 60.0
_WEIGHT_PRIOR: Final = 0.1
_IDLE_DISCOUNT: Final = 0.8
_SIZE_PRIOR: Final = 8.0


class Evidence:
    """What stays fixed while groupings are tried. A result's factor in each case is `level + slope × rate`."""

    def __init__(self, sample: Sample, habits: Habits, stops: Floats) -> None:
        self.sample, self.habits = sample, habits
        self.attention = habits.attention[sample.rank] * sample.shown
        self.appeal_prior = 1 / habits.appeal_variance
        self.clicks = sample.weight @ sample.clicked
        unclicked = ~sample.clicked
        self.level = np.ones((3, *unclicked.shape))
        self.level[:2] = unclicked
        unwanted_slope, self.slope = (self._slope(stop) for stop in np.clip(stops, *_STOP_RANGE))
        self.if_unwanted = self.level + unwanted_slope * habits.unwanted
        self.log_if_all_unwanted = np.log(self.if_unwanted).sum(2, keepdims=True)

    def _slope(self, stops: Floats) -> Floats:
        sample, attention = self.sample, self.attention
        stop = np.where(sample.later, stops[1], stops[0])
        went_on = np.where(sample.clicked, 1 - stop, -1.0)
        return np.asarray(
            np.stack([np.where(sample.last, stop, went_on * ~sample.below), went_on, -np.ones_like(stop)]) * attention
        )


class Fit:
    def __init__(self, evidence: Evidence, groups: Ints, weights: Floats, appeal: Floats) -> None:
        """`groups` gives each result's group, from 0 to K. `weights` are the K + 1 groups', then random clickers'."""
        self.evidence, self.groups, self.weights, self.appeal = evidence, groups, weights / weights.sum(), appeal
        sample, count = evidence.sample, len(weights) - 1
        self.members = np.zeros((len(groups), count))
        self.members[np.arange(len(groups)), groups] = 1
        self.members[:, UNWANTED] = 0
        self.lift = (evidence.level + evidence.slope * (evidence.habits.wanted * appeal)) / evidence.if_unwanted
        """By how much a page gets likelier if its user wants this result."""
        self.cases = np.exp(evidence.log_if_all_unwanted + np.log(self.lift) @ self.members)
        self.page_chance = (self.cases[0] + self.cases[1]) @ self.weights[:-1] + sample.at_random * self.weights[-1]
        self.click_chance = 1 - self.cases[2] @ self.weights[:-1]
        self.log_likelihood = float(sample.weight @ np.log(self.page_chance / self.click_chance))

        # Expected numbers of users, by case, page and group. The third case's are those who were never recorded.
        per_page, per_click = sample.weight / self.page_chance, sample.weight / self.click_chance
        self.users = self.cases * self.weights[:-1] * np.array([per_page, per_page, per_click])[:, :, None]
        self.sessions = np.append(
            (self.users[0] + self.users[1]).sum(0), per_page @ sample.at_random * self.weights[-1]
        )
        self._population = np.append(per_click @ (1 - self.cases[2]), per_click.sum())

    def improved(self) -> "Fit":
        """One step of EM on the weights and the appeal."""
        evidence = self.evidence
        clicks, looks = self.own_clicks_and_looks()
        appeal = (clicks + evidence.appeal_prior) / (looks * evidence.habits.wanted + evidence.appeal_prior)
        # With few clicks, a goal that has more results is taken to have more users.
        sizes = np.append(self.members.sum(0), 0)
        usual = _SIZE_PRIOR * sizes / max(sizes.sum(), 1)
        weights = (self.sessions + _WEIGHT_PRIOR + usual) / (self._population + _SIZE_PRIOR)
        # Users who want nothing and careless clicks by the rest explain the same pages. Most users want something.
        weights[UNWANTED] *= _IDLE_DISCOUNT
        return Fit(evidence, self.groups, weights, np.minimum(appeal, MAX_CLICK_CHANCE / evidence.habits.wanted))

    def looks(self) -> Floats:
        """How often each group's users are expected to have looked at each result."""
        evidence, users = self.evidence, self.users
        looks: Floats = evidence.attention.T @ users.sum(0) - (evidence.attention * evidence.sample.below).T @ users[0]
        return looks

    def own_clicks_and_looks(self) -> tuple[Floats, Floats]:
        """Each result's, by the users of its own goal."""
        clicks = self.evidence.sample.clicked.T @ (self.users[0] + self.users[1])
        return (clicks * self.members).sum(1), (self.looks() * self.members).sum(1)

    def log_appeal_prior(self, appeal: Floats) -> Floats:
        """A gamma prior, with the price of having fitted the value. Takes a row for each result."""
        strength = self.evidence.appeal_prior
        fitted = 0.5 * np.log1p(self.evidence.clicks / strength)
        prior: Floats = (strength * (np.log(appeal) - appeal + 1)).T - fitted
        return prior.T

    def tally(self) -> Tally:
        evidence, sample = self.evidence, self.evidence.sample
        wanting = self.users @ self.members.T
        by_wish = np.stack([self.users.sum(2, keepdims=True) - wanting, wanting])
        clicks = (by_wish[:, 0] + by_wish[:, 1]) * sample.clicked
        chances = (by_wish.sum(1) - by_wish[:, 0] * sample.below) * sample.shown
        chances[1] *= self.appeal
        ranks, order = sample.rank.ravel(), np.stack([~sample.later, sample.later]).reshape(2, -1).T
        own_clicks, _ = self.own_clicks_and_looks()
        variance = np.log(self.appeal) ** 2 + 1 / (own_clicks + evidence.appeal_prior)
        # A goal's only result says nothing of appeal: the goal's weight takes it all up.
        telling = self.members @ (self.members.sum(0) > 1)
        return Tally(
            np.array([np.bincount(ranks, part.ravel(), RANKS) for part in clicks]),
            np.array([np.bincount(ranks, part.ravel(), RANKS) for part in chances]),
            (by_wish[:, 0] * sample.last).reshape(2, -1) @ order,
            clicks.reshape(2, -1) @ order,
            np.array([variance @ telling, telling.sum()]),
        )


def own_stops(tally: Tally, habits: Habits) -> Floats:
    """A query's chances of stopping after a click: one answer ends some searches, and others invite browsing."""
    stops: Floats = (tally.stops + _STOP_PRIOR * habits.stops) / (tally.stop_chances + _STOP_PRIOR)
    return np.clip(stops, *_STOP_RANGE)
