"""The package `goalstream`."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import goalstream
from tests.events import click, show, write_log
from tests.running import goalstream as command
from tests.running import serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_the_manuals_example_prints_what_it_says(tmp_path):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    code, printed = re.findall(r"```\w+\n(.*?)```", page, re.S)
    done = python(code, tmp_path)
    assert (done.stdout, done.stderr) == (printed, "")


@pytest.mark.slow
def test_each_answer_is_its_routes_even_beside_a_server(tmp_path):
    (tmp_path / "log.jsonl").write_text(command("demo", "--events").stdout)
    with goalstream.open(tmp_path / "state") as state:
        state.replay(tmp_path / "log.jsonl")
    listed = {"query": "jaguar", "results": [{"id": n, "title": f"jaguar {('cat', 'car')[n % 2]}"} for n in range(60)]}
    with serving(tmp_path, "--data", tmp_path / "state") as call, goalstream.open(tmp_path / "state") as state:
        assert len(state.goals(query="jaguar")["goals"]) > 1
        assert state.goals(query="jaguar") == call("/v1/goals?query=jaguar")[1]
        assert state.history(query="jaguar") == call("/v1/history?query=jaguar")[1]
        assert state.queries(search="a", limit=2) == call("/v1/queries?search=a&limit=2")[1]
        assert state.failing() == call("/v1/failing")[1]
        assert state.group(**listed) == call("/v1/group", listed)[1]
        assert state.rerank(session="s", **listed) == call("/v1/rerank", listed | {"session": "s"})[1]
        with pytest.raises(goalstream.GoalstreamError, match="in use"):
            state.replay([show(0)])


def test_dicts_and_paths_mix_inside_a_running_event_loop(tmp_path):
    async def notebook():
        with goalstream.open() as state:
            counts = state.replay([write_log(tmp_path / "log.jsonl", [show(0)]), click(1, "a")])
            return counts["feedback_sessions"], state.failing()

    assert asyncio.run(notebook()) == (1, {"queries": []})


def test_a_frame_of_events_with_the_gaps_and_types_that_pandas_gives():
    frame = pd.DataFrame([show(0), click(1, "a", dwell_s=50), click(60, "b")]).convert_dtypes()
    frame["time"] = pd.to_datetime(frame["time"], unit="ms")
    with goalstream.open() as state:
        counts = state.replay(frame)
        assert (counts["impressions"], counts["clicks"], counts["rejected"]) == (1, 2, 0)
        assert state.rerank(session="t", query="q", results=[{"id": np.int64(7)}])["results"][0]["id"] == 7


@pytest.mark.parametrize(
    ("settings", "cause"), [({"session_timeout": "soon"}, "not a duration"), ({"hold_out": 0.1}, "holdout")]
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(goalstream.GoalstreamError, match=cause):
        goalstream.open(**settings)


def test_bad_input_is_named():
    with goalstream.open() as state:
        with pytest.warns(UserWarning) as warned:  # noqa: PT030
            assert state.replay([show(0), {"type": "click"}])["rejected"] == 1
        assert "records line 2: Object missing" in str(warned[0].message)
        with pytest.raises(goalstream.GoalstreamError, match="results"):
            state.group(query="q")
        with pytest.raises(goalstream.GoalstreamError, match="nowhere"):
            state.replay("nowhere.jsonl")


@pytest.mark.parametrize("name", ["models.py", "streams/__init__.py"])
def test_a_users_own_module_that_hides_ours_is_named(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    assert f"{name} hides goalstream's own package" in python("import goalstream", tmp_path).stderr.splitlines()[-1]
