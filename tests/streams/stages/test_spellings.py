"""One thing that is spelt in two ways, and one action that is logged twice."""

from random import Random

import pytest

from tests.events import click, convert, dwell, show
from tests.streams.stages.test_goals import members, searches
from tests.streams.stages.test_meanings import feedback, orphans


@pytest.mark.parametrize("seed", range(4))
def test_a_double_click_is_one_click_and_no_bounce(live, seed):
    events = [show(0), click(3, "a"), click(3.1, "a"), click(3.9, "a"), click(4.5, "a"), show(120, "i2", "bc")]
    for event in Random(seed).sample(events, len(events)):
        live.send(event)
    assert live.finish().urls() == {"a": (1, 0)}
    assert (live.counts["clicks"], live.counts["duplicates"]) == (1, 3)


def test_the_second_of_two_reports_may_bring_the_dwell(live):
    assert live.send(show(0), click(3, "a"), click(3.1, "a", dwell_s=2)).finish().urls() == {"a": (0, 1)}


@pytest.mark.parametrize("between", [[click(3.2, "b")], [dwell(3.2, "a", 0.2)]])
def test_clicks_with_something_between_are_two(live, between):
    live.send(show(0), click(3, "a"), *between, click(3.4, "a")).finish()
    assert live.urls()["a"] == (1, 1)


@pytest.mark.parametrize("clicked", ["i1", "i2"])
def test_a_list_that_is_logged_twice_under_two_ids_is_one_list(live, clicked):
    live.send(show(0), show(0.05, "i2"), click(3, "b", clicked), dwell(5, "b", 2, clicked)).finish()
    assert (feedback(live), live.counts["impressions"], live.counts["duplicates"]) == ([("i1", "-u")], 1, 1)


def test_a_conversion_that_is_logged_twice_is_one(live):
    purchase = {"action": "purchase", "value": 5}
    live.send(show(0), convert(3, "a"), *(convert(second, "a") | purchase for second in (3.1, 3.2, 9))).finish()
    assert (live.counts["conversions"], live.counts["duplicates"]) == (3, 1)


def test_a_rewritten_id_joins_its_list_with_its_dwell_and_its_conversion(live):
    clicks = [click(1, "7"), dwell(3, "7.0", 2), click(40, "https://shop.example/p/1"), click(42, "8")]
    live.send(show(0, results=["007", "/p/1/", "08", "008"]), *clicks, convert(43, "/p/1"), show(44, "i2"))
    live.send(clicks[0]).finish()
    assert (live.urls(), orphans(live)) == ({"007": (0, 1), "/p/1/": (1, 0)}, {"result_not_shown": 1})
    assert live.counts["duplicates"] == 1


def test_a_url_is_one_result_however_it_is_encoded_and_goals_give_it_as_sent(live):
    plain, encoded = ({"id": f"https://a.example/{name}?_sid=1"} for name in ("café", "caf%C3%A9"))
    live.send(*searches(0, [[plain]] * 10, [plain]), *searches(900, [[encoded]] * 10, [encoded])).finish()
    assert members(live.goals("jaguar")) == [["https://a.example/café"]]


@pytest.mark.parametrize("step", [1, -1])
def test_two_encodings_in_one_list_both_stay_and_the_first_takes_the_clicks(live, step):
    first, second = ["https://a.example/%7Eann", "https://a.example/~ann"][::step]
    urls = [first, "https://b.example/", second]
    results = [{"url": url} for url in [*urls, f"{second}?gclid=1"]]
    assert [result["id"] for result in live.rerank(session="s", query="q", results=results)["results"]] == urls
    assert live.send(show(0, results=results), click(3, second)).finish().urls() == {first: (1, 0)}
