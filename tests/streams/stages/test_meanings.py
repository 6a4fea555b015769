"""What sessions, feedback sessions, orphans and satisfaction mean."""

from dataclasses import replace

import pytest

from models.sessions.rules import SessionRules
from streams.settings import PipelineSettings
from tests.events import MIN, at, click, clock_to, convert, dwell, end, show
from tests.running import Embedded


def feedback(live):
    return [
        (
            record["impression"],
            "".join("S" if r["satisfied"] else "u" if r["clicked"] else "-" for r in record["results"]),
        )
        for record in live.outputs["feedback-sessions"]
    ]


def orphans(live):
    return {name.partition(".")[2]: count for name, count in live.counts.items() if name.startswith("orphan_clicks.")}


def test_ten_results_clicked_at_2_3_and_7_make_a_feedback_session_of_seven(live):
    live.send(show(0, results="abcdefghij"), click(5, "g"), click(50, "b"), click(55, "c")).finish()
    assert feedback(live) == [("i1", "-uS---S")]
    (record,) = live.outputs["feedback-sessions"]
    assert [result["click_order"] for result in record["results"]] == [None, 2, 3, None, None, None, 1]


def test_no_click_no_feedback_session(live):
    assert feedback(live.send(show(0), show(1, "i2", results="")).finish()) == []
    assert live.counts["impressions"] == 2


def test_a_result_listed_twice_keeps_its_first_rank(live):
    assert feedback(live.send(show(0, results="abac"), click(1, "a")).finish()) == [("i1", "S")]


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ([show(39.999, "i2")], (0, 1)),
        ([show(40, "i2")], (1, 0)),
        ([click(15, "b", dwell_s=1)], (0, 1)),
        ([show(15, "i2"), dwell(60, "a", 45)], (1, 0)),
        ([show(90, "i2"), dwell(95, "a", 2)], (0, 1)),
        ([dwell(20, "a", 10), dwell(50, "a", 40)], (1, 0)),
        ([show(15, "i2"), convert(100, "a")], (1, 0)),
        ([click(12, "never shown"), click(13, "a", "never sent")], (1, 0)),
        ([end(11)], (1, 0)),
    ],
)
def test_satisfaction(live, after, verdict):
    assert live.send(show(0), click(10, "a"), *after).finish().urls()["a"] == verdict


def test_counters_follow_each_event_without_waiting_for_the_clock(live):
    assert live.send(show(0), click(5, "a")).urls() == {}
    assert live.send(click(10, "b", dwell_s=31)).urls() == {"a": (0, 1), "b": (1, 0)}
    assert live.send(convert(20, "a")).urls() == {"a": (1, 0), "b": (1, 0)}
    versions = [signal["version"] for signal in live.outputs["rerank-signals"]]
    assert versions == sorted(set(versions))


def test_an_event_out_of_order_corrects_the_counters(live):
    assert live.send(show(0), click(5, "a"), show(100, "i2")).urls() == {"a": (1, 0)}
    assert live.send(click(10, "b")).urls() == {"a": (0, 1), "b": (1, 0)}


def test_domains_come_from_the_result_its_url_or_the_catalogue(live):
    results = [
        {"url": "https://en.wikipedia.org/a"},
        {"id": "x", "url": "https://shop.test/x", "domain": "acme"},
        "y",
        "z",
    ]
    clicks = [click(n, name, dwell_s=40) for n, name in enumerate(["https://en.wikipedia.org/a", "x", "y", "z"], 1)]
    live.send({"type": "item", "id": "y", "domain": "acme"}, show(0, results=results), *clicks)
    _, domains = live.outputs.counters()["default", "s"]
    assert domains == {"wikipedia.org": {"sat": 1, "unsat": 0}, "acme": {"sat": 2, "unsat": 0}}


def test_a_session_closes_after_30_minutes_without_an_event(live):
    assert feedback(live.send(show(0), click(10, "b"), *clock_to(30 * MIN + 9))) == []
    assert feedback(live.send(*clock_to(30 * MIN + 10))) == [("i1", "-S")]
    assert live.outputs["feedback-sessions"][0]["time"] == at(30 * MIN + 10)


def test_a_session_closes_at_its_end_once_the_clock_has_passed_it(live):
    assert feedback(live.send(show(0), end(20), click(10, "a"))) == []
    assert feedback(live.send(*clock_to(21))) == [("i1", "S")]


