"""`record: true` on /v1/rerank."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry

from streams.api.recorder import Recorder
from streams.serving.requests import RERANK_REQUEST
from streams.serving.rerank import RerankList
from streams.wall import wall_ms
from tests.events import at, click, clock_to, end, show
from tests.running import Outputs, serving
from tests.servers import wait_until

RESULTS = [{"id": name, "title": f"Boot {name}", "domain": f"brand-{name}"} for name in "abcd"]
ASKED = {"session": "s", "query": "q", "results": RESULTS, "record": True}


def wait_for_metric(call, line, headers=None):
    wait_until(lambda: f"\ngoalstream_{line}\n" in call("/metrics", None, headers)[1], line)


def test_the_page_that_was_served_is_logged_and_takes_clicks(tmp_path):
    with serving(tmp_path, "--data", tmp_path / "data", "--out", tmp_path / "out") as call:
        call("/v1/events", [show(0, results="abcd"), *(click(n, "a", dwell_s=1) for n in range(1, 10, 2))])
        asked = ASKED | {"time": at(10), "page_size": 2}
        first = call("/v1/rerank", asked)[1]
        order = [(result["id"], result["engine_rank"]) for result in first["results"]]
        assert order[0] == ("b", 2)
        wait_for_metric(call, "recorded_total 1.0")
        second = call("/v1/rerank", asked | {"time": at(20), "page_start": 2, "impression": "mine"})[1]
        assert second["impression"] == "mine"
        wait_for_metric(call, "recorded_total 2.0")
        clicks = [click(11, order[1][0], first["impression"]), click(21, second["results"][3]["id"], "mine")]
        call("/v1/events", [*clicks, end(30), *clock_to(4000)])
        assert "impression" not in call("/v1/rerank", ASKED | {"record": False})[1]
        assert call("/healthz")[1]["counts"]["impressions"] == 3
    logged = {record["impression"]: record for record in Outputs.of_folder(tmp_path / "out")["feedback-sessions"]}
    assert [result["id"] for result in logged[first["impression"]]["results"]] == [name for name, _ in order[:2]]
    assert (logged["mine"]["offset"], len(logged["mine"]["results"])) == (2, 2)


def test_only_a_key_that_may_read_and_send_records_and_only_in_its_app(tmp_path):
    keys = {role: {"Authorization": f"Bearer {role * 4}"} for role in ("read", "send", "search", "admin")}
    options = [f"--key={role}:{role * 4}{':shop' * (role != 'admin')}" for role in keys]
    with serving(tmp_path, "--data", tmp_path / "data", *options) as call:
        assert [call("/v1/rerank", ASKED, keys[role])[0] for role in ("read", "send")] == [403, 403]
        assert call("/v1/rerank", ASKED | {"app": "other"}, keys["search"])[0] == 403
        assert call("/v1/rerank?app=other", ASKED, keys["search"])[0] == 403
        assert call("/v1/admin/freeze", {"frozen": True}, keys["search"])[0] == 403
        assert call("/v1/rerank", ASKED, keys["search"])[0] == 200
        wait_for_metric(call, "recorded_total 1.0", keys["admin"])
        assert call("/v1/apps", None, keys["admin"])[1] == {"apps": ["shop"]}


def test_a_list_that_cannot_be_logged_is_reranked_and_counted(tmp_path):
    large = [{"id": number, "snippet": "x" * 2000} for number in range(600)]
    faults = {"session": {"session": None}, "future": {"time": wall_ms() + 10**7}, "bytes": {"results": large}}
    with serving(tmp_path, "--data", tmp_path / "data", "--max-session-events", "1") as call:
        for word, fault in faults.items():
            status, reply = call("/v1/rerank", ASKED | fault)
            assert (status, bool(reply["results"]), "impression" in reply) == (200, True, False)
            assert word in reply["not_recorded"]
        call("/v1/events", show(0, session=ASKED["session"]))
        call("/v1/rerank", ASKED | {"time": at(0)})
        wait_for_metric(call, 'unrecorded_total{cause="rejected"} 4.0')
        wait_for_metric(call, "recorded_total 0.0")


@pytest.mark.slow
def test_replies_do_not_wait_for_a_store_that_fails_and_their_lists_are_logged_afterwards(tmp_path):
    with serving(tmp_path, "--data", tmp_path / "data") as call:
        with closing(sqlite3.connect(tmp_path / "data" / "goalstream.sqlite")) as other:
            other.execute("BEGIN IMMEDIATE")
            assert len({call("/v1/rerank", ASKED)[1]["impression"] for _ in range(3)}) == 3
            wait_until(lambda: call("/healthz")[1]["status"] == "failing", "a write to fail")
            wait_for_metric(call, "recording 3.0")
        # A server that is stopped first logs what is waiting.
        call.process.terminate()
        call.process.wait()
    with serving(tmp_path, "--data", tmp_path / "data") as call:
        assert call("/healthz")[1]["counts"]["impressions"] == 3


def test_the_queue_is_bounded_and_a_list_that_nobody_received_is_not_logged():
    taken = []

    class Intake:
        async def accept(self, records):
            taken.extend(json.loads(raw) for _, raw in records)
            return []

    def record(is_caller_waiting=True):
        request = RERANK_REQUEST.decode(json.dumps(ASKED | {"user": "u", "filters": {"size": 9}}))
        reply = RerankList(request).in_engine_order("holdout")
        reply.results.reverse()
        recorder.record(request, reply, is_caller_waiting)
        return reply.impression

    async def write():
        async with recorder.running():
            pass

    registry = CollectorRegistry()
    recorder = Recorder(Intake(), 0, registry, max_bytes=1000)
    assert [bool(record(is_waiting)) for is_waiting in (False, True, True)] == [False, True, False]
    for cause in ("caller_gone", "queue_full"):
        assert registry.get_sample_value("goalstream_unrecorded_total", {"cause": cause}) == 1
    asyncio.run(write())
    assert record()
    (logged,) = taken
    assert (logged["arm"], logged["user"], logged["filters"]) == ("holdout", "u", {"size": 9})
    assert [(one["engine_rank"], one["domain"]) for one in logged["results"][:2]] == [(4, "brand-d"), (3, "brand-c")]
