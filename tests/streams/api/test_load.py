"""No request, however large or slow, keeps the server from answering others."""

import gzip
import json
import socket
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from streams.formats import framing
from streams.kafka.topics import create_topics
from streams.settings import KafkaSettings
from tests.events import show
from tests.running import serving
from tests.servers import wait_until

SECRET = "0123456789abcdef"
KEY = {"Authorization": f"Bearer {SECRET}"}
SEARCH = {"session": "s", "query": "q", "results": [{"id": "a"}, {"id": "b"}]}
LONG_LIST = {"query": "q", "results": [{"id": n, "title": f"title {n % 7}"} for n in range(1000)]}
BODIES = {
    "/v1/events": show(0),
    "/v1/rerank": SEARCH,
    "/v1/group": SEARCH,
    "/v1/admin/freeze": {"frozen": False},
}

# The function keeps its thread until the test opens the gate, as very long work would.
GATED = """
import pathlib, time
import {module} as module
work = module.{function}
def gated(*arguments):
    pathlib.Path("entered").touch()
    while not pathlib.Path("gate").exists():
        time.sleep(0.01)
    return work(*arguments)
module.{function} = gated
"""


def patched(code):
    return [sys.executable, "-c", f"{code}\nfrom streams.cli.main import main\nmain()"]


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    with serving(folder, "--data", folder / "data", "--key", f"admin:{SECRET}") as call:
        yield call


@contextmanager
def sending(call, start):
    with socket.create_connection(("127.0.0.1", int(call.address.rpartition(":")[2])), timeout=30) as connection:
        connection.sendall(start)
        yield connection


def head(path, length, secret=SECRET):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {secret}", f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("gzip", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress),
        ("Deflate", lambda body: zlib.compress(body, wbits=-15)),
    ],
    ids=["gzip", "two members", "deflate", "raw deflate"],
)
@pytest.mark.slow
def test_every_route_takes_compressed_bodies(call, path, encoding, compress):
    body = compress(json.dumps(BODIES[path]).encode())
    status, reply = call(path, body, KEY | {"Content-Encoding": encoding})
    assert (status, reply.get("rejected", [])) == (200, [])


def test_a_body_of_many_steps_is_decompressed_whole(call, unique):
    events = [show(0, session=f"{unique}{n}", query=str(3**n % 10**400)) for n in range(2000)]
    body = gzip.compress(json.dumps(events).encode() + b" " * 2_000_000)
    assert len(body) > 200_000
    assert call("/v1/events", body, KEY | {"Content-Encoding": "gzip"}) == (200, {"accepted": 2000, "rejected": []})


