"""The `mixture` method. Each impression updates the goals' shares, and now and then a refit regroups the results."""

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
from models.goals.mixture.fit import UNWANTED, ClickMatrix, Fit, LikelihoodTerms, query_stops
from models.goals.mixture.prior import Prior, TextPrior
from models.goals.mixture.search import hill_climb, log_posterior, regrouped, resumed, start_from

# These three make up the margin of log posterior by which a split must beat one goal. Larger values give fewer false
# splits, and miss more true ones.
_SPLIT_MARGIN: Final = 1.0
_MISFIT_MARGIN: Final = 25.0
_MARGIN_PER_IMPRESSION: Final = 0.3
# A goal's clicks must exceed those expected by chance by this many standard deviations.
_MIN_EXCESS: Final = 1.0
# A single goal that starts this far behind is not refined, which saves time on clear splits.
_HOPELESS_PER_IMPRESSION: Final = 0.2
# Below this many impressions, the text clusters are tried as a starting point too.
_TEXT_START_IMPRESSIONS: Final = 100
_MAX_START_GOALS: Final = 16
# Below this many clicked impressions, the text clusters are the answer.
FIRST_FIT: Final = 8
# A refit waits until new impressions number this many times those already fitted. A restart, which costs more, waits
# longer. Smaller values follow change sooner and take more CPU.
_REFIT_GROWTH: Final = 0.9
_RESTART_GROWTH: Final = 2.0
_FINAL_RESTART_GROWTH: Final = 0.3
# A CUSUM of each impression's log loss, above the usual loss plus this slack, forces a refit at the limit.
_LOSS_SLACK: Final = 1.0
_LOSS_LIMIT: Final = 25.0
_MIN_BETWEEN_FITS: Final = 16


class Refit(NamedTuple):
    model: MixtureModel
    sessions: list[float]
    """The expected number of sessions in each group."""
    clicks: dict[int, float]
    """The clicks on each slot by the users of its goal."""
    log_likelihood: float
    counts: ExpectedCounts


def refit(
    window: ImpressionWindow, text: TextPrior, params: ClickModelParams, last: MixtureModel | None, restart: bool
) -> Refit | None:
    """Climbs from the last model, and on a `restart` from new starting points too. Gives None without data."""
    matrix = ClickMatrix(window.pattern_weights(), text.vectors)
    if not len(matrix.weight):
        return None
    terms = LikelihoodTerms(matrix, params, np.array(last.stops) if last else params.stops)
    prior = Prior(text.affinity(matrix.slots), _links(window, matrix.slots))
    starts = [resumed(terms, last)] if last else []
    if restart or not starts:
        starts.append(start_from(terms, _first_guess(terms)))
        if text.clusters and (matrix.co_click_strength < 1 or matrix.weight.sum() < _TEXT_START_IMPRESSIONS):
            starts.append(start_from(terms, text.groups(matrix.slots)))
    fit, _ = max((hill_climb(start, prior) for start in starts), key=lambda found: found[1])
    fit = _without_unwanted_goals(fit)
    if not fit.groups.any():
        # No result stands out, as in a list of one. Whatever users click is then their one goal.
        fit = start_from(terms, (terms.clicks > 0).astype(np.intp)).em_step()
    elif fit.members.shape[1] > 2:
        fit = _single_unless_beaten(fit, prior)
    return summarise(_without_guesses(fit, prior).em_step())


def _single_unless_beaten(split: Fit, prior: Prior) -> Fit:
    """Prefers one goal, unless the split wins by a margin.

    Real clicks depart from any model, and a second goal can absorb the difference. So the margin grows with the data.
    """
    terms = split.terms
    score = log_posterior(split, prior)
    impressions = terms.matrix.weight.sum()
    # The spread of attractiveness shows how far this app's clicks are from the model. Where impressions have one click
    # each, a split must rest on the prior. If the prior knows nothing either, the margin grows steeply.
    strength = terms.matrix.co_click_strength
    misfit = terms.params.attractiveness_variance * (strength if prior.is_informative else 1 / max(strength, 0.01))
    threshold = score - _SPLIT_MARGIN - misfit * (_MISFIT_MARGIN + _MARGIN_PER_IMPRESSION * impressions)
    single = start_from(terms, np.minimum(split.groups, 1)).em_step()
    if log_posterior(single, prior) < threshold - _HOPELESS_PER_IMPRESSION * impressions:
        return split
    for _ in range(4):
        single = single.em_step()
    single, single_score = hill_climb(single, prior, new_goals=False)
    return single if single_score > threshold else split


