"""Turns a click log into tests of goals whose answers are known.

Nobody has labelled a log's goals. But queries that pose as one must come apart again, and clicks that are drawn without
regard to each other must give no split.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, zip_longest
from random import Random
from statistics import mean
from typing import Final

from msgspec.structs import replace

from models.events import NO_TEXT, Impression, Text
from models.goals.learner import QueryName
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.measures.goals import ImpressionWithText, busy_queries, learned_goals
from models.measures.metrics import adjusted_rand
from models.ranking.encoders.base import Encoder

# Queries are merged only if less than this share of either's clicks are on results that the other's users click too.
_MAX_SHARED_CLICKS: Final = 0.1
# A merged query takes no more than this many sessions from each of its queries, so that none swamps the rest.
_MAX_SESSIONS: Final = 300
# A query counts as split if two of its goals have this share.
_LARGE_SHARE: Final = 0.1


@dataclass(frozen=True)
class KnownScore:
    queries: int
    split: float
    """The share of the queries that were split."""
    split_by_clicks: float
    """The share that were split with the basis `clicks`."""
    ari: float | None
    """The adjusted Rand index between each session's true query and the goal with most of its clicks."""


Session = tuple[str, ImpressionWithText]
"""A clicked impression, after the query that it truly came from."""


def merged_queries(impressions: Sequence[ImpressionWithText], seed: int = 1) -> dict[QueryName, list[Session]]:
    """Two or three busy queries pose as one, with their lists interleaved. Each session keeps its real clicks."""
    random = Random(seed)
    by_query = busy_queries(impressions)
    merged = {}
    for number, names in enumerate(_unrelated_sets(by_query, random)):
        merged_name = names[0][0], f"merged{number}"
        merged[merged_name] = [
            (name[1], _interleaved(one, [random.choice(by_query[n]) for n in names if n != name], merged_name, random))
            for name in names
            for one in by_query[name][-_MAX_SESSIONS:]
        ]
    return merged


def redrawn_clicks(impressions: Sequence[ImpressionWithText], seed: int = 1) -> dict[QueryName, list[Session]]:
    """Each impression keeps its number of clicks, but they are drawn by the results' overall rates alone."""
    random = Random(seed)
    shown = Counter((one.closed.app, name) for one in impressions for name in one.closed.impression.results)
    clicks = Counter((one.closed.app, name) for one in impressions for name in one.clicked())

    def redrawn(one: ImpressionWithText) -> ImpressionWithText:
        closed = one.closed
        rates = [(clicks[closed.app, name] + 0.1) / shown[closed.app, name] for name in closed.impression.results]
        # Sorting by exponential waiting times draws without replacement.
        waits = sorted((random.expovariate(rate), position) for position, rate in enumerate(rates))
        drawn = [replace(closed.clicks[0], position=position) for _, position in waits[: len(one.clicked())]]
        return one._replace(closed=replace(closed, clicks=drawn, history=()))

    return {name: [("", redrawn(one)) for one in some] for name, some in busy_queries(impressions).items()}


def score_known(
    queries: dict[QueryName, list[Session]], settings: GoalSettings, encoder: Encoder | None = None
) -> KnownScore:
    learned = learned_goals([one for sessions in queries.values() for _, one in sessions], settings, encoder)
    views = {name: learned.get(name) or GoalView(*name) for name in queries}
    split = [view for view in views.values() if sum(goal.share >= _LARGE_SHARE for goal in view.goals) > 1]
    scores = [
        adjusted_rand([truth for truth, _ in some], [views[name].goal_with_most(one.clicked()) for _, one in some])
        for name, some in queries.items()
        if some[0][0]
    ]
    by_clicks = sum(view.basis == "clicks" for view in split)
    return KnownScore(len(views), len(split) / len(views), by_clicks / len(views), mean(scores) if scores else None)


def _unrelated_sets(by_query: dict[QueryName, list[ImpressionWithText]], random: Random) -> Iterator[list[QueryName]]:
    clicks = {name: Counter(result for one in some for result in one.clicked()) for name, some in by_query.items()}

    def shared(name: QueryName, other: QueryName) -> float:
        both = clicks[name].keys() & clicks[other].keys()
        return max(sum(clicks[n][result] for result in both) / clicks[n].total() for n in (name, other))

    left = random.sample(sorted(by_query), len(by_query))
    sizes = cycle((2, 3))
    while left:
        chosen = [left.pop()]
        size = next(sizes)
        for name in left:
            if len(chosen) < size and all(n[0] == name[0] and shared(name, n) < _MAX_SHARED_CLICKS for n in chosen):
                chosen.append(name)
        left = [name for name in left if name not in chosen]
        if len(chosen) > 1:
            yield chosen


def _interleaved(
    own: ImpressionWithText, others: list[ImpressionWithText], name: QueryName, random: Random
) -> ImpressionWithText:
    lists = [one.results() for one in random.sample([own, *others], len(others) + 1)]
    texts: dict[str, Text] = {result: text for results in lists for result, text in results.items()}
    results = list(dict.fromkeys(result for row in zip_longest(*lists) for result in row if result is not None))
    shown = own.closed.impression
    clicks = [replace(click, position=results.index(shown.results[click.position])) for click in own.closed.clicks]
    impression = Impression(shown.time_ms, shown.id, name[1], results, [NO_TEXT] * len(results), [])
    closed = replace(own.closed, impression=impression, clicks=clicks, history=())
    return ImpressionWithText(closed, {position: texts[result] for position, result in enumerate(results)})
