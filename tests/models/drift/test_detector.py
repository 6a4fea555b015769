from random import Random

import pytest

from models.drift.detector import DetectorState, GoalLikelihoods, ShareDetector

FIRST = GoalLikelihoods([0.5, 0.01], [0.8, 0.8])
SECOND = GoalLikelihoods([0.01, 0.5], [0.8, 0.8])


def detection(detector, share, count):
    """How many impressions it takes to detect a change, if the first goal has this share."""
    random = Random(1)
    for number in range(count):
        detector.update(FIRST if random.random() < share else SECOND)
        if detector.drift_detected:
            return number
    return None


def test_steady_shares_raise_no_alarm_and_a_swap_soon_does():
    detector = ShareDetector(DetectorState.expecting([0.7, 0.3]))
    assert detection(detector, 0.7, 5000) is None
    assert detection(detector, 0.3, 100) is not None
    assert (detector.before[0], detector.after[0]) == pytest.approx((0.7, 0.3), abs=0.15)
