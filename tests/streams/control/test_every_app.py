"""Switches and erasure reach what they say they reach."""

import asyncio
import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from models.goals.settings import GoalSettings
from streams.settings import PipelineSettings
from tests.events import DAY, HOUR, at, click, show, write_log
from tests.running import Embedded, goalstream, serving
from tests.servers import wait_until
from tests.streams.control.test_commands import stored_bytes
from tests.streams.stages.test_goals import CARS, CATS, searches

SEARCH = {"session": "new", "query": "q", "results": [{"id": "a"}, {"id": "b"}]}


@pytest.fixture
def state(tmp_path):
    with Embedded(folder=tmp_path / "state") as live:
        both = [*searches(0, [CARS, CATS] * 10, app="shop"), *searches(1, [CARS, CATS] * 10, app="blog")]
        live.send(*sorted(both, key=lambda event: event["time"])).finish()
    return tmp_path / "state"


def modes(state, *apps):
    with Embedded(folder=state) as live:
        return [asyncio.run(live.pipeline.service.ranker(app))["mode"] for app in apps]


def learning(state, *apps):
    """Whether each app learns from new traffic."""
    with Embedded(folder=state) as live:
        start_s = (live.clock_ms - at(0)) // 1000 + HOUR if live.clock_ms > 0 else DAY
        before = [live.goals("jaguar", app)["sessions"] for app in apps]
        for number, app in enumerate(apps):
            live.send(*searches(start_s + 100 * number, [CARS] * 4, app=app))
        return [live.finish().goals("jaguar", app)["sessions"] > count for app, count in zip(apps, before, strict=True)]


@pytest.mark.slow
def test_the_switch_without_an_app_reaches_every_app_even_one_with_its_own_or_one_not_yet_seen(state):
    goalstream("ranker", "on", "--app", "shop", "--data", state)
    assert "every app: blog, shop" in goalstream("ranker", "off", "--data", state).stdout
    assert modes(state, "shop", "blog", "new") == ["off"] * 3
    assert "the app blog" in goalstream("ranker", "default", "--app", "blog", "--data", state).stdout
    assert modes(state, "shop", "blog", "new") == ["off", "on", "off"]
    goalstream("ranker", "default", "--data", state)
    assert modes(state, "shop", "blog", "new") == ["on"] * 3


@pytest.mark.slow
def test_ranker_reports_the_mode_that_a_running_server_has(state, tmp_path):
    with serving(tmp_path, "--data", state, "--rerank", "shadow") as call:
        assert call("/v1/rerank", SEARCH | {"app": "shop"})[1]["arm"] == "shadow"
        assert "is shadow in the app shop" in goalstream("ranker", "--data", state).stdout
        report = json.loads(goalstream("ranker", "default", "--json", "--data", state).stdout)
        assert (report["mode"], report["apps"]) == ("shadow", {"blog": "shadow", "shop": "shadow"})
        call.process.terminate()
        call.process.wait()
    assert "none is running" in goalstream("ranker", "--data", state).stdout


@pytest.mark.slow
def test_a_freeze_without_an_app_reaches_every_app_even_one_not_yet_seen(state):
    assert "every app: blog, shop" in goalstream("freeze", "--data", state).stdout
    assert learning(state, "shop", "blog", "new") == [False] * 3
    goalstream("thaw", "--app", "shop", "--data", state)
    assert learning(state, "shop", "blog", "new") == [True, False, False]
    goalstream("thaw", "--data", state)
    assert learning(state, "shop", "blog", "new") == [True] * 3


def test_a_route_without_an_app_reaches_all_of_its_keys_apps_and_no_other(state, tmp_path):
    whole, held = "w" * 16, "h" * 16
    with serving(tmp_path, "--data", state, f"--key=admin:{whole}", f"--key=admin:{held}:shop,help") as call:

        def forget(secret):
            reply = call("/v1/admin/forget", {"query": "jaguar"}, {"Authorization": f"Bearer {secret}"})[1]
            paths = (f"/v1/goals?query=jaguar&app={app}" for app in ("shop", "blog"))
            return reply, [call(path, None, {"Authorization": f"Bearer {whole}"})[1]["sessions"] for path in paths]

        assert forget(held) == ({"applied": True, "apps": ["help", "shop"]}, [0, 20])
        assert forget(whole) == ({"applied": True, "apps": ["blog", "shop"], "every_app": True}, [0, 0])


@pytest.mark.parametrize("only", [[], ["--app", "shop"]])
@pytest.mark.slow
def test_an_export_keeps_the_switch_and_the_freeze(state, tmp_path, only):
    goalstream("ranker", "off", "--data", state)
    goalstream("freeze", "--data", state)
    goalstream("export", tmp_path / "backup", *only, "--data", state)
    goalstream("import", tmp_path / "backup", "--data", restored := tmp_path / "restored")
    assert modes(restored, "shop", "new") == ["off", "on" if only else "off"]
    assert learning(restored, "shop", "new") == [False, bool(only)]


@pytest.mark.slow
def test_a_rollback_does_not_undo_the_switch_or_the_freeze_of_the_incident(state, tmp_path):
    goalstream("ranker", "on", "--data", state)
    goalstream("export", tmp_path / "backup", "--data", state)
    goalstream("ranker", "off", "--data", state)
    goalstream("freeze", "--data", state)
    goalstream("import", tmp_path / "backup", "--data", state)
    assert (modes(state, "shop"), learning(state, "shop")) == (["off"], [False])


