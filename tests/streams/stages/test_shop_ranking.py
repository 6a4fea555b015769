"""Re-ranking as a shop uses it, on simulated traffic whose truth is known."""

import asyncio
from random import Random

import pytest

from streams.state.schema import BUYER_CODEC, buyer_key
from streams.wall import wall_ms
from tests.events import DAY, HOUR, MIN, T0, at, click, clock_to, convert, show, write_log
from tests.running import Embedded, goalstream
from tests.streams.stages.test_goals import CARS, CATS
from tests.streams.stages.test_rerank import controlled

PRODUCTS = [f"p{n}" for n in range(10)]


def visits(wanted, from_s=0, every_s=60, tag="s", results=PRODUCTS, **page):
    """A session for each wanted result, which it clicks and is satisfied with."""
    events = []
    for number, name in enumerate(wanted):
        time_s, session = from_s + number * every_s, f"{tag}{number}"
        events.append(show(time_s, results=results, session=session, **page))
        events.append(click(time_s + 0.5, name, session=session, dwell_s=40))
    return events


def order(live, results=PRODUCTS, **request):
    listed = [one if isinstance(one, dict) else {"id": one} for one in results]
    return [
        one["id"] for one in live.rerank(**{"session": "new", "query": "q", "results": listed} | request)["results"]
    ]


def report(live):
    return asyncio.run(live.pipeline.service.ranker("default"))


@pytest.mark.parametrize("where", ["results", "catalogue"])
@pytest.mark.slow
def test_price_stock_and_a_liking_for_a_brand_hold_for_products_never_seen(live, where):
    random = Random(1)

    def products(name, brand):
        fields = [
            {"price": random.randrange(10, 200), "in_stock": random.random() < 0.7, "brand": random.choice("ABCDE")}
            for _ in range(10)
        ]
        listed = [{"id": f"{name}-{n}", "fields": one} for n, one in enumerate(fields)]
        worth = [3 * one["in_stock"] - one["price"] / 100 + 1.5 * (one["brand"] == brand) for one in fields]
        if where == "catalogue":
            live.send(*({"type": "item"} | one for one in listed))
            listed = [{"id": one["id"]} for one in listed]
        return listed, listed[worth.index(max(worth))]["id"]

    hits = []
    for number in range(260):
        session, brand = f"s{number}", random.choice("ABCDE")
        for page in range(4):
            time_s, (listed, best) = number * 400 + page * 90, products(f"{session}-{page}", brand)
            request = {"session": session, "query": f"{number} {page}", "results": listed, "time": at(time_s)}
            if number >= 200 and page == 3:
                first = live.rerank(**request, explain=True)["results"][0]
                hits.append(first["id"] == best)
            live.send(request | {"type": "impression", "id": page}, click(time_s + 1, best, page, session, dwell_s=40))
    assert sum(hits) > 0.6 * len(hits)
    assert {"fields.price", "fields.brand.liking", "fields.brand.rate"} <= first["explain"].keys()


@pytest.mark.parametrize("page", [{"filters": {"in_stock": True}}, {"query": "", "filters": {"category": "boots"}}])
def test_filtered_and_browse_pages_are_learned_from(live, page):
    other = {"query": "", "filters": {"category": "hats"}}
    events = visits(["p6"] * 100, **page) + visits(["p3"] * 100, 30, tag="t", **other)
    live.send(*sorted(events, key=lambda event: event["time"])).finish()
    assert (order(live, **page)[0], order(live, **other)[0], live.outputs["goal-updates"]) == ("p6", "p3", [])


def test_a_query_never_seen_borrows_from_similar_ones(live):
    random, events = Random(1), []
    for number in range(300):
        word, wanted = random.choice([("battlefield", "p7"), ("skyrim", "p4")])
        events += visits([wanted], number * 200, tag=f"s{number}-", query=f"{word} {number}")
    live.send(*events).finish()
    assert [order(live, query=query)[0] for query in ("batlefield three", "elder scrolls skyrim")] == ["p7", "p4"]


def test_a_result_can_move_further_than_ten_places_unless_the_user_caps_it():
    results = [f"p{n}" for n in range(40)]
    for settings, place in (({}, 0), ({"max_move": 5}, 10)):
        with controlled(**settings) as live:
            live.send(*visits(["p15"] * 150, results=results)).finish()
            assert order(live, results).index("p15") == place


