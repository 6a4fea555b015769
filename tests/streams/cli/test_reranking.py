import csv
import json
import os
from pathlib import Path
from random import Random
from unittest.mock import patch

import lightgbm
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from models.goals.settings import GoalSettings
from models.ranking.encoders.base import BITS, EncoderInput, Xcode
from models.ranking.features import FEATURES
from streams.encoders.library import built_in
from streams.encoders.pretrained import DEFAULT_MODEL, Pretrained
from streams.errors import GoalstreamError
from streams.settings import PipelineSettings
from tests.events import click, show, write_log
from tests.rewrites import FORMATS
from tests.running import Embedded, goalstream, serving
from tests.streams.stages.test_goals import searches
from tests.streams.stages.test_rerank import controlled

SYNONYMS = [
    "sofa couch",
    "car automobile",
    "film movie",
    "doctor physician",
    "baby infant",
    "shop store",
    "gift present",
    "road street",
]
SYNONYMS += [
    "rug carpet",
    "lamp light",
    "bag sack",
    "boat ship",
    "cup mug",
    "jacket coat",
    "rock stone",
    "trip journey",
]


def sessions(count, clicked_rank):
    events = []
    for number in range(count):
        results = [f"=d{n}" for n in range(6)]
        events.append(show(3000 * number, results=results, session=f"s{number}"))
        events.append(click(3000 * number + 1, results[clicked_rank(number)], session=f"s{number}", dwell_s=60))
    return events


def test_evaluate_reports_a_gain_by_feature_group_and_exports(tmp_path):
    log = write_log(tmp_path / "log", sessions(120, lambda _: 3))
    found = json.loads(goalstream("evaluate", "rerank", log, "--json", "--export", tmp_path).stdout)
    assert (found["verdict"], found["features"]["all"]["map"]["engine"]) == ("a gain", 0.25)
    assert found["features"]["rates"]["map"]["low"] > 0.5
    assert found["features"]["all"]["success_position"]["high"] < -2
    assert found["features"]["domains"]["map"]["gain"] == 0
    lines = (tmp_path / "features.svmlight").read_text().splitlines()
    assert [line.split()[0] for line in lines[:6]] == list("000200")
    assert [pair.partition(":")[0] for pair in lines[0].split()[1:]] == list(map(str, range(len(FEATURES))))
    rows = list(csv.DictReader((tmp_path / "rows.csv").open()))
    assert (len(rows), rows[9]["result"], rows[9]["session"], rows[9]["grade"]) == (len(lines), "'=d3", "s1", "2")
    loaded = lightgbm.Dataset(tmp_path / "features.svmlight", params={"verbose": -1}).construct()
    assert (loaded.num_feature(), loaded.get_group().tolist()) == (len(FEATURES), [6] * 120)
    best = max(csv.DictReader((tmp_path / "judgments.csv").open()), key=lambda row: float(row["judgment"]))
    assert (best["result"], best["satisfied_clicks"]) == ("'=d3", "120")


def test_evaluate_says_so_when_there_is_no_evidence_of_a_gain(tmp_path):
    log = write_log(tmp_path / "log", sessions(60, lambda number: number % 3 // 2))
    assert "no evidence of a gain" in goalstream("evaluate", "rerank", log).stdout


@pytest.mark.slow
def test_a_log_that_teaches_nothing_in_time_says_why(tmp_path):
    events = [event | {"time": show(0)["time"]} for event in sessions(120, lambda _: 3)]
    log = write_log(tmp_path / "log", events)
    done = goalstream("evaluate", "rerank", log, check=False)
    assert (done.returncode, "before its sessions had closed" in done.stderr) == (1, True)
    assert "before its sessions had closed" in goalstream("replay", log, "--shadow", "--out", tmp_path).stderr


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_every_format_is_ranked_in_shadow_and_evaluated(tmp_path, name):
    results, events = [{"url": f"https://shop.example/{n}", "title": "Boots", "snippet": "Warm"} for n in range(6)], []
    for n in range(120):
        events += [
            show(3000 * n, f"i{n}", results, session=f"s{n}"),
            click(3000 * n + 1, results[3]["url"], f"i{n}", f"s{n}"),
        ]
    files = FORMATS[name](tmp_path, events)
    goalstream("replay", *files, "--shadow", "--out", tmp_path)
    lines = list(map(json.loads, (tmp_path / "shadow-rankings.jsonl").read_text().splitlines()))
    assert (len(lines), lines[0]["results"][0][-1], lines[-1]["results"][0][-1]) == (120, "0", "3")
    assert json.loads(goalstream("evaluate", "rerank", *files, "--json").stdout)["verdict"] == "a gain"


def test_a_model_pools_as_it_says(minilm, tmp_path):
    source = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["tokenizer.json", "onnx/model.onnx"]))
    for name in ("tokenizer.json", "onnx"):
        (tmp_path / name).symlink_to(source / name)
    (config := tmp_path / "1_Pooling/config.json").parent.mkdir()
    config.write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    with patch.object(Pretrained, "_token_table"):
        first_token = Pretrained("own", str(tmp_path))
    tokens = np.arange(12.0).reshape(1, 3, 4)
    assert (first_token._pool(tokens).tolist(), minilm._pool(tokens).tolist()) == ([[0, 1, 2, 3]], [[4, 5, 6, 7]])
    assert first_token.version != minilm.version
    config.write_text('{"pooling_mode_weightedmean_tokens": true}')
    with pytest.raises(GoalstreamError, match="pools in a way"):
        Pretrained("own", str(tmp_path))


