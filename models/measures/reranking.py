"""Judges re-ranking on a log: what each order would have done with the clicks that were made."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Final, NamedTuple

import numpy as np

from models.arrays import Floats
from models.events import NEVER
from models.impressions import ClosedImpression
from models.measures.metrics import average_precision, ndcg, reciprocal_rank
from models.ranking.examples import Example
from models.ranking.features import FIELD_FEATURE, Columns, Feature, engine_ranks
from models.ranking.ordering import Bounce, engine_order, from_engine_order, scores_for
from models.ranking.ranker import Ranker, RankerState
from models.ranking.rates import RateTable

MEASURES: Final = ("map", "mrr", "ndcg", "unsatisfied_clicks", "success_position", "time_to_success_s")
_BOOTSTRAP_DRAWS: Final = 1000
# An assumed time to read one result, used only in the estimate of time to success.
_SECONDS_PER_RESULT: Final = 1.5

ImpressionKey = tuple[str, str, str, int]
"""An app, a session, and an impression's id and time."""


class Search(NamedTuple):
    """A list to rank, with its features in the order shown. It has none if it keeps that order."""

    closed: ClosedImpression
    columns: Columns
    bounced: dict[int, Bounce]
    sold_out: Collection[int] = ()

    def order(self, weights: Mapping[str, float], max_move: int) -> list[int]:
        scores = scores_for(self.columns, weights, self.bounced)
        return from_engine_order(scores, engine_ranks(self.closed.impression), max_move, self.sold_out)


class Lesson(NamedTuple):
    """What a ranker learned from."""

    example: Example
    columns: Columns
    gains: Floats


@dataclass(frozen=True)
class Comparison:
    engine: float
    gain: float
    """Our order's mean, less the engine's."""
    low: float
    high: float
    """With `low`, a paired 95% bootstrap interval of the gain, over sessions."""
    count: int


def impression_key(closed: ClosedImpression) -> ImpressionKey:
    return closed.app, closed.session, closed.impression.id, closed.impression.time_ms


def served_orders(
    steps: Sequence[Search | Lesson], table: Mapping[str, Feature], groups: Collection[str], max_move: int
) -> dict[ImpressionKey, list[int]]:
    """What rankers that see only these groups of features would have served, each learning as it goes."""
    seen = {name: feature for name, feature in table.items() if feature.group in ("position", *groups)}
    rankers = defaultdict[str, Ranker](lambda: Ranker(seen, max_move, NEVER, RankerState.empty(), RateTable()))
    served = {}
    is_seen = cache(lambda name: name in seen or group_of(name, table) in groups)
    for step in steps:
        columns = {name: step.columns[name] for name in filter(is_seen, step.columns)}
        if isinstance(step, Lesson):
            rankers[step.example.app].learn(columns, step.gains, step.example)
        else:
            weights = rankers[step.closed.app].view.serving_weights()
            search = Search(step.closed, columns, step.bounced if "clicks" in groups else {}, step.sold_out)
            served[impression_key(step.closed)] = search.order(weights, max_move)
    return served


def group_of(name: str, table: Mapping[str, Feature]) -> str:
    return table.get(name, FIELD_FEATURE).group


class Baseline:
    """The engine's measures on each session that has a satisfied click, with which other orders are compared."""

    def __init__(self, impressions: Sequence[ClosedImpression]) -> None:
        sessions: defaultdict[tuple[str, str], list[ClosedImpression]] = defaultdict(list)
        for closed in sorted(impressions, key=lambda closed: closed.impression.time_ms):
            sessions[closed.app, closed.session].append(closed)
        self._sessions = [one for one in sessions.values() if any(closed.is_satisfied() for closed in one)]
        self._orders = [[engine_order(engine_ranks(closed.impression)) for closed in one] for one in self._sessions]
        self._sums = np.array(list(map(_sums, self._sessions, self._orders)))

    def compare(self, served: Mapping[ImpressionKey, list[int]]) -> dict[str, Comparison]:
        sums = self._sums.copy()
        for row, (session, engine) in enumerate(zip(self._sessions, self._orders, strict=True)):
            ours = list(map(served.get, map(impression_key, session), engine))
            if ours != engine:
                sums[row] = _sums(session, ours)
        counts, totals = self._sums.swapaxes(0, 1)
        return dict(zip(MEASURES, _bootstrap(np.dstack([counts, totals, sums[:, 1] - totals])), strict=True))


def _sums(session: list[ClosedImpression], shown_as: list[list[int]]) -> list[list[float]]:
    """How often each measure was taken, and its total."""
    counts = dict.fromkeys(MEASURES, 0.0)
    totals = counts.copy()
    for measure, value in _measures(session, shown_as):
        counts[measure] += 1
        totals[measure] += value
    return [list(counts.values()), list(totals.values())]


def _measures(session: list[ClosedImpression], shown_as: list[list[int]]) -> Iterator[tuple[str, float]]:
    """Each measure of one session, had its lists been in these orders.

    The last three are estimates. They assume that a user reads down to the first satisfying result, and repeats the
    unsatisfied clicks above it.
    """
    passed = 0
    succeeded = False
    for closed, order in zip(session, shown_as, strict=True):
        satisfied = {click.position for click in closed.clicks if click.satisfied}
        if not satisfied:
            passed += len(order)
            continue
        good = [position in satisfied for position in order]
        above = order[: good.index(True)]
        yield from (("map", average_precision(good)), ("mrr", reciprocal_rank(good)), ("ndcg", ndcg(good)))
        yield "unsatisfied_clicks", sum(click.position in above for click in closed.clicks)
        if not succeeded:
            succeeded = True
            yield "success_position", passed + len(above)
            wasted_ms = sum(click.dwell_ms for click in closed.clicks if click.position in above)
            searching_ms = closed.impression.time_ms - session[0].impression.time_ms
            yield "time_to_success_s", (searching_ms + wasted_ms) / 1000 + _SECONDS_PER_RESULT * (len(above) + 1)


def _bootstrap(sums: Floats) -> Iterator[Comparison]:
    """`sums` holds, for each session and measure, a count, the engine's total and our gain."""
    random = np.random.default_rng(0)
    sessions = len(sums)
    rows = sums.reshape(sessions, -1)
    picks = (random.integers(sessions, size=sessions) for _ in range(_BOOTSTRAP_DRAWS))
    draws = np.array([np.bincount(picked, minlength=sessions) @ rows for picked in picks]).reshape(-1, *sums.shape[1:])
    intervals = np.quantile(draws[..., 2] / draws[..., 0], [0.025, 0.975], axis=0).T.tolist()
    for (count, engine, gain), (low, high) in zip(sums.sum(0).tolist(), intervals, strict=True):
        yield Comparison(engine / count, gain / count, low, high, int(count))
