import pytest

from models.events import Impression
from models.impressions import ClosedImpression, JudgedClick, RankerUse
from models.options import HOUR, SECOND
from models.ranking.examples import ExampleSampler


@pytest.mark.parametrize("partitions", [1, 4, 16])
def test_a_busy_app_gives_as_many_examples_on_any_number_of_partitions(partitions):
    samplers = [ExampleSampler() for _ in range(partitions)]
    shown = Impression(0, "list", "query", ["a", "b"], [0, 0], ["", ""])
    chosen = 0
    for number, time_ms in enumerate(range(0, 2 * HOUR, 100)):
        closed = ClosedImpression("shop", f"session {number}", "", shown, [JudgedClick(0, time_ms, True)])
        chosen += samplers[number % partitions].choose(closed, time_ms, 2 * SECOND, partitions) is RankerUse.EXAMPLE
    assert chosen == pytest.approx(1000 + 2 * HOUR / (2 * SECOND), rel=0.1)