@pytest.mark.slow
def test_the_switch_turns_a_running_server_off_and_on_at_once(tmp_path):
    data, request = tmp_path / "data", {"session": "s", "query": "q", "results": [{"id": "a"}, {"id": "b"}]}
    with serving(tmp_path, "--data", data) as call:
        call("/v1/events", [show(0), *(click(n, "a", dwell_s=1) for n in (1, 2, 3))])
        for switch, arm, top in (("off", "engine", "a"), ("default", "goalstream", "b")):
            goalstream("ranker", switch, "--data", data)
            reply = call("/v1/rerank", request)[1]
            assert (reply["arm"], reply["results"][0]["id"]) == (arm, top)
            assert bool(call("/v1/sessions/s")[1]["boosts"]["urls"]) == (switch == "default")
        assert call("/v1/ranker")[1]["serving"] == "cautious"


@pytest.mark.slow
def test_trained_towers_beat_letter_trigrams_on_synonyms_and_reach_a_running_server(tmp_path):
    random, events = Random(1), []
    for number in range(600):
        query, title = (
            " ".join(words) for words in zip(*(pair.split() for pair in random.sample(SYNONYMS, 3)), strict=True)
        )
        url = f"https://shop.example/{title.replace(' ', '-')}"
        events += [
            show(number, results=[{"url": url, "title": title}], query=query, session=number),
            click(number, url, session=number),
        ]
    results = [{"id": "wrong", "title": "movie journey"}, {"id": "right", "title": "couch carpet"}]
    data = tmp_path / "data"
    with serving(tmp_path, "--data", data, "--encoder", "dssm", "--encoder", "cdssm") as call:
        shown = goalstream("train", "encoder", write_log(tmp_path / "log", events), "--data", data).stdout
        ranked = call("/v1/rerank", {"session": "s", "query": "sofa rug", "results": results, "explain": True})[1][
            "results"
        ]
    for line in shown.splitlines()[-2:]:
        before, after = map(float, line.split()[-2:])
        assert before < 0.2 < 0.7 < after
    assert [ranked[1]["explain"][f"{name}.query"]["value"] for name in ("dssm", "cdssm")] == pytest.approx([1, 1])


def test_xcode_compares_by_hamming_distance():
    one, near, far = Xcode().results(
        [EncoderInput(text) for text in ("big cat habitat", "habitat of cats", "used car prices")]
    )
    assert one @ near == pytest.approx(1 - 2 * (one != near).sum() / BITS)
    assert one @ near > 0.4 > abs(one @ far)


@pytest.fixture
def minilm():
    try:
        return built_in("minilm")
    except GoalstreamError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def test_minilm_runs_in_the_stream_once_for_each_text_and_never_for_a_request(minilm, monkeypatch):
    runs, run = [], minilm._run
    monkeypatch.setattr(minilm, "_run", lambda numbers: runs.append(1) or run(numbers))
    results = [
        {"id": "a", "title": "Income tax forms"},
        {"id": "b", "title": "Puppy training"},
        {"id": "c", "title": "Train times"},
    ]
    request = {"session": "s", "query": "young dogs", "results": results, "explain": True}

    def likeness():
        return [result["explain"]["minilm.query"]["value"] for result in live.rerank(**request)["results"]]

    with controlled(encoder=("minilm",)) as live:
        estimated = likeness()
        assert not runs
        live.send(*(show(n, f"i{n}", results, "young dogs") for n in range(3)), click(5, "b", "i2"))
        exact = likeness()
    assert (len(runs), np.argmax(estimated), np.argmax(exact)) == (4, 1, 1)
    assert exact != estimated


def test_an_encoder_gives_the_goal_model_a_likeness_that_words_alone_miss(minilm):
    titles = ["Puppy", "Mortgage", "Kitten", "Bank loan", "Hamster", "Interest rates"]
    events = searches(0, [[{"id": title}] for title in titles] * 3, [{"id": title, "title": title} for title in titles])

    def likeness(encoder):
        with Embedded(PipelineSettings(goals=GoalSettings(goal_encoder=encoder))) as live:
            (model,) = live.send(*events).finish().pipeline.queries.stage._learner.models.values()
            return model.method._text_prior().affinity([0, 1, 2])[0]

    _, to_mortgage, to_kitten = likeness("minilm")
    assert to_kitten > 2 * to_mortgage
    assert likeness("")[1:].tolist() == [0, 0]


def test_an_unknown_encoder_is_one_line(tmp_path):
    done = goalstream("replay", write_log(tmp_path / "log", [show(0)]), "--encoder", "bert", check=False)
    assert (done.returncode, done.stderr.count("\n"), "unknown encoder" in done.stderr) == (1, 1, True)
