"""What holds of a served order whatever has been learned, and what a returning user gets."""

from random import Random

import numpy as np
import pytest

from benchmarks.closed_loop import ENGINES, USERS, gains
from models.ranking.examination import Examination
from models.ranking.features import is_of_session
from models.ranking.ordering import limited_order
from models.ranking.reasons import meaning, reasons
from streams.state.schema import buyer_key
from tests.events import DAY, at, click, clock_to, show
from tests.running import Embedded, goalstream
from tests.streams.stages.test_goals import CARS, CATS

SHELF = [{"id": f"k{n}", "title": f"Kettle model {n}0", "fields": {"in_stock": True}} for n in range(8)]


def order(live, results, query="kettle", **more):
    return [one["id"] for one in live.rerank(session="new", query=query, results=results, **more)["results"]]


def sell(live, best, first=0, count=400):
    random = Random(first)
    for n in range(first, first + count):
        liked = [r for k, r in enumerate(SHELF) if random.random() < (k + 1) ** -0.7 * (0.8 if k == best else 0.1)]
        clicks = [click(n * 600 + k + 1, one["id"], session=n, dwell_s=60) for k, one in enumerate(liked)]
        live.send(show(n * 600, results=SHELF, query="kettle", session=n), *clicks)


@pytest.fixture(scope="module")
def shop():
    with Embedded() as live:
        sell(live, 3)
        yield live


def test_a_sold_out_best_seller_is_not_lifted(shop):
    sold_out = [*SHELF[:3], *SHELF[4:], SHELF[3] | {"fields": {"in_stock": False}}]
    assert (order(shop, SHELF)[0], order(shop, sold_out)[-1]) == ("k3", "k3")


def test_no_limit_or_pin_lets_a_held_result_rise():
    random = Random(1)
    for _ in range(500):
        scores = [random.random() for _ in range(8)]
        held, pins = set(random.sample(range(8), 3)), random.sample(range(8), random.randrange(3))
        served = limited_order(scores, random.choice([1, 3, 1000]), dict(zip(pins, pins, strict=True)), held)
        assert sorted(served) == list(range(8))
        assert all(served.index(row) >= row for row in held)


def test_a_new_result_that_the_query_names_keeps_its_place(shop):
    results = [{"id": "new", "title": "Kettle model 90"}, *SHELF]
    assert order(shop, results, "kettle 90")[0] == "new"


def test_explain_says_what_set_a_result_apart(shop):
    first, *rest = shop.rerank(session="new", query="kettle", results=SHELF, explain=True)["results"]
    assert "higher click rate for this query" in first["why"]
    assert "lower click rate for this query" in next(one["why"] for one in rest if one["id"] == "k0")


def test_what_every_result_has_is_no_reason():
    columns = {
        "engine_rank": np.array([0, -1, -2.0]),
        "query_in_title": np.ones(3),
        "fields.csat": np.array([0, 1, 0.0]),
    }
    weights = {"engine_rank": 0.1, "query_in_title": 9, "fields.csat": 1}
    assert reasons(columns, weights, [1, 0, 2]) == [["lower csat"], ["higher csat"], []]
    assert (is_of_session("fields.csat"), meaning("fields.brand.liking")) == (
        False,
        "fit with this session's taste in brand",
    )


def test_a_best_seller_that_stops_selling_gives_way(live):
    sell(live, 3)
    sell(live, 5, first=400, count=600)
    assert order(live, SHELF)[0] == "k5"


@pytest.mark.slow
def test_a_returning_user_gets_what_they_chose_before_for_30_days_or_until_forgotten(tmp_path):
    def first(live, user, day=4):
        return order(live, CARS + CATS, "jaguar", user=user, time=at(day * DAY))[0][:3]

    random = Random(1)
    with Embedded(folder=tmp_path) as live:
        for day in range(4):
            for n in range(100):
                who, time_s = {"session": f"{day}-{n}", "user": f"u{n}"}, day * DAY + n * 600
                wanted = random.sample(CATS if n % 10 < 3 else CARS, 2)
                clicks = [click(time_s + k + 1, one["id"], dwell_s=60, **who) for k, one in enumerate(wanted)]
                live.send(show(time_s, results=CARS + CATS, query="jaguar", **who), *clicks)
        live.send(*clock_to(4 * DAY))
        assert [first(live, "u1"), first(live, "u5"), first(live, "u1", day=35)] == [
            "cat",
            "car",
            first(live, "nobody"),
        ]
        assert first(live, "nobody") == "car"
    goalstream("forget", "--user", "u1", "--data", tmp_path)
    goalstream("forget", "--session", "3-2", "--data", tmp_path)
    with Embedded(folder=tmp_path) as live:
        assert (first(live, "u1"), first(live, "u2")) == ("car", "cat")
        assert len(live.pipeline.ranker.stage.liked("default", buyer_key("user", "u2"), at(4 * DAY))) == 2 * 3


@pytest.mark.parametrize("decay", [0.2, 1.2])
def test_propensities_are_learned(decay):
    random, examination = np.random.default_rng(1), Examination()
    truth = np.arange(1, 11) ** -decay
    for _ in range(6000):
        appeal = random.uniform(0.05, 0.5, 10)
        if clicked := np.flatnonzero(random.random(10) < truth * appeal).tolist():
            examination.learn(appeal, clicked)
    assert examination.propensity[:10] == pytest.approx(truth, abs=0.12)


@pytest.mark.parametrize(("engine", "least"), [("weak", 0.15), ("strong", -0.02)])
@pytest.mark.slow
def test_in_a_closed_loop_a_weak_engine_is_bettered_and_a_strong_one_is_not_spoilt(engine, least):
    won, _ = gains(USERS["skim"], ENGINES[engine], 1)
    assert won > least