@pytest.mark.parametrize("closing", [[end(20)], []])
@pytest.mark.parametrize("pause", [31 * MIN, 300 * MIN])
def test_an_id_used_again_starts_empty_at_a_higher_version(live, closing, pause):
    live.send(show(0), click(10, "a", dwell_s=1), *closing, *clock_to(pause), show(pause))
    assert live.urls() == {}
    assert live.send(click(pause + 1, "b")).finish().urls() == {"b": (1, 0)}
    assert feedback(live) == [("i1", "u"), ("i1", "-S")]
    assert len(live.outputs.feedback()) == 2


def test_the_latest_impression_takes_clicks_until_its_session_closes(live):
    assert feedback(live.send(show(0), click(29 * MIN, "a")).finish()) == [("i1", "S")]


def test_an_older_impression_is_published_after_five_minutes_without_a_click_and_again_if_it_gets_more(live):
    live.send(show(0), show(60, "i2"), click(5 * MIN, "a"), click(9 * MIN, "b"), click(14 * MIN, "c"))
    assert feedback(live.send(*clock_to(15 * MIN))) == [("i1", "SS")]
    assert feedback(live.finish()) == [("i1", "SS"), ("i1", "SSS")]
    first, second = live.outputs["feedback-sessions"]
    assert (second["id"], first["version"], second["version"]) == (first["id"], 1, 2)
    assert (live.counts["feedback_sessions"], live.counts["amended_feedback_sessions"]) == (1, 1)


def test_a_click_that_comes_after_its_list_was_published_amends_it(live):
    live.send(show(0), click(5, "a"), show(60, "i2"), *clock_to(10 * MIN))
    live.send(click(10, "b"), click(10, "b")).finish()
    assert feedback(live) == [("i1", "S"), ("i1", "uS")]
    assert live.urls() == {"a": (0, 1), "b": (1, 0)}
    assert (orphans(live), live.counts["duplicates"]) == ({}, 1)


@pytest.mark.parametrize("closing", [[end(20)], []])
def test_a_click_on_an_old_tab_joins_its_list_and_is_published_after_a_minute(live, closing):
    live.send(show(0), click(5, "a"), *closing, *clock_to(100 * MIN)).send(click(120 * MIN, "c"))
    assert feedback(live.send(*clock_to(121 * MIN))) == [("i1", "S"), ("i1", "S-S")]
    assert (live.urls(), live.finish().counts["sessions"]) == ({"a": (1, 0), "c": (1, 0)}, 1)


@pytest.mark.parametrize("click_s", [15, 10, 8])
def test_a_click_waits_for_its_impression_even_if_stamped_before_it(live, click_s):
    assert feedback(live.send(click(click_s, "b"), show(10)).finish()) == [("i1", "-S")]
    assert orphans(live) == {}


def test_orphans_are_counted_by_cause(live):
    live.send(show(0), click(1, "z"), click(2, "a", "i9"), end(3), convert(5, "a", "other")).finish()
    assert orphans(live) == {"result_not_shown": 1, "impression_unknown": 1}
    assert (feedback(live), live.urls()) == ([], {})


def test_an_event_delivered_twice_counts_once_even_after_closing(live):
    events = [show(0), click(5, "a"), click(9, "a"), dwell(10, "a", 1), convert(11, "b"), end(20)]
    live.send(*events, *events, *clock_to(5 * MIN), *events).finish()
    assert (live.counts["duplicates"], live.counts["clicks"]) == (12, 2)
    assert (feedback(live), live.urls()) == ([("i1", "uS")], {"a": (0, 2), "b": (1, 0)})


def test_a_click_sent_again_may_add_its_dwell(live):
    assert live.send(show(0), click(5, "a"), click(5, "a", dwell_s=3)).finish().urls() == {"a": (0, 1)}


def test_an_impression_stamped_again_on_retry_counts_once(live):
    live.send(show(0), click(5, "a"), show(7), click(50, "b")).finish()
    assert (feedback(live), live.counts["impressions"], live.counts["duplicates"]) == ([("i1", "SS")], 1, 1)


def test_apps_share_no_state(live):
    live.send(show(0, app="shop"), click(1, "a", app="help"), click(2, "b", app="shop")).finish()
    assert (feedback(live), orphans(live)) == ([("i1", "-S")], {"impression_unknown": 1})
    assert list(live.outputs.counters()) == [("shop", "s")]


def test_a_session_past_its_limit_is_refused_more_events_but_can_end():
    with Embedded(replace(PipelineSettings(), session=SessionRules(max_session_events=3))) as live:
        live.send(show(0), click(1, "a"), click(2, "b"), click(3, "c"), end(4), *clock_to(5))
    assert [(r["kind"], r["source"]["line"]) for r in live.outputs["rejects"]] == [("too_large", 4)]
    assert feedback(live) == [("i1", "uS")]
