"""One session laid open: what it did, and what that does to its latest list."""

from typing import Final

from msgspec import Struct

from models.events import Click, Conversion, Dwell, Event, Impression, Text
from models.ranking.examples import engine_ranks
from models.records import RerankSignal
from models.sessions.key_state import SessionKeyState
from streams.formats.native import ResultIn
from streams.serving.requests import RerankRequest
from streams.serving.rerank import RerankReply

_STEPS: Final = 200


class TimelineStep(Struct, omit_defaults=True, gc=False):
    time: int
    type: str
    query: str | None = None
    result: str | None = None
    rank: int | None = None
    dwell_s: float | None = None
    verdict: str | None = None
    """Of a click: `satisfied`, `unsatisfied`, `open` while its dwell is running, or `orphan`."""


class Inspection(Struct, gc=False):
    signal: RerankSignal
    timeline: list[TimelineStep] = []
    """Empty once the session has closed."""
    query: str = ""
    ranking: RerankReply | None = None
    """Its latest list, were it asked for again now."""
    titles: dict[str, str] = {}


def timeline(session: SessionKeyState) -> list[TimelineStep]:
    joined = {id(one.click): (window, one) for window in session.timeline.windows for one in window.clicks}
    steps = []
    for event in sorted(session.timeline.events(), key=lambda event: event.time_ms)[-_STEPS:]:
        steps.append(step := _step(event))
        if isinstance(event, Click):
            step.verdict = "orphan"
        if id(event) in joined:
            window, one = joined[id(event)]
            step.rank = one.impression.offset + one.position + 1
            step.verdict = {True: "satisfied", False: "unsatisfied", None: "open"}[window.satisfied(one)]
    return steps


def request_again(session: SessionKeyState, shown: Impression, texts: list[Text]) -> RerankRequest:
    """The list goes back to the engine's order."""
    ranks = engine_ranks(shown)
    results = [
        ResultIn(
            shown.results[n],
            title=texts[n].title,
            snippet=texts[n].snippet,
            domain=shown.domain(n, texts[n].domain),
            score=shown.scores[n] if shown.scores else None,
            fields=shown.fields[n] if shown.fields else None,
        )
        for n in sorted(range(len(ranks)), key=ranks.__getitem__)
    ]
    return RerankRequest(shown.query, results, session.header.id, session.header.app, offset=shown.offset, explain=True)


def _step(event: Event) -> TimelineStep:
    step = TimelineStep(event.time_ms, type(event).__name__.lower())
    if isinstance(event, Impression):
        step.query = event.query
    if isinstance(event, Click | Dwell | Conversion):
        step.result = event.result
    if isinstance(event, Click | Dwell) and event.dwell_ms is not None:
        step.dwell_s = event.dwell_ms / 1000
    return step
