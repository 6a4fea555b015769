"""Measures goals in two ways.

On a click log, goals are learned from each query's earlier impressions and must predict its later ones. On labelled
lists, simulated users each want one subtopic, and the goals should match the subtopics.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import mean, stdev
from typing import Final, NamedTuple

import numpy as np

from models.events import NEVER, NO_TEXT, Impression, Text
from models.goals.learner import GoalLearner, QueryName
from models.goals.method import ClickPattern, method_class
from models.goals.mixture.click_model import ClickModelStats, MixtureModel
from models.goals.mixture.fit import ClickMatrix, LikelihoodTerms
from models.goals.mixture.method import summarise
from models.goals.mixture.search import resumed, start_from
from models.goals.query import Arrival
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.grouping.folders import assign, goal_folders, text_view
from models.grouping.sorting import ORDERS, SortContext, sort_folders
from models.impressions import ClosedImpression, JudgedClick
from models.keys import normal_query
from models.measures.metrics import Cap, adjusted_rand, cap, flat_effort, precision_and_recall, reading_effort
from models.options import MINUTE
from models.ranking.encoders.base import Encoder
from models.records import Basis, Goal
from models.simulation.corpus import LabelledQuery
from models.simulation.traffic import Audience
from models.text.terms import plain

# Each round fits every query by EM, and then estimates the parameters that they share.
_ROUNDS: Final = 8
_STEPS_PER_ROUND: Final = 4
# A query needs enough sessions for each half to have goals of its own.
MIN_SESSIONS: Final = 40
_MIN_NAMED: Final = 0.1
# The values of γ that are tried. The default comes first, so that it wins a tie.
_GAMMAS = (0.7, 0.1, 0.35, 1.4, 3.0)


class ImpressionWithText(NamedTuple):
    closed: ClosedImpression
    texts: dict[int, Text]
    """The text of each result, by position."""

    def look_up(self, positions: Sequence[int]) -> dict[int, Text]:
        return {position: self.texts[position] for position in positions if position in self.texts}

    def results(self) -> dict[str, Text]:
        return {name: self.texts.get(n, Text()) for n, name in enumerate(self.closed.impression.results)}

    def clicked(self) -> list[str]:
        return [self.closed.impression.results[position] for position in self.closed.clicked_positions()]


def busy_queries(impressions: Iterable[ImpressionWithText]) -> dict[QueryName, list[ImpressionWithText]]:
    """The impressions, in time order, of each query that has enough to be judged. The busiest comes first."""
    by_query: defaultdict[QueryName, list[ImpressionWithText]] = defaultdict(list)
    for one in sorted(impressions, key=lambda one: one.closed.impression.time_ms):
        by_query[one.closed.app, one.closed.impression.query].append(one)
    busiest = sorted(by_query.items(), key=lambda pair: -len(pair[1]))
    return {name: some for name, some in busiest if len(some) >= MIN_SESSIONS}


def learned_goals(
    impressions: Iterable[ImpressionWithText], settings: GoalSettings, encoder: Encoder | None = None
) -> dict[QueryName, GoalView]:
    """Runs the goal learner over impressions that are in memory."""
    learner = GoalLearner(settings, NEVER, encoder_of=lambda _: encoder)
    for one in sorted(impressions, key=lambda one: one.closed.impression.time_ms):
        learner.learn(one.closed, Arrival.at(one.closed.impression.time_ms), one.look_up)
    list(learner.finish())
    return {name: model.state.for_serving() for name, model in learner.models.items()}


class GroupedQuery(NamedTuple):
    """One query's impressions, with a grouping of its results from any method."""

    patterns: Sequence[ClickPattern]
    groups: dict[int, int]
    """Each result's goal, counted from 1; 0 for none."""


