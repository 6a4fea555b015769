"""Faults that users of other search and streaming tools have met, each with the right outcome.

Those of workers dying, stalling and restarting need real servers, and are in `tests/system`.
"""

import json

import pytest

from models.keys import normal_query
from models.sessions.session import Session
from models.text.clusters import MicroClusters
from models.text.vectors import term_weights
from tests.events import DAY, HOUR, MIN, at, click, clock_to, convert, other_traffic, show, write_log
from tests.rewrites import ubi_event, ubi_query
from tests.running import Embedded, goalstream
from tests.streams.stages.test_goals import CARS, CATS, GUITARS, ids, members, searches
from tests.streams.stages.test_meanings import feedback, orphans


def test_a_click_before_its_list(live):
    with Embedded() as in_order:
        in_order.send(show(0), click(5, "b")).finish()
    assert live.send(click(5, "b"), show(0)).finish().outputs.feedback() == in_order.outputs.feedback() != {}


def test_an_orphan_click_leaves_nothing_behind(live):
    live.send(click(0, "b", "r9", "lost"), show(10), click(12, "a"), *clock_to(2 * HOUR))
    assert (feedback(live), orphans(live)) == ([("i1", "S")], {"impression_unknown": 1})
    assert ("default", "lost") not in live.open_sessions


def test_impressions_of_each_result_are_not_counted_on_top_of_the_list(live):
    live.send(
        ubi_query(at(0)), *(ubi_event(at(1), "impression", name) for name in "ab"), ubi_event(at(4), "click", "b")
    )
    common = {"id": "r1", "session": "m", "timestamp": at(0)}
    live.send({"event": "ranking", "items": [{"id": name} for name in "abc"], **common})
    live.send(
        *(
            {"event": "interaction", "type": kind, "ranking": "r1", "item": "b", **common}
            for kind in ("impression", "click")
        )
    )
    assert (sorted(feedback(live.finish())), live.counts["impressions"], live.counts["clicks"]) == (
        [("q1", "-S"), ("r1", "-S")],
        2,
        2,
    )


def test_a_conversion_with_no_list(live):
    purchase = {"event": "interaction", "id": "e", "type": "purchase", "item": "b", "session": "s", "timestamp": at(0)}
    live.send(purchase, convert(1, "b"), ubi_event(at(2), "purchase", "b", None)).finish()
    assert live.counts == {"records": 3, "conversions": 3, "orphan_conversions.no_search": 3}


def test_several_surfaces(live):
    shop, help_ = (
        searches(0, [wish[:1]] * 50, [CARS[0], CATS[0]], app=app) for app, wish in (("shop", CARS), ("help", CATS))
    )
    live.send(*shop, *help_).finish()
    assert [live.goals("jaguar", app)["goals"][0]["results"][0] for app in ("shop", "help")] == ["car0", "cat0"]


def test_one_id_on_different_events(live):
    live.send(
        click(1, "a", "r1", "s1", id="e1"), click(1, "a", "r1", "s1", id="e1"), click(1, "z", "r2", "s2", id="e1")
    )
    assert (live.counts["clicks"], live.counts["duplicates"]) == (2, 1)


def test_a_bot(live):
    bot = [ubi_query(at(300 + n / 9), f"b{n}", ["car0", "cat0"], "jaguar") for n in range(500)]
    bot += [ubi_event(at(300 + n / 9), "click", "car0", f"b{n}", f"bot{n}") for n in range(500)]
    live.send(*searches(0, [CATS[:1]] * 20, [CARS[0], CATS[0]]), *bot).finish()
    assert live.goals("jaguar")["goals"][0]["results"][0] == "cat0"
    assert (live.counts["capped_pages"] > 490, live.outputs["drift-alerts"]) == (True, [])


def test_null_sessions_never_form_one_session(live):
    for client in ("c1", "c2", "c3"):
        event = ubi_event(at(1), "click", "a", client, None, client_id=client)
        event["event_attributes"]["session_id"] = "mobile" if client == "c3" else None
        live.send(ubi_query(at(0), client, client_id=client), event)
    assert sorted(record["session"] for record in live.finish().outputs["feedback-sessions"]) == ["c1", "c2", "mobile"]


@pytest.mark.parametrize("asked", [1736071200000, None])
def test_mixed_time_formats(live, asked):
    times, pages = ["2025-01-05T10:00:04Z", "2025-01-05T10:00:05.000+0000", "2025-01-05T10:00:06"], []
    live.pipeline.on_closed = pages.append
    live.send(
        ubi_query(0, timestamp=asked),
        *(ubi_event(0, "click", name, timestamp=t) for name, t in zip("abc", times, strict=True)),
    ).finish()
    assert [[click.time_ms - 1736071200000 for click in page.clicks] for page in pages] == [[4000, 5000, 6000]]


def test_a_wrong_device_clock(live):
    live.wall_ms = at(MIN)
    live.send(show(0), click(365 * DAY, "a"), show(10, "r2"), click(12, "b", "r2"))
    assert (live.counts["rejected.future"], live.clock_ms, feedback(live)) == (1, at(10), [])
    assert feedback(live.finish()) == [("r2", "-S")]