@pytest.mark.slow
def test_one_session_with_a_wrong_clock_does_not_make_an_import_skip_later_events(tmp_path):
    wrong = [show(5 * DAY, query="jaguar", session="wrong"), click(5 * DAY + 1, "a", session="wrong")]
    events = searches(0, [CARS, CATS] * 10)
    goalstream(
        "replay",
        write_log(tmp_path / "log", [*events[:9], wrong[0], *events[9:20], wrong[1], *events[20:]]),
        "--data",
        tmp_path / "old",
    )
    goalstream("export", tmp_path / "backup", "--data", tmp_path / "old")
    goalstream("import", tmp_path / "backup", "--data", tmp_path / "new")
    with Embedded(folder=tmp_path / "new") as live:
        live.send(*events, *searches(DAY, [CARS] * 5)).finish()
        assert (live.counts["skipped"], live.goals("jaguar")["sessions"]) == (len(events), 26)


def ubi(query_id, text, client, seconds, **clicker):
    common = {"query_id": query_id, "client_id": client, "timestamp": at(seconds)}
    query = common | {"user_query": text, "query_response_hit_ids": ["x"]}
    event = common | {"action_name": "click", "event_attributes": {"object": {"object_id": "x"}}} | clicker
    return [query, event] if clicker else [query]


def repeated(**who):
    sessions = [{"session": f"s{n}", **who} for n in range(12)]
    pairs = (
        (show(n * HOUR, query="private", **one), click(n * HOUR + 1, "a", **one)) for n, one in enumerate(sessions)
    )
    return [event for pair in pairs for event in pair]


@pytest.mark.parametrize(
    "events",
    [
        [show(0, query="private", user="anna", app="shop")],
        [show(0, query="private", user="anna"), show(9, "i2", user="member"), show(10, "i3", user="third")],
        ubi("q1", "private", "c", 0, user_id="anna"),
        [*ubi("q1", "private", "c", 0, user_id="anna", session_id="s"), *ubi("q2", "private too", "c", 5)],
        ubi("q1", "private", "c", 0, user_id="anna", session_id="s", action_name="impression"),
        repeated(user="anna"),
    ],
    ids=["another app", "before a login", "UBI user_id", "UBI, unclicked", "UBI, only seen", "typed again and again"],
)
@pytest.mark.slow
def test_a_forgotten_users_queries_leave_no_byte_in_the_store_or_an_export(state, tmp_path, events):
    later = {"time": 2 * HOUR * 1000, "timestamp": 2 * HOUR * 1000}
    with Embedded(folder=state) as live:
        live.send(*({**e, **{name: e[name] + ms for name, ms in later.items() if name in e}} for e in events))
        live.send(*ubi("q9", "a bystander", "d", 13 * HOUR if len(events) > 9 else 2 * HOUR, user_id="bert"))
    assert b"private" in stored_bytes(state)
    assert goalstream("forget", "--user", "anna", "--data", state).stdout.startswith("Done.\n")
    goalstream("export", tmp_path / "backup", "--data", state)
    assert b"private" not in stored_bytes(state) + gzip.decompress((tmp_path / "backup").read_bytes())
    assert b"a bystander" in stored_bytes(state)


@pytest.mark.parametrize(
    ("people", "is_kept"),
    [([""], False), (["anna", ""], False), (["anna", "bert"], True), (["anna", "", ""], True), (["anna"] * 9, False)],
)
def test_a_querys_text_is_kept_only_once_several_people_have_clicked_and_then_all_of_them_count(live, people, is_kept):
    for number, user in enumerate(people):
        live.send(*searches(number * 60, [CARS], user=user))
    live.finish()
    stored = b"".join(raw for _, raw in live.pipeline.store.scan("queries/0", ""))
    assert (b"jaguar" in stored, live.goals("jaguar")["sessions"]) == (is_kept, len(people) * is_kept)


@pytest.mark.slow
def test_forget_is_not_done_while_a_reader_keeps_the_data_in_the_files(state, tmp_path):
    with serving(tmp_path, "--data", state) as call, closing(sqlite3.connect(state / "goalstream.sqlite")) as reader:
        call("/v1/events", show(HOUR, query="private", user="anna"))
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM entries").fetchall()
        status, reply = call("/v1/admin/forget", {"user": "anna"})
        assert (status, "reading the store" in reply["pending"]) == (202, True)
        reader.rollback()
        wait_until(lambda: b"private" not in stored_bytes(state), "the server to clear the files")


def test_the_old_goals_stand_when_a_log_ends_soon_after_a_change_of_method(state):
    for number, method in enumerate(["river", "kmeans"], 1):
        with Embedded(PipelineSettings(goals=GoalSettings(goal_method=method)), state) as live:
            before = live.goals("jaguar", "shop")["goals"]
            live.send(*searches(number * HOUR, [CARS] * 2, app="shop")).finish()
            assert live.goals("jaguar", "shop")["goals"] == before != []
            assert all(update["goals"] for update in live.outputs["goal-updates"])


def test_control_codes_in_a_query_are_escaped_in_json_on_the_terminal(tmp_path):
    query = "\x1b[2j \x9b2j \x7f \u202e ü"
    with Embedded(folder=tmp_path) as live:
        live.send(*searches(0, [CARS, CATS] * 10, query=query)).finish()
    (line,) = goalstream("goals", "--json", "--data", tmp_path).stdout.splitlines()
    assert (line.isprintable(), "ü" in line, json.loads(line)["query"]) == (True, True, query)
