"""Late feeds and old logs, on real Kafka."""

import time

from streams.state.schema import QUERY_CODEC
from streams.wall import wall_ms
from tests.events import DAY, HOUR, MIN, at, write_log
from tests.running import goalstream
from tests.streams.stages.test_goals import EVERYTHING
from tests.streams.stages.test_late_data import by_arrival, traffic
from tests.system.test_same_as_replay import replayed


def assert_nothing_lost(cluster, folder, events):
    log = replayed(folder, write_log(folder / "sorted", by_arrival(events)))
    cluster.wait_for(**{name: log.counts[name] for name in ("records", "sessions")})
    outputs = cluster.outputs()
    assert (outputs["rejects"], cluster.counts()["orphan_clicks"]) == ([], 0)
    assert outputs.feedback() == log.outputs.feedback()
    assert outputs.counters() == log.outputs.counters()
    return outputs


def test_a_clicks_topic_that_stalls_for_45_minutes_and_then_catches_up(cluster, tmp_path):
    events = traffic("s", 0, 70 * MIN, 1)
    held = [event for event in events if event["type"] == "click" and event["time"] >= at(20 * MIN)]
    flowing = [event for event in events if event["type"] != "click" or event["time"] < at(20 * MIN)]
    cluster.start_workers(1, "--idle-after", "1s")
    cluster.send(write_log(tmp_path / "flowing", flowing))
    cluster.wait_until(lambda: cluster.counts()["quality_alerts"], "the alert")
    cluster.wait_until(lambda: min(one.clock_ms for one in cluster.statuses("sessions")) > at(65 * MIN), "the clock")
    cluster.send(write_log(tmp_path / "held", held), "--close")
    cluster.wait_for(records=len(events))
    cluster.send(write_log(tmp_path / "later", later := traffic("later", 5 * HOUR, 5 * HOUR + MIN)), "--close")
    outputs = assert_nothing_lost(cluster, tmp_path, events + later)
    assert [alert["trouble"] for alert in outputs["drift-alerts"]] == ["clicks_vanished"]


def test_a_backlog_from_servers_that_each_ship_in_batches(cluster, tmp_path):
    events = traffic("s", 0, 3 * HOUR, 10)

    def delay_s(event):
        time_s = (event["time"] - at(0)) // 1000
        server = int(event["session"][1:]) % 4
        return (server * 10 * MIN - time_s) % (40 * MIN)

    cluster.send(write_log(tmp_path / "log", by_arrival(events, delay_s)), "--close")
    cluster.start_workers(1)
    assert_nothing_lost(cluster, tmp_path, events)


def test_yesterdays_file_after_todays_and_both_again(cluster, tmp_path):
    today, yesterday = traffic("today", DAY, DAY + 10 * MIN), traffic("yesterday", 0, 10 * MIN)
    cluster.start_workers(1, "--idle-after", "1s")
    for name, events in (("today", today), ("yesterday", yesterday)):
        cluster.send(write_log(tmp_path / name, events), "--close")
        cluster.wait_for(sessions=120)
    assert_nothing_lost(cluster, tmp_path, today + yesterday)
    cluster.send(tmp_path / "yesterday", tmp_path / "today", "--close")
    cluster.wait_for(duplicates=len(today + yesterday))
    assert cluster.counts()["sessions"] == 240


def test_a_new_apps_long_history_is_taken_by_running_workers(cluster, tmp_path):
    live = traffic("live", 30 * DAY, 30 * DAY + 10 * MIN, app="blog")
    history = traffic("old", 0, 30 * DAY, HOUR // 2, app="shop")
    cluster.start_workers(1, "--idle-after", "1s")
    cluster.send(write_log(tmp_path / "live", live), "--close")
    cluster.wait_for(sessions=120)
    cluster.send(write_log(tmp_path / "history", history), "--close")
    assert_nothing_lost(cluster, tmp_path, live + history)


def test_clicks_that_come_a_day_late_amend_closed_sessions_and_forget_erases_those(cluster, tmp_path):
    events = traffic("s", 0, 10 * MIN, user="anna")[:40] + traffic("t", 0, 10 * MIN)
    clicks = [event for event in events if event["type"] == "click"][::2]
    cluster.start_workers(1, "--idle-after", "1s")
    cluster.send(write_log(tmp_path / "first", [event for event in events if event not in clicks]), "--close")
    cluster.wait_for(records=len(events) - len(clicks))
    cluster.send(write_log(tmp_path / "later", later := traffic("later", DAY, DAY + MIN)), "--close")
    cluster.wait_until(lambda: len(list(cluster.redis.scan_iter(f"{cluster.name}:*:z:*"))) > 130, "the archive")
    cluster.send(write_log(tmp_path / "clicks", clicks), "--close")
    expected = replayed(tmp_path, write_log(tmp_path / "sorted", by_arrival(events + later))).outputs.feedback()
    cluster.wait_until(lambda: cluster.outputs().feedback() == expected, "the amendments")

    def stored():
        return b"".join(cluster.redis.get(key) for key in cluster.redis.scan_iter(f"{cluster.name}:*:z:*"))

    assert b"anna" in stored()
    goalstream("forget", "--user", "anna", *cluster.both)
    assert b"anna" not in stored()


def test_text_waits_for_learning_and_then_goes(cluster, tmp_path):
    options = "--idle-after", "1s", "--text-retention", "1s", "--late-after", "1s", "--session-timeout", "1s"
    events = [event | {"time": wall_ms() + event["time"] % 900} for event in traffic("s", 0, 5 * MIN)]
    cluster.send(write_log(tmp_path / "log", events), "--close")
    cluster.start_worker("--role", "live", *options)
    cluster.wait_for(records=len(events))
    time.sleep(4)
    texts = f"{cluster.name}:t:*"
    assert len(list(cluster.redis.scan_iter(texts))) == len(EVERYTHING)
    cluster.start_worker("--role", "learning", *options)
    cluster.wait_until(lambda: not list(cluster.redis.scan_iter(texts)), "the texts to go")
    (raw,) = cluster.store.fetch([cluster.topology.query_address("default", "jaguar")])
    assert all(known.title for known in QUERY_CODEC.decode(raw).state.results.by_id.values())
