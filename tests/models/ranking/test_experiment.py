from random import Random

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
