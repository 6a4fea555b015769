"""Notices when an app's clicks vanish, come late, or stop matching its impressions."""

import math
from typing import Final, NamedTuple

from msgspec import Struct, field

from models.events import NEVER
from models.options import DAY, MINUTE
from models.records import Trouble
from models.sessions.traffic import PERIOD_MS, Traffic

# The usual rates are not tested against until they rest on this much traffic.
_MIN_SEARCHES: Final = 100
_MIN_CLICKS: Final = 40
# The usual rates cover about this many clicks. A longer memory is steadier, and slower to accept a real change.
_MEMORY_CLICKS: Final = 2000
# The pace of clicks is taken over this many of them or this long, whichever is more, so that it follows day and night.
# They were tuned on simulated sites with a steady bot, at 1,000 to 20,000 searches a day.
_PACE_CLICKS: Final = 20
_PACE_MS: Final = 30 * MINUTE
# The test for vanished clicks expects this part of them to be left. It is low so that a merely worse engine raises no
# alarm.
_VANISHED_RATIO: Final = 0.03
# The tests for orphaned and late clicks expect this share of the clicks to be affected.
_FAULTY_SHARE: Final = 0.25
# Clicks come in bunches and say less than independent ones would, so the evidence is divided by this.
_DISPERSION: Final = 2.5
# Log-likelihood ratios. A higher alarm level gives fewer false alarms and later true ones. Above the warning level, new
# traffic is kept out of the usual rates.
_ALARM: Final = 12.0
_WARNING: Final = 2.0
_MIN_SPAN_MS: Final = MINUTE
# An alarm this soon after an outage continues that outage.
_RELAPSE_MS: Final = 30 * MINUTE
# Rates that have lasted this long become the usual ones, or drift alerts would stay silenced for good.
_NEW_NORMAL_MS: Final = DAY
_REMEMBERED_OUTAGES: Final = 8
_TROUBLES: Final[tuple[Trouble, ...]] = ("clicks_vanished", "clicks_orphaned", "clicks_late")


class _Sums(Struct, array_like=True, gc=False):
    searches: float = 0.0
    clicks: float = 0.0
    orphans: float = 0.0
    late: float = 0.0
    ms: float = 0.0

    def plus(self, other: "_Sums", keep: float = 1.0) -> "_Sums":
        return _Sums(
            self.searches * keep + other.searches,
            self.clicks * keep + other.clicks,
            self.orphans * keep + other.orphans,
            self.late * keep + other.late,
            self.ms * keep + other.ms,
        )

    def rates(self) -> tuple[float, float, float]:
        """Clicks per search, the share of clicks that are orphans, and the share that are late."""
        return (
            self.clicks / max(self.searches, 1),
            min((self.orphans + 0.5) / (self.clicks + 1), 0.99),
            (self.late + 0.5) / (self.clicks + self.late + 1),
        )


class Outage(Struct, array_like=True, gc=False):
    trouble: Trouble
    from_ms: int
    until_ms: int = NEVER


class Alarm(NamedTuple):
    outage: Outage
    usual: float
    now: float


