"""Seeded property: the work that events cost, and the output that they make, follow their size in any order."""

import json
import sys
from random import Random

import pytest

from models.sessions.session import MAX_SESSION_BYTES
from tests.events import at, click, convert, dwell, end, show
from tests.running import Embedded


def url(number):
    return f"https://h{number}.example/".ljust(60, "x")


def one_long_list(count):
    results = [{"url": url(n)} for n in range(count // 2)]
    return [show(0, results=results), *(click(1 + n / 2, url(n // 2)) for n in range(count))]


def many_lists(count):
    pairs = ((show(n, f"i{n}", [{"url": url(n)}], f"q{n}"), click(n + 0.5, url(n), f"i{n}")) for n in range(count // 2))
    return [event for pair in pairs for event in pair]


def lists_with_one_id(count):
    return [e for n in range(count // 2) for e in (show(n, results=[url(n)]), click(n + 0.5, "never shown"))]


def outcomes_before_their_clicks(count):
    third = range(count // 3)
    early = [e for n in third for e in (dwell(1 + n / 9, url(n), 5), convert(1 + n / 9, url(n)))]
    return [show(0, results=list(map(url, third))), *early, *(click(200 + n, url(n)) for n in third)]


def clicks_without_lists(count):
    return [e for n in range(count // 2) for e in (click(n, "a", f"lost{n}"), show(n + 0.5, f"i{n}"))]


def an_id_that_keeps_ending(count):
    return [e for n in range(count // 3) for e in (show(n, f"i{n}"), click(n + 0.2, "a", f"i{n}"), end(n + 0.4))]


def ubi(number, query_id, person):
    common = {"query_id": query_id, "client_id": f"c{person}", "timestamp": at(number)}
    clicked = {"object": {"object_id": url(number)}}
    return [
        common | {"user_query": f"q{number}", "query_response_hit_ids": [url(number), "b"]},
        common | {"action_name": "click", "session_id": f"s{person}", "event_attributes": clicked},
    ]


def one_query_id(count):
    return [record for n in range(count // 2) for record in ubi(n, "shared", n)]


def one_ubi_session(count):
    return [record for n in range(count // 2) for record in ubi(n, f"q{n}", 0)]


SHAPES = [
    one_long_list,
    many_lists,
    lists_with_one_id,
    outcomes_before_their_clicks,
    clicks_without_lists,
    an_id_that_keeps_ending,
    one_query_id,
    one_ubi_session,
]


def cost(events):
    """Lines of Python run, which unlike a time is the same on every machine, and bytes of output, for each event."""
    lines = 0

    def count(frame, kind, argument):
        nonlocal lines
        lines += 1
        return count

    with Embedded(learns=False) as live:
        sys.settrace(count)
        try:
            live.send(*events).finish()
        finally:
            sys.settrace(None)
    assert live.counts["faults"] == 0
    return lines / len(events), len(json.dumps(live.outputs)) / len(events)


@pytest.mark.parametrize("order", ["oldest first", "newest first", "shuffled"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_an_event_costs_about_the_same_in_a_large_key_as_in_a_small_one(shape, order):
    def arranged(count):
        events = shape(count)
        if order == "shuffled":
            Random(count).shuffle(events)
        return events[::-1] if order == "newest first" else events

    (small_lines, small_bytes), (large_lines, large_bytes) = cost(arranged(200)), cost(arranged(1600))
    assert large_lines < 2 * small_lines
    assert large_bytes < 2 * small_bytes + 100


def test_a_crawler_that_clicks_one_at_a_time_makes_output_in_proportion_and_ends_with_all_its_counters(live):
    names = [url(n).ljust(500, "y") for n in range(400)]
    live.send(show(0, results=names))
    for number, name in enumerate(names):
        live.send(click(1 + number, name, dwell_s=40))
    assert len(live.session("s")["urls"]) == 400
    assert len(live.finish().urls()) == 400
    assert len(json.dumps(live.outputs["rerank-signals"])) < 400 * 12_000


def test_a_session_is_limited_in_bytes_as_well_as_in_events(live):
    lists = [show(n, f"i{n}", [f"{n}-{k}".ljust(2000, "x") for k in range(400)]) for n in range(8)]
    live.send(*lists)
    assert live.counts["impressions"] == MAX_SESSION_BYTES // 800_000
    assert {reject["kind"] for reject in live.outputs["rejects"]} == {"too_large"}
    assert [json.loads(reject["record"]) for reject in live.outputs["rejects"]] == lists[live.counts["impressions"] :]


def test_clients_that_share_a_query_id_each_get_their_own_list_until_it_is_refused_by_name(live):
    live.send(*one_query_id(400)).finish()
    feedback = live.outputs["feedback-sessions"]
    assert len(feedback) > 20
    assert all(record["session"][1:] == record["query"][1:] for record in feedback)
    assert len(feedback) + len(live.outputs["rejects"]) >= 199
    assert all("`query_id` is shared" in reject["reason"] for reject in live.outputs["rejects"])
