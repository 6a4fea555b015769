import json
import os
import socket

import pytest

from tests.events import click, end, show, write_log
from tests.running import Outputs, goalstream
from tests.servers import free_ports


def counts(*arguments, **options):
    return json.loads(goalstream("replay", *arguments, "--json", **options).stdout)


@pytest.mark.slow
def test_the_demo_shows_goals_a_regrouped_list_and_a_reranked_session(tmp_path):
    shown = goalstream("demo", cwd=tmp_path, env=os.environ | {"COLUMNS": "120"}).stdout
    goals, groups, reranked = (part.lower() for part in shown.split("\n\n")[1:4])
    assert all(word in goals for word in ("the sun", "newspaper", "island", "guitar", "%"))
    assert groups.index("used jaguar cars") < groups.index("the big cat of the americas")
    assert ("the big cat" in reranked, "cars" in reranked) == (True, False)
    assert not list(tmp_path.iterdir())


def test_replay_accounts_for_every_line_and_always_creates_every_output(tmp_path):
    log = write_log(tmp_path / "log", [click(5, "b"), show(0), show(0), "nonsense", click(6, "z")])
    summary = counts(log, "--out", tmp_path / "out")
    wanted = {"records": 5, "impressions": 1, "clicks": 2, "duplicates": 1, "rejected": 1, "orphan_clicks": 1}
    assert summary | wanted | {"feedback_sessions": 1} == summary
    outputs = Outputs.of_folder(tmp_path / "out")
    assert outputs["rejects"][0]["source"] == {"file": str(log), "line": 4}
    assert outputs["drift-alerts"] == []


def test_a_session_kept_open_is_continued_by_the_next_log_and_a_log_counts_once(tmp_path):
    data = ("--data", tmp_path / "data")
    first, second = (
        write_log(tmp_path / "1", [show(0), click(1, "a")]),
        write_log(tmp_path / "2", [click(2, "b"), end(3)]),
    )
    assert counts(first, *data, "--keep-open")["feedback_sessions"] == 0
    assert counts(second, *data)["feedback_sessions"] == 1
    again = counts(first, second, *data)
    assert (again["duplicates"], again["feedback_sessions"]) == (4, 0)


