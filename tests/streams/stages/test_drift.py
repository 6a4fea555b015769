"""Drift alerts and history, from events to records."""

import csv
import json
from random import Random

import jsonschema
import msgspec
import pytest

from models.drift.monitor import ImpressionRate
from models.goals.history import MAX_PERIODS, History
from models.goals.settings import METHODS, GoalSettings
from models.keys import name_key
from streams.api.openapi import json_schema
from streams.serving.reports import GoalInPeriod, HistoryReply, PeriodReply, as_csv, csv_disposition
from streams.settings import PipelineSettings
from streams.state.commands import MergeGoals
from tests.events import DAY, HOUR, at, click, end, show
from tests.running import Embedded
from tests.streams.stages.test_goals import CARS, CATS, EVERYTHING, GUITARS

MIXED = [CARS[0], CATS[0], GUITARS[0], CARS[1], CATS[1], GUITARS[1], CARS[2], CATS[2]]


def traffic(count, mix_at, shown_at=lambda _: MIXED, spacing_s=600):
    """Users of cars, cats and guitars in the given mix, who look less the further down a result is."""
    random, events = Random(1), []
    for n in range(count):
        (wish,), shown = random.choices([CARS, CATS, GUITARS], mix_at(n)), shown_at(n)
        events.append(show(n * spacing_s, results=shown, query="jaguar", session=f"s{n}"))
        for rank, result in enumerate(shown, 1):
            if random.random() < rank**-0.4 * (0.8 if result in wish else 0.02):
                events.append(click(n * spacing_s + rank, result["id"], session=f"s{n}", dwell_s=60 * (wish is CARS)))
    return events


def step(before, after):
    return lambda n: before if n < 500 else after


def alerts(live, events):
    return live.send(*events).finish().outputs["drift-alerts"]


def share_of(word, shares):
    return sum(goal["share"] for goal in shares if word in goal["label"].lower())


