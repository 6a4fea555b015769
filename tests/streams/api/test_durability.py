"""Embedded `serve` loses no event that it has acknowledged."""

import http.client
import resource
import threading
from contextlib import suppress
from itertools import count

import pytest

from tests.events import show
from tests.running import Outputs, goalstream, serving
from tests.servers import wait_until


def sessions(n):
    return [show(n, session=f"s{n}-{more}", query="q" * 500) for more in range(20)]


def assert_all_there(folder, acknowledged):
    with serving(folder, "--data", folder / "state") as call:
        assert all(call(f"/v1/sessions/s{n}-19")[1]["version"] for n in acknowledged)


@pytest.mark.slow
def test_through_sigkill(tmp_path):
    acknowledged = []

    def post(call):
        with suppress(OSError, http.client.HTTPException):
            for n in count():
                acknowledged.extend([n] * (call("/v1/events", sessions(n))[0] == 200))

    with serving(tmp_path, "--data", tmp_path / "state") as call:
        (posting := threading.Thread(target=post, args=[call])).start()
        wait_until(lambda: len(acknowledged) > 20, "some requests")
        assert "in use" in goalstream("serve", "--data", tmp_path / "state", check=False).stderr
    posting.join()
    assert_all_there(tmp_path, acknowledged)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.slow
def test_through_a_disk_that_fills_and_is_cleared(tmp_path):
    with serving(tmp_path, "--data", tmp_path / "state", "--out", tmp_path) as call:
        resource.prlimit(call.process.pid, resource.RLIMIT_FSIZE, (600_000, resource.RLIM_INFINITY))
        statuses = [call("/v1/events", sessions(n))[0] for n in range(40)]
        assert (statuses[0], statuses[-1], call("/healthz")[1]["status"]) == (200, 503, "failing")
        assert call("/v1/rerank", {"session": "s", "query": "q", "results": [{"id": "a"}]})[0] == 200
        resource.prlimit(call.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        statuses.append(call("/v1/events", sessions(40))[0])
        health = call("/healthz")[1]
    assert (statuses[-1], health["status"], health["counts"]["impressions"]) == (200, "ok", 20 * statuses.count(200))
    acknowledged = [n for n, status in enumerate(statuses) if status == 200]
    assert_all_there(tmp_path, acknowledged)
    assert {("default", f"s{n}-0") for n in acknowledged} <= Outputs.of_folder(tmp_path).counters().keys()
