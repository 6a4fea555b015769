from dataclasses import replace

from models.goals.settings import GoalSettings
from models.measures.goals import score_log, simulate_clicks
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import Audience


def test_true_goals_predict_later_clicks_better_than_one_goal_and_both_halves_agree():
    only_stars = replace(DEMO_QUERIES[0], mix={"star": 1})
    split, single = score_log(
        simulate_clicks([DEMO_QUERIES[1], only_stars], Audience(), 400).impressions, GoalSettings()
    )
    assert (split.goals, split.agreement, single.goals, single.gain) == (3, 1, 1, 0)
    assert split.gain > 3 * split.gain_error
    assert split.grouped.cap > split.one_goal.cap


def test_goals_that_have_stopped_being_true_predict_worse():
    documents = DEMO_QUERIES[1].documents
    shuffled = replace(DEMO_QUERIES[1], mix={"all": 1}, documents=tuple(replace(d, goal="all") for d in documents))
    earlier, later = (
        simulate_clicks([labelled], Audience(), 400).impressions for labelled in (DEMO_QUERIES[1], shuffled)
    )
    (score,) = score_log([*earlier[:200], *later[200:]], GoalSettings())
    assert score.gain < 0
    assert score.agreement < 0.2
