"""One session laid open: what it did, and what that does to its latest list."""

from collections import defaultdict
from typing import Final

from msgspec import Struct

from models.events import Click, Conversion, Dwell, Event, Impression, Text
from models.ranking.features import engine_ranks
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
    """Of a click: `satisfied`, `unsatisfied`, `open` while its dwell is running, `orphan` or `repeat`."""


class Inspection(Struct, gc=False):
    signal: RerankSignal
    timeline: list[TimelineStep] = []
    """Empty once the session has closed."""
    query: str = ""
    ranking: RerankReply | None = None
    """Its latest list, were it asked for again now."""
    titles: dict[str, str] = {}


def timeline(session: SessionKeyState) -> list[TimelineStep]:
    windows = session.timeline.windows
    strays = set(map(id, session.timeline.strays()))
    repeats = {id(event) for window in windows for event in window.repeats}
    joined = defaultdict(list)
    for window in windows:
        for one in window.clicks:
            joined[one.click.time_ms].append((window, one))
    steps = []
    for event in sorted(session.timeline.events(), key=lambda event: event.time_ms)[-_STEPS:]:
        steps.append(step := _step(event))
        if id(event) in strays:
            step.verdict = "orphan"
        elif id(event) in repeats:
            step.verdict = "repeat"
        elif isinstance(event, Click) and (found := joined[event.time_ms]):
            window, one = found.pop(0)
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
    header = session.header
    request = RerankRequest(shown.query, results, header.id, header.app, offset=shown.offset, explain=True)
    request.user = header.user
    request.filters = shown.filters
    return request


def _step(event: Event) -> TimelineStep:
    step = TimelineStep(event.time_ms, type(event).__name__.lower())
    if isinstance(event, Impression):
        step.query = event.query
    if isinstance(event, Click | Dwell | Conversion):
        step.result = event.result
    if isinstance(event, Click | Dwell) and event.dwell_ms is not None:
        step.dwell_s = event.dwell_ms / 1000
    return step
