"""The replies behind the dashboard: an app's overview, a query in full and over time, and how the ranker is doing."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Final
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import astuple

from models.apps import LINES, AppState, QueryLine
from models.failing import Failing, Outcomes
from models.goals.history import ServedGoal, service_level
from models.goals.learner import Query
from models.goals.query import QueryState
from models.goals.results import ResultStats
from models.impressions import ArmTotals
from models.ranking.experiment import ARMS, Experiment, Interval
from models.ranking.ranker import RankerState
from models.ranking.reasons import meaning
from models.ranking.semantic import feature_table
from models.ranking.settings import RankingSettings
from models.records import Basis, DriftAlert, DriftKind, Trouble
from streams.formats.sheets import escape_formula
from streams.formats.times import iso_ms
from streams.serving.funnel import records_read

_USUAL_RESULTS: Final = 20
_FILE_NAME_CHARS: Final = 50


class TrafficCount(Struct, gc=False):
    time: int
    """The start of a minute, an hour or a day, in UTC."""
    searches: int
    clicks: int


class Totals(Struct, gc=False):
    """Of all that an app has sent."""

    records: int
    searches: int
    clicks: int
    rejected: int
    orphan_clicks: int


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


class FailingReply(Struct, gc=False):
    queries: list[Failing]
    """Worst first."""


class Overview(Struct, gc=False):
    app: str
    frozen: bool
    trouble: Trouble | None
    """While there is one, drift alerts are silenced."""
    traffic: list[TrafficCount]
    """By minute. This and the two coarser lists hold only the latest entries that have any traffic."""
    top: list[TopQuery]
    """Those with the most clicked sessions first."""
    alerts: list[DriftAlert]
    badly_served: list[BadlyServed]
    sessions: list[str]
    """Some that have clicked lately."""
    traffic_by_hour: list[TrafficCount]
    traffic_by_day: list[TrafficCount]
    totals: Totals
    now: int
    """The server's time."""
    failing: list[Failing]


class ResultDetail(Struct, gc=False):
    id: str
    title: str
    clicks: float


class UsualResult(Struct, gc=False):
    id: str
    title: str
    snippet: str


class GoalDetail(ServedGoal, gc=False):
    keywords: list[str]
    hidden: bool
    merged: list[str]
    """The ids of the goals that an operator has merged into it."""
    results: list[ResultDetail]


class DayOfSearches(Struct, gc=False):
    time: int
    searches: float
    empty: float
    clicked: float
    satisfied: float


class QueryDetail(Struct, gc=False):
    app: str
    query: str
    sessions: int = 0
    goals: list[GoalDetail] = []
    basis: Basis = "clicks"
    results: list[UsualResult] = []
    """Those that it shows most, in about the order in which it shows them."""
    days: list[DayOfSearches] = []
    shown: list[ResultDetail] = []
    """The top of the first list of its latest day. This and `days` are kept from its fifth person on."""


def overview(app: str, parts: list[AppState], counts: Counter[str], now_ms: int) -> Overview:
    """From what each partition of queries keeps, and the app's tally."""
    clock_ms = max((part.seen_ms for part in parts), default=0)
    lines = [line for part in parts for line in part.summary.lines.values() if line.sessions]
    lines.sort(key=lambda line: (-line.sessions, line.query))
    outage = next((part.quality.outage() for part in parts if part.summary.minutes), None)
    bad = [one for line in lines for one in _badly_served(line, clock_ms)]
    return Overview(
        app,
        any(part.frozen for part in parts),
        outage.trouble if outage else None,
        _traffic([part.summary.minutes for part in parts]),
        [TopQuery(one.query, one.sessions, round(one.sessions_a_day(clock_ms)), one.goals) for one in lines[:LINES]],
        sorted((alert for part in parts for alert in part.summary.alerts), key=lambda alert: -alert.time)[:LINES],
        sorted(bad, key=lambda one: -one.sessions_a_day)[:LINES],
        [session for part in parts for session in part.summary.sessions],
        _traffic([part.summary.hours for part in parts]),
        _traffic([part.summary.days for part in parts]),
        _totals(counts),
        now_ms,
        failing_queries(parts),
    )


