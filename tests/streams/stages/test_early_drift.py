"""A busy query with no `end` events: alerts from first clicks, and what must not be taken for drift."""

import json
from random import Random

import pytest

from models.records import Source
from tests.events import MIN, at, click, show
from tests.streams.stages.test_drift import MIXED, share_of, traffic
from tests.streams.stages.test_goals import CARS, CATS, GUITARS

CHANGE = 40 * MIN


def busy(after, seconds=CHANGE + 10 * MIN, before=(0.75, 0.25, 0), shown_at=lambda _: MIXED):
    events = traffic(seconds, lambda n: before if n < CHANGE else after, shown_at, spacing_s=1)
    return sorted(events, key=lambda event: event["time"])


def steady(seconds):
    return busy((0.75, 0.25, 0), seconds)


def alerts(live, events):
    return live.send(*events).finish().outputs["drift-alerts"]


def seconds_after_the_change(alert):
    return (alert["time"] - at(CHANGE)) / 1000


@pytest.mark.parametrize(
    ("kind", "after", "word"), [("shift", (0.25, 0.75, 0), "cat"), ("new_goal", (0.4, 0.1, 0.5), "guitar")]
)
@pytest.mark.slow
def test_one_alert_comes_within_five_minutes_and_closed_pages_add_none(live, kind, after, word):
    (alert,) = alerts(live, busy(after, CHANGE + 50 * MIN))
    assert alert["kind"] == kind
    assert 0 < seconds_after_the_change(alert) < 5 * MIN
    assert share_of(word, alert["after"]) > share_of(word, alert["before"]) + 0.25


@pytest.mark.parametrize("later", [MIXED[::-1], [*CATS, *GUITARS, *CARS]], ids=["reversed", "regrouped"])
@pytest.mark.slow
def test_a_new_order_is_not_drift(live, later):
    assert alerts(live, busy((0.75, 0.25, 0), shown_at=lambda n: MIXED if n < CHANGE else later)) == []


def test_a_replaced_result_is_not_drift(live):
    old = json.dumps(CARS[0]["id"])
    events = [
        json.dumps(event).replace(old, '"new"').encode() if int(event["session"][1:]) >= CHANGE else event
        for event in steady(CHANGE + 10 * MIN)
    ]
    assert alerts(live, events) == []


def bot_searches(who, times_s, result, click_after_s=0, **click_fields):
    return [
        event | who
        for n, at_s in enumerate(times_s)
        for event in (
            show(at_s, f"b{n}", MIXED, "jaguar", f"b{n}"),
            click(at_s + click_after_s, result["id"], f"b{n}", f"b{n}", **click_fields),
        )
    ]


@pytest.mark.parametrize("who", [{"session": "bot"}, {"user": "bot"}], ids=["session", "user"])
@pytest.mark.slow
def test_a_bot_is_not_drift(live, who):
    bot = bot_searches(who, [CHANGE + n / 3 for n in range(900)], GUITARS[0], click_after_s=0.1)
    assert alerts(live, sorted(steady(CHANGE + 10 * MIN) + bot, key=lambda event: event["time"])) == []
    assert len(live.goals("jaguar")["goals"]) == 2


def test_a_crawler_that_never_clicks_is_no_outage(live):
    crawler = [show(CHANGE + n / 10, query=f"q{n}", session=f"c{n}") for n in range(3000)]
    assert alerts(live, sorted(steady(CHANGE + 10 * MIN) + crawler, key=lambda event: event["time"])) == []


def spoil(events, how):
    """For ten minutes. In every case the cars' users are hit hardest, which alone would look like drift."""
    cars, random, sent = {car["id"] for car in CARS}, Random(2), []
    for event in events:
        hit = event["type"] == "click" and at(CHANGE) <= event["time"] < at(CHANGE + 10 * MIN)
        if hit and how == "clicks_vanished" and (event["result"] in cars or random.random() < 0.5):
            continue
        if hit and how == "clicks_orphaned" and event["result"] in cars:
            event = event | {"result": "renamed"}
        if hit and how == "clicks_late" and event["result"] in cars:
            event = event | {"time": event["time"] - 60 * 60_000}
        sent.append(event)
    return sent


