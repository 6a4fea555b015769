"""The mixture's macro step: from a window of pages and the last model to a new one."""

from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np

from models.arrays import Floats, Ints
from models.goals.mixture.browsing import Habits, Tally
from models.goals.mixture.fit import UNWANTED, Evidence, Fit, own_stops
from models.goals.mixture.model import Model
from models.goals.mixture.prior import Prior
from models.goals.mixture.sample import Sample
from models.goals.mixture.search import climb, log_posterior, regrouped, resumed, start_from
from models.goals.mixture.text_prior import TextPrior
from models.goals.window import Window

_SPLIT_MARGIN: Final = 1.0
_UNTIDY_MARGIN: Final = 25.0
_MIN_EXCESS: Final = 1.0
_MARGIN_A_PAGE: Final = 0.3
_HOPELESS_A_PAGE: Final = 0.2
_TEXT_START_PAGES: Final = 100
_MAX_START_GOALS: Final = 16


class Refit(NamedTuple):
    model: Model
    sessions: list[float]
    """By group."""
    clicks: dict[int, float]
    """On each result, by the users of its goal."""
    log_likelihood: float
    tally: Tally


def refit(
    window: Window, text: TextPrior, habits: Habits, last: Model | None, afresh: bool, pause: Callable[[], None]
) -> Refit | None:
    """Climbs from the last model and, if `afresh`, from new starts too. None if the window has nothing to go on."""
    sample = Sample(window.patterns(), text.vectors)
    if not len(sample.weight):
        return None
    evidence = Evidence(sample, habits, np.array(last.stops) if last else habits.stops)
    prior = Prior(text.affinity(sample.slots), _links(window, sample.slots))
    starts = [resumed(evidence, last)] if last else []
    if afresh or not starts:
        starts.append(start_from(evidence, _first_guess(evidence)))
        if text.clusters and (sample.telling < 1 or sample.weight.sum() < _TEXT_START_PAGES):
            starts.append(start_from(evidence, text.groups(sample.slots)))
    fit, _ = max((climb(start, prior, pause) for start in starts), key=lambda found: found[1])
    fit = _without_idle_goals(fit)
    if not fit.groups.any():
        # No result stands out, as in a list of one. What users click is then their one goal.
        fit = start_from(evidence, (evidence.clicks > 0).astype(np.intp)).improved()
    elif fit.members.shape[1] > 2:
        fit = _single_unless_beaten(fit, prior, pause)
    return summarise(_without_guesses(fit, prior).improved())


def _single_unless_beaten(split: Fit, prior: Prior, pause: Callable[[], None]) -> Fit:
    """Real clicks stray from any model, and a second goal can soak that up. So the bar rises with every page."""
    evidence, score = split.evidence, log_posterior(split, prior)
    pages = evidence.sample.weight.sum()
    # How much results differ in appeal shows how far this app's clicks are from the model. Where pages have one
    # click, a split rests on text or on other pages instead; without those, it rests on nothing.
    telling = evidence.sample.telling
    untidiness = evidence.habits.appeal_variance * (telling if prior.informed else 1 / max(telling, 0.01))
    bar = score - _SPLIT_MARGIN - untidiness * (_UNTIDY_MARGIN + _MARGIN_A_PAGE * pages)
    single = start_from(evidence, np.minimum(split.groups, 1)).improved()
    if log_posterior(single, prior) < bar - _HOPELESS_A_PAGE * pages:
        return split
    for _ in range(4):
        single = single.improved()
    single, single_score = climb(single, prior, pause, new_goals=False)
    return single if single_score > bar else split


def _without_idle_goals(fit: Fit) -> Fit:
    """Text can hold together a goal that nobody wants. Its results must be clicked more than by chance."""
    evidence = fit.evidence
    by_chance = fit.looks().sum(1) * evidence.habits.unwanted @ fit.members
    idle = evidence.clicks @ fit.members - by_chance < _MIN_EXCESS * np.sqrt(by_chance)
    if not idle.any():
        return fit
    return regrouped(evidence, np.where(idle[fit.groups], UNWANTED, fit.groups), fit.weights, fit.appeal).improved()


def _without_guesses(fit: Fit, prior: Prior) -> Fit:
    """A result that users never get down to fits any goal. It needs a click, or text like the goal's."""
    guessed = (fit.groups != UNWANTED) & (fit.evidence.clicks == 0) & ~prior.resembles_goal(fit.members)
    if not guessed.any():
        return fit
    return regrouped(fit.evidence, np.where(guessed, UNWANTED, fit.groups), fit.weights, fit.appeal)


def _first_guess(evidence: Evidence) -> Ints:
    """A goal for each result that is clicked more than by chance. Merging finds its way where splitting sticks."""
    by_chance = evidence.sample.weight @ evidence.attention * evidence.habits.unwanted
    excess = (evidence.clicks - by_chance) / np.sqrt(by_chance + 1)
    groups = np.zeros(len(excess), np.intp)
    best = np.argsort(-excess, kind="stable")[:_MAX_START_GOALS]
    groups[best] = np.arange(1, len(best) + 1) * (excess[best] > 0)
    return groups


def _links(window: Window, slots: list[int]) -> Floats:
    column, links = {slot: number for number, slot in enumerate(slots)}, np.zeros((len(slots), len(slots)))
    for page, weight in window:
        if page.earlier.clicked:
            now = [page.shown[position] for position in page.clicked]
            pairs = [
                (column[a], column[b])
                for a in page.earlier.clicked
                for b in now
                if a != b and a in column and b in column
            ]
            for pair in pairs:
                links[pair] += weight / len(pairs)
    return links + links.T


def summarise(fit: Fit) -> Refit:
    habits, tally, slots = fit.evidence.habits, fit.tally(), fit.evidence.sample.slots
    wanted = {slots[column]: column for column in np.flatnonzero(fit.groups).tolist()}
    groups, appeal, clicks = fit.groups.tolist(), fit.appeal.tolist(), fit.own_clicks_and_looks()[0].tolist()
    model = Model(
        {slot: groups[column] for slot, column in wanted.items()},
        {slot: appeal[column] for slot, column in wanted.items()},
        fit.weights.tolist(),
        habits.attention.tolist(),
        habits.unwanted,
        habits.wanted,
        own_stops(tally, habits).tolist(),
    )
    # With one click a page, a result's rank and its goal's share cannot be told apart: attention must stay as it is.
    telling = fit.evidence.sample.telling
    tally = tally._replace(
        clicks=tally.clicks * telling, chances=tally.chances * telling, appeal=tally.appeal * telling
    )
    own_clicks = {slot: clicks[column] for slot, column in wanted.items()}
    return Refit(model, fit.sessions.tolist(), own_clicks, fit.log_likelihood, tally)
