"""A query's recent clicked pages, as arrays: a row for each distinct page, and a column for each result."""

from collections.abc import Collection, Mapping
from typing import Final

import numpy as np

from models.arrays import Floats, Ints
from models.goals.method import ClickPattern
from models.goals.mixture.click_model import RANKS, ClickModelParams, ExpectedCounts, chance_at_random

_TELLING_SHARE: Final = 0.1


class ClickMatrix:
    def __init__(self, patterns: Mapping[ClickPattern, float], known: Collection[int]) -> None:
        """Results that are not `known` any more are left out, and so are pages with no other click."""
        kept = [p for p in patterns if any(p[0][position] in known for position in p[1])]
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
        self.last = self.shown & (position == last)
        self.later = self.clicked & (position > first)
        self.below = position > last
        """Under the last click: seen only by a user who went on."""
        self.telling = min(1.0, self.weight @ self.later.any(1) / max(self.weight.sum(), 1e-9) / _TELLING_SHARE)
        """From 0 to 1: whether enough pages have several clicks to show what is wanted together."""
        self.at_random = np.array([chance_at_random(len(shown), len(hits)) for shown, hits in kept])


UNWANTED: Final = 0
"""The group of results that belong to no goal, and of users who want nothing on the page."""
MAX_CLICK_CHANCE: Final = 0.95
_STOP_RANGE: Final = 0.01, 0.995
_STOP_PRIOR: Final = 60.0
_WEIGHT_PRIOR: Final = 0.1
_IDLE_DISCOUNT: Final = 0.8
_SIZE_PRIOR: Final = 8.0


class LikelihoodTerms:
    """What stays fixed while groupings are tried. A result's factor in each case is `level + slope × rate`."""

    def __init__(self, sample: ClickMatrix, params: ClickModelParams, stops: Floats) -> None:
        self.sample, self.params = sample, params
        self.propensity = params.propensity[sample.rank] * sample.shown
        self.attractiveness_prior = 1 / params.attractiveness_variance
        self.clicks = sample.weight @ sample.clicked
        unclicked = ~sample.clicked
        self.level = np.ones((3, *unclicked.shape))
        self.level[:2] = unclicked
        unwanted_slope, self.slope = (self._slope(stop) for stop in np.clip(stops, *_STOP_RANGE))
        self.if_unwanted = self.level + unwanted_slope * params.unwanted
        self.log_if_all_unwanted = np.log(self.if_unwanted).sum(2, keepdims=True)

    def _slope(self, stops: Floats) -> Floats:
        sample, propensity = self.sample, self.propensity
        stop = np.where(sample.later, stops[1], stops[0])
        went_on = np.where(sample.clicked, 1 - stop, -1.0)
        return np.asarray(
            np.stack([np.where(sample.last, stop, went_on * ~sample.below), went_on, -np.ones_like(stop)]) * propensity
        )


class Fit:
    def __init__(self, evidence: LikelihoodTerms, groups: Ints, weights: Floats, attractiveness: Floats) -> None:
        """`groups` gives each result's group, from 0 to K. `weights` are the K + 1 groups', then random clickers'."""
        self.evidence, self.groups, self.weights, self.attractiveness = (
            evidence,
            groups,
            weights / weights.sum(),
            attractiveness,
        )
        sample, count = evidence.sample, len(weights) - 1
        self.members = np.zeros((len(groups), count))
        self.members[np.arange(len(groups)), groups] = 1
        self.members[:, UNWANTED] = 0
        self.lift = (evidence.level + evidence.slope * (evidence.params.wanted * attractiveness)) / evidence.if_unwanted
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
        clicks, examinations = self.own_clicks_and_examinations()
        attractiveness = (clicks + evidence.attractiveness_prior) / (
            examinations * evidence.params.wanted + evidence.attractiveness_prior
        )
        # With few clicks, a goal that has more results is taken to have more users.
        sizes = np.append(self.members.sum(0), 0)
        usual = _SIZE_PRIOR * sizes / max(sizes.sum(), 1)
        weights = (self.sessions + _WEIGHT_PRIOR + usual) / (self._population + _SIZE_PRIOR)
        # Users who want nothing and careless clicks by the rest explain the same pages. Most users want something.
        weights[UNWANTED] *= _IDLE_DISCOUNT
        return Fit(
            evidence, self.groups, weights, np.minimum(attractiveness, MAX_CLICK_CHANCE / evidence.params.wanted)
        )

    def examinations(self) -> Floats:
        """How often each group's users are expected to have looked at each result."""
        evidence, users = self.evidence, self.users
        examinations: Floats = (
            evidence.propensity.T @ users.sum(0) - (evidence.propensity * evidence.sample.below).T @ users[0]
        )
        return examinations

    def own_clicks_and_examinations(self) -> tuple[Floats, Floats]:
        """Each result's, by the users of its own goal."""
        clicks = self.evidence.sample.clicked.T @ (self.users[0] + self.users[1])
        return (clicks * self.members).sum(1), (self.examinations() * self.members).sum(1)

    def log_attractiveness_prior(self, attractiveness: Floats) -> Floats:
        """A gamma prior, with the price of having fitted the value. Takes a row for each result."""
        strength = self.evidence.attractiveness_prior
        fitted = 0.5 * np.log1p(self.evidence.clicks / strength)
        prior: Floats = (strength * (np.log(attractiveness) - attractiveness + 1)).T - fitted
        return prior.T

    def tally(self) -> ExpectedCounts:
        evidence, sample = self.evidence, self.evidence.sample
        wanting = self.users @ self.members.T
        by_wish = np.stack([self.users.sum(2, keepdims=True) - wanting, wanting])
        clicks = (by_wish[:, 0] + by_wish[:, 1]) * sample.clicked
        chances = (by_wish.sum(1) - by_wish[:, 0] * sample.below) * sample.shown
        chances[1] *= self.attractiveness
        ranks, order = sample.rank.ravel(), np.stack([~sample.later, sample.later]).reshape(2, -1).T
        own_clicks, _ = self.own_clicks_and_examinations()
        variance = np.log(self.attractiveness) ** 2 + 1 / (own_clicks + evidence.attractiveness_prior)
        # A goal's only result says nothing of appeal: the goal's weight takes it all up.
        telling = self.members @ (self.members.sum(0) > 1)
        return ExpectedCounts(
            np.array([np.bincount(ranks, part.ravel(), RANKS) for part in clicks]),
            np.array([np.bincount(ranks, part.ravel(), RANKS) for part in chances]),
            (by_wish[:, 0] * sample.last).reshape(2, -1) @ order,
            clicks.reshape(2, -1) @ order,
            np.array([variance @ telling, telling.sum()]),
        )


def own_stops(tally: ExpectedCounts, params: ClickModelParams) -> Floats:
    """A query's chances of stopping after a click: one answer ends some searches, and others invite browsing."""
    stops: Floats = (tally.stops + _STOP_PRIOR * params.stops) / (tally.stop_chances + _STOP_PRIOR)
    return np.clip(stops, *_STOP_RANGE)