@pytest.mark.parametrize(
    "record",
    [
        *(
            {"query_id": "q1", "user_query": "q", f"query_response_{name}_ids": ["a", "b"]}
            for name in ("hit", "object", "objects")
        ),
        {"queryId": "q1", "userQuery": "q", "queryResponse": {"queryResponseHitIds": ["a", "b"]}},
    ],
)
def test_a_renamed_hit_list(live, record):
    assert feedback(live.send(record | {"timestamp": at(0)}, ubi_event(at(1), "click", "b")).finish()) == [("q1", "-S")]


def test_an_id_that_is_a_list(live):
    live.send(
        ubi_query(at(0), hits=["a", ["b"], 7, ["x", "y"], "e"]),
        *(ubi_event(at(40 * n), "click", name) for n, name in enumerate("b7e")),
    )
    assert (feedback(live.finish()), live.counts["unusable_ids"]) == ([("q1", "-SS-S")], 1)


def test_separators_in_keys(tmp_path):
    pairs = {"usb 3/4": "p", "a:b": "c", "a": "b:c"}
    with Embedded(folder=tmp_path) as live:
        for number, (query, item) in enumerate(pairs.items()):
            live.send(*searches(300 * number, [[{"id": item}]] * 20, [{"id": item}], query)).finish()
    with Embedded(folder=tmp_path) as live:
        assert {live.goals(query)["query"]: members(live.goals(query)) for query in pairs} == {
            q: [[item]] for q, item in pairs.items()
        }


def test_state_does_not_only_grow(live):
    def rows():
        return live.pipeline.store._db.execute(
            "SELECT (SELECT count(*) FROM residents) + count(*) FROM entries"
        ).fetchone()[0]

    searched = [
        (ubi_query(at(n), f"q{n}", query=f"once {n}"), ubi_event(at(n), "click", "a", f"q{n}", f"s{n}"))
        for n in range(2000)
    ]
    live.send(*(record for pair in searched for record in pair)).wait(3 * HOUR)
    assert rows() > 2000
    for day in range(1, 120):
        live.wait(DAY - MIN - 2).wait(2).send(
            *(ubi_query(at(day * (DAY - MIN)), f"{day}-{n}", client_id=f"c{n}") for n in range(2))
        )
    assert rows() < 250


@pytest.mark.parametrize("command", ["replay", "check"])
def test_silent_zeros(tmp_path, command):
    records = [
        *(ubi_query(at(n), f"q{n}") for n in range(100)),
        *(ubi_event(at(n), "result_tap", "a", f"q{n}") for n in range(40)),
    ]
    done = goalstream(command, write_log(tmp_path / "log", records))
    assert all(words in done.stdout + done.stderr for words in ("no clicks", "40 result_tap", "--click-actions"))
    named = goalstream("replay", tmp_path / "log", "--click-actions", "result_tap", "--json")
    assert json.loads(named.stdout)["feedback_sessions"] == 40


def test_text_without_spaces(live):
    results = [{"id": title, "title": title} for title in ("苹果手机价格", "苹果手机评测", "苹果派做法", "苹果派食谱")]
    live.send(*searches(0, [[one] for one in results] * 10, results, "苹果")).finish()
    assert sorted(goal["label"] for goal in live.goals("苹果")["goals"]) == ["苹果手机", "苹果派"]


def test_c_plus_plus_and_c_sharp():
    assert len({normal_query(query) for query in ("c++ book", "c# book", "c book")}) == 3
    assert term_weights("C++ primer", "") != term_weights("C# primer", "")


def test_a_growing_vocabulary():
    river = MicroClusters([], 0)
    for vector in ({"jaguar": 1.0, "car": 1.0}, {"jaguar": 1.0, "habitat": 1.0}, {}, {"guitar": 1.0}):
        river.learn(vector, min_cosine=0.4)
    assert [set(terms) for _, terms in river.micros()] == [{"jaguar", "car", "habitat"}, {"guitar"}]


def test_a_faded_goal_retires_and_its_id_is_not_reused(live):
    boats = [{"id": f"boat{n}", "title": "Speed boat"} for n in range(2)]

    def goals_after(day, wishes):
        live.send(*other_traffic(max(day - 79, 0), day))
        live.send(*searches(day * DAY, wishes * 30, [*CARS, *CATS, *GUITARS, *boats])).finish()
        return {goal["results"][0][:3]: goal["id"] for goal in live.goals("jaguar")["goals"]}

    first = goals_after(0, [CARS, CATS, GUITARS])
    goals_after(80, [CATS, GUITARS])
    last = goals_after(160, [CATS, GUITARS, boats])
    assert last.pop("boa") not in first.values()
    assert last == {name: first[name] for name in first.keys() - {"car"}} != {}


def test_noise_is_not_shown_as_goals(live):
    strays = [CATS[0], GUITARS[0], {"id": "odd", "title": "Crossword"}]
    live.send(*searches(0, [CARS] * 30 + [[stray] for stray in strays], [*CARS, *strays])).finish()
    assert members(live.goals("jaguar")) == [ids(CARS)]


def test_an_event_that_makes_a_handler_raise_is_set_aside(live, monkeypatch):
    add = Session.add
    monkeypatch.setattr(Session, "add", lambda self, event: add(self, event) if event.time_ms != at(1) else 1 / 0)
    live.send(show(0), b"not JSON", click(1, "a"), click(2, "b")).finish()
    assert [reject["source"]["line"] for reject in live.outputs["rejects"]] == [2, 3]
    assert "ZeroDivisionError" in live.outputs["rejects"][1]["reason"]
    assert (feedback(live), live.pipeline.route.offset) == ([("i1", "-S")], 4)
