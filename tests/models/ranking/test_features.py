import math

import pytest

from models.events import Impression
from models.goals.results import Usage
from models.goals.view import GoalView
from models.impressions import JudgedClick, PastImpression
from models.ranking.features import FEATURES, Situation, features, log_lift
from models.sessions.counters import Counters


def test_the_features_of_one_result_by_hand():
    shown = Impression(0, "i", "q", ["x", "a", "b"], [0] * 3, ["d", "d", "e"])
    clicks = [JudgedClick(1, 1, False), JudgedClick(1, 2, False), JudgedClick(0, 3, True)]
    history = [PastImpression(shown, clicks), PastImpression(shown, [JudgedClick(2, 4, True)])]
    query = GoalView("", "q", usage=Usage(["a", "z"], [6, 3.9], [1, 3.9], [9, 40]))
    counters = Counters()
    for click in (click for past in history for click in past.clicks):
        counters.add(shown, click.position, click.satisfied)
    row = features(Situation(["new", "a"], [11, 12], lambda: ["", "d"], history, counters, query))[1]
    ln, position = math.log, -math.log(12)
    assert {name: value for name, value in zip(FEATURES, row, strict=True) if value} == pytest.approx(
        {
            "engine_rank": position,
            "clickcount_url_total": ln(3),
            "clickcount_url_unsat": ln(3),
            "repeated_unsat": 1,
            "sat_click_urls": 0.2 * position * ln(3),
            "unsat_click_urls": 0.2 * position * ln(2),
            "sat_click_count": 0.2 * position * ln(3),
            "unsat_click_count": 0.2 * position * ln(3),
            "domain_click_total": ln(4),
            "domain_click_sat": ln(2),
            "domain_click_unsat": ln(3),
            "shown_before": ln(3),
            "passed_over": ln(1 + 2**-0.5),
            "skipped_before": ln(2),
            "on_last_page": ln(2),
            "query_sat_rate": ln(2 / (9 * 5 / 50 + 1)),
            "query_click_rate": ln(7 / (9 * 10 / 50 + 1)),
        }
    )


def test_fewer_clicks_lower_down_can_be_the_stronger_result():
    assert math.exp(log_lift(30, 100, 0.40, prior=0)) == pytest.approx(0.75)
    assert math.exp(log_lift(10, 100, 0.05, prior=0)) == pytest.approx(2)
    assert log_lift(0, 0, 0) == 0
