import asyncio
import json
import socket
import sys
from contextlib import ExitStack

import pytest

from streams.errors import UnreachableError
from streams.serving.service import LoadShedder
from tests.events import click, end, show
from tests.rewrites import ubi_event, ubi_query
from tests.running import Outputs, goalstream, serving
from tests.streams.stages.test_drift import MIXED, traffic
from tests.streams.stages.test_goals import GUITARS

KEYS = {name: f"{name}-0123456789abcdef" for name in ("browser", "send", "read", "admin", "shop")}
SEARCH = {"session": "s", "query": "q", "results": [{"id": "a"}]}
NEEDS = {
    "send": [("/v1/events", show(0)), ("/ubi_queries", ubi_query(show(0)["time"], "q")), ("/feedback", {"a": 1})],
    "read": [
        *((path, SEARCH) for path in ("/v1/rerank", "/v1/group")),
        *((f"/v1/{name}?query=q", None) for name in ("goals", "history", "history.csv", "query")),
        *(
            (f"/v1/{name}", None)
            for name in ("sessions/s", "inspect?session=s", "ranker", "overview", "funnel", "badly-served")
        ),
        *((path, None) for path in ("/v1/failing", "/v1/failing.csv")),
    ],
    "admin": [
        ("/v1/admin/forget", {"user": "u"}),
        ("/v1/admin/freeze", {"frozen": False}),
        ("/v1/admin/reset", {"query": "q"}),
    ],
}


def key(name, **more):
    return {"Authorization": f"Bearer {KEYS[name]}", **more}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    keys = [f"--key={role}:{secret}" for role, secret in KEYS.items() if role != "shop"]
    with serving(folder, "--data", folder / "state", *keys, f"--key=admin:{KEYS['shop']}:shop") as call:
        yield call


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "192.0.2.1"], "needs --key"),
        (["--key", "read:hunter2"], "16 characters"),
        (["--key", "hunter2"], "ROLE"),
    ],
)
@pytest.mark.slow
def test_it_does_not_start_open_to_others(tmp_path, options, cause):
    done = goalstream("serve", "--data", tmp_path / "state", *options, check=False, timeout=60)
    assert (done.returncode, cause in done.stderr, "hunter2" in done.stderr) == (1, True, False)


@pytest.mark.parametrize("right", NEEDS)
def test_each_route_needs_its_role(call, right):
    allowed = {"admin", right, *["browser"] * (right == "send")}
    for path, body in NEEDS[right]:
        assert call(path, body)[0] == call(path, body, {"Authorization": "Bearer wrong"})[0] == 401
        for role in ("browser", "send", "read", "admin"):
            assert call(path, body, key(role))[0] == (200 if role in allowed else 403), (path, role)


def test_a_key_is_held_to_its_apps(call):
    for path, body in (pair for pairs in NEEDS.values() for pair in pairs if pair[0] != "/feedback"):
        assert call(f"{path}{'&' if '?' in path else '?'}app=other", body, key("shop"))[0] == 403, path
    hidden = [show(0, app="other"), {"_source": show(0)}, ubi_query(show(0)["time"], "q") | {"application": "other"}]
    assert [call("/v1/events", [show(0), event], key("shop"))[0] for event in hidden] == [403] * 3
    assert (
        call("/v1/rerank", SEARCH | {"app": "other"}, key("shop"))[0] == call("/metrics", None, key("shop"))[0] == 403
    )
    assert call("/v1/events", show(0, session="mine"), key("shop"))[0] == 200
    assert call("/v1/sessions/mine?app=shop", None, key("read"))[1]["version"] > 0
    assert call("/v1/apps", None, key("shop"))[1] == {"apps": ["shop"]}


def test_strangers_learn_only_whether_it_is_healthy(call):
    assert call("/healthz") == call("/livez") == (200, {"status": "ok"})
    assert "counts" in call("/healthz", None, key("read"))[1]
    assert call("/metrics")[0] == 401


def test_only_a_browser_key_may_be_in_a_url_and_it_cannot_write_the_catalogue(call):
    assert call(f"/v1/events?key={KEYS['send']}", show(0))[0] == 401
    reply = call(f"/v1/events?key={KEYS['browser']}", [show(0), {"type": "item", "id": "a", "title": "Spam"}])[1]
    assert (reply["accepted"], "browser key" in reply["rejected"][0]["reason"]) == (1, True)


def test_one_browser_with_many_names_takes_over_no_goals_rankings_or_clock(call):
    def ranked():
        reply = call("/v1/rerank", {"session": "new", "query": "jaguar", "results": MIXED}, key("read"))[1]
        return [result["id"] for result in reply["results"]]

    call("/v1/events", traffic(400, lambda _: [0.7, 0.3, 0], spacing_s=60), key("send"))
    for n in range(30):
        at, names = 24_000 + n, [f"{n}-{more}" for more in range(20)]
        visits = [
            (
                show(at, results=MIXED, query="jaguar", session=s, user=s),
                click(at, GUITARS[1]["id"], session=s),
                end(at, s),
            )
            for s in names
        ]
        call(
            "/v1/events",
            [event for visit in visits for event in visit],
            key("browser", **{"X-Forwarded-For": f"10.0.0.{n}, 198.51.100.7"}),
        )
    by_proxy = {"X-Forwarded-For": "198.51.100.7"}
    call("/v1/events", [end(9_000_000, f"ahead{n}") for n in range(9)], key("browser", **by_proxy))
    assert call("/healthz", None, key("read"))[1]["clock"] < show(24_000)["time"]
    call("/v1/events", [end(30_000, "one"), end(30_000, "another")], key("send"))
    goals = call("/v1/goals?query=jaguar", None, key("read"))[1]
    assert goals["sessions"] > 900
    assert sum(goal["share"] for goal in goals["goals"] if GUITARS[1]["id"] in goal["results"]) < 0.05
    assert sorted(ranked()[:3]) == ["car0", "car1", "car2"]


