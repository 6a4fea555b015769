from dataclasses import replace

from models.goals.settings import GoalSettings
from models.measures.goals import simulate_clicks
from models.measures.known_answers import merged_queries, redrawn_clicks, score_known
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import Audience

ONE_GOAL_EACH = [replace(labelled, mix={next(iter(labelled.mix)): 1}) for labelled in DEMO_QUERIES]


def test_merged_queries_keep_their_clicks_and_come_apart_again():
    impressions = simulate_clicks(ONE_GOAL_EACH, Audience(), 100).impressions
    merged = merged_queries(impressions)
    sessions = [(truth, one.clicked()) for some in merged.values() for truth, one in some]
    assert sorted(sessions) == sorted((one.closed.impression.query, one.clicked()) for one in impressions)
    score = score_known(merged, GoalSettings())
    assert (score.queries, score.split_by_clicks) == (2, 1)
    assert score.ari > 0.85


def test_queries_that_lead_to_the_same_results_are_not_merged():
    twins = [DEMO_QUERIES[1], replace(DEMO_QUERIES[1], query="jaguars")]
    assert merged_queries(simulate_clicks(twins, Audience(), 50).impressions) == {}


def test_redrawn_clicks_lose_their_goals():
    impressions = simulate_clicks(DEMO_QUERIES, Audience(), 200).impressions
    redrawn = redrawn_clicks(impressions)
    counts = [len(one.clicked()) for some in redrawn.values() for _, one in some]
    assert sorted(counts) == sorted(len(one.clicked()) for one in impressions)
    assert score_known(redrawn, GoalSettings()).split_by_clicks == 0
