from random import Random
from statistics import mean

import pytest
from river.cluster import TextClust

from models.events import NEVER, NO_TEXT, Impression, Text
from models.goals.learner import GoalLearner
from models.goals.method import NO_FEEDBACK, MethodContext
from models.goals.mixture.method import MixtureMethod
from models.goals.query import Arrival
from models.goals.river import RiverMethod
from models.goals.settings import GoalSettings
from models.impressions import ClosedImpression, JudgedClick
from models.measures.goals import ImpressionWithText, learned_goals, learned_views, score_views, simulate_clicks
from models.options import MINUTE
from models.simulation.corpus import DEMO_QUERIES, Document, LabelledQuery
from models.simulation.traffic import AUDIENCES


def without_text(labelled):
    return LabelledQuery(
        labelled.query, labelled.mix, tuple(Document(d.goal, d.url, "", "") for d in labelled.documents)
    )


@pytest.mark.parametrize("audience", sorted(set(AUDIENCES) - {"single"}))
def test_clicks_alone_find_the_goals(audience):
    simulation = simulate_clicks([without_text(labelled) for labelled in DEMO_QUERIES], AUDIENCES[audience], 300)
    score = score_views(simulation, learned_views(simulation, GoalSettings()))
    assert score.ari > 0.9
    assert score.share_error < 0.06


def test_text_finds_the_goals_of_users_who_click_once():
    simulation = simulate_clicks(DEMO_QUERIES, AUDIENCES["single"], 300)
    assert score_views(simulation, learned_views(simulation, GoalSettings())).ari > 0.85


@pytest.mark.parametrize("audience", sorted(set(AUDIENCES) - {"single"}))
def test_a_query_with_one_goal_is_not_split_however_its_results_differ(audience):
    queries = [
        LabelledQuery(t.query, {"all": 1}, tuple(Document("all", d.url, d.title, d.snippet) for d in t.documents))
        for t in DEMO_QUERIES
    ]
    views = learned_views(simulate_clicks(queries, AUDIENCES[audience], 300), GoalSettings())
    assert [sum(goal.share > 0.1 for goal in view.goals) for view in views] == [1] * len(queries)


def test_with_one_click_an_impression_and_no_text_nothing_is_split():
    simulation = simulate_clicks([without_text(labelled) for labelled in DEMO_QUERIES], AUDIENCES["single"], 300)
    assert [len(view.goals) for view in learned_views(simulation, GoalSettings())] == [1] * len(DEMO_QUERIES)


TITLES = ["Modern Warfare 3", "Modern Warfare 2", "Black Ops", "Black Ops with First Strike", "Kart Racer", "Pinball"]
POPULARITY = [60, 11, 25, 4, 10, 1]


def learn(clicks, titles=TITLES, learner=None):
    """Takes the positions that each session clicked, and returns the learner and every view that it published."""
    learner = learner or GoalLearner(GoalSettings(), NEVER)
    results = [f"r{n}" for n in range(len(titles))]
    start_ms = max((model.state.last_ms for model in learner.models.values()), default=0)
    published = []
    for number, clicked in enumerate(clicks, 1):
        time_ms = start_ms + number * MINUTE
        shown = Impression(time_ms, "", "games", results, [NO_TEXT] * len(results), [])
        closed = ClosedImpression("", str(time_ms), "", shown, [JudgedClick(n, time_ms, True) for n in sorted(clicked)])
        if model := learner.learn(
            closed, Arrival.at(time_ms), lambda positions: {n: Text(titles[n]) for n in positions}
        ):
            published.append(model.state.for_serving())
    return learner, published + [model.state.for_serving() for model in learner.finish()]


def one_click_each(sessions):
    return [[position] for position in Random(1).choices(range(len(TITLES)), POPULARITY, k=sessions)]


def within(groups, sessions, seed=1):
    random = Random(seed)
    return [random.sample(random.choice(groups), 2) for _ in range(sessions)]


def test_where_users_click_once_rivers_clusters_are_the_goals_with_their_real_shares_and_lasting_ids():
    clicks = one_click_each(600)
    _, published = learn(clicks)
    view = published[-1]
    assert [set(goal.results) for goal in view.goals] == [{"r0", "r1"}, {"r2", "r3"}, {"r4"}]
    counted = [mean(f"r{position}" in goal.results for (position,) in clicks) for goal in view.goals]
    assert [goal.share for goal in view.goals] == pytest.approx(counted, abs=0.015)
    assert {view.basis for view in published if len(view.goals) > 1} == {"clicked_text"}
    assert len({view.goal_with_most(["r0"]) for view in published}) == 1


def test_those_goals_come_from_river(monkeypatch):
    monkeypatch.setattr(TextClust, "_get_closest_mc", lambda *_: (None, 1.0))
    monkeypatch.setattr(TextClust, "_mergemicroclusters", lambda _: None)
    _, published = learn(one_click_each(600))
    assert {"r0", "r1"} not in [set(goal.results) for goal in published[-1].goals]


