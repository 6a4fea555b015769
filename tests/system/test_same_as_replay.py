"""Two workers on four partitions give what `replay` gives."""

import json
from types import SimpleNamespace

import pytest

from tests.events import click, show, write_log
from tests.rewrites import FORMATS, native_log
from tests.running import Outputs, goalstream
from tests.traffic import untidy_traffic


def replayed(folder, *files):
    counts = json.loads(goalstream("replay", *files, "--out", folder, "--json").stdout)
    return SimpleNamespace(files=files, counts=counts, outputs=Outputs.of_folder(folder))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    return replayed(folder, write_log(folder / "whole", untidy_traffic(2000, seed=11)))


def assert_same_as_replay(cluster, log):
    names = ("records", "impressions", "clicks", "duplicates", "orphan_clicks", "sessions", "feedback_sessions")
    cluster.wait_for(**{name: log.counts[name] for name in ("records", "orphan_clicks", "sessions")}, goal_updates=1)
    outputs = cluster.outputs(["feedback-sessions", "rerank-signals", "rejects"])
    assert {name: cluster.counts()[name] for name in names} == {name: log.counts[name] for name in names}
    assert outputs.feedback() == log.outputs.feedback()
    assert outputs.counters() == log.outputs.counters()
    assert outputs["rejects"] == []

    def learned_sessions(of):
        updates = sorted(of["goal-updates"], key=lambda update: update["version"])
        return {(update["app"], update["query"]): update["sessions"] for update in updates}

    wanted = learned_sessions(log.outputs)
    cluster.wait_until(
        lambda: learned_sessions(cluster.outputs(["goal-updates"])) == wanted, "each page to be learned once"
    )


def test_live(cluster, log):
    cluster.start_workers(2, "--idle-after", "3s")
    cluster.send(*log.files, "--close")
    assert_same_as_replay(cluster, log)


def test_backlog(cluster, log):
    cluster.send(*log.files, "--close")
    cluster.start_workers(2)
    assert_same_as_replay(cluster, log)


@pytest.mark.parametrize("backlog", [False, True], ids=["live", "backlog"])
def test_ubi_records(cluster, tmp_path, backlog):
    log = replayed(tmp_path, *FORMATS["ubi"](tmp_path, native_log(400)))
    if not backlog:
        cluster.start_workers(2, "--idle-after", "3s")
    cluster.send(*log.files, "--close")
    if backlog:
        cluster.start_workers(2)
    assert_same_as_replay(cluster, log)


def test_one_worker_closes_a_log_of_many_open_sessions_in_steps(cluster, tmp_path):
    events = [one(n / 9, *more, session=f"s{n}") for n in range(5000) for one, *more in ((show,), (click, "a"))]
    log = replayed(tmp_path, write_log(tmp_path / "log", events))
    cluster.start_workers(1)
    cluster.send(*log.files, "--close")
    assert_same_as_replay(cluster, log)
