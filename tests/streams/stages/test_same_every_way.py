"""Seeded properties: batching, restarts, partitioning and repeats change no feedback session or counter."""

import json
from itertools import pairwise
from random import Random

import pytest

from models.events import NEVER
from streams.formats.files import Log
from streams.state.schema import QUERY_CODEC, QUERY_PREFIX, RANKER_CODEC, pack, ranker_key
from tests.events import at
from tests.partitioned import as_a_backlog
from tests.rewrites import FORMATS, native_log
from tests.running import Embedded, Outputs
from tests.streams.stages.test_drift import traffic
from tests.traffic import untidy_traffic


def in_one_go(events):
    with Embedded() as live:
        return live.send(*events).finish()


def rates_and_weights(live):
    store = live.pipeline.store
    rates = {key: QUERY_CODEC.decode(raw).rates for key, raw in store.scan("queries/0", QUERY_PREFIX)}
    ranker = RANKER_CODEC.decode(dict(store.scan("ranker/0", "r:"))[ranker_key("default")])
    assert (len(rates) > 1, ranker.view.examples > 50) == (True, True)
    return rates, dict(store.scan("ranker/0", "p:")), ranker.model, ranker.view.guard, ranker.bursts


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_batches_and_restarts_change_no_output(tmp_path, seed):
    events, random, outputs = untidy_traffic(300, seed), Random(seed), Outputs()
    cuts = [0, *sorted(random.sample(range(len(events)), 25)), len(events)]
    for start, stop in pairwise(cuts):
        with Embedded(folder=tmp_path) as live:
            live.outputs = outputs
            live.send(*events[start:stop])
    with Embedded() as whole:
        whole.send(*events)
        learned = rates_and_weights(whole)
    with Embedded(folder=tmp_path) as live:
        assert rates_and_weights(live) == learned
    assert whole.outputs["goal-updates"]
    assert outputs.counters() == whole.outputs.counters()
    # A batch publishes only the latest state of each session.
    assert len(outputs.pop("rerank-signals")) > len(whole.outputs.pop("rerank-signals"))
    assert outputs == whole.outputs


def test_a_restart_in_the_middle_of_a_tick_changes_nothing_that_a_busy_query_learns(live, tmp_path):
    def learned(embedded):
        ((_, raw),) = embedded.pipeline.store.scan("queries/0", QUERY_PREFIX)
        state = QUERY_CODEC.decode(raw).state
        return state.tick, pack([state.results, state.method_state, state.view, state.monitor.closed])

    events = sorted(traffic(600, lambda _: [0.5, 0.3, 0.2], spacing_s=5), key=lambda event: event["time"])
    waiting = 0
    for first in range(0, len(events), 90):
        with Embedded(folder=tmp_path) as restarted:
            restarted.send(*events[first : first + 90])
            if first > 0.8 * len(events):
                last = learned(restarted)
                waiting += len(last[0])
    assert waiting > 0
    assert last == learned(live.send(*events))


def test_the_ranker_reads_a_batchs_users_together(live, monkeypatch):
    events = [event | {"user": event["session"]} for event in traffic(1500, lambda _: [1, 0, 0], spacing_s=1)]
    reads = []
    fetch = live.pipeline.store.fetch
    monkeypatch.setattr(live.pipeline.store, "fetch", lambda some: reads.append(some[0].task) or fetch(some))
    live.send(*events).finish()
    assert len(dict(live.pipeline.store.scan("ranker/0", "u:"))) > 1000
    assert reads.count("ranker/0") < 20


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_partitions_read_at_any_pace_with_repeats_give_what_one_process_gives(seed):
    events, random = untidy_traffic(250, seed), Random(seed)
    expected = in_one_go(events)
    assert min(expected.counts[name] for name in ("duplicates", "orphan_clicks", "dwells", "conversions")) > 5
    outputs, counts = as_a_backlog(events, random)
    assert outputs.feedback() == expected.outputs.feedback()
    assert len(outputs["feedback-sessions"]) == len(expected.outputs["feedback-sessions"])
    assert outputs.counters() == expected.outputs.counters()
    for count in ("orphan_clicks", "duplicates", "rejected", "sessions", "paused_pages"):
        assert counts[count] == expected.counts[count]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_consumer_catching_up_raises_no_alert_of_its_own(seed):
    _, counts = as_a_backlog(untidy_traffic(800, seed), Random(seed), most=300)
    assert (counts["paused_pages"], counts["quality_alerts"], counts["drift_alerts"]) == (0, 0, 0)
    events = traffic(3000, lambda n: [0.8, 0.2, 0] if n < 1500 else [0.2, 0.8, 0], spacing_s=60)
    outputs, _ = as_a_backlog(events, Random(seed), most=300)
    assert [alert["time"] > at(1500 * 60) for alert in outputs["drift-alerts"]] == [True]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_a_backlog_of_ubi_records_is_no_outage(tmp_path, seed):
    with Log(list(map(str, FORMATS["ubi"](tmp_path, native_log(400)))), NEVER) as log:
        records = [json.loads(raw) for batch in log.batches(100) for _, raw in batch]
    _, counts = as_a_backlog(records, Random(seed), most=300)
    assert (counts["feedback_sessions"] > 500, counts["paused_pages"]) == (True, 0)
