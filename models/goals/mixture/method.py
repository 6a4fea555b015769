"""The mixture's macro step: from a window of pages and the last model to a new one."""

import math
from operator import add
from typing import Final, NamedTuple

import msgspec
import numpy as np

from models.arrays import Floats, Ints
from models.goals.method import (
    MAX_WINDOW_IMPRESSIONS,
    NO_FEEDBACK,
    NO_GOAL,
    ClickPattern,
    ClickVector,
    Cluster,
    Feedback,
    GoalMethod,
    ImpressionWindow,
    MethodContext,
    StoredWindow,
    pattern_of,
)
from models.goals.mixture.click_model import ClickModelParams, ExpectedCounts, MixtureModel
from models.goals.mixture.fit import UNWANTED, ClickMatrix, Fit, LikelihoodTerms, own_stops
from models.goals.mixture.prior import Prior, TextPrior
from models.goals.mixture.search import climb, log_posterior, regrouped, resumed, start_from

_SPLIT_MARGIN: Final = 1.0
_UNTIDY_MARGIN: Final = 25.0
_MIN_EXCESS: Final = 1.0
_MARGIN_A_PAGE: Final = 0.3
_HOPELESS_A_PAGE: Final = 0.2
_TEXT_START_PAGES: Final = 100
_MAX_START_GOALS: Final = 16


class Refit(NamedTuple):
    model: MixtureModel
    sessions: list[float]
    """By group."""
    clicks: dict[int, float]
    """On each result, by the users of its goal."""
    log_likelihood: float
    tally: ExpectedCounts


def refit(
    window: ImpressionWindow, text: TextPrior, params: ClickModelParams, last: MixtureModel | None, afresh: bool
) -> Refit | None:
    """Climbs from the last model and, if `afresh`, from new starts too. None if the window has nothing to go on."""
    sample = ClickMatrix(window.patterns(), text.vectors)
    if not len(sample.weight):
        return None
    evidence = LikelihoodTerms(sample, params, np.array(last.stops) if last else params.stops)
    prior = Prior(text.affinity(sample.slots), _links(window, sample.slots))
    starts = [resumed(evidence, last)] if last else []
    if afresh or not starts:
        starts.append(start_from(evidence, _first_guess(evidence)))
        if text.clusters and (sample.telling < 1 or sample.weight.sum() < _TEXT_START_PAGES):
            starts.append(start_from(evidence, text.groups(sample.slots)))
    fit, _ = max((climb(start, prior) for start in starts), key=lambda found: found[1])
    fit = _without_idle_goals(fit)
    if not fit.groups.any():
        # No result stands out, as in a list of one. What users click is then their one goal.
        fit = start_from(evidence, (evidence.clicks > 0).astype(np.intp)).improved()
    elif fit.members.shape[1] > 2:
        fit = _single_unless_beaten(fit, prior)
    return summarise(_without_guesses(fit, prior).improved())


def _single_unless_beaten(split: Fit, prior: Prior) -> Fit:
    """Real clicks stray from any model, and a second goal can soak that up. So the bar rises with every page."""
    evidence, score = split.evidence, log_posterior(split, prior)
    pages = evidence.sample.weight.sum()
    # How much results differ in appeal shows how far this app's clicks are from the model. Where pages have one
    # click, a split rests on text or on other pages instead; without those, it rests on nothing.
    telling = evidence.sample.telling
    untidiness = evidence.params.attractiveness_variance * (telling if prior.informed else 1 / max(telling, 0.01))
    bar = score - _SPLIT_MARGIN - untidiness * (_UNTIDY_MARGIN + _MARGIN_A_PAGE * pages)
    single = start_from(evidence, np.minimum(split.groups, 1)).improved()
    if log_posterior(single, prior) < bar - _HOPELESS_A_PAGE * pages:
        return split
    for _ in range(4):
        single = single.improved()
    single, single_score = climb(single, prior, new_goals=False)
    return single if single_score > bar else split


