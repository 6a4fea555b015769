"""A late event amends its session, and history can be added in any order."""

import json
from random import Random

import pytest

from models.ranking.settings import RankingSettings
from models.sessions.rules import SessionRules
from streams.settings import PipelineSettings, Retention
from streams.stages import sessions
from streams.state.schema import SESSION_CODEC
from tests.events import DAY, HOUR, MIN, at, click, clock_to, other_traffic, show, write_log
from tests.partitioned import as_a_backlog
from tests.rewrites import FORMATS, native_log, ubi_event, ubi_query
from tests.running import Embedded, goalstream
from tests.streams.stages.test_drift import traffic as one_query
from tests.streams.stages.test_goals import CARS, CATS, EVERYTHING
from tests.streams.stages.test_join import interaction, ranking
from tests.streams.stages.test_meanings import feedback, orphans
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
@pytest.mark.slow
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


def test_a_quiet_site_closes_its_sessions_on_time(live):
    events = traffic("s", 0, 20 * MIN)
    live.wall_ms = events[-1]["time"]
    live.send(*events).wait(33 * MIN)
    assert live.counts["sessions"] == 240


@pytest.mark.parametrize("kinds", [("click",), ("click", "impression")], ids=["its clicks", "everything"])
@pytest.mark.parametrize("every_s", [7, 3 * MIN])
@pytest.mark.slow
def test_a_site_that_uploads_every_hour_loses_nothing_from_the_first_hour_on(live, kinds, every_s):
    events = traffic("s", 0, 4 * HOUR, every_s)
    in_posts(live, by_arrival(events, lambda e: (e["type"] in kinds) * ((at(0) - e["time"]) / 1000 % HOUR)), 20)
    assert results(live) == on_time(events)
    assert live.goals("jaguar")["sessions"] == live.counts["feedback_sessions"]


def test_a_list_whose_first_click_comes_late_is_shown_once_and_learned_once(live):
    live.send(*traffic("s", 0, MIN), show(100, results=EVERYTHING, query="jaguar"), *clock_to(HOUR))
    model = live.pipeline.queries.stage._learner.models["default", "jaguar"]
    model.check()
    shown = model.state.results.by_id["car0"]
    before = shown.shown, shown.clicks, live.counts["unused_pages.no_click"]
    live.send(click(105, "car0"), *clock_to(2 * HOUR)).send(click(150, "car1"), *clock_to(3 * HOUR))
    model.check()
    after = shown.shown, shown.clicks - 1, live.counts["unused_pages.no_click"] + 1
    assert after == pytest.approx(before, abs=0.05)
    assert live.goals("jaguar")["sessions"] == 10


def test_a_list_that_proves_to_be_a_resend_is_withdrawn_and_its_original_is_not_learned_again(live):
    live.send(show(7), click(9, "a"), *clock_to(HOUR)).send(show(0)).finish()
    assert feedback(live) == [("i1", "S"), ("i1", ""), ("i1", "S")]
    assert (live.counts["taught_pages"], live.counts["impressions"], len(live.outputs.feedback())) == (1, 1, 1)


@pytest.mark.parametrize("late", [0, 1], ids=["its list", "the click"])
@pytest.mark.parametrize(
    "records",
    [(ubi_query(at(0)), ubi_event(at(5), "click", "b")), (ranking(0, "q1", session="s"), interaction(5, "q1"))],
    ids=["ubi", "metarank"],
)
def test_records_that_share_only_a_lists_id_join_though_one_comes_days_late(tmp_path, records, late):
    with Embedded(folder=tmp_path) as live:
        live.send(records[1 - late], *clock_to(3 * HOUR)).send(*clock_to(DAY)).send(*clock_to(2 * DAY))
        assert not list(live.pipeline.store.open_state("join/0"))
    with Embedded(folder=tmp_path) as live:
        live.send(records[late]).finish()
        assert (feedback(live), orphans(live)) == ([("q1", "-S")], {})
        assert [live.counts[name] for name in ("impressions", "clicks", "unused_pages.no_click")] == [1, 1, 0]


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
@pytest.mark.slow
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
@pytest.mark.slow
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
@pytest.mark.slow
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


def keeping(**rules):
    return Embedded(PipelineSettings(session=SessionRules(**rules), retention=Retention(query_retention_ms=DAY * 1000)))


@pytest.mark.parametrize("rules", [{"late_after_ms": DAY * 1000}, {"keep_closed_bytes": 100_000}], ids=str)
def test_past_the_bound_a_click_is_too_late_and_a_repeat_still_counts_once(rules):
    events = traffic("s", 0, 2 * DAY, 10 * MIN)
    with keeping(**rules) as live:
        in_posts(live, events, 20).send(click(50, "car0", "i0", "s0"), click(2 * DAY - 500, "car0", "i1", "s287"))
        live.send(*events[:2]).finish()
        assert orphans(live) == {"too_late": 1, "impression_unknown": 1}
        assert (live.counts["duplicates"], live.counts["rejected"]) == (2, 0)
        store = live.pipeline.store
        kept = [raw for prefix in ("y:", "z:") for _, raw in store.scan("sessions/0", prefix)]
        assert 50_000 < sum(map(len, kept)) <= live.pipeline.settings.session.keep_closed_bytes
        dropped = len(events) - sum(
            len(SESSION_CODEC.decode(raw[4:]).events) for _, raw in store.scan("sessions/0", "z:")
        )
        assert sum(len(raw) for _, raw in store.scan("sessions/0", "d:")) == pytest.approx(8 * dropped, abs=16)


