"""Operators' commands on an embedded store."""

import gzip
import json
import shutil
import stat

import pytest

from tests.events import DAY, click, show, write_log
from tests.rewrites import ubi_query
from tests.running import Embedded, goalstream, serving
from tests.streams.stages.test_drift import MIXED, traffic

CARS_AND_CATS = traffic(150, lambda _: [0.7, 0.3, 0])
GUITARS_LATER = [event | {"time": event["time"] + 2 * DAY * 1000} for event in traffic(300, lambda _: [0, 0, 1])]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    with Embedded(folder=(folder := tmp_path_factory.mktemp("learned"))) as live:
        live.send({"type": "item", "id": "sku", "title": "An item"}, *CARS_AND_CATS).finish()
    return folder


@pytest.fixture
def state(learned, tmp_path):
    return shutil.copytree(learned, tmp_path / "state")


def goals(folder):
    with Embedded(folder=folder) as live:
        return live.goals("jaguar")


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize(
    ("subject", "name"), [("user", "private-user"), ("session", "private-session"), ("query", "Private  QUERY")]
)
@pytest.mark.slow
def test_what_is_forgotten_leaves_no_byte_and_does_not_come_back(tmp_path, subject, name):
    session = "private-session" if subject != "query" else "s"
    events = [
        *(event | {"query": "private query" if subject == "query" else "q"} for event in CARS_AND_CATS),
        show(90_000, session=session, query="private query", user="private-user" * (subject != "query")),
        click(90_001, "a", session=session, dwell_s=50),
        ubi_query(show(90_002)["time"], "u", query="private query")
        | {"client_id": "x" if subject == "query" else name},
        show(90_003, session="bystander"),
    ]
    with serving(tmp_path, "--data", tmp_path / "state") as call:
        call("/v1/events", events)
        assert b"private" in stored_bytes(tmp_path / "state")
        assert goalstream("forget", f"--{subject}", name, "--data", tmp_path / "state").stdout.startswith("Done.\n")
        call("/v1/events", [])
        assert b"private" not in stored_bytes(tmp_path / "state")
        call("/v1/events", events[-4:])
        assert b"private" not in stored_bytes(tmp_path / "state")
        assert call("/v1/sessions/bystander")[1]["version"]


def test_forgetting_in_one_app_spares_another_and_later_events_count(tmp_path):
    with Embedded(folder=tmp_path) as live:
        live.send(show(0), show(0, app="shop"))
    goalstream("forget", "--session", "s", "--app", "default", "--data", tmp_path)
    with Embedded(folder=tmp_path) as live:
        assert list(live.open_sessions) == [("shop", "s")]
        live.send(show(3000 * DAY), click(3000 * DAY, "a", dwell_s=1))
        assert live.urls() == {"a": (0, 1)}


def test_while_frozen_nothing_is_learned_and_sessions_go_on(state):
    before = goals(state)
    goalstream("freeze", "--data", state)
    with Embedded(folder=state) as live:
        examples = live.pipeline.ranker.stage.ranker("default").view.examples
        live.send(*GUITARS_LATER[:300]).finish()
        assert (live.goals("jaguar"), live.overview()["frozen"]) == (before, True)
        assert live.pipeline.ranker.stage.ranker("default").view.examples == examples
        assert live.outputs["feedback-sessions"]
    goalstream("thaw", "--data", state)
    with Embedded(folder=state) as live:
        assert len(live.send(*GUITARS_LATER[300:]).finish().goals("jaguar")["goals"]) == 3


@pytest.mark.slow
def test_a_goal_keeps_its_new_name_or_stays_hidden_as_learning_goes_on(state):
    cars, cats = goals(state)["goals"]
    goalstream("goal", "Jaguar", cars["id"], "--label", "Motors", "--data", state)
    goalstream("goal", "jaguar", cats["id"], "--hide", "--data", state)
    assert cars["id"] in goalstream("goal", "jaguar", "nope", "--hide", "--data", state, check=False).stderr
    with Embedded(folder=state) as live:
        live.send(*(event | {"time": event["time"] + 2 * DAY * 1000} for event in CARS_AND_CATS)).finish()
        assert [goal["label"] for goal in live.outputs["goal-updates"][-1]["goals"]] == ["Motors"]
        grouped = live.group(query="jaguar", results=MIXED)
        assert [group["label"] for group in grouped["groups"]] == ["Motors"]
        assert set(cats["results"]) <= set(grouped["other"])
    goalstream("goal", "jaguar", cars["id"], "--label", "", "--data", state)
    goalstream("goal", "jaguar", cats["id"], "--show", "--data", state)
    assert [goal["label"] for goal in goals(state)["goals"]] == [cars["label"], cats["label"]]