def _without_idle_goals(fit: Fit) -> Fit:
    """Text can hold together a goal that nobody wants. Its results must be clicked more than by chance."""
    evidence = fit.evidence
    by_chance = fit.examinations().sum(1) * evidence.params.unwanted @ fit.members
    idle = evidence.clicks @ fit.members - by_chance < _MIN_EXCESS * np.sqrt(by_chance)
    if not idle.any():
        return fit
    return regrouped(
        evidence, np.where(idle[fit.groups], UNWANTED, fit.groups), fit.weights, fit.attractiveness
    ).improved()


def _without_guesses(fit: Fit, prior: Prior) -> Fit:
    """A result that users never get down to fits any goal. It needs a click, or text like the goal's."""
    guessed = (fit.groups != UNWANTED) & (fit.evidence.clicks == 0) & ~prior.resembles_goal(fit.members)
    if not guessed.any():
        return fit
    return regrouped(fit.evidence, np.where(guessed, UNWANTED, fit.groups), fit.weights, fit.attractiveness)


def _first_guess(evidence: LikelihoodTerms) -> Ints:
    """A goal for each result that is clicked more than by chance. Merging finds its way where splitting sticks."""
    by_chance = evidence.sample.weight @ evidence.propensity * evidence.params.unwanted
    excess = (evidence.clicks - by_chance) / np.sqrt(by_chance + 1)
    groups = np.zeros(len(excess), np.intp)
    best = np.argsort(-excess, kind="stable")[:_MAX_START_GOALS]
    groups[best] = np.arange(1, len(best) + 1) * (excess[best] > 0)
    return groups


def _links(window: ImpressionWindow, slots: list[int]) -> Floats:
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
    params, tally, slots = fit.evidence.params, fit.tally(), fit.evidence.sample.slots
    wanted = {slots[column]: column for column in np.flatnonzero(fit.groups).tolist()}
    groups, attractiveness, clicks = (
        fit.groups.tolist(),
        fit.attractiveness.tolist(),
        fit.own_clicks_and_examinations()[0].tolist(),
    )
    model = MixtureModel(
        {slot: groups[column] for slot, column in wanted.items()},
        {slot: attractiveness[column] for slot, column in wanted.items()},
        fit.weights.tolist(),
        params.propensity.tolist(),
        params.unwanted,
        params.wanted,
        own_stops(tally, params).tolist(),
    )
    # With one click a page, a result's rank and its goal's share cannot be told apart: attention must stay as it is.
    telling = fit.evidence.sample.telling
    tally = tally._replace(
        clicks=tally.clicks * telling, chances=tally.chances * telling, attractiveness=tally.attractiveness * telling
    )
    own_clicks = {slot: clicks[column] for slot, column in wanted.items()}
    return Refit(model, fit.sessions.tolist(), own_clicks, fit.log_likelihood, tally)


FIRST_FIT: Final = 8
_REFIT_GROWTH: Final = 0.9
_AFRESH_GROWTH: Final = 2.0
_FINAL_AFRESH_GROWTH: Final = 0.3
_SURPRISE_SLACK: Final = 1.0
_SURPRISE_LIMIT: Final = 25.0
_MIN_PAGES_BETWEEN_FITS: Final = 16


class _State(msgspec.Struct, array_like=True, gc=False):
    window: StoredWindow = msgspec.field(default_factory=StoredWindow)
    model: MixtureModel | None = None
    sessions: list[float] = []
    """Faded, by the model's groups."""
    clicks: dict[int, float] = {}
    fitted_on: float = 0.0
    """The pages behind the model, faded."""
    since_fit: int = 0
    since_afresh: int = 0
    usual_loss: float = 0.0
    surprise: float = 0.0


