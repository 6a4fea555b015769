"""One session laid open: what it did, and what that does to its latest list."""

from collections import defaultdict
from typing import Final

from msgspec import Struct

from models.events import Click, Conversion, Dwell, End, Event, Impression, Text
from models.ranking.features import engine_ranks
from models.ranking.ordering import engine_order
from models.records import RerankSignal
from models.sessions.closed import decode_timeline
from models.sessions.key_state import SessionHeader, SessionKeyState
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
    """A step of type `closed` follows what has closed. A busy task keeps only some closed sessions' timelines."""
    left_out: int = 0
    """How many of the closed session's earliest events were not kept."""
    is_closed: bool = False
    query: str = ""
    ranking: RerankReply | None = None
    """Its latest list, were it asked for again now, or just before the session closed."""
    titles: dict[str, str] = {}


def closed_part(session: SessionKeyState) -> tuple[SessionKeyState | None, int]:
    """The latest use of the session's id that has closed, and how many of its events were left out."""
    header = session.header
    if not header.closed_timeline:
        return None, 0
    kept = decode_timeline(header.closed_timeline)
    return SessionKeyState(session.rules, SessionHeader(header.app, header.id, header.user), kept.events), kept.left_out


def as_last_active(closed: SessionKeyState) -> SessionKeyState:
    """A closed session as a search would have found it, had it not ended."""
    events: list[Event] = [event for event in closed.timeline.events() if not isinstance(event, End)]
    session = SessionKeyState(closed.rules, closed.header, events)
    # The catalogue's domains were written into its lists when it closed.
    session.update_counters(lambda _: None)
    return session


def timeline(session: SessionKeyState, closed: SessionKeyState | None) -> list[TimelineStep]:
    steps = []
    if closed and closed.timeline.windows:
        steps = _steps(closed, is_final=True)
        steps.append(TimelineStep(closed.timeline.windows[-1].closes_ms, "closed"))
    return (steps + _steps(session, is_final=False))[-_STEPS:]


def _steps(session: SessionKeyState, is_final: bool) -> list[TimelineStep]:
    windows = session.timeline.windows
    # In a closed session, a click waits only if its list was among the events that were left out.
    without_list = set(map(id, session.timeline.waiting)) if is_final else set()
    strays = set(map(id, session.timeline.strays()))
    repeats = {id(event) for window in windows for event in window.repeats}
    joined = defaultdict(list)
    for window in windows:
        for one in window.clicks:
            if not one.is_implied:
                joined[one.click.time_ms].append((window, one))
    steps = []
    for event in sorted(session.timeline.events(), key=lambda event: event.time_ms)[-_STEPS:]:
        steps.append(step := _step(event))
        if id(event) in strays:
            step.verdict = None if id(event) in without_list else "orphan"
        elif id(event) in repeats:
            step.verdict = "repeat"
        elif isinstance(event, Click) and (found := joined[event.time_ms]):
            window, one = found.pop(0)
            step.rank = one.impression.offset + one.position + 1
            # A dwell that nothing has ended by the session's close counts as satisfied.
            verdicts = {True: "satisfied", False: "unsatisfied", None: "satisfied" if is_final else "open"}
            step.verdict = verdicts[window.satisfied(one)]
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
        for n in engine_order(ranks)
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
