"""The `mixture` method: River clusters the sessions, and a click model confirms, corrects or overrules its clusters.

Each tick updates River, the goals' shares and the split's trial. Now and then a refit regroups the results.

A split is published if it is proven, or if it has text behind it. Otherwise the query has one goal. Two simpler rules
were measured on AMBIENT, and each lost over 0.05 of ARI: River's clusters wherever users seldom click twice, and any
split with text that the trial has not yet spoken against.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

import msgspec
import numpy as np

from models.arrays import Floats, Ints
from models.goals.method import (
    MAX_WINDOW_IMPRESSIONS,
    NO_GOAL,
    ClickedImpression,
    ClickPattern,
    ClickVector,
    Cluster,
    GoalMethod,
    ImpressionWindow,
    MethodContext,
    StoredWindow,
    pattern_of,
)
from models.goals.mixture.click_model import ExpectedCounts, MixtureModel
from models.goals.mixture.fit import UNWANTED, ClickMatrix, Fit, LikelihoodTerms, query_stops
from models.goals.mixture.prior import Prior, TextPrior
from models.goals.mixture.search import Scored, hill_climb, regrouped, resumed, scored, start_from
from models.goals.mixture.trial import Trial
from models.goals.river import FEW_RESULTS, RiverMethod

# River's clusters stand as they are if fewer than this share of the impressions show what goes together, and the
# variance of log attractiveness inside them is above this. The click model could then only sort results by popularity.
# The Best Buy log has at most 0.14 and about 0.5; simulated users, who like a goal's results equally, have under 0.1.
_FEW_TOGETHER: Final = 0.15
_UNEVEN_VARIANCE: Final = 0.2
# A split that has text behind it is published before it is proven, if it beats one goal by a margin of log posterior.
# Each result is a free choice that can fit chance co-clicks, so the margin grows with the results, and not with the
# data. The second number lies between the gains on RankLens, which has few goals, and those on simulated users.
_SPLIT_MARGIN: Final = 1.0
_MARGIN_PER_RESULT: Final = 0.4
# A goal's clicks must exceed those expected by chance by this many standard deviations.
_MIN_EXCESS: Final = 1.0
# One of River's clusters with no more sessions than this is noise.
_NOISE_SESSIONS: Final = 2.0
# A refit waits until new impressions number this many times those already fitted. It waits longer if the trial is
# settled, and so does a restart, which costs more. Smaller values follow change sooner and take more CPU.
_REFIT_GROWTH: Final = 0.9
_SETTLED_REFIT_GROWTH: Final = 1.4
_RESTART_GROWTH: Final = 1.7
# The trial scores only results that the last refit has placed. So a young query without text, whose split must wait for
# proof, is refitted this soon, as is any query at the end of a log.
_EAGER_GROWTH: Final = 0.3
_YOUNG_SESSIONS: Final = 200
# This bounds the wait. A steady query's refits read only its window, and the impressions before that are just counted.
_MAX_FITTED_ON: Final = 2 * MAX_WINDOW_IMPRESSIONS
# A CUSUM of each impression's log loss, above the usual loss plus this slack, forces a refit at the limit.
_LOSS_SLACK: Final = 1.0
_LOSS_LIMIT: Final = 25.0
_MIN_BETWEEN_FITS: Final = 16
# A settled trial scores only about one tick in this many, until one of those goes against it.
_SETTLED_TRIAL_EVERY: Final = 4


class Refit(NamedTuple):
    model: MixtureModel
    sessions: list[float]
    """The expected number of sessions in each group."""
    clicks: dict[int, float]
    """The clicks on each slot by the users of its goal."""
    log_likelihood: float
    counts: ExpectedCounts


class _State(msgspec.Struct, array_like=True, gc=False):
    window: StoredWindow = msgspec.field(default_factory=StoredWindow)
    model: MixtureModel | None = None
    """Of the goals that are published."""
    sessions: list[float] = []
    """The decayed number of sessions in each of the model's groups."""
    clicks: dict[int, float] = {}
    fitted_on: float = 0.0
    """The decayed number of impressions that the model was fitted on."""
    since_fit: int = 0
    since_restart: int = 0
    usual_loss: float = 0.0
    excess_loss: float = 0.0
    river: bytes = b""
    trial: Trial | None = None
    """Of the best split, whether or not it is published."""
    river_stands: bool = False
    has_text_behind_it: bool = False
    """Whether the split may be published before it is proven."""


