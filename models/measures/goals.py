"""Runs the goal learner over pages that are in memory."""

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
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.grouping.folders import assign, goal_folders, text_view
from models.grouping.sorting import ORDERS, SortContext, sort_folders
from models.keys import normal_query
from models.measures.metrics import Cap, adjusted_rand, cap, flat_effort, precision_and_recall, reading_effort
from models.options import MINUTE
from models.pages import Page, PageClick
from models.ranking.encoders.base import Encoder
from models.simulation.corpus import LabelledQuery
from models.simulation.traffic import Audience


class ImpressionWithText(NamedTuple):
    page: Page
    texts: dict[int, Text]
    """By position."""

    def look_up(self, positions: Sequence[int]) -> dict[int, Text]:
        return {position: self.texts[position] for position in positions if position in self.texts}

    def results(self) -> dict[str, Text]:
        return {name: self.texts.get(n, Text()) for n, name in enumerate(self.page.impression.results)}


def learned_goals(
    pages: Iterable[ImpressionWithText], settings: GoalSettings, encoder: Encoder | None = None
) -> dict[QueryName, GoalView]:
    learner = GoalLearner(settings, NEVER, encoder_of=lambda _: encoder)
    for one in sorted(pages, key=lambda one: one.page.impression.time_ms):
        learner.learn(one.page, one.page.impression.time_ms, one.look_up)
    list(learner.finish())
    return {name: model.state.for_serving() for name, model in learner.models.items()}


_ROUNDS: Final = 8
_STEPS_A_ROUND: Final = 4


class Grouped(NamedTuple):
    """One query."""

    pages: Sequence[ClickPattern]
    groups: dict[int, int]
    """Each result's goal, counted from 1; 0 for none."""


def fitted_models(queries: Sequence[Grouped]) -> list[MixtureModel]:
    """The click model for each query with its grouping held fixed. Browsing habits are learned for these groupings."""
    samples = [ClickMatrix(Counter(query.pages), query.groups) for query in queries]
    params, models = ClickModelStats().params(), list[MixtureModel]()
    for _ in range(_ROUNDS):
        click_stats, earlier, models = ClickModelStats(), models, []
        for number, (query, sample) in enumerate(zip(queries, samples, strict=True)):
            if earlier:
                fit = resumed(LikelihoodTerms(sample, params, np.array(earlier[number].stops)), earlier[number])
            else:
                fit = start_from(
                    LikelihoodTerms(sample, params, params.stops), np.array([query.groups[s] for s in sample.slots])
                )
            for _ in range(_STEPS_A_ROUND):
                fit = fit.improved()
            found = summarise(fit)
            models.append(found.model)
            click_stats.include(found.tally)
        params = click_stats.params()
    return models


def log_likelihoods(model: MixtureModel, pages: Sequence[ClickPattern]) -> list[float]:
    """Of each page's clicks, given that it had any."""
    return [model.log_likelihood(*page) for page in pages]


MIN_SESSIONS: Final = 40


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
    gain: float
    """Log-likelihood a later session, over one goal's. 0 for a query that was not split."""
    gain_error: float
    """Its standard error."""
    grouped: CapScores
    one_goal: CapScores
    agreement: float
    """Adjusted Rand index between the goals of the two halves, over results that both put in a goal."""