@pytest.mark.parametrize("trouble", ["clicks_vanished", "clicks_orphaned", "clicks_late"])
@pytest.mark.slow
def test_an_outage_is_one_alert_for_the_app_and_no_drift_and_pauses_nothing(live, trouble):
    (alert,) = alerts(live, spoil(steady(CHANGE + 30 * MIN), trouble))
    assert (alert["kind"], alert["trouble"], alert["query"]) == ("data_quality", trouble, "")
    assert 0 < seconds_after_the_change(alert) < 3 * MIN
    assert live.goals("jaguar")["sessions"] == live.counts["feedback_sessions"]
    assert live.goals("jaguar")["goals"][0]["share"] == pytest.approx(0.77, abs=0.1)
    assert live.history("jaguar")["periods"][-1]["end"] > at(CHANGE + 29 * MIN)
    assert live.overview()["trouble"] is None


def test_an_outage_spares_other_apps_and_shows_while_it_lasts(live):
    broken = spoil(steady(CHANGE + 5 * MIN), "clicks_orphaned")
    sound = [event | {"app": "other"} for event in steady(CHANGE + 5 * MIN)]
    live.send(*sorted(broken + sound, key=lambda event: event["time"]))
    assert (live.overview()["trouble"], live.overview("other")["trouble"]) == ("clicks_orphaned", None)


def test_one_client_cannot_cause_an_outage(live):
    live.send(*(events := steady(10 * MIN))[:-400])
    for n, event in enumerate(events[-400:]):
        orphans = [click((event["time"] - at(0)) / 1000, "x", session=f"{n}-{more}") for more in range(3)]
        live.send(*orphans, source=Source(client="aa")).send(event)
    assert live.finish().outputs["drift-alerts"] == []


@pytest.mark.slow
def test_our_own_re_ranking_is_not_drift(live):
    """The engine puts last what most users want. From the 500th search, they are shown our order."""
    engine, random, orders = [*GUITARS, *CATS, *CARS], Random(3), set()
    for n in range(1300):
        ranked = live.rerank(session=f"s{n}", query="jaguar", results=engine)["results"] if n >= 500 else ()
        shown = [engine[one["engine_rank"] - 1] | {"engine_rank": one["engine_rank"]} for one in ranked] or engine
        orders.add(shown[0]["id"])
        wish = {result["id"] for result in (CARS if random.random() < 0.7 else CATS)}
        clicks = [
            click(n * 600 + rank, result["id"], session=f"s{n}", dwell_s=60)
            for rank, result in enumerate(shown, 1)
            if random.random() < rank**-0.5 * (0.8 if result["id"] in wish else 0.02)
        ]
        live.send(show(n * 600, results=shown, query="jaguar", session=f"s{n}"), *clicks)
    assert orders & {car["id"] for car in CARS}
    assert live.finish().outputs["drift-alerts"] == []


def test_badly_served_goals_are_listed_with_the_reason(live):
    live.send(*traffic(400, lambda _: [0.5, 0.5, 0], lambda _: [*GUITARS, *CATS, *CARS])).finish()
    found = {"car" in one["goal"]["label"].lower(): one["goal"] for one in live.overview()["badly_served"]}
    assert (found[True]["problems"], found[True]["first_rank"]) == (["far_down"], 6)
    assert (found[False]["problems"], found[False]["satisfaction"] < 0.1) == (["unsatisfied"], True)


@pytest.mark.parametrize("who", [{"session": "bot"}, {"user": "bot"}], ids=["session", "user"])
def test_a_bot_lifts_no_result_to_the_top(live, who):
    bot = bot_searches(who, range(24_000, 24_300), GUITARS[1], dwell_s=60)
    live.send(*traffic(400, lambda _: [0.7, 0.3, 0], spacing_s=60), *bot).finish()
    ranked = [result["id"] for result in live.rerank(session="new", query="jaguar", results=MIXED)["results"]]
    assert ranked.index(GUITARS[1]["id"]) >= 3
