from random import Random

import numpy as np
import pytest

from models.impressions import ArmTotals, SessionOutcome
from models.ranking.experiment import Experiment, held_out


def visits(random, users, share=0.5, lift=0.0, salt=""):
    """Users differ far more than their sessions do, and come back several times."""
    for user in (f"{salt}u{number}" for number in range(users)):
        arm = "holdout" if held_out("", "", user, share) else "goalstream"
        keenness = random.choice([0.1, 0.7]) + lift * (arm == "goalstream")
        for session in range(random.randint(1, 6)):
            pages = random.randint(1, 5)
            good = sum(random.random() < keenness for _ in range(pages))
            bought = random.random() < keenness / 3
            totals = ArmTotals(1, pages, good, good, good / 2, bought, bought * random.expovariate(1 / 40))
            yield SessionOutcome("", f"{user}-{session}", user, 0, {arm: totals}, {})


def run(outcomes, share=0.5):
    experiment = Experiment()
    for outcome in outcomes:
        experiment.add(outcome, share)
    return experiment


def test_identical_arms_rarely_show_a_difference_however_often_they_are_looked_at():
    misled = 0
    for seed in range(40):
        experiment, seen = Experiment(), []
        for number, outcome in enumerate(visits(Random(seed), 600, salt=seed)):
            experiment.add(outcome, 0.5)
            if number % 100 == 0:
                seen += filter(None, [experiment.gain("reciprocal_rank", "pages")])
        assert len(seen) > 15
        misled += any(not one.low < 0 < one.high for one in seen) or experiment.odd_share(0.5) is not None
    assert misled <= 2


def test_a_real_gain_shows_in_every_measure_and_its_interval_holds_the_truth():
    experiment = run(visits(Random(1), 6000, lift=0.2))
    truths = {("clicked", "pages"): 0.2, ("conversions", "sessions"): 0.2 / 3, ("value", "sessions"): 8 / 3}
    for measure, truth in truths.items():
        assert 0 < experiment.gain(*measure).low < truth < experiment.gain(*measure).high


def test_arms_of_the_wrong_sizes_are_noticed():
    assert 0.03 < run(visits(Random(1), 4000, share=0.05), 0.1).odd_share(0.1) < 0.07
    assert run(visits(Random(1), 4000, share=0.1), 0.1).odd_share(0.1) is None


def test_another_share_starts_the_comparison_afresh():
    experiment = run(visits(Random(1), 300))
    experiment.add(next(visits(Random(2), 1)), 0.1)
    assert sum(totals.sessions for totals in experiment.totals().values()) == 1


def test_the_comparison_stands_still_once_nobody_is_held_out():
    experiment = run(visits(Random(1), 300))
    before = experiment.totals()
    for outcome in visits(Random(2), 100, share=0):
        experiment.add(outcome, 0)
    assert experiment.totals() == before


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5])
@pytest.mark.slow
def test_every_measure_keeps_its_error_rate_with_rare_conversions_and_uneven_values(share):
    measures = [(name, "pages") for name in ("clicked", "satisfied", "reciprocal_rank")]
    measures += [(name, "people") for name in ("conversions", "value")]
    random, runs, looks = np.random.default_rng(1), 100, 0
    misled = dict.fromkeys(measures, 0)
    for _ in range(runs):
        sums, wrong = np.zeros((2, 100, 8)), set()
        for people in [250] * 8 + [1000] * 8:
            clicked = random.random(people) < 0.5
            satisfied = clicked & (random.random(people) < 0.6)
            bought = random.random(people) < 0.02
            ones, ranks = np.ones(people), random.integers(1, 11, people)
            rows = [
                ones,
                ones,
                clicked,
                satisfied,
                satisfied / ranks,
                bought,
                bought * random.lognormal(3, 1.2, people),
                ones,
            ]
            np.add.at(
                sums, ((random.random(people) < share) * 1, random.integers(100, size=people)), np.transpose(rows)
            )
            buckets = {arm: dict(enumerate(rows)) for arm, rows in zip(("goalstream", "holdout"), sums, strict=True)}
            gains = {measure: gain for measure in measures if (gain := Experiment(share, buckets).gain(*measure))}
            wrong |= {measure for measure, gain in gains.items() if not gain.low < 0 < gain.high}
            looks += len(gains)
        for measure in wrong:
            misled[measure] += 1
    assert looks > 50 * runs
    assert max(misled.values()) <= 0.05 * runs