@pytest.mark.parametrize(
    ("kind", "before", "after", "word"),
    [
        ("shift", [0.75, 0.25, 0], [0.25, 0.75, 0], "car"),
        ("new_goal", [0.6, 0.4, 0], [0.3, 0.2, 0.5], "guitar"),
        ("new_goal", [1, 0, 0], [0.5, 0, 0.5], "guitar"),
        ("goal_gone", [0.3, 0.3, 0.4], [0.5, 0.5, 0], "guitar"),
    ],
)
@pytest.mark.slow
def test_one_change_gives_one_alert_with_the_shares_before_and_after(live, kind, before, after, word):
    (alert,) = alerts(live, traffic(1200, step(before, after)))
    goal = 0 if word == "car" else 2
    assert (alert["kind"], alert["query"]) == (kind, "jaguar")
    assert 500 < (alert["time"] - show(0)["time"]) / 600_000 < 700
    assert share_of(word, alert["before"]) == pytest.approx(before[goal], abs=0.1)
    assert share_of(word, alert["after"]) == pytest.approx(after[goal], abs=0.2)
    jsonschema.validate(json.loads(json.dumps(alert)), json_schema("drift-alerts"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_every_method_has_alerts(method):
    with Embedded(PipelineSettings(goals=GoalSettings(goal_method=method))) as live:
        found = alerts(live, traffic(800, step([0.8, 0.2, 0], [0.2, 0.8, 0])))
    assert [alert["time"] > show(500 * 600)["time"] for alert in found] == [True]


@pytest.mark.slow
def test_slow_drift_gives_one_alert(live):
    def mix(n):
        cars = 0.8 - 0.6 * min(max(n - 500, 0) / 3000, 1)
        return [cars, 1 - cars, 0]

    (alert,) = alerts(live, traffic(4000, mix))
    assert share_of("car", alert["before"]) > share_of("car", alert["after"]) + 0.15


@pytest.mark.parametrize(
    "later",
    [MIXED, EVERYTHING[::-1], [*CATS, *GUITARS], [*CARS[:1], *CATS]],
    ids=["same", "reordered", "no cars", "fewer"],
)
@pytest.mark.slow
def test_what_the_engine_shows_is_not_drift(live, later):
    assert alerts(live, traffic(1000, lambda _: [0.6, 0.4, 0], step(MIXED, later))) == []
    assert live.goals("jaguar")["goals"]


def test_results_shown_for_the_first_time_are_not_a_new_goal(live):
    assert alerts(live, traffic(1000, lambda _: [0.4, 0.3, 0.3], step([*CARS, *CATS], MIXED))) == []
    assert len(live.goals("jaguar")["goals"]) == 3


def test_a_daily_rhythm_is_quiet_once_it_has_been_seen(live):
    found = alerts(live, traffic(2880, lambda n: [0.25, 0.75, 0] if n // 360 % 2 else [0.75, 0.25, 0], spacing_s=120))
    assert [alert["time"] < show(DAY + 6 * HOUR)["time"] for alert in found] == [True, True]


def test_a_busy_querys_alert_does_not_wait_for_minutes_of_impressions(live):
    events = traffic(800, step([0.8, 0.2, 0], [0.2, 0.8, 0]), spacing_s=1)
    events += [end(n + 10, session=f"s{n}") for n in range(800)]
    (alert,) = alerts(live, sorted(events, key=lambda event: event["time"]))
    assert at(500) < alert["time"] < at(590)


def test_a_budget_of_nothing_sends_no_alert():
    with Embedded(PipelineSettings(goals=GoalSettings(false_alerts_a_day=0))) as live:
        assert alerts(live, traffic(800, step([0.8, 0.2, 0], [0.2, 0.8, 0]))) == []


def test_restarts_change_no_alert(live, tmp_path):
    events, found = traffic(800, step([0.8, 0.2, 0], [0.2, 0.8, 0])), []
    for first in range(0, len(events), 150):
        with Embedded(folder=tmp_path) as restarted:
            found += restarted.send(*events[first : first + 150]).outputs["drift-alerts"]
    assert found == alerts(live, events) != []


@pytest.mark.parametrize("hours", [1, 100])
def test_pace_is_known_from_the_first_hour(hours):
    pace = ImpressionRate()
    for minute in range(60 * hours):
        pace.add(minute * 60_000)
    assert pace.per_day() == pytest.approx(1440, rel=0.03)


def test_history_has_each_periods_shares_and_satisfaction(live):
    live.send(*traffic(1000, step([1, 0, 0], [0, 1, 0]))).finish()
    periods = live.history("Jaguar")["periods"]
    early, late = (max(period["goals"], key=lambda goal: goal["share"]) for period in (periods[3], periods[-2]))
    assert (early["satisfaction"] > 0.9, late["satisfaction"] < 0.1) == (True, True)
    assert (early["share"] > 0.8, late["share"] > 0.8, "cat" in late["label"].lower()) == (True, True, True)
    assert live.history("unknown")["periods"] == []


def test_history_is_bounded_loses_no_session_and_is_finest_lately():
    history = History()
    for second in range(50_000):
        history.add(second * 1000, "g", second % 2 == 0)
    periods = history.periods
    assert (len(periods), sum(period.sessions for period in periods)) == (MAX_PERIODS, 50_000)
    assert sum(period.goals["g"][1] for period in periods) == 25_000
    assert periods[-2].sessions == 60 < periods[0].sessions


def test_the_past_keeps_the_label_that_a_goal_had_then(live):
    def as_boats(event):
        boats = [one | {"title": one["title"].replace("cars", "boats")} for one in event.get("results", ())]
        return event | {"results": boats} if boats and event["time"] >= show(300 * 600)["time"] else event

    live.send(*map(as_boats, traffic(600, lambda _: [0.7, 0.3, 0]))).finish()
    periods = live.history("jaguar")["periods"]
    early, late = (max(period["goals"], key=lambda goal: goal["share"]) for period in (periods[4], periods[-2]))
    assert (early["id"], "car" in early["label"].lower(), "boat" in late["label"].lower()) == (late["id"], True, True)


def test_merged_goals_are_one_everywhere_and_can_be_separated(live):
    def give(goal, into):
        command = MergeGoals(name_key("default", "jaguar"), goal, into, app="default")
        live.pipeline.store.add_command(msgspec.json.encode(command))
        return live.send().goals("jaguar")["goals"]

    events = traffic(900, step([0.6, 0.1, 0.3], [0.1, 0.6, 0.3]))
    live.send(*(event for event in events if event["time"] < show(450 * 600)["time"]))
    cars, guitars, cats = live.goals("jaguar")["goals"]
    merged, _ = give(cats["id"], cars["id"])
    assert (merged["id"], merged["results"]) == (cars["id"], cars["results"] + cats["results"])
    assert merged["share"] == pytest.approx(cars["share"] + cats["share"], abs=0.001)
    assert live.outputs["goal-updates"][-1]["goals"][0] == merged
    assert alerts(live, [event for event in events if event["time"] >= show(450 * 600)["time"]]) == []
    in_history = {goal["id"] for period in live.history("jaguar")["periods"][5:] for goal in period["goals"]}
    assert in_history == {cars["id"], guitars["id"]}
    assert len(live.group(query="jaguar", results=MIXED)["groups"]) == 2
    assert len(give(cars["id"], None)) == 3


def test_a_label_or_a_query_is_never_a_formula():
    reply = HistoryReply("app", "@q", [PeriodReply(0, 1, 2, [GoalInPeriod("g", '=1+1,"x"', 0.5, 1.0)])])
    (row,) = csv.DictReader(as_csv(reply).splitlines())
    assert (row["label"], row["query"]) == ('\'=1+1,"x"', "'@q")


def test_a_sheets_name_takes_only_letters_and_digits_from_its_query():
    names = "filename=\"history-a-b-exe.csv\"; filename*=UTF-8''history-a-b-%C3%A9-exe.csv"
    assert csv_disposition("history", '../a";\r\nb é\u202e.exe') == f"attachment; {names}"


@pytest.mark.parametrize(
    "who", [lambda n: {"user": "keen"}, lambda n: {"session": f"pair{n // 2}"}], ids=["user", "pairs"]
)
def test_a_run_of_one_persons_searches_is_not_drift(live, who):
    events, start_s = traffic(700, lambda _: [0.6, 0.35, 0.05]), 600 * 600 + 30
    for n in range(8):
        shown = show(start_s + 20 * n, f"k{n}", MIXED, "jaguar", f"k{n}")
        events += [
            e | who(n)
            for e in (
                shown,
                *(click(start_s + 20 * n + k, g["id"], f"k{n}", f"k{n}") for k, g in enumerate(GUITARS, 1)),
            )
        ]
    assert alerts(live, sorted(events, key=lambda event: event["time"])) == []
