"""An app at a glance, and one query in full."""

from msgspec import Struct

from models.apps import AppState
from models.board import LINES, QueryLine
from models.goals.history import ServedGoal, service_level
from models.goals.query import QueryState
from models.records import DriftAlert, Trouble


class Minute(Struct, gc=False):
    time: int
    searches: int
    clicks: int


class TopQuery(Struct, gc=False):
    query: str
    sessions: int
    sessions_a_day: int
    goals: list[ServedGoal]


class BadlyServed(Struct, gc=False):
    query: str
    sessions_a_day: int
    """Of this goal."""
    goal: ServedGoal


class BadlyServedReply(Struct, gc=False):
    app: str
    goals: list[BadlyServed]


class Overview(Struct, gc=False):
    app: str
    frozen: bool
    trouble: Trouble | None
    """While there is one, learning is paused."""
    traffic: list[Minute]
    top: list[TopQuery]
    alerts: list[DriftAlert]
    badly_served: list[BadlyServed]
    sessions: list[str]
    """Some that have clicked lately."""


class ResultDetail(Struct, gc=False):
    id: str
    title: str
    clicks: float


class GoalDetail(ServedGoal, gc=False):
    keywords: list[str]
    hidden: bool
    results: list[ResultDetail]


class QueryDetail(Struct, gc=False):
    app: str
    query: str
    sessions: int = 0
    goals: list[GoalDetail] = []


def overview(app: str, parts: list[AppState]) -> Overview:
    """From what each partition of queries keeps."""
    clock_ms = max((part.seen_ms for part in parts), default=0)
    lines = [line for part in parts for line in part.board.lines.values()]
    lines.sort(key=lambda line: (-line.sessions_a_day(clock_ms), line.query))
    outage = next((part.quality.outage() for part in parts if part.board.minutes), None)
    bad = [one for line in lines for one in _badly_served(line, clock_ms)]
    return Overview(
        app,
        any(part.frozen for part in parts),
        outage.trouble if outage else None,
        [Minute(time_ms, *counts) for part in parts for time_ms, counts in sorted(part.board.minutes.items())],
        [TopQuery(one.query, one.sessions, round(one.sessions_a_day(clock_ms)), one.goals) for one in lines[:LINES]],
        sorted((alert for part in parts for alert in part.board.alerts), key=lambda alert: -alert.time)[:LINES],
        sorted(bad, key=lambda one: -one.sessions_a_day)[:LINES],
        [session for part in parts for session in part.board.sessions],
    )


def query_detail(state: QueryState) -> QueryDetail:
    view, recent, known = state.view, state.history.recent(), state.results.by_id
    detail = QueryDetail(view.app, view.query, state.sessions)
    for goal in view.goals:
        level = service_level(goal, recent, state.results)
        results = [ResultDetail(n, known[n].title, round(known[n].clicks, 1)) for n in goal.results if n in known]
        figures = level.share, level.satisfaction, level.first_rank, level.problems
        detail.goals.append(
            GoalDetail(goal.id, view.label_of(goal), *figures, goal.keywords, goal.id in view.hidden, results)
        )
    return detail


def _badly_served(line: QueryLine, clock_ms: int) -> list[BadlyServed]:
    pace = line.sessions_a_day(clock_ms)
    return [BadlyServed(line.query, round(pace * goal.share), goal) for goal in line.goals if goal.problems]
