"""The one table of HTTP routes. The server dispatches from it, and the OpenAPI description is made from it."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple

import msgspec
from aiohttp import web
from msgspec import UNSET, Struct, UnsetType

from models.events import NO_TIME
from models.records import GoalUpdate, RerankSignal
from models.sessions.rules import SessionRules
from streams.api.access import Access, Key, RefusedError, Right
from streams.api.events import EventReceiver, EventsReply, FeedbackReply
from streams.api.metrics import Metrics, Snapshot
from streams.api.recorder import Recorder
from streams.control.operator import CommandReply, Operator
from streams.errors import BadRecordError, GoalstreamError
from streams.formats.native import EventIn, Name, OptionalName, Query, text_of
from streams.formats.times import time_ms
from streams.serving.funnel import Funnel
from streams.serving.group import GroupReply
from streams.serving.insights import Insights
from streams.serving.inspection import Inspection
from streams.serving.query_search import QueriesReply
from streams.serving.reports import (
    BadlyServedReply,
    FailingReply,
    HistoryReply,
    Overview,
    QueryDetail,
    as_csv,
    csv_disposition,
    failing_as_csv,
)
from streams.serving.requests import GroupRequest, RerankRequest
from streams.serving.rerank import RerankReply
from streams.serving.service import Service
from streams.state.commands import EVERY_APP, Subject
from streams.state.schema import Status, TaskId
from streams.state.status import summary
from streams.wall import wall_ms

Lags = Callable[[Mapping[TaskId, Status]], Awaitable[dict[TaskId, int]]]

Switch = Callable[[str, str], Awaitable[None]]
"""Sets the re-ranking mode of an app, or of `EVERY_APP`."""

_SEARCH_PARAMETERS: Final = ("search", "limit", "after")
_RANGE: Final = ("from", "to")
_SUBJECTS: Final[tuple[Subject, ...]] = ("user", "session", "query")
_Object = dict[str, Any]


@dataclass
class Api:
    """What the handlers work with."""

    service: Service
    insights: Insights
    operator: Operator
    events: EventReceiver
    recorder: Recorder
    rules: SessionRules
    min_query_sessions: int
    access: Access
    metrics: Metrics
    stall_after_ms: int
    lags: Lags | None
    """There are lags only in front of workers."""
    failure: Callable[[], str | None]
    """Says why events cannot be stored, if they cannot."""
    started_ms: int
    switch: Switch


class Call(NamedTuple):
    """A request whose key has been checked, and whose body has been decoded."""

    request: web.Request
    key: Key
    body: Any
    parameter: str

    @property
    def app(self) -> str:
        """The app that the request is about. The key must have it."""
        return self.key.app(self._named_app)

    @property
    def apps(self) -> tuple[str, ...]:
        """The apps that a command reaches: the one that is named, or else the key's. None means every app."""
        return (self.app,) if self._named_app else self.key.apps

    @property
    def _named_app(self) -> str:
        return text_of(self.body and self.body.app) or self.request.query.get("app", "")


class Route(NamedTuple):
    method: Literal["GET", "POST"]
    path: str
    right: Right | None
    """What its key must be allowed to do. None needs no key."""
    summary: str
    handle: Callable[[Api, Call], Awaitable[object]]
    """Gives a value to send as JSON, or a whole response."""
    reply: Any
    """The type of that value, or the media type of a response that is not JSON."""
    body: Any = None
    """The type of its body. A `send` route reads its own, because that can be large and has many forms."""
    parameter: str = ""
    """A parameter that it requires, in its path or its query string."""
    optional: tuple[str, ...] = ()
    """The parameters that its query string may have, beside `app`."""


