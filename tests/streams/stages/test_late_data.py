"""Lateness delays a result, and never loses one."""

import json
from random import Random

import pytest

from models.sessions import table
from tests.events import DAY, HOUR, MIN, at, click, clock_to, show, write_log
from tests.partitioned import as_a_backlog
from tests.rewrites import FORMATS, native_log
from tests.running import Embedded, goalstream
from tests.streams.stages.test_drift import traffic as one_query
from tests.streams.stages.test_goals import CARS, CATS, EVERYTHING
from tests.traffic import untidy_traffic

LOSSES = ("rejected", "orphan_clicks", "paused_pages", "drift_alerts")


def traffic(tag, from_s, until_s, every_s=5, **more):
    """Each session searches twice, and clicks on the first list after it has seen the second."""
    random, events = Random(tag), []
    for number, time_s in enumerate(range(from_s, until_s, every_s)):
        common = {"session": f"{tag}{number}", **more}
        events += [show(time_s + n, f"i{n}", EVERYTHING, "jaguar", **common) for n in (0, 20)]
        if number % 4:
            wanted = random.sample(random.choice([CARS, CATS]), 2)
            events += [click(time_s + 10 + 30 * n, one["id"], "i0", **common) for n, one in enumerate(wanted)]
    return by_arrival(events)


def by_arrival(events, delay_s=lambda event: 0):
    return sorted(events, key=lambda event: event["time"] + 1000 * delay_s(event))


