"""Teams' own JSON, and the manual's `--map` line for each of five well-known sources."""

import json
import re
import shlex
from pathlib import Path

import pytest

from streams.settings import FormatSettings, PipelineSettings
from tests.events import T0, write_log
from tests.running import Embedded, goalstream
from tests.streams.formats.test_other_formats import replayed
from tests.streams.stages.test_meanings import feedback

MANUAL = (Path(__file__).parents[3] / "docs/formats.md").read_text()
START, LATER = "2026-01-01T00:00:00Z", "2026-01-01T00:00:05Z"


def elastic(action, time, **more):
    search = {"query": "boots", "results": {"items": [{"document": {"id": name}} for name in "abc"]}}
    return {"@timestamp": time, "event": {"action": action}, "session": {"id": "s"}, "search": search, **more}


def retail(action, time, names, **more):
    details = [{"product": {"id": name}} for name in names]
    return {"eventType": action, "visitorId": "s", "eventTime": time, "productDetails": details, **more}


def algolia(time, **more):
    return {"userToken": "s", "timestamp": time, "queryID": "q1", **more}


SOURCES = {
    "Elastic": [elastic("search", START), elastic("search_click", LATER, document={"id": "b"})],
    "Google": [
        retail("home-page-view", START, ""),
        retail("search", START, "abc", searchQuery="boots"),
        retail("detail-page-view", LATER, "b"),
    ],
    "Algolia": [
        algolia(T0, query="boots", hits=[{"objectID": name} for name in "abc"]),
        algolia(T0 + 5000, eventType="click", eventName="Opened", objectIDs=["b"], positions=[2]),
    ],
    "Coveo": "session_id_hash,query_vector,clicked_skus_hash,product_skus_hash,server_timestamp_epoch_ms\n"
    f"s,\"[0.1, -0.2]\",['b'],\"['a', 'b', 'c']\",{T0}\nt,\"[0.3, 0.4]\",,,{T0}\n",
    "TripClick": [
        {"DateCreated": f"/Date({T0})/", "SessionId": "s", "DocumentId": "b", "Keywords": "q", "Documents": [*"abc"]}
    ],
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_manuals_line_reads_each_source(tmp_path, source):
    options = shlex.split(re.search(rf"^\| {source}.*\| `(--map .*)` \|$", MANUAL, re.M)[1])
    log, path = SOURCES[source], tmp_path / "log"
    path.write_text(log) if isinstance(log, str) else write_log(path, log)
    counts = json.loads(goalstream("replay", path, "--json", "--out", tmp_path, *options).stdout)
    (session,) = map(json.loads, (tmp_path / "feedback-sessions.jsonl").read_text().splitlines())
    assert [(result["id"], result.get("clicked", False)) for result in session["results"]] == [
        ("a", False),
        ("b", True),
    ]
    assert (counts["rejected"], counts["clicks"]) == (0, 1)


def own(seconds, **fields):
    return {"visit": "s", "time": T0 + seconds * 1000, **fields}


def streamed(*records):
    """As a worker or a server takes them, one at a time."""
    with Embedded(PipelineSettings(formats=FormatSettings(("session=visit",)))) as live:
        return live.send(*records).finish()


@pytest.mark.parametrize(
    "clicks",
    [{"clicked": ["a", "c"]}, {"results": [{"id": name, "is_clicked": name != "b"} for name in "abc"]}],
)
def test_a_list_and_its_clicks_in_one_record_count_once_however_often_it_comes(clicks):
    live = streamed(*[own(0, query="q", results=[*"abc"]) | clicks] * 2)
    assert ([marks for _, marks in feedback(live)], live.counts["clicks"]) == (["u-S"], 2)


def test_a_conversion_of_several_results_has_its_value_once():
    live = streamed(own(0, query="q", results=[*"abc"]), own(9, type="purchase", result=["a", "c"], value=5))
    assert ([marks for _, marks in feedback(live)], live.counts["conversions"]) == (["S-S"], 2)


@pytest.mark.parametrize("dwell", [{"dwell_s": 2}, {"dwell_ms": 2000}])
def test_a_record_with_a_dwell_is_one_whatever_its_action_is_called(dwell):
    live = streamed(
        own(0, query="q", results=["a"]), own(1, result="a"), own(3, type="page_leave", result="a", **dwell)
    )
    assert ([marks for _, marks in feedback(live)], live.counts["skipped"]) == (["u"], 0)


@pytest.mark.parametrize(
    ("name", "positions", "rank"),
    [("position", (22, 21), 22), ("position", (21, 20), 22), ("position", (1, 0), 2), ("rank", (5000, 17), 1)],
)
def test_a_position_outranks_a_place_in_the_array_and_a_sales_rank_does_not(name, positions, rank):
    results = [{"id": result, name: position} for result, position in zip("ab", positions, strict=True)]
    (session,) = streamed(own(0, query="q", results=results, result="a")).outputs["feedback-sessions"]
    assert session["offset"] + len(session["results"]) == rank


def test_a_json_catalogue_may_have_keywords(tmp_path):
    items = write_log(tmp_path / "items", [{"id": "a", "title": "Boot", "keywords": "leather"}])
    assert replayed(items).run["items"] == 1
