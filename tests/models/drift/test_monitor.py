"""Which of a query's changes alert, on weeks of simulated clicks. Times are in days."""

import math
from random import Random

import pytest

from models.drift.monitor import Change, kind_of
from models.events import NEVER, NO_TEXT, Impression, Text
from models.goals.learner import GoalLearner
from models.goals.query import Arrival
from models.goals.settings import GoalSettings
from models.impressions import ClosedImpression, JudgedClick
from models.keys import packed_size
from models.options import DAY, HOUR
from tests.events import T0

RESULTS = [f"r{n}" for n in range(6)]
TEXTS = {n: Text(("Sports car dealer", "Wild cat habitat")[n % 2]) for n in range(6)}


class App:
    def __init__(self):
        self.learner = GoalLearner(GoalSettings(), NEVER, run_length=lambda: 1e7)

    def alerts(self, days, searches_a_day, **cars_at):
        """The times of each query's alerts. A query has no search where its share of car users is None."""
        random = Random(3)
        found = {query: [] for query in cars_at}
        for number in range(days * searches_a_day):
            day = number / searches_a_day
            for query, share in cars_at.items():
                if share(day) is not None:
                    found[query] += [day for _ in self.search(query, day, int(random.random() > share(day)), random)]
        return found

    def search(self, query, day, goal, random):
        time_ms = T0 + round(day * DAY)
        clicked = [n for n in range(6) if random.random() < (n + 1) ** -0.3 * (0.8 if n % 2 == goal else 0.02)]
        shown = Impression(time_ms, "", query, RESULTS, [NO_TEXT] * 6, [])
        closed = ClosedImpression("", str(day), "", shown, [JudgedClick(n, time_ms, True) for n in clicked])
        self.learner.learn(closed, Arrival.at(time_ms), lambda positions: {n: TEXTS[n] for n in positions})
        model = self.learner.models.get(("", query))
        return model.monitor.take_changes() if model else []


def weekends(day):
    return 0.75 if day % 7 >= 5 else 0.25


def evenings(day):
    return 0.75 if day % 1 >= 0.6 else 0.25


def waves(day):
    return 0.4 + 0.3 * math.sin(2 * math.pi * day)


@pytest.mark.parametrize(
    ("rhythm", "known_by", "change", "seen_from", "searches_a_day"),
    [
        pytest.param(weekends, 8, 22.3, 22.3, 200, id="a weekday becomes like a weekend"),
        pytest.param(weekends, 8, 19, 21, 200, id="a weekend never ends"),
        pytest.param(evenings, 3, 6.1, 6.1, 600, id="a morning becomes like an evening"),
        pytest.param(waves, 3, 6.6, 6.6, 600, id="a smooth rhythm stops"),
    ],
)
def test_a_known_rhythm_is_quiet_and_a_departure_alerts_once(rhythm, known_by, change, seen_from, searches_a_day):
    found = App().alerts(int(seen_from) + 3, searches_a_day, q=lambda day: rhythm(day) if day < change else 0.8)
    (alert,) = (day for day in found["q"] if day > known_by)
    assert seen_from < alert < seen_from + 1


def test_a_change_and_its_end_both_alert_though_the_old_shares_were_seen_a_week_ago():
    found = App().alerts(14, 150, q=lambda day: 0.8 if 9 <= day < 12 else 0.25)
    assert list(map(int, found["q"])) == [9, 12]


def test_a_young_query_alerts_on_its_first_cycle_only():
    assert list(map(int, App().alerts(20, 200, q=weekends)["q"])) == [5, 7]


def test_a_change_that_strikes_every_query_at_once_alerts_in_each():
    found = App().alerts(4, 200, **dict.fromkeys("abcd", lambda day: 0.25 if day < 3 else 0.8))
    assert [len(days) for days in found.values()] == [1] * 4


def test_a_rhythm_takes_bounded_room():
    app = App()
    app.alerts(60, 30, q=weekends)
    assert 1500 < packed_size(app.learner.models["", "q"].snapshot().monitor.rhythm) < 1800


@pytest.mark.parametrize(
    ("before", "after", "hours", "is_same"),
    [(0.3, 0.5, 5, True), (0.5, 0.9, 0.5, True), (0.5, 0.9, 5, False), (0.5, 0.2, 0.5, False), (0.3, 0.5, 40, False)],
)
def test_a_change_is_news_if_it_turns_back_goes_far_or_comes_much_later(before, after, hours, is_same):
    def change(old, new, hours):
        return Change({"car": old, "cat": 1 - old}, {"car": new, "cat": 1 - new}, hours * HOUR, hours * 100)

    assert change(before, after, hours).continues(change(0.2, 0.5, 0)) == is_same


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ([0.8, 0.2, 0], [0.1, 0.9, 0], "shift"),
        ([0.7, 0.17, 0.13], [0.2, 0.78, 0.02], "shift"),
        ([0.7, 0.28, 0.02], [0.2, 0.65, 0.15], "shift"),
        ([0.4, 0.3, 0.3], [0.6, 0.39, 0.01], "goal_gone"),
        ([0.6, 0.39, 0.01], [0.4, 0.3, 0.3], "new_goal"),
    ],
)
def test_a_kind_names_the_main_part_of_a_change(before, after, kind):
    assert kind_of(dict(zip("abc", before, strict=True)), dict(zip("abc", after, strict=True))) == kind


def test_a_goal_that_only_shrinks_is_not_called_gone():
    app = App()
    random = Random(5)
    kinds = [
        change.kind
        for query in map(str, range(12))
        for number in range(330)
        for change in app.search(query, number / 200, int(random.random() < (0.15 if number < 250 else 0.85)), random)
    ]
    assert kinds == ["shift"] * 12
