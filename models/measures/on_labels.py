"""Judges goals by labelled result lists: simulated users each want one subtopic, and the groups should match them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import mean

from models.encoders.base import Encoder
from models.events import NO_TEXT, Impression, Text
from models.goals.methods.registry import method_class
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.grouping.assign import assign
from models.grouping.by_goal import goal_folders, text_view
from models.grouping.orders import ORDERS, Facts, ordered
from models.keys import normal_query
from models.measures.effort import flat_effort, reading_effort
from models.measures.partitions import adjusted_rand, precision_and_recall
from models.measures.training import PageWithText, learned_goals
from models.options import MINUTE
from models.pages import Page, PageClick
from models.simulation.corpus import Topic
from models.simulation.users import Audience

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
    topics: Sequence[Topic]
    pages: list[PageWithText]
    wishes: list[Counter[str]]
    """For each topic, how many of its clicked sessions had each goal."""


def simulate_clicks(topics: Sequence[Topic], audience: Audience, sessions: int, seed: int = 1) -> Simulation:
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


def text_views(topics: Sequence[Topic], settings: GoalSettings) -> list[GoalView]:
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
        lists = {order: [f.results for f in ordered(folders, order, Facts(view.query, texts))] for order in ORDERS}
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


def _texts(topic: Topic) -> dict[str, Text]:
    return {document.url: Text(document.title, document.snippet) for document in topic.documents}


def _searches(topic: Topic, audience: Audience, random: Random) -> Iterator[tuple[str, PageWithText]]:
    query, texts, time_ms = normal_query(topic.query), _texts(topic), 0
    while True:
        goal, shown, clicked = audience.search(topic, random)
        if clicked:
            time_ms += MINUTE
            urls = [document.url for document in shown]
            impression = Impression(time_ms, "", query, urls, [NO_TEXT] * len(urls), [])
            page = Page("", str(time_ms), "", impression, [PageClick(n, time_ms, True) for n in clicked])
            yield goal, PageWithText(page, {position: texts[url] for position, url in enumerate(urls)})


def _score(topic: Topic, view: GoalView, wishes: Counter[str]) -> tuple[float, float, float, float]:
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