def _without_unwanted_goals(fit: Fit) -> Fit:
    """Drops goals that are clicked no more than by chance, which similar text alone can hold together."""
    terms = fit.terms
    by_chance = fit.examinations().sum(1) * terms.params.unwanted @ fit.members
    unwanted = terms.clicks @ fit.members - by_chance < _MIN_EXCESS * np.sqrt(by_chance)
    if not unwanted.any():
        return fit
    groups = np.where(unwanted[fit.groups], UNWANTED, fit.groups)
    return regrouped(terms, groups, fit.weights, fit.attractiveness).em_step()


def _without_guesses(fit: Fit, prior: Prior) -> Fit:
    """Drops results that have neither a click nor text like their goal's, since such a result fits any goal."""
    guessed = (fit.groups != UNWANTED) & (fit.terms.clicks == 0) & ~prior.resembles_goal(fit.members)
    if not guessed.any():
        return fit
    return regrouped(fit.terms, np.where(guessed, UNWANTED, fit.groups), fit.weights, fit.attractiveness)


def _first_guess(terms: LikelihoodTerms) -> Ints:
    """A goal for each result that is clicked more than by chance, since merging gets stuck less than splitting."""
    by_chance = terms.matrix.weight @ terms.propensity * terms.params.unwanted
    excess = (terms.clicks - by_chance) / np.sqrt(by_chance + 1)
    groups = np.zeros(len(excess), np.intp)
    best = np.argsort(-excess, kind="stable")[:_MAX_START_GOALS]
    groups[best] = np.arange(1, len(best) + 1) * (excess[best] > 0)
    return groups


def _links(window: ImpressionWindow, slots: list[int]) -> Floats:
    """For each pair of results, the weight of the sessions that clicked one and then, on a later list, the other."""
    column = {slot: number for number, slot in enumerate(slots)}
    links = np.zeros((len(slots), len(slots)))
    for entry, weight in window:
        if entry.earlier.clicked:
            now = [entry.shown[position] for position in entry.clicked]
            pairs = [
                (column[a], column[b])
                for a in entry.earlier.clicked
                for b in now
                if a != b and a in column and b in column
            ]
            for pair in pairs:
                links[pair] += weight / len(pairs)
    return links + links.T


def summarise(fit: Fit) -> Refit:
    params = fit.terms.params
    counts = fit.expected_counts()
    slots = fit.terms.matrix.slots
    wanted = {slots[column]: column for column in np.flatnonzero(fit.groups).tolist()}
    groups = fit.groups.tolist()
    attractiveness = fit.attractiveness.tolist()
    clicks = fit.own_clicks_and_examinations()[0].tolist()
    model = MixtureModel(
        {slot: groups[column] for slot, column in wanted.items()},
        {slot: attractiveness[column] for slot, column in wanted.items()},
        fit.weights.tolist(),
        params.propensity.tolist(),
        params.unwanted,
        params.wanted,
        query_stops(counts, params).tolist(),
    )
    # With one click an impression, the effect of rank cannot be told from a goal's share. Such a query must not change
    # the app's propensities.
    strength = fit.terms.matrix.co_click_strength
    counts = counts._replace(
        clicks=counts.clicks * strength,
        exposures=counts.exposures * strength,
        attractiveness=counts.attractiveness * strength,
    )
    own_clicks = {slot: clicks[column] for slot, column in wanted.items()}
    return Refit(model, fit.sessions.tolist(), own_clicks, fit.log_likelihood, counts)