def test_a_file_with_no_readable_event_fails_and_leaves_earlier_outputs(tmp_path):
    counts(write_log(tmp_path / "good", [show(0), click(1, "a")]), "--out", tmp_path)
    done = goalstream("replay", write_log(tmp_path / "bad", [{"a": 1}]), "--out", tmp_path, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert len(Outputs.of_folder(tmp_path)["feedback-sessions"]) == 1


def test_shadow_ranks_each_impression_from_what_came_before_it(tmp_path):
    events = [show(0), *(click(n, "a") for n in (1, 2, 3)), show(4, "i2"), click(5, "a", "i2", dwell_s=99)]
    counts(write_log(tmp_path / "log", [*events, show(6, "i3")]), "--out", tmp_path, "--shadow")
    rankings = [json.loads(line) for line in (tmp_path / "shadow-rankings.jsonl").read_text().splitlines()]
    assert {one["impression"]: "".join(one["results"]) for one in rankings} == {"i1": "abc", "i2": "bac", "i3": "abc"}


def test_an_option_beats_a_variable_which_beats_the_file(tmp_path):
    log = write_log(tmp_path / "log", [show(0), show(100, "i2"), show(1000, "i3"), show(2900, "i4")])
    (tmp_path / "settings.toml").write_text('session-timeout = "1m"\nkafka = "unused:9092"\n')
    config, variable = ("--config", tmp_path / "settings.toml"), os.environ | {"GOALSTREAM_SESSION_TIMEOUT": "200"}
    assert counts(log, *config)["sessions"] == 4
    assert counts(log, *config, env=variable)["sessions"] == 3
    assert counts(log, *config, "--session-timeout", "1h", env=variable)["sessions"] == 1


def test_a_misspelt_setting_is_refused_with_a_hint(tmp_path):
    (tmp_path / "settings.toml").write_text("sesion_timeout = 5\n")
    done = goalstream("replay", "-", "--config", tmp_path / "settings.toml", check=False)
    assert "did you mean session_timeout?" in done.stderr


@pytest.mark.parametrize("command", [["topics", "create"], ["tail"], ["send", "-"]])
@pytest.mark.slow
def test_an_unreachable_kafka_is_one_line(command):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    done = goalstream(*command, "--kafka", address, "--kafka-timeout", "300ms", input=json.dumps(show(0)), check=False)
    assert (done.returncode, done.stderr) == (1, f"Error: cannot reach Kafka at {address}\n")


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_an_unreachable_redis_is_one_line(command):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    done = goalstream(command, "--kafka", address, "--redis", f"redis://{address}", check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert f"cannot reach Redis at {address}" in done.stderr


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = goalstream("serve", "--data", tmp_path, "--port", taken.getsockname()[1], check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


@pytest.mark.slow
def test_goals_lists_the_queries_and_shows_one_in_full(tmp_path):
    goalstream("demo", "--data", tmp_path)
    listed = goalstream("goals", "--data", tmp_path, "--json", "--limit", 3).stdout.splitlines()
    assert [len(json.loads(line)["goals"]) > 1 for line in listed] == [True] * 3
    assert "mercury" in goalstream("goals", "--data", tmp_path).stdout
    assert "Subscribe to The Sun newspaper" in goalstream("goals", "The", "Sun", "--data", tmp_path).stdout
    assert "too little data" in goalstream("goals", "[/unknown]", "--data", tmp_path).stdout
    assert "holds no state" in goalstream("goals", "--data", tmp_path / "nothing", check=False).stderr


@pytest.mark.slow
def test_evaluate_goals_takes_a_click_log_or_labelled_lists(tmp_path):
    (on_clicks,) = json.loads(
        goalstream("evaluate", "goals", "-", "--json", input=goalstream("demo", "--events").stdout).stdout
    )
    assert (on_clicks["queries"], on_clicks["split"], on_clicks["better"]) == (5, 5, 5)
    assert [on_clicks["by_basis"][basis]["split"] for basis in ("clicks", "clicked_text")] == [5, 0]
    printed = goalstream("evaluate", "goals", "-", "--merge", "--redraw", input=goalstream("demo", "--events").stdout)
    assert [line.split()[:3] for line in printed.stdout.splitlines()[1:3]] == [
        ["merge", "mixture", "2"],
        ["redraw", "mixture", "5"],
    ]
    results = [{"id": name, "subtopics": [name[0]]} for name in ("a1", "b1", "a2", "b2", "a3", "b3")]
    labelled = write_log(tmp_path / "labelled", [{"query": "q", "results": results}])
    (on_labels,) = json.loads(goalstream("evaluate", "goals", labelled, "--json").stdout)
    assert (on_labels["queries"], on_labels["ari"], on_labels["precision"], on_labels["recall"]) == (1, 1, 1, 1)


def test_check_names_each_problem_with_a_line_and_what_to_change(tmp_path):
    events = [
        show(0),
        click(1, "a"),
        click(1, "a"),
        click(2, "z"),
        click(3, "a", "i9"),
        show(4) | {"time": "soon"},
        end(9e6),
        end(5),
    ]
    found = json.loads(goalstream("check", write_log(tmp_path / "log", events), "--json").stdout)
    assert (found["click_rate_by_rank"], found["results_with_text"], found["queries_with_enough_traffic"]) == (
        [1, 0, 0],
        0,
        0,
    )
    lines = {
        problem["what"]: (problem["example"] or {}).get("line") for problem in found["problems"] if problem["advice"]
    }
    assert lines == {
        "records rejected (invalid, `time`): `time` is not a date and time in a known zone, nor a Unix time: 'soon'": 6,
        "orphan clicks: impression unknown": 5,
        "orphan clicks: result not shown": 4,
        "duplicates": 3,
        "events stamped far past the rest of the log": 7,
        "results shown without text": 1,
        "queries with too little traffic for goals": 1,
    }


def test_goals_are_evaluated_on_a_log_whose_items_have_fields(tmp_path):
    items = [{"type": "item", "id": name, "title": f"Title {name}", "fields": {"tags": ["x"]}} for name in "abc"]
    searches = [event for n in range(40) for event in (show(n, session=f"s{n}"), click(n + 1, "a", session=f"s{n}"))]
    log = write_log(tmp_path / "log", items + searches)
    (row,) = json.loads(goalstream("evaluate", "goals", log, "--json").stdout)
    assert (row["queries"], row["split"], row["misnamed"]) == (1, 0, 0)
