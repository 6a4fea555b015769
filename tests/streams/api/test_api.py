import json
import time
from urllib.parse import quote

import pytest

from tests.events import click, show
from tests.running import goalstream, serving
from tests.servers import wait_until


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    with serving(folder, "--data", folder / "data") as call:
        yield call


@pytest.mark.parametrize(
    "frame",
    [json.dumps, lambda events: json.dumps(events, indent=2), lambda events: "\r\n".join(map(json.dumps, events))],
    ids=["array", "indented", "lines"],
)
def test_good_events_are_accepted_and_bad_ones_named(call, unique, frame):
    events = [show(0, session=unique), {"type": "click"}, click(1, "a", session=unique, dwell_s=40), show(4e9)]
    status, reply = call("/v1/events", frame(events).encode())
    assert (status, reply["accepted"], [one["index"] for one in reply["rejected"]]) == (200, 2, [1, 3])
    assert "`impression`" in reply["rejected"][0]["reason"]
    assert call(f"/v1/sessions/{unique}")[1]["urls"] == {"a": {"sat": 1, "unsat": 0}}


def test_app_is_taken_from_the_address_and_any_text_can_be_a_session_id(call):
    name = "a/b {c}?é%2F"
    call("/v1/events?app=shop", show(0, session=name))
    call("/v1/events", click(1, "a", session=name, dwell_s=1, app="shop"))
    path = f"/v1/sessions/{quote(name, safe='')}"
    assert (call(f"{path}?app=shop")[1]["urls"], call(path)[1]["urls"]) == ({"a": {"sat": 0, "unsat": 1}}, {})


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/v1/rerank", {"session": "s", "query": "q"}, 400, "`results`"),
        ("/v1/rerank", {"session": "s", "query": "q", "results": [{}]}, 400, "results[0]"),
        ("/v1/rerank", {"session": "s", "query": "q", "results": [], "time": "noon"}, 400, "`time`"),
        ("/v1/group", {"query": "q", "results": [], "order": "best"}, 400, "`order`"),
        ("/v1/group", b"{", 400, "JSON"),
        ("/v1/events", b" ", 400, "empty"),
        ("/v1/events", b"{}\n" * 50_001, 413, "50,000"),
        ("/v1/goals", None, 400, "`query`"),
        ("/v1/rerank", None, 405, "GET"),
        ("/v2/nothing", None, 404, "/v2/nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_are_json_and_name_the_field(call, path, body, status, named):
    got, reply = call(path, body)
    assert got == status
    assert named in reply["error"]


def test_an_acknowledged_event_survives_sigkill(tmp_path):
    with serving(tmp_path, "--data", tmp_path / "data") as call:
        call("/v1/events", [show(0), click(1, "a", dwell_s=1)])
    with serving(tmp_path, "--data", tmp_path / "data") as call:
        assert call("/v1/sessions/s")[1]["urls"] == {"a": {"sat": 0, "unsat": 1}}


@pytest.mark.slow
def test_the_stored_clock_is_held_until_the_first_event_and_then_runs_on(tmp_path):
    log = "\n".join(map(json.dumps, [show(0), click(1, "a")]))
    goalstream("replay", "-", "--data", tmp_path / "data", "--keep-open", input=log)
    quick = ["--idle-after", "10ms", "--session-timeout", "2s"]
    with serving(tmp_path, "--data", tmp_path / "data", "--out", tmp_path / "out", *quick) as call:
        held = call("/healthz")[1]["clock"]
        time.sleep(1.5)
        assert call("/healthz")[1]["clock"] == held == show(0)["time"]
        call("/v1/events", click(2, "b"))
        line = wait_until((tmp_path / "out" / "feedback-sessions.jsonl").read_text, "the session to close")
    assert [result["clicked"] for result in json.loads(line)["results"]] == [True, True]