@pytest.mark.parametrize(
    ("encoding", "body", "status", "named"),
    [
        ("gzip", b"{} is plain text", 400, "not valid gzip"),
        ("gzip", gzip.compress(b"{}")[:-4], 400, "cut short"),
        ("gzip", gzip.compress(b"") * 1001, 413, "members"),
        ("br", b"{}", 415, "gzip or deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_compression_is_named(call, encoding, body, status, named):
    got, reply = call("/v1/events", body, KEY | {"Content-Encoding": encoding})
    assert (got, named in reply["error"]) == (status, True)


@pytest.mark.parametrize("path", BODIES)
def test_the_key_and_the_size_are_checked_before_the_body_is_read(call, path):
    for start, status in ((head(path, 10, "wrong"), b" 401 "), (head(path, 16_000_001), b" 413 ")):
        with sending(call, start) as connection:
            assert status in connection.recv(100)


@pytest.mark.parametrize("path", BODIES)
def test_decompression_stops_at_the_limit(call, path):
    # The damage at the end would give a 400 if it were reached.
    body = gzip.compress(b" " * 17_000_000)[:-8] + bytes(8)
    assert call(path, body, KEY | {"Content-Encoding": "gzip"})[0] == 413
    assert call(path, body, {"Content-Encoding": "gzip"})[0] == 401


def test_a_chunked_body_stops_at_the_limit(call):
    start = head("/v1/admin/freeze", 0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    with sending(call, start + b"30000\r\n" + b" " * 0x30000) as connection:
        assert b" 413 " in connection.recv(100)


@pytest.mark.parametrize("frame", [b"[%b1]", b'{"hits": {"hits": [%b1]}}', b"\n\n%b"], ids=["array", "hits", "lines"])
def test_records_beyond_the_limit_take_no_memory(frame):
    text = frame % ((b"1\n\n" if frame.startswith(b"\n") else b"1,") * 1_000_000)
    tracemalloc.start()
    try:
        found = list(framing.records(text, 10))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found == [(3 + 2 * n if frame.startswith(b"\n") else 1, b"1") for n in range(10)]
    assert peak < 2 * len(text)


def test_an_array_within_the_limit_is_whole_however_many_commas_it_has():
    assert [raw for _, raw in framing.records(b'[[1,2,3,4], null, "a,b"]', 4)] == [b"[1,2,3,4]", b"null", b'"a,b"']


@pytest.mark.slow
def test_unfinished_headers_and_bodies_time_out(tmp_path):
    impatient = "from streams.api import bodies, server\nbodies._TIMEOUT_S = server._HEADERS_TIMEOUT_S = 1"
    with serving(tmp_path, "--data", tmp_path / "data", program=patched(impatient)) as call, ExitStack() as stack:
        headers = stack.enter_context(sending(call, b"POST /v1/events HTTP/1.1\r\nHost: loc"))
        bodies = [stack.enter_context(sending(call, head(path, 10) + b"{")) for path in BODIES]
        assert headers.recv(100) == b""
        assert all(b" 408 " in connection.recv(100) for connection in bodies)


def test_stalled_senders_hold_bounded_memory_and_keep_nobody_out(tmp_path):
    start = head("/v1/events", 16_000_000) + b" " * 15_900_000
    with serving(tmp_path, "--data", tmp_path / "data") as call, ExitStack() as stack:
        server = psutil.Process(call.process.pid)
        before = server.memory_info().rss
        for _ in range(30):
            with suppress(ConnectionError):
                stack.enter_context(sending(call, start))
            status, reply = call("/v1/rerank", SEARCH)
            assert (status, len(reply["results"])) == (200, 2)
        assert server.memory_info().rss - before < 240_000_000
        # This needs the room that the stalled senders hold, and the limit is well within their timeout.
        large = json.dumps(show(0)).encode() + b" " * 15_950_000
        wait_until(lambda: call("/v1/events", large)[0] == 200, "a stalled sender to be dropped", 15)


@pytest.mark.parametrize(
    ("backend", "module", "function", "path"),
    [
        ("data", "streams.formats.framing", "records", "/v1/events"),
        ("data", "streams.embedded", "Pipeline.feed", "/v1/events"),
        ("data", "streams.serving.group", "group", "/v1/group"),
        ("kafka", "streams.kafka.intake", "input_message", "/v1/events"),
    ],
)
@pytest.mark.slow
def test_searches_are_answered_while_a_large_request_is_worked_on(
    request, tmp_path, unique, backend, module, function, path
):
    options = ["--data", tmp_path / "data"]
    if backend == "kafka":
        kafka = request.getfixturevalue("kafka_address")
        create_topics(KafkaSettings(kafka, group=unique, topic_prefix=unique), 1, None)
        options = ["--kafka", kafka, "--group", unique, "--topic-prefix", unique, "--read-timeout", "10s"]
        options += ["--redis", request.getfixturevalue("redis_url")]
    body = LONG_LIST if path == "/v1/group" else [show(0, session=f"s{n}") for n in range(2500)]
    program = patched(GATED.format(module=module, function=function))
    with serving(tmp_path, *options, program=program) as call, ThreadPoolExecutor() as pool:
        large = pool.submit(call, path, body)
        try:
            wait_until((tmp_path / "entered").exists, "the work to start")
            assert call("/livez")[0] == 200
            assert call("/v1/rerank", SEARCH)[0] == 200
            assert not large.done()
        finally:
            (tmp_path / "gate").touch()
        status, reply = large.result()
        assert (status, "degraded" in reply) == (200, False)
        if path == "/v1/events":
            assert reply["accepted"] == 2500
        if (backend, path) == ("data", "/v1/events"):
            assert call("/v1/sessions/s2499")[1]["version"]


def test_long_lists_come_back_ungrouped_when_too_many_are_waiting(tmp_path):
    program = patched(GATED.format(module="streams.serving.group", function="group"))
    with serving(tmp_path, "--data", tmp_path / "data", program=program) as call, ThreadPoolExecutor(9) as pool:
        asked = [pool.submit(call, "/v1/group", LONG_LIST) for _ in range(9)]
        try:
            shed = wait_until(lambda: [one.result()[1] for one in asked if one.done()], "one list to be shed", 20)
        finally:
            (tmp_path / "gate").touch()
    assert (shed[0]["degraded"], len(shed[0]["other"])) == (True, 1000)
