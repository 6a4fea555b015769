"""Grouping, from events to replies."""

import pytest

from models.goals.settings import METHODS, GoalSettings
from models.grouping.sorting import ORDERS
from models.simulation.corpus import DEMO_QUERIES
from streams.settings import PipelineSettings
from tests.events import click, show
from tests.running import Embedded
from tests.streams.stages.test_goals import CARS, CATS, EVERYTHING, ids, searches

SUN = DEMO_QUERIES[0]


def grouped(reply):
    return [group["results"] for group in reply["groups"]]


def with_goals(**settings):
    return Embedded(PipelineSettings(goals=GoalSettings(**settings)))


@pytest.mark.parametrize("scope", ["page", "session"])
@pytest.mark.parametrize("form", ["clicked", "skipped"])
@pytest.mark.parametrize("method", METHODS)
def test_one_user_wants_the_star_and_one_the_newspaper_and_each_gets_their_own_group(method, form, scope):
    results, events = [document.as_result() for document in SUN.documents if document.goal], []
    wanted = {goal: [d.url for d in SUN.documents if d.goal == goal] for goal in ("star", "newspaper")}
    for number in range(40):
        goal, common = ["star", "newspaper"][number % 2], {"session": f"s{number}"}
        events.append(show(60 * number, results=results, query="the sun", user=goal, **common))
        events += [click(60 * number + n, url, **common) for n, url in enumerate(wanted[goal], 1)]
    with with_goals(goal_method=method, pseudo_document=form, pseudo_document_scope=scope) as live:
        reply = live.send(*events).finish().group(query="The Sun", results=results)
    assert sorted(grouped(reply)) == sorted(wanted.values())
    assert reply["basis"] == ("clicks" if method == "mixture" else "clicked_text")


@pytest.mark.parametrize("method", ["mixture", "cuckoo"])
def test_a_query_with_no_clicks_is_grouped_by_text_and_the_reply_says_so(method):
    documents = DEMO_QUERIES[2].documents
    with with_goals(goal_method=method) as live:
        reply = live.group(query="java", results=[document.as_result() for document in documents])
    assert reply["basis"] == "text"
    assert sorted(grouped(reply)) == sorted(
        [d.url for d in documents if d.goal == goal] for goal in DEMO_QUERIES[2].mix
    )


@pytest.mark.parametrize(
    "results", [[], [{"id": "bare"}], [{"id": n, "title": f"w{n % 7} w{n}"} for n in range(1000)]], ids=len
)
@pytest.mark.parametrize("order", ORDERS)
def test_every_order_gives_each_result_once(live, order, results):
    reply = live.group(query="q", results=results, order=order, within="pagerank", tree=True)
    assert sorted([*(name for group in grouped(reply) for name in group), *reply["other"]]) == ids(results)


def test_the_sessions_own_goal_comes_first(live):
    live.send(*searches(0, [CARS, CARS, CATS] * 20)).finish()
    live.send(show(700, results=CATS, query="big cats", session="me"), click(701, "cat2", session="me", dwell_s=60))
    request = {"query": "jaguar", "results": [CARS[0], CATS[0]]}
    assert (
        grouped(live.group(**request))
        == grouped(live.group(**request, session="me", order="share"))
        == [["car0"], ["cat0"]]
    )
    assert grouped(live.group(**request, session="me")) == [["cat0"], ["car0"]]


def test_most_visited_is_corrected_for_position(live):
    results = [CARS[0], *({"id": f"filler{n}"} for n in range(8)), CARS[1]]
    live.send(*searches(0, [CARS[:2], CARS[:2], CARS[:1]] * 20, results)).finish()
    assert grouped(live.group(query="jaguar", results=CARS[:2])) == [["car0", "car1"]]
    assert grouped(live.group(query="jaguar", results=CARS[:2], within="visits")) == [["car1", "car0"]]


def test_pagerank_follows_the_catalogues_links_or_else_users_moves(live):
    for number in range(30):
        time_s, session = 10 * number, f"s{number}"
        live.send(show(time_s, results=CARS, query="jaguar", session=session))
        live.send(click(time_s + 1, f"car{number % 2}", session=session), click(time_s + 2, "car2", session=session))
    request = {"query": "jaguar", "results": CARS, "within": "pagerank"}
    assert grouped(live.finish().group(**request)) == [["car2", "car0", "car1"]]
    live.send(*({"type": "item", "id": name, "links": ["car1"]} for name in ("car0", "car2")))
    assert grouped(live.group(**request)) == [["car1", "car0", "car2"]]


def test_a_tree_has_labelled_sub_goals_where_there_are_some(live):
    titles = ["Used car dealer", "Used car prices", "Car spare parts", "Spare parts for a car"]
    cars = [{"id": f"car{n}", "title": title} for n, title in enumerate(titles)]
    live.send(*searches(0, [cars, cars, CATS[:2]] * 30, [*cars, *EVERYTHING[3:]])).finish()
    request = {"query": "jaguar", "results": [*cars, *CATS[:2]]}
    of_cars, of_cats = live.group(**request, tree=True)["groups"]
    assert [child["results"] for child in of_cars["children"]] == [["car0", "car1"], ["car2", "car3"]]
    assert "parts" in of_cars["children"][1]["label"].lower()
    assert "children" not in of_cats | live.group(**request)["groups"][0]