def fitted_models(queries: Sequence[GroupedQuery]) -> list[MixtureModel]:
    """Fits a click model to each query with its grouping held fixed, so that any method's goals have a likelihood."""
    matrices = [ClickMatrix(Counter(query.patterns), query.groups) for query in queries]
    params = ClickModelStats().params()
    models = list[MixtureModel]()
    for _ in range(_ROUNDS):
        click_stats = ClickModelStats()
        earlier = models
        models = []
        for number, (query, matrix) in enumerate(zip(queries, matrices, strict=True)):
            if earlier:
                fit = resumed(LikelihoodTerms(matrix, params, np.array(earlier[number].stops)), earlier[number])
            else:
                fit = start_from(
                    LikelihoodTerms(matrix, params, params.stops), np.array([query.groups[s] for s in matrix.slots])
                )
            for _ in range(_STEPS_PER_ROUND):
                fit = fit.em_step()
            found = summarise(fit)
            models.append(found.model)
            click_stats.include(found.counts)
        params = click_stats.params()
    return models


@dataclass(frozen=True)
class CapScores:
    cap: float
    vap: float
    risk: float


@dataclass(frozen=True)
class QueryScore:
    app: str
    query: str
    later_sessions: int
    goals: int
    basis: Basis
    misnamed: int
    """The goals whose label fits results that have under a tenth of the goal's clicks."""
    gain: float
    """The mean log-likelihood of a later session, less that under one goal. It is 0 if the query was not split."""
    gain_error: float
    """The standard error of the gain."""
    grouped: CapScores
    one_goal: CapScores
    agreement: float
    """Adjusted Rand index between the goals of the two halves, over results that both put in a goal."""