@pytest.mark.parametrize(
    ("trusted", "are_apart"), [(None, True), ("127.0.0.1", True), ("none", False), ("203.0.113.0/24", False)]
)
@pytest.mark.slow
def test_behind_a_trusted_proxy_each_browser_is_a_client(tmp_path, trusted, are_apart):
    options = ["--key", f"browser:{KEYS['browser']}", "--key", f"read:{KEYS['read']}"]
    options += ["--trust-proxy", trusted] * bool(trusted)
    with serving(tmp_path, "--data", tmp_path / "state", *options) as call:
        for n in range(40):
            events = [show(n, session=f"s{n}"), click(n, "a", session=f"s{n}"), end(n, f"s{n}")]
            call("/v1/events", events, key("browser", **{"X-Forwarded-For": f"192.0.2.1, 198.51.100.{n}"}))
        counts = call("/healthz", None, key("read"))[1]["counts"]
    assert (counts["feedback_sessions"] > 30, counts["capped_pages"] == 0) == (True, are_apart)


def test_more_idle_browsers_than_the_system_allows_files_stop_nobody(tmp_path):
    limited = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (64, 200)); from streams.cli.main import main; main()"
    with (
        serving(tmp_path, "--data", tmp_path / "state", program=(sys.executable, "-c", limited)) as call,
        ExitStack() as connections,
    ):
        for _ in range(300):
            browser = connections.enter_context(socket.create_connection(("127.0.0.1", call.server.port), 10))
            browser.sendall(b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b" 200 " in browser.recv(1000)


def test_a_strangers_name_for_this_machine_gets_nothing_and_no_request_is_logged(tmp_path):
    with serving(tmp_path, "--data", tmp_path / "state") as call:
        rebound = {"Host": "evil.example"}
        assert call("/v1/overview", None, rebound)[0] == 403
        assert call("/v1/events", show(0), rebound | {"Origin": "http://evil.example"})[0] == 403
        assert call("/v1/admin/freeze", {"frozen": True}, {"Origin": "null"})[0] == 403
        assert call("/v1/overview", None, {"Host": "localhost:8000"})[0] == 200
        with socket.create_connection(("127.0.0.1", int(call.address.rpartition(":")[2]))) as raw:
            raw.sendall(b"GET /v1/goals?query=private words HTTP/1.1\r\n\r\n")
            assert b"400" in raw.recv(100)
    assert "private" not in (tmp_path / "serve.log").read_text()


def test_reads_are_given_up_on_and_then_shed_but_not_cancelled():
    async def run():
        shedder, answer, started, finished = LoadShedder(1), asyncio.Event(), [], []

        async def read():
            started.append(1)
            await answer.wait()
            finished.append(1)

        failures = await asyncio.gather(*(shedder(read()) for _ in range(200)), return_exceptions=True)
        answer.set()
        await asyncio.sleep(0.01)
        return {type(failure) for failure in failures}, len(started), len(finished)

    assert asyncio.run(run()) == ({UnreachableError}, 48, 48)


def test_a_reject_is_filed_under_an_app_of_its_key(tmp_path):
    keys = [f"--key=browser:{KEYS['browser']}:shop,blog"]
    with serving(tmp_path, "--data", tmp_path / "state", "--out", tmp_path, *keys) as call:
        broken = [{"type": "click", "app": "bank"}, {"type": "click", "app": "blog"}, 7]
        assert len(call("/v1/events", broken, key("browser"))[1]["rejected"]) == 3
    assert [reject["app"] for reject in Outputs.of_folder(tmp_path)["rejects"]] == ["shop", "blog", "shop"]


def test_the_app_of_a_request_reaches_an_event_in_an_opensearch_hit(call):
    lines = b'{"index": {}}\n' + json.dumps({"_source": show(86_400, session="hit")}).encode()
    assert call("/v1/events?app=blog", lines, key("send"))[1]["rejected"] == []
    assert call("/v1/sessions/hit?app=blog", None, key("read"))[1]["version"] > 0


def test_stock_ubi_clients_have_their_key_in_the_url(tmp_path):
    keys = [f"--key={role}:{KEYS[role]}:shop" for role in ("browser", "send", "admin")]
    now_ms = show(0)["time"]
    page = {"Origin": "https://shop.example"}
    with serving(tmp_path, "--data", tmp_path / "state", "--allow-origin", page["Origin"], *keys) as call:
        # This is how the plugin posts: one array, in camel case and in Latin-1.
        query = {
            "queryId": "q1",
            "userQuery": "café",
            "timestamp": now_ms,
            "queryResponse": {"queryResponseHitIds": ["a"]},
        }
        posted = json.dumps([query], ensure_ascii=False).encode("latin-1")
        taken = 200, {"accepted": 1, "rejected": []}
        assert call(f"/key/{KEYS['send']}/ubi_queries", posted) == taken
        assert call(f"/key/{KEYS['browser']}/ubi_events", [ubi_event(now_ms + 1, "click", "a")], page) == taken
        steps = call("/v1/inspect?session=s", None, key("admin"))[1]["timeline"]
        assert [step.get("query") or step["verdict"] for step in steps] == ["café", "open"]
        assert [call(f"/key/{secret}/ubi_queries", posted)[0] for secret in (KEYS["admin"], "wrong")] == [401, 401]
        assert call("/v1/funnel", None, key("admin"))[1]["steps"][0]["entered"] == 2
