"""The holdout counts searches, people and purchases once each."""

import asyncio

import pytest

from tests.events import DAY, MIN, at, click, show
from tests.streams.stages.test_rerank import controlled


def report(*events):
    with controlled(holdout=0.5) as live:
        live.send(*sorted(events, key=lambda event: event["time"])).finish()
        return asyncio.run(live.pipeline.service.ranker("default"))


def conversion(time_s, session, action, order=None):
    fields = {"session": session, "user": "u", "time": at(time_s), "result": "a", "value": 20}
    return {"type": "conversion", "action": action, "id": order, **fields}


def test_going_back_to_a_list_is_no_new_search_and_a_user_is_one_person():
    who = {"arm": "goalstream", "user": "u"}
    back = [show(0, **who), click(1, "a", dwell_s=60), show(80, "again", **who)]
    arm = report(*back, show(DAY, session="t", **who))["arms"]["goalstream"]
    assert [arm[name] for name in ("people", "sessions", "pages", "satisfied")] == [1, 2, 2, 0.5]


@pytest.mark.parametrize(
    ("first", "second", "later_s", "count"),
    [
        (("add_to_cart", "event 1"), ("purchase", "order 1"), DAY, 1),
        (("purchase", "order 1"), ("purchase", "order 1"), DAY, 1),
        (("purchase", "order 1"), ("purchase", "order 2"), DAY, 2),
        (("purchase",), ("purchase",), 8 * DAY, 2),
    ],
)
def test_one_purchase_counts_once(first, second, later_s, count):
    events = [show(0, arm="holdout", user="u"), conversion(MIN, "s", *first), conversion(later_s, "t", *second)]
    arm = report(*events)["arms"]["holdout"]
    assert (arm["conversions"], arm["value"]) == (count, 20 * count)


def test_people_in_both_arms_and_unknown_arms_are_told():
    events = [show(n * DAY, session=n, user="u", arm=arm) for n, arm in enumerate(["holdout", "goalstream", "control"])]
    warning = report(*events)["holdout_warning"]
    assert ("both arms: 1." in warning, "left out: control." in warning) == (True, True)
    assert report(events[0])["holdout_warning"] is None
