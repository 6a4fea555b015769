"""A query's history, as JSON and as a sheet."""

import csv
import io
from typing import Final

from msgspec import Struct

from models.goals.query import QueryState
from streams.formats.times import iso_ms

_FORMULA_STARTS: Final = ("=", "+", "-", "@", "\t", "\r")


class GoalInPeriod(Struct, gc=False):
    id: str
    label: str
    share: float
    satisfaction: float


class PeriodReply(Struct, gc=False):
    start: int
    end: int
    sessions: int
    goals: list[GoalInPeriod]


class HistoryReply(Struct, gc=False):
    app: str
    query: str
    periods: list[PeriodReply] = []


def history(state: QueryState) -> HistoryReply:
    labels, reply = {goal.id: goal.label for goal in state.view.goals}, HistoryReply(state.view.app, state.view.query)
    for period in state.history.periods:
        goals = [
            GoalInPeriod(
                name, labels.get(name, ""), round(sessions / period.sessions, 3), round(satisfied / sessions, 3)
            )
            for name, (sessions, satisfied) in sorted(period.goals.items())
        ]
        reply.periods.append(PeriodReply(period.start_ms, period.end_ms, period.sessions, goals))
    return reply


def as_csv(reply: HistoryReply) -> str:
    writer = csv.writer(sheet := io.StringIO())
    writer.writerow(["start", "end", "sessions", "goal", "label", "share", "satisfaction"])
    writer.writerows(
        [iso_ms(p.start), iso_ms(p.end), p.sessions, goal.id, _as_text(goal.label), goal.share, goal.satisfaction]
        for p in reply.periods
        for goal in p.goals
    )
    return sheet.getvalue()


def _as_text(cell: str) -> str:
    return "'" + cell if cell.startswith(_FORMULA_STARTS) else cell
