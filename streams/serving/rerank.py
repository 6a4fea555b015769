"""Answers a re-rank request from what has been read of the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Final

import numpy as np
from cachetools import LRUCache
from msgspec import Struct, json
from xxhash import xxh3_128_intdigest

from models.arrays import Floats
from models.events import Text
from models.goals.view import GoalView
from models.impressions import PastImpression
from models.keys import normal_query
from models.options import DAY
from models.ranking.app_features import app_features, user_features, with_exploration
from models.ranking.encoders.base import Encoder, EncoderInput, Prepared
from models.ranking.experiment import held_out
from models.ranking.features import Columns, Listing, Lookups, Situation, goal_numbers, merged_fields, sold_out
from models.ranking.ordering import bounces, covering, limited_order, scores_for, weighted, with_new_names
from models.ranking.ranker import RankerView
from models.ranking.rates import RateTable, hashes
from models.ranking.reasons import reasons
from models.ranking.semantic import SemanticInputs, all_features
from models.ranking.settings import RankingSettings
from models.sessions.counters import Counters
from models.urls import normal_id
from streams.formats.native import ResultIn, app_of, text_of
from streams.formats.times import time_ms
from streams.formats.validate import MAX_TITLE_CHARS, distinct, domain
from streams.formats.values import filters_of, finite, is_sorted, person
from streams.serving.requests import RerankRequest, id_as_sent, texts_of

# Counted as JSON. In memory the lists take about five times as much.
_RECENT_LIST_BYTES: Final = 8_000_000


class Explained(Struct, gc=False):
    value: float
    contribution: float


class Ranked(Struct, omit_defaults=True, gc=False):
    id: str | int
    score: float
    engine_rank: int
    shadow_rank: int | None = None
    explain: dict[str, Explained] | None = None
    why: list[str] | None = None
    """With `explain`, what set a result apart from those that it changed places with."""


class RerankReply(Struct, omit_defaults=True, gc=False):
    arm: str
    """`goalstream` if the order is ours. It is the engine's under `holdout`, `shadow` and `engine`."""
    results: list[Ranked]
    degraded: bool = False
    impression: str | None = None
    """With `record`, the id under which the list is logged."""
    not_recorded: str | None = None


@dataclass
class RerankInputs:
    """What the store holds about a request."""

    mode: str
    ranker: RankerView
    app_rates: RateTable
    history: Sequence[PastImpression] = ()
    counters: Counters = field(default_factory=Counters)
    encodings: dict[int, bytes] | None = None
    rates: RateTable | None = None
    goals: GoalView | None = None
    catalogue: dict[str, Text] = field(default_factory=dict)
    earlier_items: dict[str, Text] = field(default_factory=dict)
    """Those of the history's results that are not in the list."""
    encoders: Sequence[Encoder] = ()
    prepared: Prepared = field(default_factory=dict)
    liked: Sequence[int] = ()
    """The keys of the results that satisfied the user in earlier sessions."""


class EngineList:
    """A request's results, each once, in the engine's order. Requests with the same results share one."""

    def __init__(self, results: list[ResultIn], offset: int) -> None:
        self.results = distinct(results)
        ranks = dict(zip(map(id, results), count(offset + 1)))
        self.ranks = list(map(ranks.__getitem__, map(id, self.results.values())))
        self.ids_as_sent = list(map(id_as_sent, self.results.values()))
        self._items: dict[str, Text] = {}
        self._listing: Listing | None = None

    def listing(self, items: dict[str, Text]) -> Listing:
        """`items` are the catalogue's, of these results."""
        if self._listing is None or items != self._items:
            self._items = items
            self._listing = self._make_listing(items)
        return self._listing

    def _make_listing(self, items: dict[str, Text]) -> Listing:
        results = self.results
        listing = Listing(list(results), self.ranks)
        listing.find_domains = lambda: [
            domain(result, items[name].domain if name in items else "") for name, result in results.items()
        ]
        if items:
            listing.titles = [text.title for text in texts_of(results, items).values()]
        else:
            listing.titles = [str(result.title or "")[:MAX_TITLE_CHARS] for result in results.values()]
        if any(result.score is not None for result in results.values()):
            listing.scores = [finite(result.score) for result in results.values()]
        listing.rows = merged_fields(listing.results, [result.fields for result in results.values()], items)
        return listing


_recent_lists: Final = LRUCache[int, tuple[EngineList, int]](_RECENT_LIST_BYTES, getsizeof=lambda entry: entry[1])


class RerankList:
    """A request, once it has been read."""

    def __init__(self, request: RerankRequest) -> None:
        self.request = request
        self.app = app_of(request.app)
        self.query = normal_query(str(request.query))
        self.filters = filters_of(request.filters) if request.filters else ""
        self.time_ms = None if request.time is None else time_ms(request.time)
        self.engine = _engine_list(self.app, request)
        self.results = self.engine.results
        self.ranks = self.engine.ranks

    def made_ms(self, clock_ms: int, wall_ms: int) -> int:
        """When the request is made. A store that holds an old log goes on from that log's time."""
        if self.time_ms is not None:
            return self.time_ms
        return wall_ms if wall_ms - clock_ms < DAY else clock_ms

    def readables(self, items: dict[str, Text]) -> list[EncoderInput]:
        texts = texts_of(self.results, items)
        return [EncoderInput.of(name, text.title, text.snippet) for name, text in texts.items()]

    def in_engine_order(self, arm: str, degraded: bool = False) -> RerankReply:
        return RerankReply(arm, self.scored([1 / rank for rank in self.ranks]), degraded)

    def scored(self, scores: Sequence[float]) -> list[Ranked]:
        return list(map(Ranked, self.engine.ids_as_sent, scores, self.ranks))


