"""Records that name their list, but not all of them its session or its app."""

import json
from random import Random

import pytest

from models.records import Source
from streams.settings import FormatSettings, PipelineSettings
from tests.events import HOUR, MIN, at, click, clock_to, convert, end, show
from tests.rewrites import ubi_event, ubi_query
from tests.running import Embedded
from tests.streams.stages.test_meanings import feedback, orphans


def ranking(seconds, name="r1", **who):
    return {"event": "ranking", "id": name, "timestamp": at(seconds), "items": [{"id": "a"}, {"id": "b"}], **who}


def interaction(seconds, name="r1", kind="click", item="b", **who):
    return {"event": "interaction", "type": kind, "ranking": name, "item": item, "timestamp": at(seconds), **who}


def where(live):
    return sorted((record["app"], record["session"]) for record in live.outputs["feedback-sessions"])


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("shown", "clicked", "session"),
    [
        ({"session": "s", "user": "u"}, {"user": "u"}, "s"),
        ({"session": "s", "user": "u"}, {}, "s"),
        ({"session": "s", "user": "u"}, {"session": "renewed", "user": "u"}, "s"),
        ({"session": "s", "user": "u"}, {"session": "undefined", "user": "logged-in"}, "s"),
        ({"user": "u"}, {"session": "s", "user": "u"}, "u"),
        ({}, {"session": "s"}, "r1"),
    ],
)
def test_a_metarank_interaction_goes_to_its_rankings_session(live, order, shown, clicked, session):
    for record in order([ranking(0, **shown), interaction(3, **clicked), interaction(5, kind="purchase", **clicked)]):
        live.send(record)
    assert (where(live.finish()), live.counts["joined"]) == ([("default", session)], 2)


def test_rankings_that_share_an_id_are_told_apart_by_their_user_or_not_at_all(live):
    live.send(ranking(0, session="s1", user="u1"), ranking(1, session="s2", user="u2"))
    live.send(interaction(2, user="u2"), interaction(3)).finish()
    assert (where(live), orphans(live)) == ([("default", "s2")], {"impression_unknown": 1})


def test_a_click_with_no_session_waits_for_its_ranking_across_a_restart(tmp_path):
    with Embedded(folder=tmp_path) as live:
        live.send(interaction(3, user="u"), interaction(4, "lost"), *clock_to(10 * MIN))
    with Embedded(folder=tmp_path) as live:
        live.send(ranking(0, session="s")).send(*clock_to(9 * HOUR)).send(*clock_to(10 * HOUR))
        assert (where(live), orphans(live)) == ([("default", "s")], {"impression_unknown": 1})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("on_query", "on_events"),
    [({}, {"application": "shop"}), ({"application": "shop"}, {}), ({"query_attributes": {"application": "shop"}}, {})],
)
def test_an_app_that_is_named_on_one_side_holds_for_both(live, seed, on_query, on_events):
    events = [ubi_event(at(1), "impression", "a", **on_events), ubi_event(at(2), "click", "b", **on_events)]
    for record in Random(seed).sample([ubi_query(at(0), **on_query), *events], 3):
        live.send(record)
    assert (where(live.finish()), live.counts["impressions"], live.counts["merged"]) == ([("shop", "s")], 1, 1)


@pytest.mark.parametrize(
    ("query", "sender", "event"),
    [
        ({"application": "bank"}, None, {}),
        ({}, Source(app="shop"), {}),
        ({}, None, {"client_id": "another"}),
    ],
    ids=["another app", "a key held to the app", "a short id and another client"],
)
def test_a_search_is_not_taken_into_an_app_that_may_not_be_its_own(live, query, sender, event):
    live.send(ubi_query(at(0), **query))
    live.send(ubi_event(at(2), "click", "b", application="shop", **event), source=sender).finish()
    assert (where(live), orphans(live)) == ([], {"impression_unknown": 1})


@pytest.mark.parametrize(
    ("request_", "attributes", "page"),
    [
        ({"from": 10, "sort": [{"_score": "desc"}]}, {}, (10, False)),
        ({"sort": [{"price": {"order": "asc"}}]}, {}, (0, True)),
        ({"post_filter": {"term": {"brand": "acme"}}}, {}, (0, True)),
        ({"from": 0, "post_filter": {"match_all": {"boost": 1.0}}}, {"from": "20"}, (20, False)),
    ],
)
def test_a_ubi_page_has_its_offset_and_its_order(live, request_, attributes, page):
    query = ubi_query(at(0), query_attributes=attributes) | {"query": json.dumps(request_)}
    (record,) = live.send(query, ubi_event(at(1), "click", "a")).finish().outputs["feedback-sessions"]
    assert (record["offset"], record["sorted_or_filtered"]) == page


@pytest.mark.parametrize("nobody", ["undefined", "NULL", "anonymous", "00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_makes_no_one_person_of_many(live, nobody):
    who = {"session": nobody, "user": nobody}
    for n in range(20):
        live.send(show(n * 9, f"i{n}", **who), click(n * 9 + 1, "a", f"i{n}", **who))
        common = {"client_id": nobody, "user_id": nobody}
        live.send(
            ubi_query(at(n * 9), f"q{n}", **common), ubi_event(at(n * 9 + 1), "click", "a", f"q{n}", nobody, **common)
        )
    live.send(convert(200, "a", nobody), end(200, nobody)).finish()
    assert (live.counts["taught_pages"], live.counts["sessions"], live.counts["notice.placeholder_user"]) == (
        40,
        40,
        40,
    )
    assert ["`session`" in reject["reason"] for reject in live.outputs["rejects"]] == [True, True]


def test_what_a_data_frame_writes_as_json(live):
    live.send(show(0, 1.0, [{"id": 7.0, "score": float("nan"), "title": "cut \ud83d"}], user=float("nan")))
    live.send(click(1, 7, 1, dwell_s=float("nan"))).finish()
    assert feedback(live) == [("1", "S")]


def test_a_mapping_applies_to_a_stream():
    pairs = (
        "session=ctx.visit",
        "time=ts",
        "query=q",
        "results=hits",
        "id=sku",
        "result=sku",
        "impression=n",
        "type=event",
    )
    common = {"ctx": {"visit": "s"}, "ts": "13/01/2026 10:00", "n": 1}
    with Embedded(PipelineSettings(formats=FormatSettings(pairs, date_order="dmy"))) as live:
        live.send(
            {"sku": "b", "title": "Boot", "price": 5},
            common | {"event": "search", "q": "q", "hits": ["a", {"sku": "b"}]},
        )
        live.send(
            *(common | {"event": kind, "sku": "b"} for kind in ("click", "hover", "purchase")), show(0, session="ours")
        )
        live.send(common | {"q": "q", "sku": "a", "clicked": 1}).finish()
        assert (feedback(live), live.counts["items"], live.counts["impressions"]) == ([("1", "-S")], 1, 2)
        assert (live.counts["skipped.hover"], live.counts["conversions"]) == (1, 1)
        assert ["only from a file" in reject["reason"] for reject in live.outputs["rejects"]] == [True]
