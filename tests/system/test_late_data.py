"""Late feeds and old logs, on real Kafka."""

import time

from tests.events import DAY, HOUR, MIN, at, write_log
from tests.running import goalstream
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


def test_send_fails_with_the_cause_when_much_of_a_file_is_too_old(cluster, tmp_path):
    cluster.start_workers(1, "--idle-after", "1s")
    cluster.send(write_log(tmp_path / "new", traffic("new", 30 * DAY, 30 * DAY + 10 * MIN)), "--close")
    cluster.wait_for(sessions=120)
    time.sleep(1)
    done = goalstream("send", write_log(tmp_path / "old", traffic("old", 0, MIN)), *cluster.both, check=False)
    assert done.returncode == 1
    assert "42 of the 42 records" in done.stderr
    assert "late" in done.stderr