def test_river_is_given_few_of_a_busy_querys_sessions(monkeypatch):
    given = []
    learn_one = TextClust.learn_one
    monkeypatch.setattr(TextClust, "learn_one", lambda river, x: given.append(learn_one(river, x)))
    _, published = learn(one_click_each(3000))
    assert published[-1].sessions == 3000
    assert 0 < len(given) < 200
    given.clear()
    learn(one_click_each(100), titles=[""] * len(TITLES))
    assert given == []


def test_a_tick_teaches_what_its_impressions_would_one_by_one():
    def method_after(clicks, size):
        method = MixtureMethod(MethodContext(lambda: {slot: {} for slot in range(6)}))
        impressions = [((tuple(range(6)), clicked), NO_FEEDBACK) for clicked in clicks]
        method.learn_many(impressions[:100])
        method.refresh()
        for first in range(100, len(impressions), size):
            method.learn_many(impressions[first : first + size])
        return method

    clicks = Random(1).choices([(0, 2), (2, 4), (0, 4), (1, 3), (3, 5), (1,), (0,)], k=300)
    single, together = method_after(clicks, 1), method_after(clicks, 50)
    assert together.patterns() == single.patterns()
    sessions = [cluster.sessions for cluster in together.clusters()]
    assert sessions == pytest.approx([cluster.sessions for cluster in single.clusters()])
    assert sum(sessions) == pytest.approx(300, abs=10)


def test_clicks_across_the_texts_clusters_overrule_them():
    _, published = learn(within([range(6)], 300))
    assert (len(published[-1].goals), published[-1].basis) == (1, "clicks")


def test_clicks_correct_the_texts_clusters():
    _, published = learn(within([[0, 2, 4], [1, 3, 5]], 300))
    assert sorted(sorted(goal.results) for goal in published[-1].goals) == [["r0", "r2", "r4"], ["r1", "r3", "r5"]]
    assert published[-1].basis == "clicks"


def test_a_split_is_not_proven_by_the_impressions_that_it_was_fitted_on():
    _, published = learn(within([[0, 1], [2, 3]], 60))
    assert [(len(view.goals), view.basis) for view in (published[0], published[-1])] == [
        (2, "clicked_text"),
        (2, "clicks"),
    ]


def test_a_proven_split_is_withdrawn_soon_after_it_stops_winning():
    learner, before = learn(within([[0, 1, 2], [3, 4, 5]], 500))
    _, after = learn(within([range(6)], 150), learner=learner)
    assert (len(before[-1].goals), before[-1].basis) == (2, "clicks")
    assert len(after[-1].goals) == 1 or after[-1].basis == "clicked_text"


@pytest.mark.parametrize("sessions", [1000, 2500, 6000])
def test_more_single_clicks_do_not_hide_a_split_that_a_few_sessions_prove(sessions):
    pairs = within([[0, 1, 2], [3, 4, 5]], sessions)
    _, published = learn([pair[: 1 if number % 12 else 2] for number, pair in enumerate(pairs)], [""] * 6)
    assert (len(published[-1].goals), published[-1].basis) == (2, "clicks")


@pytest.mark.slow
def test_goals_are_found_among_hundreds_of_results():
    random = Random(1)
    kinds = [[f"{kind}{n}" for n in range(110)] for kind in "ab"]
    impressions = []
    for number in range(1, 900):
        shown = random.sample(random.sample(kinds[0], 10) + random.sample(kinds[1], 10), 20)
        kind = random.choice("ab")
        clicked = sorted(random.sample([n for n, name in enumerate(shown) if name[0] == kind], 5))
        impression = Impression(number * MINUTE, "", "q", shown, [NO_TEXT] * 20, [])
        clicks = [JudgedClick(n, number * MINUTE, True) for n in clicked]
        impressions.append(ImpressionWithText(ClosedImpression("", str(number), "", impression, clicks), {}))
    (view,) = learned_goals(impressions, GoalSettings()).values()
    assert sorted("".join({name[0] for name in goal.results}) for goal in view.goals) == ["a", "b"]
    assert sum(len(goal.results) for goal in view.goals) > 200


def test_one_user_who_compares_two_things_does_not_make_them_one_goal():
    _, published = learn([[2, 4], [2, 4], *one_click_each(200)])
    assert {"r4"} in [set(goal.results) for goal in published[-1].goals]


def test_a_result_that_is_clicked_seldom_but_steadily_stays_in_rivers_clusters():
    river = RiverMethod(MethodContext(lambda: {0: {"kart": 1.0}}), samples=True)
    for _ in range(50):
        river.learn_one({0: 1})
        river.decay(0.75)
    assert river.clusters()[0].members == {0: pytest.approx(3, abs=0.01)}
