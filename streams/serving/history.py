"""A query's history, as JSON and as a sheet."""

import csv
import io

from msgspec import Struct

from models.goals.query import QueryState
from models.records import DriftKind
from streams.formats.sheets import escape_formula
from streams.formats.times import iso_ms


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


class AlertMark(Struct, gc=False):
    time: int
    kind: DriftKind


class HistoryReply(Struct, gc=False):
    app: str
    query: str
    periods: list[PeriodReply] = []
    alerts: list[AlertMark] = []


def history(state: QueryState) -> HistoryReply:
    view = state.view
    labels = {goal.id: view.label_of(goal) for goal in view.goals}
    reply = HistoryReply(view.app, view.query, alerts=[AlertMark(*alert) for alert in state.history.alerts])
    for period in state.history.periods:
        goals = [
            GoalInPeriod(
                name, labels.get(name, ""), round(sessions / period.sessions, 3), round(satisfied / sessions, 3)
            )
            for name, (sessions, satisfied) in sorted(period.goals.items())
            if name not in view.hidden
        ]
        reply.periods.append(PeriodReply(period.start_ms, period.end_ms, period.sessions, goals))
    return reply


def as_csv(reply: HistoryReply) -> str:
    writer = csv.writer(sheet := io.StringIO())
    writer.writerow(["start", "end", "sessions", "goal", "label", "share", "satisfaction"])
    writer.writerows(
        [iso_ms(p.start), iso_ms(p.end), p.sessions, goal.id, escape_formula(goal.label), goal.share, goal.satisfaction]
        for p in reply.periods
        for goal in p.goals
    )
    return sheet.getvalue()