class MixtureMethod(GoalMethod):
    """Refits are timed by counts of impressions and use no random numbers, so a replay repeats them exactly."""

    def __init__(self, context: MethodContext | None = None, state: bytes = b"") -> None:
        super().__init__(context, state)
        self._state = msgspec.msgpack.decode(state, type=_State) if state else _State()
        self._window = ImpressionWindow(self._state.window)
        self._river = RiverMethod(self.context, self._state.river, samples=True)
        self._text: TextPrior | None = None
        self._posteriors: dict[ClickPattern, tuple[list[float], float]] = {}

    @property
    def needs_refit(self) -> bool:
        state = self._state
        if state.trial and state.model and self._may_split() != (state.model.goals > 1):
            return state.since_fit >= min(_MIN_BETWEEN_FITS, state.fitted_on / 2)
        return state.excess_loss > _LOSS_LIMIT and state.since_fit >= max(_MIN_BETWEEN_FITS, len(self._window) / 16)

    @property
    def is_proven(self) -> bool:
        state = self._state
        # A split without a trial is River's, or else is newer than the last refit.
        return state.trial.is_proven if state.trial else not state.river_stands

    def click_model(self) -> MixtureModel | None:
        return self._state.model

    def patterns(self) -> list[ClickPattern]:
        return self._window.latest()

    def learn_many(self, impressions: Sequence[ClickedImpression]) -> None:
        state = self._state
        distinct = Counter(impressions)
        if state.trial and not (state.trial.is_settled and state.since_fit % _SETTLED_TRIAL_EVERY):
            state.trial.update(distinct, by_few=state.river_stands)
        self._window.extend(impressions)
        state.since_fit += len(impressions)
        state.since_restart += len(impressions)
        for (pattern, earlier), times in distinct.items():
            self._river.learn_pattern(pattern, earlier, times)
            if state.model:
                posterior, loss = self._posteriors.get(pattern) or self._posterior(state.model, pattern)
                state.sessions = [count + times * part for count, part in zip(state.sessions, posterior, strict=True)]
                state.excess_loss += times * (loss - _LOSS_SLACK)
        state.excess_loss = max(state.excess_loss, 0.0)

    def predict_one(self, x: ClickVector) -> int:
        model = self._state.model
        shown, clicked = pattern_of(x)
        if self._state.river_stands or not (model and clicked):
            return super().predict_one(x)
        joint, _ = model.chances(shown, clicked)
        group = joint.index(max(joint))
        return group - 1 if 0 < group < len(joint) - 1 else NO_GOAL

    def decay(self, factor: float) -> None:
        state = self._state
        self._window.decay(factor)
        self._river.decay(factor)
        state.sessions = [count * factor for count in state.sessions]
        state.fitted_on *= factor

    def refresh(self, final: bool = False) -> None:
        state = self._state
        awaits_proof = state.fitted_on < _YOUNG_SESSIONS and not (self._may_split() or self._has_text())
        planned = _SETTLED_REFIT_GROWTH if state.trial and state.trial.is_settled else _REFIT_GROWTH
        planned = _EAGER_GROWTH if awaits_proof else planned
        if state.since_fit and (final or self.needs_refit or state.since_fit >= planned * state.fitted_on):
            growth = _EAGER_GROWTH if final or awaits_proof else _RESTART_GROWTH
            # No single move leads from one goal to a split, so a query without one always needs new starting points.
            restart = (
                not state.trial or state.excess_loss > _LOSS_LIMIT or state.since_restart >= growth * state.fitted_on
            )
            self._refit(restart)
            state.since_fit = 0
            state.excess_loss = 0.0
            self._posteriors.clear()
            if restart:
                state.since_restart = 0

    def clusters(self) -> list[Cluster]:
        state = self._state
        if state.model is None or state.river_stands:
            return self._river.clusters()
        # Users who clicked only what no goal explains still had some goal.
        weights = state.model.weights[1:-1]
        unexplained = state.sessions[0] / (sum(weights) or 1)
        clusters = [Cluster(own + unexplained * w, {}) for own, w in zip(state.sessions[1:-1], weights, strict=True)]
        for slot, goal in state.model.goal_of.items():
            clusters[goal - 1].members[slot] = state.clicks[slot]
        return clusters

    def snapshot(self) -> bytes:
        state = msgspec.structs.replace(self._state, window=self._window.snapshot(), river=self._river.snapshot())
        return msgspec.msgpack.encode(state)

    def _posterior(self, model: MixtureModel, pattern: ClickPattern) -> tuple[list[float], float]:
        joint, any_click = model.chances(*pattern)
        chance = sum(joint)
        loss = min(math.log(any_click / chance) - self._state.usual_loss, _LOSS_LIMIT / 4)
        self._posteriors[pattern] = found = [part / chance for part in joint], loss
        return found

    def _may_split(self) -> bool:
        state = self._state
        return state.trial is not None and (state.trial.is_proven or state.has_text_behind_it)

    def _has_text(self) -> bool:
        return any(self.context.vectors().values())

    def _refit(self, restart: bool) -> None:
        state = self._state
        matrix = ClickMatrix(self._window.pattern_weights(), self.context.vectors())
        if not len(matrix.weight):
            return
        params = self.context.click_stats.params()
        terms = LikelihoodTerms(matrix, params, np.array(state.model.stops) if state.model else params.stops)
        links = _links(self._window, matrix.slots)
        clusters = [cluster for cluster in self._river.clusters() if cluster.sessions > _NOISE_SESSIONS]
        number_of = {slot: number for number, cluster in enumerate(clusters, 1) for slot in cluster.members}
        rivers = np.array([number_of.get(slot, UNWANTED) for slot in matrix.slots])
        together = matrix.multi_click_share + links.sum() / 2 / matrix.weight.sum()
        state.river_stands = False
        spread = None
        if together < _FEW_TOGETHER and rivers.any() and self._has_text():
            fit = start_from(terms, rivers).em_step()
            spread = fit.attractiveness_spread()
            variance = max(params.attractiveness_variance, float(spread[0] / max(spread[1], 1)))
            state.river_stands = variance > _UNEVEN_VARIANCE
        state.has_text_behind_it = state.river_stands
        if state.river_stands:
            found = summarise(fit)
            self._put_on_trial(found.model, terms)
        else:
            prior = Prior(self._text_prior().affinity(matrix.slots), links, matrix.co_click_strength)
            found = self._search(terms, prior, rivers, restart)
        self._adopt(found, spread)

    def _search(self, terms: LikelihoodTerms, prior: Prior, rivers: Ints, restart: bool) -> Refit:
        """Finds the best grouping. If that is a split which may not be published, gives the best single goal."""
        state = self._state
        last = state.trial.split if state.trial else state.model
        starts = [resumed(terms, last)] if last else []
        if restart:
            starts += [start_from(terms, groups) for groups in (rivers, _first_guess(terms)) if groups.any()]
        fit = _without_unwanted_goals(hill_climb(starts, prior).fit) if starts else None
        if not (fit and fit.groups.any()):
            # No result stands out, as in a list of one. Whatever users click is then their one goal.
            fit = start_from(terms, (terms.clicks > 0).astype(np.intp)).em_step()
        found = summarise(_without_guesses(fit, prior).em_step())
        self._put_on_trial(found.model, terms)
        if state.trial is None or state.trial.is_proven:
            return found
        single = _best_single(fit, prior)
        margin = _SPLIT_MARGIN + _MARGIN_PER_RESULT * len(found.model.goal_of) * terms.matrix.co_click_strength
        state.has_text_behind_it = self._has_text() and scored(fit, prior).score > single.score + margin
        return found if state.has_text_behind_it else summarise(_without_guesses(single.fit, prior).em_step())

    def _put_on_trial(self, split: MixtureModel, terms: LikelihoodTerms) -> None:
        state = self._state
        earlier = state.trial
        rates = dict(zip(terms.matrix.slots, terms.click_rates().tolist(), strict=True))
        state.trial = Trial(split, {slot: rates[slot] for slot in split.goal_of}) if split.goals > 1 else None
        if state.trial and earlier:
            state.trial.evidence = earlier.evidence
            state.trial.is_proven = earlier.is_proven

    def _adopt(self, found: Refit, spread: Floats | None) -> None:
        state = self._state
        impressions = sum(found.sessions)
        # Where users click once, a search sorts results by popularity, which hides how uneven a goal's results are.
        counts = found.counts if spread is None else found.counts._replace(attractiveness=spread)
        self.context.click_stats.add(counts, impressions, min(state.since_fit, impressions))
        state.model = found.model
        state.sessions = found.sessions
        state.clicks = found.clicks
        state.usual_loss = -found.log_likelihood / impressions
        # The window of a query whose list keeps changing is short, but its refits need be no more frequent.
        state.fitted_on = min(state.fitted_on + state.since_fit, _MAX_FITTED_ON)

    def _text_prior(self) -> TextPrior:
        vectors = self.context.vectors()
        if self._text is None or self._text.vectors is not vectors:
            self._text = TextPrior(vectors, self.context.embeddings())
        return self._text


def _best_single(split: Fit, prior: Prior) -> Scored:
    """One goal starts from the split's results, or from every clicked result if that fits better."""
    terms = split.terms
    wanted = split.groups != UNWANTED
    starts = (start_from(terms, groups.astype(np.intp)).em_step() for groups in (wanted, wanted | (terms.clicks > 0)))
    return hill_climb([max(starts, key=lambda start: scored(start, prior).score)], prior, new_goals=False)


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
    best = np.argsort(-excess, kind="stable")[:FEW_RESULTS]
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
    return Refit(model, fit.sessions().tolist(), own_clicks, fit.log_likelihood, counts)
