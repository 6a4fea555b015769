import json
from contextlib import suppress
from random import Random

import pytest

from models.events import NEVER
from models.records import Source
from streams.errors import BadRecordError
from streams.formats import native, recognise
from streams.formats.native import INPUTS
from streams.formats.times import time_ms
from streams.settings import FormatSettings
from tests.events import T0, click, convert, dwell, end, show


@pytest.mark.parametrize(
    "written",
    [T0, T0 // 1000, T0 / 1000, str(T0), "2026-01-01T00:00:00Z", "2026-01-01 00:00:00", "2026-01-01T01:00:00.000+0100"],
)
def test_every_spelling_of_a_time(written):
    assert time_ms(written) == T0


def without(event, field):
    return {name: value for name, value in event.items() if name != field}


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (b"{not json", "JSON"),
        (b'{"type":"end","session":"\xff","time":1}', "UTF-8"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
        (b"[1]", "object"),
        (without(show(0), "type"), "`type`"),
        (show(0) | {"type": "tap"}, "type"),
        (without(show(0), "query"), "`query`"),
        (show(0) | {"session": None}, "session"),
        (show(0) | {"session": ""}, "session"),
        (show(0) | {"time": "yesterday"}, "`time`"),
        (show(0) | {"time": -5}, "`time`"),
        (show(0) | {"time": T0 * 10**9}, "`time`"),
        (show(0, results=["a", {"title": "no id"}]), "`results[1]` needs `id` or `url`"),
        (show(0, results=[{"id": ["a"]}]), "results[0].id"),
        (show(0, results=map(str, range(1001))), "results"),
        (show(0, padding="x" * 1_000_000), "limit"),
        (click(0, "a", dwell_s=-1), "dwell_s"),
        (without(dwell(0, "a", 1), "dwell_s"), "`dwell_s`"),
        ({"type": "item", "title": "nameless"}, "`id`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_rejected_by_name_and_the_rest_go_on(live, record, named):
    live.send(show(0), record, click(1, "a")).finish()
    (reject,) = live.outputs["rejects"]
    assert named in reject["reason"]
    assert reject["source"] == {"file": "test", "line": 2}
    assert live.counts["feedback_sessions"] == 1


def test_type_may_be_left_out_only_for_a_topics_own_kind():
    raw = json.dumps(without(click(0, "a"), "type")).encode()
    assert isinstance(native.decode_event(raw, "clicks"), native.ClickIn)
    assert isinstance(native.decode_event(json.dumps(end(0)).encode(), "clicks"), native.EndIn)
    with pytest.raises(BadRecordError, match="`id`"):
        native.decode_event(raw, "impressions")


def test_numbers_as_ids_and_nulls_for_optional_fields_are_fine(live):
    results = [{"id": 0, "title": 1984, "url": None}, {"id": 7}]
    live.send(show(0, 1, results, session=5, app=None, sort=None), click(1, "7", "1", "5", dwell_s="4.5"))
    assert live.urls("5") == {"7": (0, 1)}


def test_no_value_in_any_field_crashes_the_pipeline_and_every_record_is_accounted_for(live):
    random = Random(7)
    odd = [None, "", " ", 0, -1, 1e308, 2**70, True, [], {}, [{}], "\0", "\ud800", "²", "x" * 3000, "http://[", "1e999"]
    results = [{"id": "a", "url": "http://a.example/", "title": "t", "snippet": "s", "domain": "d", "engine_rank": 1}]
    for number in range(2500):
        common = {"session": f"s{number // 5}"}
        page = show(number, results=[dict(results[0]), "b"], offset=0, arm="x", sort=None, filters=None, **common)
        event = random.choice([page, page, click(number, "a", dwell_s=1, **common), convert(number, "a", **common)])
        target = random.choice([event, event, event.get("results", [event])[0]])
        target[random.choice([*target, "app", "user"])] = random.choice(odd)
        live.send(event)
    counts = live.finish().counts
    assert counts["feedback_sessions"] > 20
    assert sum(counts[name] for name in ("impressions", "clicks", "conversions", "duplicates", "rejected")) == 2500


@pytest.mark.parametrize("seed", range(3))
def test_a_record_that_the_api_can_read_is_read_the_same_on_every_topic(seed):
    """Each record mixes the fields of several formats, and each format names another app."""
    random, readable = Random(seed), 0
    own = {name: value for name, value in show(0, app="own").items() if name != "type"}
    parts = [
        own,
        {"impression": "i1", "result": "a"},
        {"type": "impression"},
        {"_source": show(0, app="wrapped")},
        {"userQuery": "q", "query_id": "q", "application": "ubi"},
        {"user_query": "q", "query_id": "q", "application": "ubi"},
        {"action_name": "click", "query_id": "q", "timestamp": own["time"], "application": "ubi"},
        {"event": "item", "item": "a", "fields": [{"name": "app", "value": "metarank"}]},
    ]
    for _ in range(200):
        raw = json.dumps({name: value for part in random.sample(parts, 3) for name, value in part.items()}).encode()
        with suppress(BadRecordError):
            checked = recognise.read(raw, None, FormatSettings(), NEVER, 0)
            readable += 1
            assert [recognise.read(raw, topic, FormatSettings(), NEVER, 0) for topic in INPUTS] == [checked] * 3
    assert readable > 100


def test_a_record_cannot_leave_the_app_that_it_was_authorised_for(live):
    ubi = {"user_query": "q", "query_id": "q", "application": "bank"}
    live.send(show(0, app="bank"), ubi, {"type": "item", "id": "a"}, show(0, app="shop"), source=Source(app="shop"))
    assert [reject["app"] for reject in live.outputs["rejects"]] == ["shop"] * 3
    assert list(live.outputs.counters()) == [("shop", "s")]