def test_a_conversion_with_no_click_is_a_satisfied_click_on_the_latest_list_that_showed_it(live):
    live.send(show(0, arm="holdout"), show(5, "i2", "cd"), show(10, "i3", "xy"), convert(20, "c"), convert(21, "a"))
    live.finish()
    records = {record["impression"]: record for record in live.outputs["feedback-sessions"]}
    assert live.urls() == {"a": (1, 0), "c": (1, 0)}
    assert records["i2"]["results"] == [
        {"id": "c", "clicked": True, "satisfied": True, "click_order": 1, "converted": True}
    ]
    assert (records["i1"]["arm"], records["i2"]["arm"], len(records)) == ("holdout", None, 2)


@pytest.mark.parametrize("when", ["at once", "after another search", "the next day"])
def test_what_is_bought_rises_above_what_is_clicked_more(live, when):
    random, events = Random(1), []
    for number in range(500):
        time_s, session, wanted = number * 600, f"s{number}", random.choices(["p0", "p1", "p5"], [2, 1, 2])[0]
        user = {"user": f"u{number}"} if when == "the next day" else {}
        events += [show(time_s, results=PRODUCTS, session=session, **user), click(time_s + 1, wanted, session=session)]
        if when == "after another search":
            events.append(show(time_s + 60, "i2", "xyz", "socks", session))
        if wanted == "p1":
            later_s = {"at once": 50, "after another search": 20 * MIN, "the next day": DAY}[when]
            events.append(convert(time_s + later_s, wanted, session + "-again" * bool(user)) | user)
    live.send(*sorted(events, key=lambda event: event["time"])).finish()
    assert order(live)[0] == "p1"
    joined = asyncio.run(live.insights.funnel("default", 8)).steps[2]
    assert (joined.passed, joined.losses) == (joined.entered, [])


def test_the_holdout_follows_the_user_and_counts_their_later_purchases():
    with controlled(holdout=0.5) as live:
        request = {"query": "q", "results": [{"id": "p0"}]}
        arms = {user: live.rerank(**request, session="a", user=user)["arm"] for user in map(str, range(1, 401))}
        assert all(live.rerank(**request, session="b", user=user)["arm"] == arms[user] for user in list(arms)[:40])
        searches, purchases = [], []
        for user, arm in arms.items():
            searches += visits(["p0"], int(user) * 60, tag=f"s{user}-", user=user, arm=arm)
            if arm == "goalstream" or int(user) % 4 == 0:
                purchases.append(convert(DAY + int(user), "p0", f"later{user}") | {"user": user, "value": 20})
        found = report(live.send(*searches, *purchases).finish())
    assert sum(arm["conversions"] for arm in found["arms"].values()) == len(purchases)
    assert found["value_gain_over_holdout"]["low"] < 15 < found["value_gain_over_holdout"]["high"]
    verdicts = [found[f"{name}gain_over_holdout"]["verdict"] for name in ("", "conversion_", "value_")]
    assert (verdicts, found["holdout_warning"]) == (["no evidence of a gain", "a gain", "a gain"], None)


def test_forgetting_a_user_erases_what_the_ranker_remembers_of_them(tmp_path):
    log = write_log(tmp_path / "log", visits(["p1"], user="anna") + visits(["p1"], 5, tag="t", user="bo"))
    goalstream("replay", log, "--data", tmp_path / "state")
    goalstream("forget", "--user", "anna", "--data", tmp_path / "state")
    with Embedded(folder=tmp_path / "state") as live:
        keys = {key for key, _ in live.pipeline.store.scan("ranker/0", "u:")}
        assert keys == {buyer_key("user", "bo"), buyer_key("session", "t0")}


@pytest.mark.parametrize(("subject", "name"), [("session", "s"), ("user", "anna")])
def test_a_forgotten_session_leaves_no_example_with_its_user_even_if_they_logged_in_late(tmp_path, subject, name):
    def examples():
        with Embedded(folder=tmp_path) as live:
            stored = (BUYER_CODEC.decode(raw) for _, raw in live.pipeline.store.scan("ranker/0", "u:"))
            return sum(len(buyer.examples) for apps in stored for buyer in apps.values())

    with Embedded(folder=tmp_path) as live:
        live.send(show(0), click(1, "a"), show(60, "i2", query="more"), show(20 * MIN, "i3", user="anna")).finish()
    assert examples() == 1
    goalstream("forget", f"--{subject}", name, "--data", tmp_path)
    assert examples() == 0