def score_log(
    pages: Sequence[ImpressionWithText], settings: GoalSettings, encoder: Encoder | None = None
) -> list[QueryScore]:
    """Scores each query that has enough clicked pages. They are cut into an earlier and a later half."""
    by_query: defaultdict[QueryName, list[ImpressionWithText]] = defaultdict(list)
    for one in sorted(pages, key=lambda one: one.page.impression.time_ms):
        by_query[one.page.app, one.page.impression.query].append(one)
    names = sorted((name for name in by_query if len(by_query[name]) >= MIN_SESSIONS), key=lambda n: -len(by_query[n]))
    earlier = {name: by_query[name][: len(by_query[name]) // 2] for name in names}
    later = {name: by_query[name][len(earlier[name]) :] for name in names}
    first, second = (
        learned_goals([p for name in names for p in half[name]], settings, encoder) for half in (earlier, later)
    )
    gains = _gains([(first[name], earlier[name], later[name]) for name in names])
    return [
        QueryScore(
            *name,
            len(later[name]),
            len(first[name].goals),
            mean(gain),
            stdev(gain) / len(gain) ** 0.5,
            _mean_cap(
                settings.cap_gamma,
                [cap(list(assign(first[name], p.results()).values()), p.page.clicked_positions()) for p in later[name]],
            ),
            _mean_cap(
                settings.cap_gamma,
                [cap([0] * len(p.page.impression.results), p.page.clicked_positions()) for p in later[name]],
            ),
            _agreement(first[name], second[name]),
        )
        for name, gain in zip(names, gains, strict=True)
    ]


def _gains(queries: list[tuple[GoalView, list[ImpressionWithText], list[ImpressionWithText]]]) -> list[list[float]]:
    """Against the better of two single goals: one of the goals' results together, and one of every result."""
    split, joined, whole, tests = [], [], [], []
    for view, earlier, later in queries:
        slots: dict[str, int] = {}
        train = [_pattern(one, slots) for one in earlier]
        goal_of = {name: number for number, goal in enumerate(view.goals, 1) for name in goal.results}
        groups = {slot: goal_of.get(name, 0) for name, slot in slots.items()}
        split.append(Grouped(train, groups))
        joined.append(Grouped(train, {slot: min(goal, 1) for slot, goal in groups.items()}))
        whole.append(Grouped(train, dict.fromkeys(groups, 1)))
        tests.append([_pattern(one, slots) for one in later])
    gains = []
    for (view, _, _), test, *models in zip(queries, tests, *map(fitted_models, (split, joined, whole)), strict=True):
        ours, *rivals = (np.array(log_likelihoods(model, test)) for model in models)
        gains.append(((ours - max(rivals, key=np.sum)) * (len(view.goals) > 1)).tolist())
    return gains


def _pattern(one: ImpressionWithText, slots: dict[str, int]) -> ClickPattern:
    shown = tuple(slots.setdefault(name, len(slots)) for name in one.page.impression.results)
    return shown, tuple(sorted(one.page.clicked_positions()))


def _mean_cap(gamma: float, scores: list[Cap]) -> CapScores:
    return CapScores(mean(s.cap(gamma) for s in scores), mean(s.vap for s in scores), mean(s.risk for s in scores))


def _agreement(first: GoalView, second: GoalView) -> float:
    one, other = ({name: goal.id for goal in view.goals for name in goal.results} for view in (first, second))
    both = sorted(one.keys() & other.keys())
    return adjusted_rand([one[name] for name in both], [other[name] for name in both])


_GAMMAS = (0.7, 0.1, 0.35, 1.4, 3.0)


@dataclass(frozen=True)
class LabelScore:
    queries: int
    ari: float
    """Over labelled results. One that is in no group counts as a group of its own."""
    precision: float
    recall: float
    share_error: float | None
    """The part of the clicked sessions that the published shares give to the wrong subtopic."""


@dataclass(frozen=True)
class Simulation:
    topics: Sequence[LabelledQuery]
    pages: list[ImpressionWithText]
    wishes: list[Counter[str]]
    """For each topic, how many of its clicked sessions had each goal."""


def simulate_clicks(topics: Sequence[LabelledQuery], audience: Audience, sessions: int, seed: int = 1) -> Simulation:
    """Searches until each topic has this many clicked sessions."""
    random, pages, wishes = Random(seed), [], []
    for topic in topics:
        searches = _searches(topic, audience, random)
        made = [next(searches) for _ in range(sessions)]
        pages += [page for _, page in made]
        wishes.append(Counter(goal for goal, _ in made))
    return Simulation(topics, pages, wishes)


def learned_views(simulation: Simulation, settings: GoalSettings, encoder: Encoder | None = None) -> list[GoalView]:
    views = learned_goals(simulation.pages, settings, encoder)
    names = [("", normal_query(topic.query)) for topic in simulation.topics]
    return [views.get(name) or GoalView(*name) for name in names]


def score_views(simulation: Simulation, views: Sequence[GoalView]) -> LabelScore:
    scores = [_score(*parts) for parts in zip(simulation.topics, views, simulation.wishes, strict=True)]
    ari, precision, recall, share_error = (mean(column) for column in zip(*scores, strict=True))
    return LabelScore(len(scores), ari, precision, recall, share_error if simulation.pages else None)


def text_views(topics: Sequence[LabelledQuery], settings: GoalSettings) -> list[GoalView]:
    """The goals of queries that have had no clicks."""
    clusterer = method_class(settings.goal_method).text_clusters
    return [text_view(normal_query(topic.query), _texts(topic), clusterer) for topic in topics]


def efforts(simulation: Simulation, views: Sequence[GoalView]) -> dict[str, float]:
    """Mean reading effort under each order of groups, and in the engine's flat list."""
    totals = Counter[str]()
    for topic, view in zip(simulation.topics, views, strict=True):
        texts = _texts(topic)
        folders = goal_folders(view, texts, with_shares=bool(view.sessions))
        other = [url for url in texts if not any(url in folder.results for folder in folders)]
        lists = {
            order: [f.results for f in sort_folders(folders, order, SortContext(view.query, texts))] for order in ORDERS
        }
        for goal, weight in topic.mix.items():
            wanted = {document.url for document in topic.documents if document.goal == goal}
            costs = {order: reading_effort(groups, other, wanted) for order, groups in lists.items()}
            costs["flat list"] = flat_effort(list(texts), wanted)
            totals.update({name: cost * weight / sum(topic.mix.values()) for name, cost in costs.items()})
    return {name: total / len(views) for name, total in totals.items()}


def fit_gamma(simulation: Simulation, settings: GoalSettings) -> float:
    """The γ with which CAP picks the groupings that are closest to the labels."""
    return max(
        _GAMMAS, key=lambda g: score_views(simulation, learned_views(simulation, replace(settings, cap_gamma=g))).ari
    )


def _texts(topic: LabelledQuery) -> dict[str, Text]:
    return {document.url: Text(document.title, document.snippet) for document in topic.documents}


def _searches(topic: LabelledQuery, audience: Audience, random: Random) -> Iterator[tuple[str, ImpressionWithText]]:
    query, texts, time_ms = normal_query(topic.query), _texts(topic), 0
    while True:
        goal, shown, clicked = audience.search(topic, random)
        if clicked:
            time_ms += MINUTE
            urls = [document.url for document in shown]
            impression = Impression(time_ms, "", query, urls, [NO_TEXT] * len(urls), [])
            page = Page("", str(time_ms), "", impression, [PageClick(n, time_ms, True) for n in clicked])
            yield goal, ImpressionWithText(page, {position: texts[url] for position, url in enumerate(urls)})


def _score(topic: LabelledQuery, view: GoalView, wishes: Counter[str]) -> tuple[float, float, float, float]:
    places = assign(view, _texts(topic))
    truth = {document.url: document.goal for document in topic.documents if document.goal}
    groups = {place: {url for url in places if places[url] == place} for place in places.values() if place is not None}
    shares: dict[str, float] = dict.fromkeys(wishes, 0.0)
    for place, urls in groups.items():
        for goal, _ in Counter(truth[url] for url in sorted(urls) if url in truth).most_common(1):
            shares[goal] = shares.get(goal, 0.0) + view.goals[place].share
    true_groups = [{url for url in truth if truth[url] == goal} for goal in sorted(set(truth.values()))]
    return (
        adjusted_rand(list(truth.values()), [url if places[url] is None else places[url] for url in truth]),
        *precision_and_recall(true_groups, list(groups.values())),
        1 - sum(min(shares[goal], count / wishes.total()) for goal, count in wishes.items()),
    )
