import math

import numpy as np
import pytest

from models.events import Impression, Text
from models.impressions import JudgedClick, PastImpression
from models.ranking.features import Listing, Situation, features, merged_fields
from models.ranking.fields import Strings
from models.ranking.rates import Batch, RateTable, hashes, with_total
from models.sessions.counters import Counters
from models.spans import ALWAYS


def test_the_features_of_one_result_by_hand():
    shown = Impression(0, "i", "q", ["x", "a", "b"], [0] * 3, ["d", "d", "e"])
    clicks = [JudgedClick(1, 1, False), JudgedClick(1, 2, False), JudgedClick(0, 3, True)]
    history = [PastImpression(shown, clicks), PastImpression(shown, [JudgedClick(2, 4, True)])]
    rates = RateTable()
    rates.add([Batch.of(*with_total(hashes("az"), np.array([[1, 6, 9], [3.9, 3.9, 40]])), 0)], 1, ALWAYS, 10)
    counters = Counters()
    for click in (click for past in history for click in past.clicks):
        counters.add(shown, click.position, click.satisfied)
    situation = Situation("q red", Listing(["new", "a"], [11, 12], lambda: ["", "d"], ["", "A RED one"], [9.0, 2.0]))
    situation.history, situation.counters, situation.rates = history, counters, rates
    columns = features(situation).columns
    ln, position = math.log, -math.log(12)
    assert {name: column[1] for name, column in columns.items() if column[1]} == pytest.approx(
        {
            "engine_rank": position,
            "engine_rank_if_untried": position * 3 / (9 * 5 / 50 + 3),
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
            "query_click_rate": ln(9 / (9 * 10 / 50 + 3)),
            "query_in_title": 0.5,
            "engine_score": -1,
        }
    )


def test_a_results_own_fields_override_the_catalogues_and_each_kind_gets_its_features():
    catalogue = {name: Text(fields={"price": 10.0, "new": False, "tags": ("x", name)}) for name in "abc"}
    earlier = Impression(0, "i", "q", ["a", "b"], [0] * 2, [""] * 2, fields=[{"price": 99.0}, None])
    history = [PastImpression(earlier, [JudgedClick(0, 1, True), JudgedClick(1, 2, False)])]
    names, own = [*"abc", "unknown"], [{"price": None}, {"price": 20, "new": True}, {"price": "on request"}, {"x": {}}]
    listing = Listing(names, [1, 2, 3, 4], rows=merged_fields(names, own, catalogue))
    situation = Situation("q", listing, history=history, catalogue=catalogue)
    columns, _, lookups = features(situation)
    assert columns["fields.price"].tolist() == pytest.approx([-1, 1, 0, 0])
    assert columns["fields.price.liking"].tolist() == pytest.approx([-0.25, 0.25, 0, 0])
    assert columns["fields.new"].tolist() == pytest.approx([-2 / 3, 4 / 3, -2 / 3, 0])
    assert (columns["fields.tags.liking"] * 2**0.5).tolist() == pytest.approx([math.log(4 / 3), math.log(2 / 3), 0, 0])
    assert lookups.strings == {"tags": Strings([*"xabc"], [0, 0, 1, 1, 2, 2], [0, 1, 0, 2, 0, 3])}
