"""The test for vanished clicks, on days of simulated traffic."""

import numpy as np
import pytest

from models.drift.quality import QualityMonitor
from models.options import DAY, HOUR
from models.sessions.traffic import PERIOD_MS, Traffic


def alarms(seed, peak_a_day, bot_share, outage_ms=10 * DAY):
    """People search twenty times as often at noon as at midnight, and a bot that never clicks searches evenly."""
    random = np.random.default_rng(seed)
    times_ms = np.arange(0, 5 * DAY, PERIOD_MS)
    rates = (0.05 + 0.95 * np.sin(np.pi * times_ms / DAY) ** 2) * peak_a_day * PERIOD_MS / DAY
    people = random.poisson(rates)
    searches = people + random.poisson(rates.mean() * bot_share / (1 - bot_share), len(rates))
    clicks = 2 * random.binomial(people, 0.4) * (times_ms < outage_ms)
    monitor = QualityMonitor()
    periods = zip(times_ms.tolist(), searches.tolist(), clicks.tolist(), strict=True)
    return [at for at, shown, clicked in periods if shown and monitor.update(Traffic("", at, shown, clicked))]


@pytest.mark.parametrize(("peak_a_day", "bot_share"), [(8000, 0.33), (3000, 0.5), (100_000, 0.7)])
def test_a_steady_bot_on_a_quiet_night_is_no_outage(peak_a_day, bot_share):
    assert alarms(101, peak_a_day, bot_share) == []


def test_an_outage_is_found_in_spite_of_a_bot():
    (found_ms,) = alarms(102, 8000, 0.33, outage_ms=4 * DAY + 12 * HOUR)
    assert 0 < found_ms - 4.5 * DAY < HOUR / 2
