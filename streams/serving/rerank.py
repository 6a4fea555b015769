"""Answers a re-rank request from a session's state."""

from msgspec import Struct

from models.ranking.cautious import contributions
from models.session.session import Session
from streams.formats.native import is_sorted, result_id
from streams.formats.times import time_ms
from streams.serving.requests import RerankRequest, id_as_sent


class Ranked(Struct, omit_defaults=True, gc=False):
    id: str | int
    score: float
    engine_rank: int
    explain: dict[str, float] | None = None


class RerankReply(Struct, omit_defaults=True, gc=False):
    arm: str
    """`goalstream`, or `engine` if the list was left alone whatever the session had done."""
    results: list[Ranked]
    degraded: bool = False


def rerank(request: RerankRequest, session: Session | None, clock_ms: int, degraded: bool = False) -> RerankReply:
    at_ms = clock_ms if request.time is None else time_ms(request.time)
    hands_off = degraded or is_sorted(request.sort)
    counters = None if hands_off or session is None else session.counters_for_request(at_ms)
    urls = counters.urls if counters else {}
    ranked: dict[str, Ranked] = {}
    for index, result in enumerate(request.results):
        name, rank = result_id(result, index), (request.offset or 0) + index + 1
        if name not in ranked:
            parts = contributions(rank, urls.get(name))
            ranked[name] = Ranked(
                id_as_sent(name, result), sum(parts.values()), rank, parts if request.explain else None
            )
    results = sorted(ranked.values(), key=lambda result: -result.score)
    return RerankReply("engine" if hands_off else "goalstream", results, degraded)