def failing_queries(parts: list[AppState]) -> list[Failing]:
    clock_ms = max((part.seen_ms for part in parts), default=0)
    of_app = reduce(Outcomes.plus, (part.outcomes.at(clock_ms, part.active) for part in parts), Outcomes())
    found = (one for part in parts for one in part.failing(of_app, clock_ms))
    return sorted(found, key=lambda one: (-one.lost, one.query))[:LINES]


def failing_as_csv(queries: list[Failing]) -> str:
    writer = csv.writer(sheet := io.StringIO())
    writer.writerow(["query", "kind", "searches", "lost", "goal", "label", "share"])
    for one in queries:
        goal = [one.goal.id, escape_formula(one.goal.label), one.goal.share] if one.goal else ["", "", ""]
        writer.writerow([escape_formula(one.query), one.kind, one.searches, one.lost, *goal])
    return sheet.getvalue()


def with_evidence(detail: QueryDetail, query: Query) -> QueryDetail:
    if evidence := query.evidence:
        known = query.state.results.by_id if query.state else {}
        detail.days = [DayOfSearches(day_ms, *astuple(one)[:4]) for day_ms, one in sorted(evidence.days.items())]
        for name, title in evidence.shown:
            detail.shown.append(ResultDetail(name, title, round(known[name].clicks, 1) if name in known else 0))
    return detail


def _traffic(parts: list[dict[int, tuple[int, int]]]) -> list[TrafficCount]:
    return [TrafficCount(time_ms, *counts) for part in parts for time_ms, counts in sorted(part.items())]


def _totals(counts: Counter[str]) -> Totals:
    records = records_read(counts)
    orphans = sum(count for name, count in counts.items() if name.startswith("orphan_clicks."))
    return Totals(records, counts["impressions"], counts["clicks"], counts["rejected"], orphans)


def usual_results(known: Mapping[str, ResultStats]) -> list[UsualResult]:
    """In the order of the attention that they have had, which stands for the engine's."""
    names = sorted(known, key=lambda name: -known[name].examinations)
    return [UsualResult(name, known[name].title, known[name].snippet) for name in names]


def query_detail(state: QueryState) -> QueryDetail:
    view = state.view
    recent = state.history.recent().with_merges(view.merged_into)
    known = state.results.by_id
    detail = QueryDetail(
        view.app, view.query, state.sessions, basis=view.basis, results=usual_results(known)[:_USUAL_RESULTS]
    )
    for goal in view.with_merges().goals:
        merged = [part.id for part in view.goals if part.id != goal.id == view.merged_into(part.id)]
        level = service_level(goal, recent, state.results)
        results = [ResultDetail(n, known[n].title, round(known[n].clicks, 1)) for n in goal.results if n in known]
        figures = level.share, level.satisfaction, level.first_rank, level.problems
        detail.goals.append(
            GoalDetail(goal.id, view.label_of(goal), *figures, goal.keywords, goal.id in view.hidden, merged, results)
        )
    return detail


def _badly_served(line: QueryLine, clock_ms: int) -> list[BadlyServed]:
    pace = line.sessions_a_day(clock_ms)
    return [BadlyServed(line.query, round(pace * goal.share), goal) for goal in line.goals if goal.problems]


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
        goals = []
        for name, (sessions, satisfied) in sorted(period.with_merges(view.merged_into).goals.items()):
            # An operator's label corrects the learned ones, so it holds for the goal's whole past.
            label = view.renamed.get(name) or state.history.former_label(name, period) or labels.get(name, "")
            share = round(sessions / period.sessions, 3)
            if name not in view.hidden:
                goals.append(GoalInPeriod(name, label, share, round(satisfied / sessions, 3)))
        reply.periods.append(PeriodReply(period.start_ms, period.end_ms, period.sessions, goals))
    return reply