def score_log(
    impressions: Sequence[ImpressionWithText], settings: GoalSettings, encoder: Encoder | None = None
) -> list[QueryScore]:
    """Scores each query that has enough clicked impressions. They are cut into an earlier and a later half."""
    by_query = busy_queries(impressions)
    names = list(by_query)
    earlier = {name: by_query[name][: len(by_query[name]) // 2] for name in names}
    later = {name: by_query[name][len(earlier[name]) :] for name in names}
    first, second = (
        learned_goals([one for name in names for one in half[name]], settings, encoder) for half in (earlier, later)
    )
    gains = _gains([(first[name], earlier[name], later[name]) for name in names])
    scores = []
    for name, gain in zip(names, gains, strict=True):
        view = first[name]
        tests = [(list(assign(view, one.results()).values()), one.closed.clicked_positions()) for one in later[name]]
        grouped = _mean_cap(settings.cap_gamma, [cap(groups, clicked) for groups, clicked in tests])
        one_goal = _mean_cap(settings.cap_gamma, [cap([0] * len(groups), clicked) for groups, clicked in tests])
        error = stdev(gain) / len(gain) ** 0.5
        agreement = _agreement(view, second[name])
        misnamed = _misnamed(view, earlier[name])
        app, query = name
        scores.append(
            QueryScore(
                app,
                query,
                len(tests),
                len(view.goals),
                view.basis,
                misnamed,
                mean(gain),
                error,
                grouped,
                one_goal,
                agreement,
            )
        )
    return scores


def _misnamed(view: GoalView, impressions: list[ImpressionWithText]) -> int:
    """A label fits a result if the words of its first phrase are in its text or fields. The query itself fits all."""
    clicks = Counter(name for one in impressions for name in one.clicked())
    texts = {name: text for one in impressions for name, text in one.results().items()}

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", normal_query(plain(text))))

    def said(name: str) -> set[str]:
        text = texts[name]
        return words(f"{name} {text.title} {text.snippet} {[*(text.fields or {}).values()]}")

    def is_misnamed(goal: Goal) -> bool:
        label = words(goal.label.split(", ")[0])
        fitting = [name for name in goal.results if label <= said(name)]
        named = sum(clicks[name] for name in fitting)
        return label != words(view.query) and named < _MIN_NAMED * sum(clicks[name] for name in goal.results)

    return sum(map(is_misnamed, view.goals))


def _gains(queries: list[tuple[GoalView, list[ImpressionWithText], list[ImpressionWithText]]]) -> list[list[float]]:
    """Each later impression's gain over the better single goal: the goals' results together, or every result."""
    split = []
    joined = []
    whole = []
    tests = []
    for view, earlier, later in queries:
        slots: dict[str, int] = {}
        train = [_pattern(one, slots) for one in earlier]
        goal_of = {name: number for number, goal in enumerate(view.goals, 1) for name in goal.results}
        groups = {slot: goal_of.get(name, 0) for name, slot in slots.items()}
        split.append(GroupedQuery(train, groups))
        joined.append(GroupedQuery(train, {slot: min(goal, 1) for slot, goal in groups.items()}))
        whole.append(GroupedQuery(train, dict.fromkeys(groups, 1)))
        tests.append([_pattern(one, slots) for one in later])
    gains = []
    for (view, _, _), test, *models in zip(queries, tests, *map(fitted_models, (split, joined, whole)), strict=True):
        ours, *rivals = (np.array([model.log_likelihood(*pattern) for pattern in test]) for model in models)
        gains.append(((ours - max(rivals, key=np.sum)) * (len(view.goals) > 1)).tolist())
    return gains


def _pattern(one: ImpressionWithText, slots: dict[str, int]) -> ClickPattern:
    shown = tuple(slots.setdefault(name, len(slots)) for name in one.closed.impression.results)
    return shown, tuple(sorted(one.closed.clicked_positions()))


def _mean_cap(gamma: float, scores: list[Cap]) -> CapScores:
    return CapScores(mean(s.cap(gamma) for s in scores), mean(s.vap for s in scores), mean(s.risk for s in scores))


def _agreement(first: GoalView, second: GoalView) -> float:
    one, other = ({name: goal.id for goal in view.goals for name in goal.results} for view in (first, second))
    both = sorted(one.keys() & other.keys())
    return adjusted_rand([one[name] for name in both], [other[name] for name in both])


@dataclass(frozen=True)
class LabelScore:
    queries: int
    ari: float
    """The adjusted Rand index over labelled results. A result in no group counts as a group of its own."""
    precision: float
    recall: float
    share_error: float | None
    """The part of the clicked sessions that the published shares give to the wrong subtopic."""
    split_by_clicks: int
    """The queries that were split with the basis `clicks`."""
    ari_by_clicks: float | None
    split_by_clicked_text: int
    ari_by_clicked_text: float | None


@dataclass(frozen=True)
class Simulation:
    queries: Sequence[LabelledQuery]
    impressions: list[ImpressionWithText]
    true_goals: list[Counter[str]]
    """For each query, how many of its clicked sessions had each goal."""


def simulate_clicks(queries: Sequence[LabelledQuery], audience: Audience, sessions: int, seed: int = 1) -> Simulation:
    """Simulates searches until each query has this many clicked sessions."""
    random = Random(seed)
    impressions = []
    true_goals = []
    for labelled in queries:
        searches = _searches(labelled, audience, random)
        made = [next(searches) for _ in range(sessions)]
        impressions += [one for _, one in made]
        true_goals.append(Counter(goal for goal, _ in made))
    return Simulation(queries, impressions, true_goals)


def learned_views(simulation: Simulation, settings: GoalSettings, encoder: Encoder | None = None) -> list[GoalView]:
    views = learned_goals(simulation.impressions, settings, encoder)
    names = [("", normal_query(labelled.query)) for labelled in simulation.queries]
    return [views.get(name) or GoalView(*name) for name in names]


def score_views(simulation: Simulation, views: Sequence[GoalView]) -> LabelScore:
    scores = [_score(*parts) for parts in zip(simulation.queries, views, simulation.true_goals, strict=True)]
    ari, precision, recall, share_error = (mean(column) for column in zip(*scores, strict=True))

    def of_basis(basis: Basis) -> tuple[int, float | None]:
        split = [
            s[0] for s, v in zip(scores, views, strict=True) if v.sessions and len(v.goals) > 1 and v.basis == basis
        ]
        return len(split), mean(split) if split else None

    error = share_error if simulation.impressions else None
    return LabelScore(len(scores), ari, precision, recall, error, *of_basis("clicks"), *of_basis("clicked_text"))


def text_views(queries: Sequence[LabelledQuery], settings: GoalSettings) -> list[GoalView]:
    """The goals of queries that have had no clicks."""
    clusterer = method_class(settings.goal_method).text_clusters
    return [text_view(normal_query(labelled.query), _texts(labelled), clusterer) for labelled in queries]


def efforts(simulation: Simulation, views: Sequence[GoalView]) -> dict[str, float]:
    """Mean reading effort under each order of groups, and in the engine's flat list."""
    totals = Counter[str]()
    for labelled, view in zip(simulation.queries, views, strict=True):
        texts = _texts(labelled)
        folders = goal_folders(view, texts, with_shares=bool(view.sessions))
        other = [url for url in texts if not any(url in folder.results for folder in folders)]
        lists = {
            order: [f.results for f in sort_folders(folders, order, SortContext(view.query, texts))] for order in ORDERS
        }
        for goal, weight in labelled.mix.items():
            wanted = {document.url for document in labelled.documents if document.goal == goal}
            costs = {order: reading_effort(groups, other, wanted) for order, groups in lists.items()}
            costs["flat list"] = flat_effort(list(texts), wanted)
            totals.update({name: cost * weight / sum(labelled.mix.values()) for name, cost in costs.items()})
    return {name: total / len(views) for name, total in totals.items()}


def fit_gamma(simulation: Simulation, settings: GoalSettings) -> float:
    """The γ with which CAP picks the groupings that are closest to the labels."""
    return max(
        _GAMMAS, key=lambda g: score_views(simulation, learned_views(simulation, replace(settings, cap_gamma=g))).ari
    )


def _texts(labelled: LabelledQuery) -> dict[str, Text]:
    return {document.url: Text(document.title, document.snippet) for document in labelled.documents}


def _searches(labelled: LabelledQuery, audience: Audience, random: Random) -> Iterator[tuple[str, ImpressionWithText]]:
    query = normal_query(labelled.query)
    texts = _texts(labelled)
    time_ms = 0
    while True:
        goal, shown, clicked = audience.search(labelled, random)
        if clicked:
            time_ms += MINUTE
            urls = [document.url for document in shown]
            impression = Impression(time_ms, "", query, urls, [NO_TEXT] * len(urls), [])
            closed = ClosedImpression(
                "", str(time_ms), "", impression, [JudgedClick(n, time_ms, True) for n in clicked]
            )
            yield goal, ImpressionWithText(closed, {position: texts[url] for position, url in enumerate(urls)})


def _score(labelled: LabelledQuery, view: GoalView, true_goals: Counter[str]) -> tuple[float, float, float, float]:
    places = assign(view, _texts(labelled))
    truth = {document.url: document.goal for document in labelled.documents if document.goal}
    groups = {place: {url for url in places if places[url] == place} for place in places.values() if place is not None}
    shares: dict[str, float] = dict.fromkeys(true_goals, 0.0)
    for place, urls in groups.items():
        for goal, _ in Counter(truth[url] for url in sorted(urls) if url in truth).most_common(1):
            shares[goal] = shares.get(goal, 0.0) + view.goals[place].share
    true_groups = [{url for url in truth if truth[url] == goal} for goal in sorted(set(truth.values()))]
    return (
        adjusted_rand(list(truth.values()), [url if places[url] is None else places[url] for url in truth]),
        *precision_and_recall(true_groups, list(groups.values())),
        1 - sum(min(shares[goal], count / true_goals.total()) for goal, count in true_goals.items()),
    )