def test_a_reset_is_published(state, tmp_path):
    before = goals(state)
    with serving(tmp_path, "--data", state, "--out", tmp_path) as call:
        assert call("/v1/admin/reset", {"query": "Jaguar"}) == (200, {"applied": True})
        assert (call("/v1/goals?query=jaguar")[1]["sessions"], call("/v1/overview")[1]["top"]) == (0, [])
        assert call("/v1/admin/forget", {"user": "u", "query": "q"})[0] == 400
    update = json.loads((tmp_path / "goal-updates.jsonl").read_text())
    assert (update["goals"], update["version"] > before["version"]) == ([], True)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.slow
def test_an_import_rolls_its_apps_back_and_no_other(state, tmp_path, merge):
    before = goals(state)
    goalstream("export", tmp_path / "backup", "--data", state)
    assert stat.S_IMODE((tmp_path / "backup").stat().st_mode) == 0o600
    with Embedded(folder=state) as live:
        copies = ({}, {"query": "newer", "user": "", "id": "i1"}, {"app": "shop"})
        incident = [
            e | more | {"session": f"{n}{e['session']}"} for e in GUITARS_LATER for n, more in enumerate(copies)
        ]
        spoilt = live.send(*incident).finish().goals("jaguar")
    goalstream("import", tmp_path / "backup", "--data", state, *["--merge"] * merge)
    with Embedded(folder=state) as live:
        restored = live.goals("jaguar")
        assert (restored["goals"], restored["sessions"]) == (before["goals"], before["sessions"])
        assert restored["version"] > spoilt["version"]
        assert (bool(live.goals("newer")["goals"]), bool(live.goals("jaguar", "shop")["goals"])) == (merge, True)
        assert len(live.overview()["top"]) == 1 + merge
        assert not list(live.pipeline.store.scan("", "x:"))


@pytest.mark.slow
def test_an_import_carries_everything_and_its_log_is_not_learned_again(state, tmp_path):
    goalstream("export", tmp_path / "backup", "--data", state)
    assert "items: 1, queries: 1" in goalstream("import", tmp_path / "backup", "--data", tmp_path / "new").stdout
    goalstream("replay", write_log(tmp_path / "log", CARS_AND_CATS), "--data", tmp_path / "new")
    with Embedded(folder=state) as old, Embedded(folder=tmp_path / "new") as new:
        request = {"session": "x", "query": "jaguar", "results": MIXED, "explain": True}
        assert new.rerank(**request) == old.rerank(**request)
        assert new.goals("jaguar")["sessions"] == old.goals("jaguar")["sessions"]
        assert (new.counts["skipped"], new.counts["feedback_sessions"]) == (len(CARS_AND_CATS), 0)
        new.send(*(event | {"time": event["time"] - 3 * DAY * 1000} for event in CARS_AND_CATS)).finish()
        assert new.goals("jaguar")["sessions"] == 2 * old.goals("jaguar")["sessions"], "older history is still taken"


def test_an_import_does_not_bring_a_forgotten_query_back(state, tmp_path):
    goalstream("export", tmp_path / "backup", "--data", state)
    goalstream("forget", "--query", "jaguar", "--data", state)
    goalstream("import", tmp_path / "backup", "--data", state)
    assert goals(state)["sessions"] == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[:-5], "not a whole"),
        (lambda whole: gzip.compress(gzip.decompress(whole).rsplit(b"\n", 3)[0]), "not a whole"),
        (lambda _: b"query,goal\n", "not a whole"),
        (lambda whole: gzip.compress(gzip.decompress(whole).replace(b'"format":', b'"format":9')), "format version 9"),
    ],
    ids=["cut", "lines missing", "another file", "newer"],
)
@pytest.mark.slow
def test_a_bad_export_changes_nothing(state, tmp_path, damage, cause):
    goalstream("export", backup := tmp_path / "backup", "--data", state)
    backup.write_bytes(damage(backup.read_bytes()))
    before = stored_bytes(state)
    done = goalstream("import", backup, "--data", state, check=False)
    assert (done.returncode, cause in done.stderr, stored_bytes(state) == before) == (1, True, True)


def test_status_of_a_folder(state):
    report = json.loads(goalstream("status", "--data", state, "--json").stdout)
    assert (report["counts"]["impressions"], report["clock"][:4]) == (150, "2026")
    assert "sessions/0" in goalstream("status", "--data", state).stdout


@pytest.mark.slow
def test_evaluate_drift_finds_the_shifts_and_nothing_else():
    (row,) = json.loads(goalstream("evaluate", "drift", "--json").stdout)
    assert (row["detected"], row["false_steady"], row["false_reshuffled"], row["median_delay"] < 80) == (1, 0, 0, True)