class QualityMonitor(Struct, array_like=True, gc=False):
    """Three CUSUM tests of an app's traffic against its own usual rates, one for each kind of trouble."""

    usual: _Sums = field(default_factory=_Sums)
    pending: _Sums = field(default_factory=_Sums)
    """The traffic since the tests were last below the warning level or, in an outage, since the last check."""
    pending_since_ms: int = NEVER
    evidence: list[float] = field(default_factory=lambda: [0.0] * 3)
    latest_ms: int = 0
    healthy_until_ms: int = 0
    """Traffic is known to have been healthy up to this time."""
    outages: list[Outage] = []
    lately: _Sums = field(default_factory=_Sums)
    """Like `usual`, with a short memory."""

    def outage(self) -> Outage | None:
        """The outage that is going on, if there is one."""
        return self.outages[-1] if self.outages and self.outages[-1].until_ms == NEVER else None

    def in_outage(self, time_ms: int) -> bool:
        return any(outage.from_ms <= time_ms < outage.until_ms for outage in self.outages)

    def update(self, traffic: Traffic) -> Alarm | None:
        end_ms = traffic.time_ms + PERIOD_MS
        outage = self.outage()
        # In a backlog, partitions report the same outage one after another.
        if self.outages and end_ms <= (
            min(self.pending_since_ms, self.latest_ms) if outage else self.outages[-1].until_ms
        ):
            return None
        elapsed_ms = PERIOD_MS * (end_ms > self.latest_ms)
        new = _Sums(traffic.searches, traffic.clicks, traffic.strays, traffic.late, elapsed_ms)
        self.latest_ms = max(self.latest_ms, end_ms)
        self.pending_since_ms = min(self.pending_since_ms, traffic.time_ms)
        expected = -self._expected_clicks(self.pending)
        self.pending = self.pending.plus(new)
        expected += self._expected_clicks(self.pending)
        if outage:
            self._look_for_recovery(outage)
            return None
        if self.usual.searches >= _MIN_SEARCHES and self.usual.clicks >= _MIN_CLICKS:
            odds = self._log_odds(new, expected)
            self.evidence = [max(sum(pair), 0.0) for pair in zip(self.evidence, odds, strict=True)]
        if max(self.evidence) < _WARNING:
            self._accept_pending()
        elif max(self.evidence) > _ALARM and end_ms - self.pending_since_ms >= _MIN_SPAN_MS:
            return self._alarm()
        return None

    def _log_odds(self, new: _Sums, expected_clicks: float) -> list[float]:
        _, orphan_rate, late_rate = self.usual.rates()
        odds = [(new.clicks + new.late) * math.log(_VANISHED_RATIO) + (1 - _VANISHED_RATIO) * expected_clicks]
        for rate, wrong, right in (
            (orphan_rate, new.orphans, new.clicks - new.orphans),
            (late_rate, new.late, new.clicks),
        ):
            odds.append(wrong * math.log(1 + _FAULTY_SHARE * (1 / rate - 1)) + right * math.log(1 - _FAULTY_SHARE))
        return [value / _DISPERSION for value in odds]

    def _alarm(self) -> Alarm | None:
        test = self.evidence.index(max(self.evidence))
        usual = self.usual
        pending = self.pending
        outage = Outage(_TROUBLES[test], self.pending_since_ms - _MIN_SPAN_MS)
        self._reset()
        if self.outages and outage.from_ms < self.outages[-1].until_ms + _RELAPSE_MS:
            self.outages[-1].until_ms = NEVER
            return None
        self.outages = [*self.outages, outage][-_REMEMBERED_OUTAGES:]
        return Alarm(outage, usual.rates()[test], pending.rates()[test])

    def _expected_clicks(self, traffic: _Sums) -> float:
        """A bot adds searches and no clicks, so no more are expected than have been coming lately."""
        by_searches = self.usual.rates()[0] * traffic.searches
        return min(by_searches, self.lately.clicks / self.lately.ms * traffic.ms) if self.lately.ms else by_searches

    def _look_for_recovery(self, outage: Outage) -> None:
        usual = self.usual.rates()
        recent = self.pending
        expected = self._expected_clicks(recent)
        enough = max(recent.clicks, expected) >= _MIN_CLICKS
        if not enough or self.latest_ms - self.pending_since_ms < _MIN_SPAN_MS:
            return
        now = recent.rates()
        back = recent.clicks > 0.7 * expected
        if back and now[1] < usual[1] + _FAULTY_SHARE / 3 and now[2] < usual[2] + _FAULTY_SHARE / 3:
            outage.until_ms = self.latest_ms
        elif self.latest_ms - outage.from_ms > _NEW_NORMAL_MS and recent.clicks > recent.orphans:
            outage.until_ms = self.latest_ms
            self.usual = self.lately = recent
        self._reset()

    def _accept_pending(self) -> None:
        self.usual = self.usual.plus(self.pending, math.exp(-self.pending.clicks / _MEMORY_CLICKS))
        by_time = math.exp((self.healthy_until_ms - self.latest_ms) / _PACE_MS)
        self.lately = self.lately.plus(self.pending, max(by_time, _PACE_CLICKS / max(self.lately.clicks, _PACE_CLICKS)))
        self.pending = _Sums()
        self.pending_since_ms = NEVER
        self.healthy_until_ms = self.latest_ms

    def _reset(self) -> None:
        self.pending = _Sums()
        self.pending_since_ms = NEVER
        self.evidence = [0.0] * 3