class MixtureMethod(GoalMethod):
    """Each page moves the goals' shares at once. Which result belongs where is fitted again as evidence grows.

    Refits are counted in pages and use no random numbers, so a replay repeats them exactly.
    """

    def __init__(self, context: MethodContext | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._window = ImpressionWindow(self._state.window)
        self._text: TextPrior | None = None
        self._explained: dict[ClickPattern, tuple[list[float], float]] = {}

    @property
    def needs_refit(self) -> bool:
        state = self._state
        return state.surprise > _SURPRISE_LIMIT and state.since_fit >= max(
            _MIN_PAGES_BETWEEN_FITS, state.fitted_on / 16
        )

    def click_model(self) -> MixtureModel | None:
        return self._state.model

    def pages(self) -> list[ClickPattern]:
        return self._window.latest()

    def learn_one(self, x: ClickVector, earlier: Feedback = NO_FEEDBACK) -> None:
        if 1 not in x.values():
            return
        state, page = self._state, pattern_of(x)
        self._window.add(page, earlier)
        state.since_fit += 1
        state.since_afresh += 1
        if state.model:
            posterior, loss = self._explained.get(page) or self._explain(state.model, page)
            state.sessions = list(map(add, state.sessions, posterior))
            # A cumulative sum of how much worse than usual the model explains each page.
            state.surprise = surprise if (surprise := state.surprise + loss - _SURPRISE_SLACK) > 0 else 0.0

    def predict_one(self, x: ClickVector) -> int:
        model, clicked = self._state.model, [position for position, hit in enumerate(x.values()) if hit]
        if not (model and clicked):
            return super().predict_one(x)
        joint, _ = model.chances(list(x), clicked)
        group = joint.index(max(joint))
        return group - 1 if 0 < group < len(joint) - 1 else NO_GOAL

    def decay(self, factor: float) -> None:
        state = self._state
        self._window.decay(factor)
        state.sessions = [count * factor for count in state.sessions]
        state.fitted_on *= factor

    def refresh(self, final: bool = False) -> None:
        state = self._state
        if state.model is None and len(self._window) < FIRST_FIT and self._text_prior().clusters:
            return
        if state.since_fit and (final or self.needs_refit or state.since_fit >= _REFIT_GROWTH * state.fitted_on):
            growth = _FINAL_AFRESH_GROWTH if final else _AFRESH_GROWTH
            self._refit(afresh=self.needs_refit or state.since_afresh >= growth * state.fitted_on)

    def clusters(self) -> list[Cluster]:
        state = self._state
        if state.model is None:
            return self._text_clusters()
        # Users who clicked only what no goal explains still had some goal.
        weights = state.model.weights[1:-1]
        unexplained = state.sessions[0] / (sum(weights) or 1)
        clusters = [Cluster(own + unexplained * w, {}) for own, w in zip(state.sessions[1:-1], weights, strict=True)]
        for slot, goal in state.model.goal_of.items():
            clusters[goal - 1].members[slot] = state.clicks[slot]
        return clusters

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.replace(self._state, window=self._window.snapshot()))

    def _explain(self, model: MixtureModel, page: ClickPattern) -> tuple[list[float], float]:
        joint, any_click = model.chances(*page)
        chance = sum(joint)
        loss = min(math.log(any_click / chance) - self._state.usual_loss, _SURPRISE_LIMIT / 4)
        self._explained[page] = explained = [part / chance for part in joint], loss
        return explained

    def _refit(self, afresh: bool) -> None:
        state, click_stats = self._state, self.context.click_stats
        if found := refit(self._window, self._text_prior(), click_stats.params(), state.model, afresh):
            pages = sum(found.sessions)
            click_stats.add(found.tally, pages, min(state.since_fit, pages))
            state.model, state.sessions, state.clicks = found.model, found.sessions, found.clicks
            state.usual_loss = -found.log_likelihood / pages
            # The window of a query whose list keeps changing is short, but its refits need be no more frequent.
            state.fitted_on = min(state.fitted_on + state.since_fit, MAX_WINDOW_IMPRESSIONS)
        state.since_fit, state.surprise = 0, 0.0
        self._explained.clear()
        state.since_afresh *= not afresh

    def _text_prior(self) -> TextPrior:
        vectors = self.context.vectors()
        if self._text is None or self._text.vectors is not vectors:
            self._text = TextPrior(vectors, self.context.embeddings())
        return self._text

    def _text_clusters(self) -> list[Cluster]:
        """River's clusters, each supported by the sessions that clicked in it."""
        clusters = [Cluster(0.0, dict.fromkeys(slots, 0.0)) for slots in self._text_prior().clusters]
        owner = {slot: cluster for cluster in clusters for slot in cluster.members}
        for page, weight in self._window:
            slots = [slot for position in page.clicked if (slot := page.shown[position]) in owner]
            for slot in slots:
                owner[slot].sessions += weight / len(slots)
                owner[slot].members[slot] += weight
        return clusters