@pytest.mark.parametrize("is_search_late", [False, True])
def test_a_purchase_counts_in_the_arm_of_an_earlier_search_whichever_comes_first(is_search_late):
    search = visits(["p0"], user="anna", arm="holdout")
    purchase = [convert(DAY, "p0", "later") | {"user": "anna", "value": 20}, *clock_to(DAY + HOUR)]
    with controlled(holdout=0.5) as live:
        live.send(*(purchase if is_search_late else search)).send(*(search if is_search_late else purchase)).finish()
        assert report(live)["arms"]["holdout"]["conversions"] == 1


@pytest.mark.slow
def test_rates_are_exported_and_go_with_a_forgotten_query(tmp_path):
    goalstream("replay", write_log(tmp_path / "log", visits(["p6"] * 100)), "--data", tmp_path / "a")
    goalstream("export", tmp_path / "export.gz", "--data", tmp_path / "a")
    goalstream("import", tmp_path / "export.gz", "--data", tmp_path / "b")
    goalstream("forget", "--query", "q", "--data", tmp_path / "a")
    for name, count in (("a", 0), ("b", 1)):
        with Embedded(folder=tmp_path / name) as live:
            assert len(list(live.pipeline.store.scan("queries/0", "k:"))) == count


@pytest.mark.parametrize("query", [lambda _: "q", lambda number: f"fresh {number}"], ids=["one query", "many"])
def test_a_burst_of_fresh_sessions_lifts_no_product(live, query):
    live.send(*visits(Random(0).choices(PRODUCTS, [3, 2, 8, 1, 1, 1, 0.5, 0.5, 0.2, 0], k=300)))
    for number in range(200):
        live.send(*visits(["p9"], 5 * HOUR + number, tag=f"bot{number}-", query=query(number)))
    live.finish()
    assert (order(live)[0], order(live).index("p9") >= 5, order(live, query="new").index("p9") >= 3) == (
        "p2",
        True,
        True,
    )


def test_bounces_never_lift_a_result_where_users_have_taught_that_they_return_to_one(live):
    random = Random(1)
    for number in range(300):
        wanted, time_s, session = random.choice(PRODUCTS), number * 200, f"s{number}"
        for page, dwell_s in enumerate([2, 60]):
            live.send(show(time_s + 9 * page, page, PRODUCTS, session=session))
            live.send(click(time_s + 9 * page + 1, wanted, page, session, dwell_s=dwell_s))
    assert report(live)["weights"]["clickcount_url_unsat"] > 0.5
    places = []
    for page in range(5):
        shown = order(live, time=at(DAY + 10 * page))
        places.append(shown.index("p3"))
        live.send(
            show(DAY + 10 * page, page, shown, session="new"), click(DAY + 10 * page + 1, "p3", page, "new", dwell_s=2)
        )
    assert (places == sorted(places), places[-1] > places[0]) == (True, True)


def test_a_request_with_no_time_is_made_now(live):
    start_s = (wall_ms() - T0) / 1000 - 2 * MIN
    live.wall_ms = wall_ms()
    live.send(show(start_s), *(click(start_s + 5 * n, "a") for n in (1, 2, 3)))
    assert [order(live, "abc", session="s", **more)[0] for more in ({}, {"time": at(start_s + 16)})] == ["a", "b"]


def test_cover_goals_gives_a_buried_goal_a_place_until_the_session_shows_its_own(live):
    random, results = Random(0), [*CARS, *CATS, *({"id": name} for name in PRODUCTS)]
    for number in range(200):
        wanted = random.sample(CATS if number % 5 < 1 else CARS, 2)
        live.send(show(number * 200, results=results, query="jaguar", session=number))
        live.send(*(click(number * 200 + n, one["id"], session=number) for n, one in enumerate(wanted, 1)))
    live.send(*clock_to(DAY))

    def cats_on_top(**more):
        return sum(name in {one["id"] for one in CATS} for name in order(live, results, query="jaguar", **more)[:2])

    assert (cats_on_top(), cats_on_top(cover_goals=2), cats_on_top(cover_goals=1)) == (0, 1, 0)
    live.send(
        show(DAY, results=results, query="jaguar", session="new"),
        click(DAY + 1, CARS[0]["id"], session="new", dwell_s=50),
    )
    assert cats_on_top(cover_goals=2) == cats_on_top()
