"""Notices when an app's clicks vanish, run late or turn orphan."""

import math
from typing import Final, NamedTuple

from msgspec import Struct, field

from models.events import NEVER
from models.options import DAY, MINUTE
from models.records import Trouble
from models.session.census import PERIOD_MS, Traffic

_LEAST_SEARCHES: Final = 100
_LEAST_CLICKS: Final = 40
_MEMORY_CLICKS: Final = 2000
_VANISHED: Final = 0.03
"""The part of the usual clicks that the test for vanishing expects to be left. A worse engine leaves more."""
_GONE_WRONG: Final = 0.25
"""The part of the clicks that the other tests expect to have gone wrong."""
_DISPERSION: Final = 2.5
"""Clicks come in bunches, and so say less than independent ones would."""
_ALARM: Final = 12.0
_CALM: Final = 2.0
_LEAST_SPAN_MS: Final = MINUTE
_RELAPSE_MS: Final = 30 * MINUTE
_NEW_NORMAL_MS: Final = DAY
_REMEMBERED_OUTAGES: Final = 8
_TROUBLES: Final[tuple[Trouble, ...]] = ("clicks_vanished", "clicks_orphaned", "clicks_late")


class _Sums(Struct, array_like=True, gc=False):
    searches: float = 0.0
    clicks: float = 0.0
    strays: float = 0.0
    late: float = 0.0
    ms: float = 0.0

    def plus(self, other: "_Sums", keep: float = 1.0) -> "_Sums":
        return _Sums(
            self.searches * keep + other.searches,
            self.clicks * keep + other.clicks,
            self.strays * keep + other.strays,
            self.late * keep + other.late,
            self.ms * keep + other.ms,
        )

    def rates(self) -> tuple[float, float, float]:
        """Clicks a search, and the parts of them that are orphans and late."""
        return (
            self.clicks / max(self.searches, 1),
            min((self.strays + 0.5) / (self.clicks + 1), 0.99),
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
    """Three CUSUM tests against the app's own usual rates."""

    usual: _Sums = field(default_factory=_Sums)
    suspect: _Sums = field(default_factory=_Sums)
    """Since the tests were last calm or, in an outage, since it was last judged."""
    suspect_ms: int = NEVER
    evidence: list[float] = field(default_factory=lambda: [0.0] * 3)
    latest_ms: int = 0
    healthy_until_ms: int = 0
    """Traffic was sound up to here."""
    outages: list[Outage] = []

    def outage(self) -> Outage | None:
        """The one that has not cleared."""
        return self.outages[-1] if self.outages and self.outages[-1].until_ms == NEVER else None

    def in_outage(self, time_ms: int) -> bool:
        return any(outage.from_ms <= time_ms < outage.until_ms for outage in self.outages)

    def update(self, traffic: Traffic) -> Alarm | None:
        end_ms, outage = traffic.time_ms + PERIOD_MS, self.outage()
        # In a backlog, partitions report the same outage one after another.
        if self.outages and end_ms <= (min(self.suspect_ms, self.latest_ms) if outage else self.outages[-1].until_ms):
            return None
        elapsed_ms = max(end_ms - (self.latest_ms or traffic.time_ms), 0)
        new = _Sums(traffic.searches, traffic.clicks, traffic.strays, traffic.late, elapsed_ms)
        self.latest_ms, self.suspect_ms = max(self.latest_ms, end_ms), min(self.suspect_ms, traffic.time_ms)
        self.suspect = self.suspect.plus(new)
        if outage:
            self._look_for_recovery(outage)
            return None
        if self.usual.searches >= _LEAST_SEARCHES and self.usual.clicks >= _LEAST_CLICKS:
            self.evidence = [max(sum(pair), 0.0) for pair in zip(self.evidence, self._log_odds(new), strict=True)]
        if max(self.evidence) < _CALM:
            self._accept()
        elif max(self.evidence) > _ALARM and end_ms - self.suspect_ms >= _LEAST_SPAN_MS:
            return self._alarm()
        return None

    def _log_odds(self, new: _Sums) -> list[float]:
        per_search, stray_rate, late_rate = self.usual.rates()
        odds = [(new.clicks + new.late) * math.log(_VANISHED) + (1 - _VANISHED) * per_search * new.searches]
        for rate, wrong, right in (
            (stray_rate, new.strays, new.clicks - new.strays),
            (late_rate, new.late, new.clicks),
        ):
            odds.append(wrong * math.log(1 + _GONE_WRONG * (1 / rate - 1)) + right * math.log(1 - _GONE_WRONG))
        return [value / _DISPERSION for value in odds]

    def _alarm(self) -> Alarm | None:
        test, usual, suspect = self.evidence.index(max(self.evidence)), self.usual, self.suspect
        outage = Outage(_TROUBLES[test], self.suspect_ms - _LEAST_SPAN_MS)
        self._start_again()
        if not test and self._clicks_keep_pace(suspect):
            return None
        if self.outages and outage.from_ms < self.outages[-1].until_ms + _RELAPSE_MS:
            self.outages[-1].until_ms = NEVER
            return None
        self.outages = [*self.outages, outage][-_REMEMBERED_OUTAGES:]
        return Alarm(outage, usual.rates()[test], suspect.rates()[test])

    def _clicks_keep_pace(self, recent: _Sums) -> bool:
        """A crawler adds searches, and takes no clicks away."""
        return recent.clicks * self.usual.ms > 0.7 * self.usual.clicks * recent.ms > 0

    def _look_for_recovery(self, outage: Outage) -> None:
        usual, recent = self.usual.rates(), self.suspect
        enough = max(recent.clicks, usual[0] * recent.searches) >= _LEAST_CLICKS
        if not enough or self.latest_ms - self.suspect_ms < _LEAST_SPAN_MS:
            return
        now = recent.rates()
        back = now[0] > 0.7 * usual[0] or self._clicks_keep_pace(recent)
        if back and now[1] < usual[1] + _GONE_WRONG / 3 and now[2] < usual[2] + _GONE_WRONG / 3:
            outage.until_ms = self.latest_ms
        elif self.latest_ms - outage.from_ms > _NEW_NORMAL_MS and recent.clicks > recent.strays:
            outage.until_ms, self.usual = self.latest_ms, recent
        self._start_again()

    def _accept(self) -> None:
        self.usual = self.usual.plus(self.suspect, math.exp(-self.suspect.clicks / _MEMORY_CLICKS))
        self.suspect, self.suspect_ms, self.healthy_until_ms = _Sums(), NEVER, self.latest_ms

    def _start_again(self) -> None:
        self.suspect, self.suspect_ms, self.evidence = _Sums(), NEVER, [0.0] * 3