def results(live):
    """What is published once the clock alone has closed everything."""
    live.send(*clock_to((live.clock_ms - at(0)) // 1000 + 10 * MIN))
    for _ in range(5):
        live.send(*clock_to((live.clock_ms - at(0)) // 1000 + HOUR))
    return live.outputs.feedback(), live.outputs.counters(), {name: live.counts[name] for name in LOSSES}


def on_time(events):
    with Embedded() as live:
        return results(live.send(*by_arrival(events)))


def in_posts(live, events, size=200):
    for first in range(0, len(events), size):
        live.send(*events[first : first + size])
    return live


@pytest.mark.parametrize("kind", ["click", "impression"])
@pytest.mark.parametrize("minutes", [4, 10, 45, 150])
def test_a_feed_that_stalls_and_then_catches_up_loses_nothing(live, kind, minutes):
    events, resumed_s = traffic("s", 0, (minutes + 70) * MIN, 10), (50 + minutes) * MIN

    def delay_s(event):
        is_held = event["type"] == kind and at(50 * MIN) <= event["time"] < at(resumed_s)
        return (at(resumed_s) - event["time"]) / 1000 * is_held

    assert results(in_posts(live, by_arrival(events, delay_s))) == on_time(events)
    if kind == "click" and minutes > 4:
        assert [alert["trouble"] for alert in live.outputs["drift-alerts"]] == ["clicks_vanished"]


def test_a_feed_that_resumes_live_and_sends_its_backlog_afterwards_loses_nothing(live):
    events = traffic("s", 0, 120 * MIN, 10)

    def delay_s(event):
        is_held = event["type"] == "click" and at(30 * MIN) <= event["time"] < at(75 * MIN)
        return (at(100 * MIN) - event["time"]) / 1000 * is_held

    assert results(in_posts(live, by_arrival(events, delay_s))) == on_time(events)


def test_clicks_that_never_come_are_waited_for_within_the_bound_and_only_their_impressions_go_unlearned(live):
    events = [e for e in traffic("s", 0, 6 * HOUR, 10) if e["type"] != "click" or e["time"] < at(HOUR)]
    in_posts(live, events)
    sessions = live.pipeline.sessions.stage
    assert [bool(sessions.session("default", f"s{time_s // 10}")) for time_s in (HOUR + 10 * MIN, 3 * HOUR)] == [
        False,
        True,
    ]
    assert live.counts["paused_pages"] > 2 * 80 * MIN / 10
    assert live.goals("jaguar")["sessions"] > 0.95 * 270


def test_a_quiet_site_closes_its_sessions_on_time(live):
    events = traffic("s", 0, 20 * MIN)
    live.wall_ms = events[-1]["time"]
    live.send(*events).wait(33 * MIN)
    assert live.counts["sessions"] == 240


def test_a_producer_that_uploads_every_hour_loses_nothing_once_its_schedule_has_shown(live):
    events = traffic("s", 0, 6 * HOUR, 7)
    for hour in range(1, 8):
        live.wall_ms = at((hour - 1) * HOUR)
        for _ in range(12):
            live.wait(5 * MIN)
        live.send(*(event for event in events if at((hour - 1) * HOUR) <= event["time"] < at(hour * HOUR)))
    live.wall_ms = at(30 * DAY)
    (feedback, _, losses), expected = results(live), on_time(events)[0]
    cut_short = {record["session"] for name, record in expected.items() if feedback.get(name) != record}
    straddling = {f"s{n}" for hour in (1, 2) for n in range((hour * HOUR - 40) // 7, hour * HOUR // 7 + 1)}
    assert (cut_short <= straddling, losses["rejected"], losses["paused_pages"]) == (True, 0, 0)


def test_after_a_downtime_live_searches_do_not_close_what_a_producers_buffer_goes_on_with(tmp_path):
    events = traffic("s", 0, 3 * HOUR, 10)
    before = [event for event in events if event["time"] < at(HOUR + 5)]
    with Embedded(folder=tmp_path) as live:
        live.wall_ms = at(HOUR + 5)
        outputs = live.send(*before).outputs
    with Embedded(folder=tmp_path) as live:
        live.outputs, live.wall_ms = outputs, at(3 * HOUR + MIN)
        live.send(*clock_to(3 * HOUR + MIN)).send(*events[len(before) :])
        live.wall_ms = at(30 * DAY)
        assert results(live) == on_time(events)


def test_a_slow_producer_stops_no_learning_and_delays_no_other_session(live):
    events = traffic("s", 0, 100 * MIN)
    in_posts(live, by_arrival(events, lambda e: 10 * MIN * (int(e["session"][1:]) > 300 and e["session"][-1] in "159")))
    closed = {record["session"]: record["time"] for record in live.outputs["feedback-sessions"]}
    assert closed["s502"] - at(502 * 5) < 6 * MIN * 1000 < closed["s501"] - at(501 * 5)
    assert (results(live), live.counts["quality_alerts"], live.goals("jaguar")["sessions"]) == (on_time(events), 0, 900)


@pytest.mark.parametrize("period_s", [10 * MIN, 25 * MIN, 50 * MIN])
def test_a_backlog_from_servers_that_ship_in_batches(period_s):
    """Each server's sessions are whole in its batches, and the servers take turns."""
    events = traffic("s", 0, 5 * HOUR, 15)

    def delay_s(event):
        number = int(event["session"][1:])
        shipped_s = number * 15 + 60 + (number % 5 * period_s // 5 - number * 15) % period_s
        return shipped_s - (event["time"] - at(0)) / 1000

    outputs, counts = as_a_backlog(by_arrival(events, delay_s), Random(period_s), most=100)
    assert (outputs.feedback(), outputs.counters(), {name: counts[name] for name in LOSSES}) == on_time(events)


@pytest.mark.parametrize("seed", range(6))
def test_any_delay_of_whole_sessions_gives_the_same_feedback_sessions_and_counters(live, seed):
    random = Random(seed)
    events = untidy_traffic(200, seed)
    longest_s = random.choice([20 * MIN, 5 * HOUR, 6 * DAY])
    delays_s = {
        name: random.choice([0, random.uniform(2 * MIN, longest_s)]) for name in sorted({e["session"] for e in events})
    }
    punctual = [
        show(n * longest_s / 50, session=f"other{n}", app=app) for n in range(60) for app in ("default", "shop")
    ]
    delayed = by_arrival(events + punctual, lambda event: delays_s.get(event["session"], 0))
    assert results(in_posts(live, delayed, 50))[:2] == on_time(events + punctual)[:2]


@pytest.mark.parametrize("seed", range(6))
def test_any_delay_of_a_whole_topic_gives_the_same_feedback_sessions_and_counters(live, seed):
    random = Random(seed)
    events, delay_s = untidy_traffic(400, seed), random.uniform(2 * MIN, 150 * MIN)
    events = [event | {"app": "default"} for event in events]
    delayed = by_arrival(events, lambda event: delay_s * ((event["type"] == "impression") == seed % 2))
    assert results(in_posts(live, delayed, 50))[:2] == on_time(events)[:2]


def test_an_event_sent_again_counts_once_however_late_and_through_restarts(tmp_path):
    events = traffic("s", 0, 10 * MIN)
    for day in (0, 1, 6.9):
        with Embedded(folder=tmp_path) as live:
            live.send(*traffic(f"day{day}-", int(day * DAY), int(day * DAY) + MIN), *events).finish()
    with Embedded(folder=tmp_path) as live:
        assert (live.counts["duplicates"], live.counts["sessions"], live.counts["rejected"]) == (
            2 * len(events),
            156,
            0,
        )


def test_a_minute_with_thousands_of_events_is_remembered_in_8_bytes_each(live):
    events = [show(n / 100, session=f"s{n}") for n in range(3500)]
    in_posts(live, events, 333).finish().send(*clock_to(DAY), *events)
    stored = [raw for _, raw in live.pipeline.store.scan("sessions/0", "d:")]
    assert (live.counts["duplicates"], sum(map(len, stored))) == (3500, 8 * 3502)


def test_a_ubi_log_sent_again_days_later_counts_once(tmp_path):
    files = FORMATS["ubi"](tmp_path, native_log(100))
    later = write_log(tmp_path / "later", traffic("s", 3 * DAY, 3 * DAY + MIN))
    runs = [
        json.loads(goalstream("replay", *log, "--data", tmp_path / "s", "--json").stdout)
        for log in (files, [later], files)
    ]
    assert runs[0]["feedback_sessions"] > 50
    assert [runs[2][name] for name in ("feedback_sessions", "impressions", "orphan_clicks", "rejected")] == [0] * 4


def test_a_long_old_file_makes_progress_by_its_own_times(live, monkeypatch):
    monkeypatch.setattr(table, "LATE_SESSIONS", 50)
    events, most = traffic("s", 0, 10 * HOUR, 30), 0
    live.send(*clock_to(2 * DAY))
    for first in range(0, len(events), 100):
        most = max(most, len(live.send(*events[first : first + 100]).pipeline.sessions.stage._sessions))
    assert most < 150
    assert results(live) == on_time(events)


def test_held_sessions_are_bounded_in_number(live, monkeypatch):
    monkeypatch.setattr(table, "MOST_HELD_SESSIONS", 100)
    in_posts(live, [event for event in traffic("s", 0, 2 * HOUR) if event["type"] != "click"])
    assert sum(session.is_open() for session in live.pipeline.sessions.stage._sessions.values()) < 100 + 360


def test_late_impressions_are_learned_from_but_raise_no_drift_alert(live):
    live.send(*one_query(1000, lambda _: [0.8, 0.2, 0], spacing_s=60)).finish()
    late = one_query(1000, lambda _: [0.1, 0.9, 0], spacing_s=30)
    before = live.goals("jaguar")
    live.send(*(event | {"session": f"late-{event['session']}"} for event in late)).finish()
    after = live.goals("jaguar")
    assert (live.outputs["drift-alerts"], after["sessions"] > 1.9 * before["sessions"]) == ([], True)
    assert {goal["id"]: goal["share"] for goal in after["goals"]}[before["goals"][0]["id"]] < 0.6


def test_a_much_older_log_counts_with_the_weight_of_its_own_time(tmp_path):
    def replayed(name, day, wish):
        events = [
            e | {"time": e["time"] + day * DAY * 1000, "session": name + e["session"]}
            for e in one_query(400, lambda _: wish, spacing_s=10)
        ]
        goalstream("replay", write_log(tmp_path / name, events), "--data", tmp_path / "state")
        with Embedded(folder=tmp_path / "state") as live:
            return live.goals("jaguar")

    new, both = replayed("new", 70, [0.8, 0.2, 0]), replayed("old", 0, [0, 1, 0])
    assert both["sessions"] > 1.9 * new["sessions"]
    assert both["goals"][0]["share"] == pytest.approx(new["goals"][0]["share"], abs=0.06)


@pytest.mark.parametrize("days", [(0, 100), (100, 0)])
def test_apps_whose_logs_are_far_apart_each_keep_their_own(tmp_path, days):
    for day in days:
        log = traffic(f"d{day}-", day * DAY, day * DAY + 10 * MIN, app=f"day{day}")
        goalstream("replay", write_log(tmp_path / "log", log), "--data", tmp_path / "state")
    with Embedded(folder=tmp_path / "state") as live:
        assert [live.goals("jaguar", f"day{day}")["sessions"] for day in days] == [90, 90]
        assert [len(live.overview(f"day{day}")["top"]) for day in days] == [1, 1]


def test_a_replay_that_rejects_much_of_a_file_fails_with_the_cause_and_keeps_the_rest(tmp_path):
    goalstream(
        "replay", write_log(tmp_path / "new", traffic("new", 100 * DAY, 100 * DAY + MIN)), "--data", tmp_path / "s"
    )
    good = write_log(tmp_path / "good", traffic("good", 50 * DAY, 50 * DAY + HOUR))
    done = goalstream(
        "replay", good, write_log(tmp_path / "old", traffic("old", 0, MIN)), "--data", tmp_path / "s", check=False
    )
    assert done.returncode == 1
    assert f"42 of the 42 records in {tmp_path / 'old'} were rejected, most like line 1: late" in done.stderr
    assert json.loads(goalstream("replay", good, "--data", tmp_path / "s", "--json").stdout)["sessions"] == 0


def test_bursts_of_searches_between_lulls_are_no_stall_of_clicks(live):
    for start_s in range(0, 3 * HOUR, 10 * MIN):
        sessions = [f"s{start_s}-{n}" for n in range(40)]
        live.send(*(show(start_s, session=name) for name in sessions))
        live.send(*(click(start_s + 10, "a", session=name) for name in sessions))
    waits_ms = [
        one["time"] - at(int(one["session"][1:].partition("-")[0])) for one in live.outputs["feedback-sessions"]
    ]
    assert max(waits_ms[200:]) <= 41 * MIN * 1000
