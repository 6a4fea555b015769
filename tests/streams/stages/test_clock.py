from random import Random

from models.events import NO_TIME
from models.watermarks import EndOfInput, Watermark, WatermarkTracker
from streams.stages import query_cache
from streams.state.schema import EMBEDDED
from tests.events import DAY, MIN, at, click, clock_to, other_traffic, show
from tests.faults.harness import learned_pages
from tests.partitioned import as_a_backlog
from tests.running import Embedded

IDLE_MS = 60_000


def test_one_event_from_a_wrong_clock_never_moves_it_even_if_delivered_twice(live):
    stray = click(300 * DAY, "a")
    live.send(show(0), click(1, "a"), stray, stray, show(10, "i2", session="t"), click(12, "b", "i2", "t"))
    assert (live.clock_ms, live.counts["rejected"], live.counts["feedback_sessions"]) == (at(12), 0, 0)


def test_one_session_with_a_wrong_clock_never_moves_it(live):
    live.send(*clock_to(0), show(DAY, session="wrong"), *(click(DAY + n, "a", session="wrong") for n in range(1, 9)))
    assert live.wait(60).clock_ms == at(0)


def test_the_clock_never_passes_the_wall_clock(live):
    live.wall_ms = at(0)
    assert live.send(*clock_to(4 * MIN)).clock_ms == at(0)


def test_an_event_over_five_minutes_ahead_of_the_wall_is_rejected(live):
    live.wall_ms = at(0)
    live.send(show(5 * MIN), show(5 * MIN + 1, "i2"))
    assert [(r["kind"], r["source"]["line"]) for r in live.outputs["rejects"]] == [("future", 2)]


def test_after_a_minute_of_silence_the_clock_runs_at_wall_speed(live):
    assert live.send(show(0), click(10, "a")).wait(59).clock_ms == at(0)
    assert live.wait(1 + 30 * MIN).counts["feedback_sessions"] == 0
    assert live.wait(10).counts["feedback_sessions"] == 1


def test_a_query_that_does_not_come_again_goes_in_two_weeks_or_sooner_on_a_busy_site(monkeypatch):
    def kept_after(days):
        with Embedded() as live:
            for n in range(300):
                live.send(show(n, query=f"q{n}", session=f"s{n}"), click(n, "a", session=f"s{n}"))
            for event in other_traffic(0, days):
                live.wait(DAY // 2).send(event)
            return len(learned_pages(live.pipeline.store, EMBEDDED))

    assert (kept_after(2), kept_after(15)) == (300, 0)
    monkeypatch.setattr(query_cache, "_RARE_QUERIES", 100)
    assert kept_after(2) == 0


def watermark(*sources):
    clock = WatermarkTracker()
    clock.expect(list(sources))
    return clock


def tell(clock, source, **mark):
    clock.update(source, Watermark(**mark), IDLE_MS)
    return clock.clock_ms


def test_the_clock_is_the_slowest_sources_and_never_goes_back():
    clock = watermark("a", "b")
    assert tell(clock, "a", time_ms=900) == NO_TIME
    assert tell(clock, "b", time_ms=500) == 500
    assert tell(clock, "b", time_ms=950) == 900
    assert tell(clock, "a", time_ms=100) == 900


def test_an_idle_source_stops_holding_the_clock_only_on_a_fresh_word():
    clock = watermark("busy", "quiet")
    tell(clock, "quiet", idle_as_of_ms=100_000)
    assert tell(clock, "busy", time_ms=900, heard_ms=200_000) == NO_TIME
    assert tell(clock, "quiet", idle_as_of_ms=200_500) == NO_TIME
    assert tell(clock, "quiet", idle_as_of_ms=201_000) == 900


def test_a_burst_that_wakes_every_partition_makes_none_of_them_late():
    clock = watermark("first", "second")
    tell(clock, "second", idle_as_of_ms=100_000)
    tell(clock, "first", time_ms=9_000_000, heard_ms=100_100)
    assert tell(clock, "second", time_ms=700, heard_ms=100_200) == 700


def test_a_source_whose_worker_is_dead_holds_the_clock():
    clock = watermark("alive", "dead")
    tell(clock, "dead", time_ms=500, heard_ms=1000, idle_as_of_ms=70_000)
    assert tell(clock, "alive", time_ms=400, heard_ms=1000, idle_as_of_ms=9_000_000) == 500 + 9000


def test_two_lone_events_on_two_partitions_start_the_clock():
    clock = watermark("impressions", "clicks")
    tell(clock, "impressions", latest_ms=500, heard_ms=1000, idle_as_of_ms=62_000)
    assert tell(clock, "clicks", latest_ms=9_000_000, heard_ms=1000, idle_as_of_ms=62_000) == 500 + 1000


def test_a_log_ends_once_when_every_source_has_reached_its_end():
    clock, close = watermark("a", "b"), EndOfInput(1, through_ms=800, clock_ms=700)
    ends = [clock.update(source, Watermark(end=close), IDLE_MS) for source in "aba"]
    assert (ends, clock.clock_ms) == ([None, close, None], 700)


def test_beside_an_idle_source_the_clock_catches_up_in_steps():
    clock = watermark("busy", "quiet")
    tell(clock, "quiet", idle_as_of_ms=100_000)
    tell(clock, "busy", time_ms=1000, heard_ms=100_000)
    tell(clock, "busy", time_ms=4000, heard_ms=103_000)
    assert tell(clock, "quiet", idle_as_of_ms=103_000) == 1000
    tell(clock, "busy", time_ms=7000, heard_ms=106_000)
    assert tell(clock, "quiet", idle_as_of_ms=106_000) == 1000
    assert [tell(clock, "busy", time_ms=ms, heard_ms=106_000) for ms in (7100, 7200)] == [1200, 1400]
    assert tell(clock, "quiet", idle_as_of_ms=106_500) == 4000, "by the next word it is there, whatever came between"


def test_a_log_is_closed_in_steps_that_a_restart_can_come_between():
    events = [
        event for n in range(4000) for event in (show(n / 9, session=f"s{n}"), click(n / 9, "a", session=f"s{n}"))
    ]
    outputs, counts = as_a_backlog(events, Random(1), most=4000, restarts=0.9)
    assert (counts["sessions"], len(outputs["feedback-sessions"]), len(outputs.feedback())) == (4000, 4000, 4000)
    assert [update["sessions"] for update in outputs["goal-updates"]][-1] == 4000