class _CommandRequest(Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    app: OptionalName = None


class ForgetRequest(_CommandRequest, gc=False):
    user: Name | None = None
    session: Name | None = None
    query: Query | None = None


class FreezeRequest(_CommandRequest, gc=False):
    frozen: bool


class SwitchRequest(_CommandRequest, gc=False):
    mode: Literal["on", "shadow", "off", "default"]


class ResetRequest(_CommandRequest, gc=False):
    query: Query


class GoalRequest(_CommandRequest, gc=False):
    query: Query
    goal: str
    label: str | None = None
    hidden: bool | None = None


class MergeRequest(_CommandRequest, gc=False):
    query: Query
    goal: str
    into: str | None
    """Null separates the goals that were merged into `goal`."""


class TrackerAdvice(Struct, gc=False):
    """The browser tracker corrects its times by this clock, and works out from the rest what is still open here."""

    time: int
    session_timeout_s: float
    satisfied_dwell_s: float


class OwnEventsReply(EventsReply, gc=False):
    tracker: TrackerAdvice | UnsetType = UNSET
    """Given if the request has the parameter `tracker`."""


class ErrorReply(Struct, gc=False):
    error: str


def as_json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


async def _events(api: Api, call: Call) -> EventsReply:
    client = api.access.client(call.request) if call.key.role == "browser" else None
    return await api.events.receive(call.request, call.key, client)


async def _own_events(api: Api, call: Call) -> OwnEventsReply:
    arrived_ms = wall_ms()
    taken = await _events(api, call)
    reply = OwnEventsReply(taken.accepted, taken.rejected)
    if "tracker" in call.request.query:
        rules = api.rules
        reply.tracker = TrackerAdvice(arrived_ms, rules.session_timeout_ms / 1000, rules.satisfied_dwell_ms / 1000)
    return reply


async def _feedback(api: Api, call: Call) -> FeedbackReply:
    started_ms = wall_ms()
    reply = await _events(api, call)
    return FeedbackReply(reply.accepted, reply.rejected, wall_ms() - started_ms)


async def _rerank(api: Api, call: Call) -> RerankReply:
    call.body.app = call.app
    if call.body.record:
        api.access.require(call.request, "send")
    reply = await api.service.rerank(call.body)
    if call.body.record:
        connection = call.request.transport
        api.recorder.record(call.body, reply, is_caller_waiting=bool(connection and not connection.is_closing()))
    if reply.degraded:
        api.metrics.degraded.labels(call.request.path).inc()
    return reply


async def _group(api: Api, call: Call) -> GroupReply:
    call.body.app = call.app
    reply = await api.service.group(call.body)
    if reply.degraded:
        api.metrics.degraded.labels(call.request.path).inc()
    return reply


async def _history_sheet(api: Api, call: Call) -> web.Response:
    history = await api.insights.history(call.app, call.parameter)
    from_ms, to_ms = (time_ms(call.request.query[end], end) if call.request.query.get(end) else 0 for end in _RANGE)
    history.periods = [one for one in history.periods if from_ms <= one.end and one.start <= (to_ms or one.start)]
    return _sheet(as_csv(history), csv_disposition("history", history.query))


async def _failing_sheet(api: Api, call: Call) -> web.Response:
    failing = await api.insights.failing(call.app)
    return _sheet(failing_as_csv(failing.queries), csv_disposition("failing", "searches"))


def _sheet(text: str, disposition: str) -> web.Response:
    # Spreadsheets need the byte-order mark to read UTF-8.
    body = text.encode("utf-8-sig")
    return web.Response(
        body=body, content_type="text/csv", charset="utf-8", headers={"Content-Disposition": disposition}
    )


async def _queries(api: Api, call: Call) -> QueriesReply:
    return await api.insights.queries(call.app, *(call.request.query.get(name, "") for name in _SEARCH_PARAMETERS))


async def _badly_served(api: Api, call: Call) -> BadlyServedReply:
    overview = await api.insights.overview(call.app)
    return BadlyServedReply(overview.app, overview.badly_served)


async def _apps(api: Api, call: Call) -> _Object:
    return {"apps": sorted(call.key.apps or (await api.insights.health()).apps)}


async def _context(api: Api, call: Call) -> _Object:
    key = {"role": call.key.role, "is_held": bool(call.key.apps)}
    return await _apps(api, call) | key | {"min_query_sessions": api.min_query_sessions}


async def _forget(api: Api, call: Call) -> web.Response:
    named = [subject for subject in _SUBJECTS if getattr(call.body, subject) is not None]
    if len(named) != 1:
        raise BadRecordError("give one of `user`, `session` and `query`")
    return _command_reply(await api.operator.forget(call.apps, named[0], str(getattr(call.body, named[0]))))


async def _freeze(api: Api, call: Call) -> web.Response:
    return _command_reply(await api.operator.freeze(call.apps, call.body.frozen))


async def _switch(api: Api, call: Call) -> web.Response:
    for app in call.apps or [EVERY_APP]:
        await api.switch(app, call.body.mode)
    return _command_reply(await api.operator.naming(call.apps, CommandReply(applied=True)))


async def _reset(api: Api, call: Call) -> web.Response:
    return _command_reply(await api.operator.reset(call.app, str(call.body.query)))


async def _edit_goal(api: Api, call: Call) -> web.Response:
    body = call.body
    return _command_reply(await api.operator.edit_goal(call.app, str(body.query), body.goal, body.label, body.hidden))


async def _merge_goals(api: Api, call: Call) -> web.Response:
    body = call.body
    return _command_reply(await api.operator.merge_goals(call.app, str(body.query), body.goal, body.into))


def _command_reply(reply: CommandReply) -> web.Response:
    return as_json(reply, 200 if reply.applied else 202)


async def _alive(api: Api, call: Call) -> _Object:
    return {"status": "ok"}


async def _health(api: Api, call: Call) -> web.Response:
    reply: _Object
    try:
        health = await api.insights.health()
        stalled = api.lags and (health.progress_ms or api.started_ms) < wall_ms() - api.stall_after_ms
        clock = None if health.clock_ms == NO_TIME else health.clock_ms
        reply = {"status": "stalled" if stalled else "ok", "clock": clock, "counts": summary(health.counts)}
        if failure := api.failure():
            reply |= {"status": "failing", "error": failure}
    except GoalstreamError as error:
        reply = {"status": "failing", "error": str(error)}
    shown = reply if call.key.sees_everything() else {"status": reply["status"]}
    return as_json(shown, 200 if reply["status"] == "ok" else 503)


async def _scrape(api: Api, call: Call) -> web.Response:
    if not call.key.sees_everything():
        raise RefusedError("the metrics cover every app, and this key does not")
    snapshot = Snapshot(wall_ms(), has_kafka=api.lags is not None, takes_events=not api.failure())
    with suppress(GoalstreamError):
        snapshot.health = await api.insights.health()
        if api.lags:
            snapshot.lags = await api.lags(snapshot.health.tasks)
    return web.Response(body=api.metrics.text(snapshot), content_type="text/plain", charset="utf-8")


# fmt: off
ROUTES: Final = (
    Route("POST", "/v1/events", "send", "Send events", _own_events, OwnEventsReply, EventIn | list[EventIn]),
    Route("POST", "/ubi_queries", "send", "Send UBI query records", _events, EventsReply, list[_Object]),
    Route("POST", "/ubi_events", "send", "Send UBI events", _events, EventsReply, list[_Object]),
    Route("POST", "/key/{key}/ubi_queries", "send", "Send UBI query records, from a client that takes only a URL",
          _events, EventsReply, list[_Object], parameter="key"),
    Route("POST", "/key/{key}/ubi_events", "send", "Send UBI events, from a client that takes only a URL",
          _events, EventsReply, list[_Object], parameter="key"),
    Route("POST", "/feedback", "send", "Send Metarank events", _feedback, FeedbackReply, _Object | list[_Object]),
    Route("POST", "/v1/rerank", "read", "Reorder a list for a session", _rerank, RerankReply, RerankRequest),
    Route("POST", "/v1/group", "read", "Group a list", _group, GroupReply, GroupRequest),
    Route("GET", "/v1/goals", "read", "A query's goals",
          lambda api, call: api.service.goals(call.app, call.parameter), GoalUpdate, parameter="query"),
    Route("GET", "/v1/sessions/{id:.+}", "read", "A session's counters and boosts",
          lambda api, call: api.service.session(call.app, call.parameter), RerankSignal, parameter="id"),
    Route("GET", "/v1/ranker", "read", "How re-ranking is doing",
          lambda api, call: api.service.ranker(call.app), _Object),
    Route("GET", "/v1/history", "read", "A query's shares and satisfaction over time",
          lambda api, call: api.insights.history(call.app, call.parameter), HistoryReply, parameter="query"),
    Route("GET", "/v1/history.csv", "read", "A query's history, as a sheet",
          _history_sheet, "text/csv", parameter="query", optional=_RANGE),
    Route("GET", "/v1/failing", "read", "Where search loses people, worst first",
          lambda api, call: api.insights.failing(call.app), FailingReply),
    Route("GET", "/v1/failing.csv", "read", "Failing searches, as a sheet", _failing_sheet, "text/csv"),
    Route("GET", "/v1/badly-served", "read", "Large goals that are unsatisfied, or shown far down",
          _badly_served, BadlyServedReply),
    Route("GET", "/v1/apps", "read", "The apps that this key may read", _apps, _Object),
    Route("GET", "/v1/context", "read", "What the dashboard needs to know of this key and server", _context, _Object),
    Route("GET", "/v1/overview", "read", "An app's traffic, top queries and alerts",
          lambda api, call: api.insights.overview(call.app), Overview),
    Route("GET", "/v1/funnel", "read", "How many of an app's records have taught, and why the rest have not",
          lambda api, call: api.insights.funnel(call.app, api.min_query_sessions), Funnel),
    Route("GET", "/v1/queries", "read", "Queries by part of their text, busiest first",
          _queries, QueriesReply, optional=_SEARCH_PARAMETERS),
    Route("GET", "/v1/query", "read", "A query's goals in full",
          lambda api, call: api.insights.query(call.app, call.parameter), QueryDetail, parameter="query"),
    Route("GET", "/v1/inspect", "read", "A session's timeline, and why its results move",
          lambda api, call: api.insights.inspect(call.app, call.parameter), Inspection, parameter="session"),
    Route("POST", "/v1/admin/forget", "admin", "Erase a user, session or query", _forget, CommandReply, ForgetRequest),
    Route("POST", "/v1/admin/freeze", "admin", "Stop or resume learning", _freeze, CommandReply, FreezeRequest),
    Route("POST", "/v1/admin/ranker", "admin", "Switch re-ranking", _switch, CommandReply, SwitchRequest),
    Route("POST", "/v1/admin/reset", "admin", "Learn a query afresh", _reset, CommandReply, ResetRequest),
    Route("POST", "/v1/admin/goal", "admin", "Rename or hide a goal", _edit_goal, CommandReply, GoalRequest),
    Route("POST", "/v1/admin/merge", "admin", "Merge a goal into another", _merge_goals, CommandReply, MergeRequest),
    Route("GET", "/livez", None, "Whether searches are answered, however the pipeline is doing", _alive, _Object),
    Route("GET", "/healthz", None, "Health, the clock and counts", _health, _Object),
    Route("GET", "/metrics", "read", "Prometheus metrics", _scrape, "text/plain"),
)
# fmt: on