def rerank(listed: RerankList, inputs: RerankInputs, settings: RankingSettings) -> RerankReply:
    request = listed.request
    if inputs.mode == "off" or (request.sort and is_sorted(request.sort)) or not listed.ranks:
        return listed.in_engine_order("engine")
    # While nobody's list is changed there is nothing to compare, and so no holdout.
    is_changed = inputs.ranker.guard.trust != "engine" or bool(request.cover_goals)
    if inputs.mode == "on" and held_out(listed.app, text_of(request.session), person(request.user), settings.holdout):
        return listed.in_engine_order("holdout" if is_changed else "engine")
    listing = listed.engine.listing(inputs.catalogue)
    situation = Situation(listed.query, listing, listed.filters, inputs.history, inputs.counters)
    situation.catalogue = inputs.catalogue | inputs.earlier_items
    situation.rates = inputs.rates
    situation.goals = inputs.goals
    semantics = None
    if inputs.encoders:
        texts = listed.readables(inputs.catalogue)
        waits = settings.unseen_text == "encode"
        semantics = SemanticInputs(inputs.encoders, texts, inputs.encodings or {}, inputs.prepared, waits)
    columns, keys, lookups = all_features(situation, semantics)
    columns |= listing.last(_of_app, lookups, inputs.app_rates, inputs.rates if inputs.mode == "on" else None)
    if inputs.liked:
        columns |= user_features(keys, goal_numbers(situation), inputs.liked)
    weights = inputs.ranker.serving_weights()
    limited = scores = scores_for(columns, weights, bounces(situation))
    if request.cover_goals and not request.offset:
        scores = covering(limited, situation, request.cover_goals)
    held = listing.last(sold_out, settings.stock_field)
    order = limited_order(scores, settings.max_move, _fixed_places(listed, inputs.history), held)
    results = listed.in_engine_order("shadow").results if inputs.mode == "shadow" else listed.scored(scores)
    if request.explain:
        _explain(results, columns, weights, np.array(limited), np.array(scores), order)
        for row in held:
            results[row].why = ["out of stock, so it cannot rise", *(results[row].why or ())]
    if inputs.mode == "shadow":
        for rank, row in enumerate(order, (request.offset or 0) + 1):
            results[row].shadow_rank = rank
        return RerankReply("shadow", results)
    return RerankReply("goalstream" if is_changed else "engine", [results[row] for row in order])


def _engine_list(app: str, request: RerankRequest) -> EngineList:
    written = json.encode((app, request.offset, request.results))
    key = xxh3_128_intdigest(written)
    if (entry := _recent_lists.get(key)) is None:
        entry = EngineList(request.results, request.offset or 0), len(written)
        if len(written) < _RECENT_LIST_BYTES // 16:
            _recent_lists[key] = entry
    return entry[0]


def _of_app(listing: Listing, lookups: Lookups, app_rates: RateTable, explored: RateTable | None) -> Columns:
    """A server's tables never change, so the same tables give the same features."""
    columns = app_features(keys := hashes(listing.results), lookups, app_rates)
    return with_exploration(columns, keys, explored) if explored else columns


def _explain(
    results: list[Ranked],
    columns: Columns,
    weights: dict[str, float],
    limited: Floats,
    covered: Floats,
    order: list[int],
) -> None:
    """The contributions add up to the score. The rules that come after the weights have entries of their own."""
    sums = weighted(columns, weights)
    named = with_new_names(sums, columns)
    rules = {"new_by_name": named - sums, "bounce_limit": limited - named, "cover_goals": covered - limited}
    columns = columns | rules
    weights = weights | dict.fromkeys(rules, 1.0)
    values = {name: column.tolist() for name, column in columns.items()}
    for row, (ranked, why) in enumerate(zip(results, reasons(columns, weights, order), strict=True)):
        ranked.why = why or None
        ranked.explain = {
            name: Explained(1.0 if name in rules else column[row], column[row] * weights.get(name, 0.0))
            for name, column in values.items()
            if column[row] or name == "engine_rank"
        }


def _fixed_places(listed: RerankList, history: Sequence[PastImpression]) -> dict[int, int]:
    """Results that earlier pages of this list have shown stay where they were, and pinned ones where they are."""
    request = listed.request
    if not (request.page_start or request.pinned):
        return {}
    row_of = {name: row for row, name in enumerate(listed.results)}
    offset = request.offset or 0
    earlier_places = range(min((request.page_start or 0) - offset, len(row_of)))
    places: dict[int, int] = {}
    for shown in (past.impression for past in reversed(history)):
        is_same_list = (shown.query, shown.filters) == (listed.query, listed.filters)
        for place, name in enumerate(shown.results if is_same_list else (), shown.offset - offset):
            if place in earlier_places and name in row_of and row_of[name] not in places.values():
                places.setdefault(place, row_of[name])
    for row in (row_of[name] for name in map(normal_id, map(str, request.pinned or ())) if name in row_of):
        if row not in places.values():
            places.setdefault(row, row)
    return places
