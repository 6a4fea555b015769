"""One session laid open: what it did, and what that does to its latest list."""

from typing import Final

from msgspec import Struct

from models.events import NEVER, Click, Conversion, Dwell, Event, Impression, Text
from models.ranking.features import engine_ranks
from models.ranking.ordering import engine_order
from models.records import RerankSignal
from models.sessions.session import Session
from models.sessions.window import Window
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
    """A step of type `closed` follows what has closed."""
    left_out: int = 0
    """How many of a long session's earliest steps are not listed."""
    is_closed: bool = False
    query: str = ""
    ranking: RerankReply | None = None
    """Its latest list, were it asked for again now, or just before the session closed."""
    titles: dict[str, str] = {}


def timeline(session: Session, windows: list[Window]) -> tuple[list[TimelineStep], int]:
    """The latest steps, and how many came before them."""
    steps = {id(event): _step(event) for event in session.events}
    closings = []
    for window in windows:
        is_closed = window.closes_ms <= session.closed[0]
        if is_closed and window.searches:
            closings.append(TimelineStep(window.closes_ms, "closed"))
        twins = [twin for search in window.searches for twin in search.twins]
        for verdict, events in (("orphan", (*window.strays, *window.unshown)), ("repeat", (*window.repeats, *twins))):
            for event in events:
                steps[id(event)].verdict = verdict if verdict == "repeat" or type(event) is Click else None
        for click, judged in zip(window.clicks, window.judged(window.clicks, NEVER), strict=True):
            if type(click.event) is Click:
                step = steps[id(click.event)]
                step.rank = click.impression.offset + click.position + 1
                step.verdict = "satisfied" if judged.satisfied else "unsatisfied"
                if window.is_running(click) and not is_closed:
                    step.verdict = "open"
    whole = sorted([*closings, *steps.values()], key=lambda step: step.time)
    return whole[-_STEPS:], max(len(whole) - _STEPS, 0)


def request_again(session: Session, shown: Impression, texts: list[Text]) -> RerankRequest:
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
        for n in engine_order(ranks)
    ]
    request = RerankRequest(shown.query, results, session.id, session.app, offset=shown.offset, explain=True)
    request.user = session.user_before()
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
