"""The ranker on simulated traffic whose truth is known."""

import asyncio
from random import Random
from statistics import mean

import pytest

from models.measures.metrics import average_precision
from models.ranking.ranker import Guard
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import skimmer
from tests.events import at, click, end, show
from tests.streams.stages.test_rerank import controlled


class Site:
    """Asks for a ranking before each search. In a closed loop it shows that; otherwise it shows the engine's."""

    def __init__(self, live, closed_loop=False):
        self.live, self.closed_loop, self.random, self.time_s, self.gains = live, closed_loop, Random(1), 0, []

    def search(self, session, query, results, clicks_on):
        self.time_s += 60
        name, by_id = f"i{self.time_s}", {result["id"]: result for result in results}
        reply = self.live.rerank(session=session, query=query, results=results, time=at(self.time_s))
        ours = [by_id[r["id"]] | {"engine_rank": r["engine_rank"]} for r in reply["results"]]
        shown = ours if self.closed_loop else results
        clicked = [shown[position]["id"] for position in clicks_on(shown)]
        page = show(self.time_s, name, shown, query, session, arm=reply["arm"] if self.closed_loop else None)
        self.live.send(page, *(click(self.time_s + n, c, name, session, dwell_s=45) for n, c in enumerate(clicked, 1)))
        if clicked:
            self.gains.append(
                average_precision([r["id"] in clicked for r in ours]) - average_precision([r in clicked for r in by_id])
            )
        return [result["id"] for result in ours]

    def leave(self, session):
        self.live.send(end(self.time_s + 50, session))

    def wanting(self, is_wanted):
        return lambda shown: skimmer([is_wanted(result) for result in shown], self.random)

    def report(self):
        return asyncio.run(self.live.pipeline.service.ranker("default"))


def brand_traffic(site, sessions, loyal=True):
    """Every result is new. A user wants one brand, or with `loyal` false, never the same one again."""
    for _ in range(sessions):
        session, brands = f"s{site.time_s}", site.random.sample(range(6), 3)
        for brand in [brands[0]] * 3 if loyal else brands:
            results = [{"id": f"{site.time_s}-{n}", "domain": f"b{site.random.randrange(6)}"} for n in range(10)]
            site.search(session, f"q{site.time_s}", results, site.wanting(lambda r, b=brand: r["domain"] == f"b{b}"))
        site.leave(session)


@pytest.mark.slow
def test_where_clicks_depend_on_position_alone_little_is_moved(live):
    """No order is better than another here, but logged clicks count every move as a loss."""
    site = Site(live)
    for number in range(1200):
        results = [{"id": f"d{n}", "domain": f"b{n % 7}"} for n in site.random.sample(range(40), 10)]
        site.search(
            f"s{number // 3}",
            f"q{number % 5}",
            results,
            lambda _: [n for n in range(10) if site.random.random() < 0.5 / (n + 1)],
        )
    assert mean(site.gains) > -0.03


def test_brand_loyalty_lifts_results_that_the_session_has_never_seen(live):
    site = Site(live)
    brand_traffic(site, 150)
    assert mean(site.gains[100:]) > 0.15
    assert max(live.outputs["rerank-signals"][-1]["boosts"]["domains"].values()) > 1.2


def test_what_was_learned_is_unlearned_when_users_change(live):
    def loyalty():
        weights = site.report()["weights"]
        return weights["domain_click_total"] + weights["domain_click_sat"]

    site = Site(live)
    brand_traffic(site, 40)
    assert (site.report()["serving"], (before := loyalty()) > 0.5) == ("learned", True)
    brand_traffic(site, 150, loyal=False)
    assert loyalty() < before / 2


def test_the_guard_falls_back_soon_however_long_it_has_led():
    guard, random = Guard(), Random(1)
    for gain, count, trust in (0.2, 10_000, "learned"), (-0.2, 400, "engine"), (0.2, 400, "learned"):
        for _ in range(count):
            guard.update(random.gauss(gain, 0.5))
        assert guard.trust == trust


@pytest.mark.slow
def test_in_a_closed_loop_the_gain_lasts_a_good_new_result_rises_and_the_holdout_shows_it():
    names, good, tops = [f"d{n}" for n in range(10)], {"d5", "d7"}, []
    with controlled(holdout=0.2) as live:
        site = Site(live, closed_loop=True)
        for number in range(1500):
            if number == 900:
                names[9], good = "new", {"d5", "new"}
            ours = site.search(
                f"s{number}", "q", [{"id": name} for name in names], site.wanting(lambda r, g=good: r["id"] in g)
            )
            site.leave(f"s{number}")
            tops.append(set(ours[:3]))
        report = site.report()
    assert mean({"d5", "d7"} <= top for top in tops[300:900]) > 0.7
    assert mean({"d5", "new"} <= top for top in tops[1200:]) > 0.7
    assert (report["serving"], report["gain_over_holdout"]["verdict"]) == ("learned", "a gain")


@pytest.mark.slow
def test_the_goal_of_an_earlier_query_carries_over(live):
    site, jaguar = Site(live), DEMO_QUERIES[1]
    results = [{"id": d.url, "title": d.title, "snippet": d.snippet, "goal": d.goal} for d in jaguar.documents]

    def session(name, goal):
        site.search(name, {"car": "luxury cars", "animal": "big cat"}[goal], [{"id": f"page-{name}"}], lambda _: [])
        ours = site.search(name, "jaguar", results, site.wanting(lambda result: result["goal"] == goal))
        site.leave(name)
        return [next(r["goal"] for r in results if r["id"] == url) for url in ours[:2]]

    for number in range(300):
        session(f"s{number}", site.random.choice(["car", "animal"]))
    assert (session("driver", "car"), session("zoologist", "animal")) == (["car"] * 2, ["animal"] * 2)


def test_an_encoder_lifts_results_that_read_like_what_satisfied_the_session():
    subjects = ["garden soil compost", "guitar chords strings", "marathon running shoes", "sourdough bread flour"]
    with controlled(encoder=("xcode",)) as live:
        site = Site(live)
        for number in range(450):
            subject, picks = subjects[Random(number // 3).randrange(4)], site.random.choices(subjects, k=8)
            results = [{"id": f"{number}-{n}", "title": f"{pick} tip{number}x{n}"} for n, pick in enumerate(picks)]
            site.search(f"s{number // 3}", f"q{number}", results, site.wanting(lambda r, s=subject: s in r["title"]))
    assert mean(site.gains[100:]) > 0.1
