"""Answers a re-rank request from what has been read of the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from models.arrays import Floats
from models.events import NO_TIME, Text
from models.goals.view import GoalView
from models.impressions import PastImpression
from models.ranking.controls import held_out, limited_order
from models.ranking.encoders.base import Encoder, EncoderInput, Prepared
from models.ranking.features import Situation
from models.ranking.ranker import Popularity, RankerView, result_key, with_app_rates
from models.ranking.semantic import SemanticInputs, all_features, feature_table
from models.ranking.settings import RankingSettings
from models.sessions.counters import Counters
from models.sessions.key_state import SessionKeyState
from models.urls import normal_id
from streams.formats.native import ResultIn, app_of, result_id, text_of
from streams.formats.times import time_ms
from streams.formats.validate import domain
from streams.formats.values import is_sorted
from streams.serving.requests import RerankRequest, id_as_sent, texts_of
from streams.stages.encodings import Wanted, wanted_encodings

SessionContext = tuple[list[PastImpression], Counters]
"""The session's earlier impressions, and its counters."""


class Explained(Struct, gc=False):
    value: float
    contribution: float


class Ranked(Struct, omit_defaults=True, gc=False):
    id: str | int
    score: float
    engine_rank: int
    shadow_rank: int | None = None
    explain: dict[str, Explained] | None = None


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

    query: GoalView
    mode: str
    session: SessionKeyState | None = None
    clock_ms: int = NO_TIME
    ranker: RankerView = field(default_factory=RankerView)
    popularity: Popularity = field(default_factory=Popularity)
    catalogue: dict[str, Text] = field(default_factory=dict)
    encoders: Sequence[Encoder] = ()
    prepared: Prepared = field(default_factory=dict)

    def wanted_encodings(self, listed: "RerankList") -> Wanted:
        results = listed.readables(self.catalogue) if any(encoder.slow for encoder in self.encoders) else ()
        return wanted_encodings(self.query.app, self.encoders, self.query.query, results)


class RerankList:
    """A request's results, each once, in the engine's order."""

    def __init__(self, request: RerankRequest) -> None:
        self.request = request
        self.time_ms = None if request.time is None else time_ms(request.time)
        self.results: dict[str, ResultIn] = {}
        self.ranks: list[int] = []
        for index, result in enumerate(request.results):
            if self.results.setdefault(result_id(result, index), result) is result:
                self.ranks.append((request.offset or 0) + index + 1)

    def session_context(self, inputs: RerankInputs) -> SessionContext:
        at_ms = inputs.clock_ms if self.time_ms is None else self.time_ms
        return inputs.session.for_request(at_ms) if inputs.session else ([], Counters())

    def readables(self, items: dict[str, Text]) -> list[EncoderInput]:
        texts = texts_of(self.results, items)
        return [EncoderInput.of(name, text.title, text.snippet) for name, text in texts.items()]

    def in_engine_order(self, arm: str, degraded: bool = False) -> RerankReply:
        pairs = zip(self.results.values(), self.ranks, strict=True)
        return RerankReply(arm, [Ranked(id_as_sent(result), 1 / rank, rank) for result, rank in pairs], degraded)


def request_features(
    listed: RerankList, inputs: RerankInputs, context: SessionContext, settings: RankingSettings
) -> Floats:
    names, items, semantics = list(listed.results), inputs.catalogue, None

    def domains() -> list[str]:
        return [domain(result, items.get(name, Text()).domain) for name, result in listed.results.items()]

    if inputs.encoders:
        memory = (inputs.session.header.encodings if inputs.session else None) or {}
        semantics = SemanticInputs(
            inputs.encoders, listed.readables(items), memory, inputs.prepared, settings.unseen_text == "encode"
        )
    matrix = all_features(Situation(names, listed.ranks, domains, *context, inputs.query), semantics)
    return with_app_rates(matrix, inputs.popularity, list(map(result_key, names)))


def rerank(listed: RerankList, inputs: RerankInputs, settings: RankingSettings) -> RerankReply:
    request = listed.request
    if inputs.mode == "off" or is_sorted(request.sort) or not listed.ranks:
        return listed.in_engine_order("engine")
    if inputs.mode == "on" and held_out(app_of(request.app), text_of(request.session), settings.holdout):
        return listed.in_engine_order("holdout")
    table = feature_table(settings.encoder)
    history, counters = listed.session_context(inputs)
    matrix = request_features(listed, inputs, (history, counters), settings)
    parts = matrix * inputs.ranker.serving_weights(table)
    scores = parts.sum(1).round(9).tolist()
    reply = listed.in_engine_order("shadow")
    for row, ranked in enumerate(reply.results if request.explain else ()):
        columns = zip(table, matrix[row].tolist(), parts[row].tolist(), strict=True)
        ranked.explain = {
            name: Explained(value, part) for name, value, part in columns if value or name == "engine_rank"
        }
    order = limited_order(scores, settings.max_move, _fixed_places(listed, inputs.query.query, history))
    if inputs.mode == "shadow":
        for place, row in enumerate(order):
            reply.results[row].shadow_rank = (request.offset or 0) + place + 1
        return reply
    for ranked, score in zip(reply.results, scores, strict=True):
        ranked.score = score
    return RerankReply(
        "engine" if inputs.ranker.guard.trust == "engine" else "goalstream", [reply.results[row] for row in order]
    )


def _fixed_places(listed: RerankList, query: str, history: Sequence[PastImpression]) -> dict[int, int]:
    """Results that earlier pages of this list have shown stay where they were, and pinned ones where they are."""
    request, row_of = listed.request, {name: row for row, name in enumerate(listed.results)}
    offset, places = request.offset or 0, dict[int, int]()
    for past in reversed(history if request.page_start else ()):
        for place, name in enumerate(past.impression.results, past.impression.offset - offset):
            earlier = past.impression.query == query and 0 <= place < min(
                (request.page_start or 0) - offset, len(row_of)
            )
            if earlier and name in row_of and row_of[name] not in places.values():
                places.setdefault(place, row_of[name])
    for row in (row_of[name] for name in map(normal_id, map(str, request.pinned or ())) if name in row_of):
        if row not in places.values():
            places.setdefault(row, row)
    return places