def test_an_event_is_refused_only_if_it_may_have_been_seen_and_forgotten():
    with keeping(late_after_ms=DAY * 1000) as live:
        for day in range(10, 16):
            live.wait(DAY).send(*traffic(f"d{day}-", day * DAY, (day + 1) * DAY, 30 * MIN))
        late = show(10 * DAY + 5, "late", session="t", extra="kept")
        live.send(show(DAY, session="older history"), late, late | {"app": "another"})
    (reject,) = live.outputs["rejects"]
    assert (reject["kind"], reject["source"]) == ("late", {"file": "test", "line": 2})
    assert json.loads(reject["record"]) == late


@pytest.mark.slow
def test_a_ubi_log_sent_again_days_later_counts_once(tmp_path):
    files = FORMATS["ubi"](tmp_path, native_log(100))
    later = write_log(tmp_path / "later", traffic("s", 3 * DAY, 3 * DAY + MIN))
    runs = [
        json.loads(goalstream("replay", *log, "--data", tmp_path / "s", "--json").stdout)
        for log in (files, [later], files)
    ]
    assert runs[0]["feedback_sessions"] > 50
    assert [runs[2][name] for name in ("feedback_sessions", "impressions", "orphan_clicks", "rejected")] == [0] * 4


@pytest.mark.slow
def test_past_the_cap_on_open_sessions_they_close_early_and_lose_nothing(live, monkeypatch):
    events = traffic("s", 0, 3 * HOUR, 2)
    expected = on_time(events)
    monkeypatch.setattr(sessions, "MOST_OPEN_SESSIONS", 10)
    for first in range(0, len(events), 100):
        assert len(live.send(*events[first : first + 100]).open_sessions) <= 10
    assert results(live) == expected


def test_an_id_in_endless_use_gives_up_its_oldest_windows(live):
    events = [e for n in range(1500) for e in (show(n * HOUR / 2 + n, f"i{n}"), click(n * HOUR / 2 + n, "a", f"i{n}"))]
    live.send(*clock_to(40 * DAY))
    in_posts(live, events, 700).send(*events[:10], click(5, "b", "i0")).finish()
    assert [live.counts[name] for name in ("feedback_sessions", "duplicates", "rejected")] == [1500, 10, 0]
    assert orphans(live) == {"too_late": 1}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (2, 1, 0)])
@pytest.mark.slow
def test_history_in_any_order_teaches_as_much_as_in_time_order(order):
    def learned(order):
        with Embedded(PipelineSettings(ranking=RankingSettings(example_every_ms=200_000))) as live:
            for part in order:
                start_s = part * 300 * DAY
                live.send(*traffic(f"p{part}-", start_s, start_s + 2 * DAY, MIN)).finish()
            examples = live.pipeline.ranker.stage.ranker("default").view.examples
            return examples, live.goals("jaguar")["sessions"], len(live.goals("jaguar")["goals"])

    assert learned(order) == pytest.approx((3 * 2 * 1080, 3 * 2 * 1080, 2), rel=0.03)


def test_late_impressions_are_learned_from_but_raise_no_drift_alert(live):
    live.send(*one_query(1000, lambda _: [0.8, 0.2, 0], spacing_s=60)).finish()
    late = one_query(1000, lambda _: [0.1, 0.9, 0], spacing_s=30)
    before = live.goals("jaguar")
    live.send(*(event | {"session": f"late-{event['session']}"} for event in late)).finish()
    after = live.goals("jaguar")
    assert (live.outputs["drift-alerts"], after["sessions"] > 1.9 * before["sessions"]) == ([], True)
    assert {goal["id"]: goal["share"] for goal in after["goals"]}[before["goals"][0]["id"]] < 0.6


@pytest.mark.slow
def test_a_much_older_log_counts_with_the_weight_of_its_own_time(tmp_path):
    def replayed(name, day, wish):
        events = [
            e | {"time": e["time"] + day * DAY * 1000, "session": name + e["session"]}
            for e in one_query(400, lambda _: wish, spacing_s=10)
        ]
        goalstream("replay", write_log(tmp_path / name, events), "--data", tmp_path / "state")
        with Embedded(folder=tmp_path / "state") as live:
            return live.goals("jaguar")

    goalstream("replay", write_log(tmp_path / "between", other_traffic(0, 70)), "--data", tmp_path / "state")
    new, both = replayed("new", 70, [0.8, 0.2, 0]), replayed("old", 0, [0, 1, 0])
    assert both["sessions"] > 1.9 * new["sessions"]
    assert both["goals"][0]["share"] == pytest.approx(new["goals"][0]["share"], abs=0.06)


@pytest.mark.parametrize("days", [(0, 100), (100, 0)])
@pytest.mark.slow
def test_apps_whose_logs_are_far_apart_each_keep_their_own(tmp_path, days):
    for day in days:
        log = traffic(f"d{day}-", day * DAY, day * DAY + 10 * MIN, app=f"day{day}")
        goalstream("replay", write_log(tmp_path / "log", log), "--data", tmp_path / "state")
    with Embedded(folder=tmp_path / "state") as live:
        assert [live.goals("jaguar", f"day{day}")["sessions"] for day in days] == [90, 90]
        assert [len(live.overview(f"day{day}")["top"]) for day in days] == [1, 1]


@pytest.mark.slow
def test_a_replay_that_rejects_much_of_a_file_fails_with_the_cause_and_keeps_the_rest(tmp_path):
    good = write_log(tmp_path / "good", traffic("good", 0, HOUR))
    bad = write_log(tmp_path / "bad", traffic("bad", 9000 * DAY, 9000 * DAY + MIN))
    done = goalstream("replay", good, bad, "--data", tmp_path / "s", check=False)
    assert done.returncode == 1
    assert f"42 of the 42 records in {bad} were rejected, most like line 1: future" in done.stderr
    assert json.loads(goalstream("replay", good, "--data", tmp_path / "s", "--json").stdout)["sessions"] == 0