class _State(msgspec.Struct, array_like=True, gc=False):
    window: StoredWindow = msgspec.field(default_factory=StoredWindow)
    model: MixtureModel | None = None
    sessions: list[float] = []
    """The decayed number of sessions in each of the model's groups."""
    clicks: dict[int, float] = {}
    fitted_on: float = 0.0
    """The decayed number of impressions that the model was fitted on."""
    since_fit: int = 0
    since_restart: int = 0
    usual_loss: float = 0.0
    excess_loss: float = 0.0


class MixtureMethod(GoalMethod):
    """Refits are timed by counts of impressions and use no random numbers, so a replay repeats them exactly."""

    def __init__(self, context: MethodContext | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._window = ImpressionWindow(self._state.window)
        self._text: TextPrior | None = None
        self._posteriors: dict[ClickPattern, tuple[list[float], float]] = {}

    @property
    def needs_refit(self) -> bool:
        state = self._state
        return state.excess_loss > _LOSS_LIMIT and state.since_fit >= max(_MIN_BETWEEN_FITS, state.fitted_on / 16)

    def click_model(self) -> MixtureModel | None:
        return self._state.model

    def patterns(self) -> list[ClickPattern]:
        return self._window.latest()

    def learn_one(self, x: ClickVector, earlier: Feedback = NO_FEEDBACK) -> None:
        if 1 not in x.values():
            return
        state = self._state
        pattern = pattern_of(x)
        self._window.add(pattern, earlier)
        state.since_fit += 1
        state.since_restart += 1
        if state.model:
            posterior, loss = self._posteriors.get(pattern) or self._posterior(state.model, pattern)
            state.sessions = list(map(add, state.sessions, posterior))
            state.excess_loss = excess_loss if (excess_loss := state.excess_loss + loss - _LOSS_SLACK) > 0 else 0.0

    def predict_one(self, x: ClickVector) -> int:
        model = self._state.model
        shown, clicked = pattern_of(x)
        if not (model and clicked):
            return super().predict_one(x)
        joint, _ = model.chances(shown, clicked)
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
            growth = _FINAL_RESTART_GROWTH if final else _RESTART_GROWTH
            self._refit(restart=self.needs_refit or state.since_restart >= growth * state.fitted_on)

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

    def _posterior(self, model: MixtureModel, pattern: ClickPattern) -> tuple[list[float], float]:
        joint, any_click = model.chances(*pattern)
        chance = sum(joint)
        loss = min(math.log(any_click / chance) - self._state.usual_loss, _LOSS_LIMIT / 4)
        self._posteriors[pattern] = found = [part / chance for part in joint], loss
        return found

    def _refit(self, restart: bool) -> None:
        state = self._state
        click_stats = self.context.click_stats
        if found := refit(self._window, self._text_prior(), click_stats.params(), state.model, restart):
            impressions = sum(found.sessions)
            click_stats.add(found.counts, impressions, min(state.since_fit, impressions))
            state.model = found.model
            state.sessions = found.sessions
            state.clicks = found.clicks
            state.usual_loss = -found.log_likelihood / impressions
            # The window of a query whose list keeps changing is short, but its refits need be no more frequent.
            state.fitted_on = min(state.fitted_on + state.since_fit, MAX_WINDOW_IMPRESSIONS)
        state.since_fit = 0
        state.excess_loss = 0.0
        self._posteriors.clear()
        if restart:
            state.since_restart = 0

    def _text_prior(self) -> TextPrior:
        vectors = self.context.vectors()
        if self._text is None or self._text.vectors is not vectors:
            self._text = TextPrior(vectors, self.context.embeddings())
        return self._text

    def _text_clusters(self) -> list[Cluster]:
        """River's clusters, each supported by the sessions that clicked in it."""
        clusters = [Cluster(0.0, dict.fromkeys(slots, 0.0)) for slots in self._text_prior().clusters]
        owner = {slot: cluster for cluster in clusters for slot in cluster.members}
        for entry, weight in self._window:
            slots = [slot for position in entry.clicked if (slot := entry.shown[position]) in owner]
            for slot in slots:
                owner[slot].sessions += weight / len(slots)
                owner[slot].members[slot] += weight
        return clusters
