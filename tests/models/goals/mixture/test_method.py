import pytest

from models.goals.settings import GoalSettings
from models.measures.goals import learned_views, score_views, simulate_clicks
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