def as_csv(reply: HistoryReply) -> str:
    writer = csv.writer(sheet := io.StringIO())
    writer.writerow(["start", "end", "sessions", "goal", "label", "share", "satisfaction", "query"])
    query = escape_formula(reply.query)
    for period in reply.periods:
        span = [iso_ms(period.start), iso_ms(period.end), period.sessions]
        for goal in period.goals:
            writer.writerow([*span, goal.id, escape_formula(goal.label), goal.share, goal.satisfaction, query])
    return sheet.getvalue()


def csv_disposition(kind: str, query: str) -> str:
    """The header that names a query's sheet. Only letters and digits of the query reach the file's name."""
    words = re.findall(r"\w+", query[:_FILE_NAME_CHARS])
    name = "-".join([kind, *words])
    plain = "-".join([kind, *filter(str.isascii, words)])
    return f"attachment; filename=\"{plain}.csv\"; filename*=UTF-8''{quote(name)}.csv"


_GAINS: Final = {
    "gain_over_holdout": ("reciprocal_rank", "pages"),
    "click_gain_over_holdout": ("clicked", "pages"),
    "satisfaction_gain_over_holdout": ("satisfied", "pages"),
    "conversion_gain_over_holdout": ("conversions", "people"),
    "value_gain_over_holdout": ("value", "people"),
}
"""Each figure's name, with the total that it measures and the one that it is divided by."""


def ranker_report(state: RankerState, mode: str, settings: RankingSettings) -> dict[str, object]:
    view = state.view
    experiment = state.experiment
    mean, error = view.guard.mean_and_error()
    expected = settings.holdout or experiment.share or 0
    weights = {name: feature.start for name, feature in feature_table(settings.encoder).items()} | view.weights
    return {
        "mode": mode,
        "serving": view.guard.trust,
        "examples": view.examples,
        "recent_gain": _judged(Interval(mean, mean - 1.96 * error, mean + 1.96 * error)),
        "arms": {name: _arm(totals) for name, totals in experiment.totals().items() if totals.pages},
        **{name: _judged(experiment.gain(*totals)) for name, totals in _GAINS.items()},
        "holdout": expected,
        "holdout_warning": " ".join(_holdout_warnings(experiment, expected)) or None,
        "weights": weights,
        "meanings": {name: meaning(name) for name in weights},
    }


def _holdout_warnings(experiment: Experiment, expected: float) -> Iterator[str]:
    if (share := experiment.odd_share(expected)) is not None:
        yield (
            f"The holdout has {share:.1%} of the people, and should have {expected:.1%}, so the comparison cannot be "
            "trusted. Check that every impression carries its `arm`, and that all servers have the same --holdout."
        )
    if experiment.in_both_arms:
        yield (
            f"People who have been in both arms: {experiment.in_both_arms:,}. They make a difference look smaller than "
            "it is. Give every request its `user`, from the session's start."
        )
    if experiment.unknown_arms:
        yield f"These arms are left out: {', '.join(experiment.unknown_arms)}. An `arm` is one of {', '.join(ARMS)}."


def verdict(low: float, high: float) -> str:
    return "a gain" if low > 0 else "harm" if high < 0 else "no evidence of a gain"


def _arm(totals: ArmTotals) -> dict[str, float]:
    return {
        "people": round(totals.people),
        "sessions": round(totals.sessions),
        "pages": round(totals.pages),
        "clicked": totals.clicked / totals.pages,
        "satisfied": totals.satisfied / totals.pages,
        "mrr": totals.reciprocal_rank / totals.pages,
        "conversions": round(totals.conversions),
        "value": totals.value,
    }


def _judged(interval: Interval | None) -> dict[str, object] | None:
    return interval._asdict() | {"verdict": verdict(interval.low, interval.high)} if interval else None
