"""Daily and weekly rhythms in a query's shares: which changes they explain, and when the shares depart from them.

The constants were tuned on simulated users with step and sine rhythms, at 100 to 2,000 searches a day.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Final

import numpy as np
from msgspec import Struct, field

from models.arrays import Floats
from models.drift.detector import MIN_CHANGE, ShareCounts, distance

DAILY: Final = 24
WEEKLY: Final = 7 * DAILY
"""The two periods, in hours. Every time in this module is a number of hours since 1970."""

Shares = dict[str, float]

# Two weeks, so that one holiday does not spoil the next week, and two days before them.
_KEPT_HOURS: Final = 2 * WEEKLY + 2 * DAILY
_LARGEST_COUNT: Final = 60_000
# The earlier cycles in which a change is looked for, as a period and how many periods back. Several are added together.
_ALL_CYCLES: Final = {DAILY: (1, 2, 3, 4, 5, 6, 7), WEEKLY: (1, 2)}
_CYCLES: Final = ((DAILY, (1,)), (DAILY, _ALL_CYCLES[DAILY]), (WEEKLY, (1,)), (WEEKLY, (2,)), (WEEKLY, (1, 2)))
# A rhythm may come this many hours early or late, as when the clocks change.
_SHIFTS: Final = (0, 1, -1, 2)
# A span of hours is lengthened until it has this many clicked impressions, but to no more than half a period.
_SPAN_IMPRESSIONS: Final = 80
# An earlier cycle must have made this part of a change, by this many standard errors. A change is detected when it
# happens to look large, so the part is well under 1.
_PART_OF_CHANGE: Final = 0.4
_SAME_CHANGE_ERRORS: Final = 3.0
# It must also have reached this part of the way to the new shares.
_PART_OF_LEVEL: Final = 0.5
# A departure is this share of the users, by this many standard errors, over at least these hours and impressions.
_DEPARTURE: Final = 0.2
_DEPARTURE_ERRORS: Final = 4.5
_DEPARTURE_HOURS: Final = 4
_DEPARTURE_IMPRESSIONS: Final = (100, 300)


class HourlyUsers(Struct, array_like=True, gc=False):
    """Each goal's users in each of the last 16 days' hours, corrected for position. An hour takes 2 bytes a goal."""

    goals: list[str] = []
    hour: int = 0
    """The one that is being counted."""
    counts: ShareCounts = field(default_factory=ShareCounts)
    prior: list[float] = []
    """The shares that were expected when this hour began."""
    earlier: bytes = b""
    """A row of 16-bit floats for each hour before it."""

    @property
    def first_hour(self) -> int:
        return self.hour - len(self.earlier) // (2 * len(self.goals) or 1)

    def begin(self, hour: int, prior: list[float]) -> None:
        if self.counts.impressions or self.earlier:
            row_bytes = 2 * len(self.goals)
            silence = bytes(row_bytes * min(hour - self.hour - 1, _KEPT_HOURS))
            row = struct.pack(f"<{len(self.goals)}e", *self._current())
            self.earlier = (self.earlier + row + silence)[-row_bytes * _KEPT_HOURS :]
        self.hour = hour
        self.prior = prior
        self.counts = ShareCounts.of(prior, 0)

    def regroup(self, old: dict[str, list[int]], new: dict[str, list[int]], prior: list[float]) -> None:
        """Each goal's past goes to whichever goals now have its results. `old` and `new` give their slots."""
        goals = list(new)
        if goals == self.goals:
            return
        passed_on = np.zeros((len(self.goals), len(goals)))
        for row, name in enumerate(self.goals):
            slots = set(old.get(name, ()))
            passed_on[row] = [len(slots.intersection(new[goal])) + 0.01 * (goal == name) for goal in goals]
        passed_on /= np.maximum(passed_on.sum(1, keepdims=True), 0.01)
        users = np.minimum(self.table() @ passed_on, _LARGEST_COUNT) if self.goals else np.zeros((1, len(goals)))
        total = float(users[-1].sum())
        self.goals = goals
        self.prior = prior
        self.earlier = users[:-1].astype("<f2").tobytes()
        self.counts = ShareCounts(total, users[-1].tolist(), [total] * len(goals))

    def table(self) -> Floats:
        """A row for each hour, of which the last is the current one."""
        earlier = np.frombuffer(self.earlier, "<f2").reshape(-1, len(self.goals))
        return np.vstack([earlier, self._current()]).astype(float)

    def _current(self) -> list[float]:
        """A goal whose results were lower down, or not shown, is made up from its expected share."""
        counts = self.counts
        most = max(counts.exposures)
        parts = zip(counts.users, counts.exposures, self.prior, strict=True)
        users = [seen + share * (most - exposures) for seen, exposures, share in parts]
        scale = min(counts.impressions, _LARGEST_COUNT) / (sum(users) or 1)
        return [count * scale for count in users]


class Rhythm(Struct, array_like=True, gc=False):
    """One query's."""

    users: HourlyUsers = field(default_factory=HourlyUsers)
    usual_hours: dict[int, int] = {}
    """By period, when it last explained a change."""
    alert_hour: int = 0

    def _known_period(self) -> int | None:
        """The longest period that has explained a change lately."""
        lately = (period for period, hour in self.usual_hours.items() if self.users.hour - hour <= period + WEEKLY)
        return max(lately, default=None)

    def explains(self, before: Shares, after: Shares, start: int | None, impressions: int) -> bool:
        """Whether an earlier cycle made this change. It began at `start`, or else with the latest `impressions`."""
        users = self.users
        old, new = (np.array([some.get(goal, 0.0) for goal in users.goals]) for some in (before, after))
        if not (size := distance(old, new)):
            return False
        table = users.table()
        start = start or users.hour - min(
            int(np.searchsorted(table.sum(1)[::-1].cumsum(), impressions)), len(table) - 1
        )
        hours = max(users.hour - start, 0) + 1
        # How far some shares are along the change, from 0 to 1, is their product with this, less that of `old`.
        along = (new - old) / ((new - old) @ (new - old))
        for (period, cycles), shift in product(_CYCLES, _SHIFTS):
            reach = period // 2
            first = start - users.first_hour + shift
            later = _summed(table, first, max(hours, reach), period, cycles)
            shares, count = next(_spans(later, hours), None) or _shares(later)
            lead_up = _summed(table, first - reach, reach, period, cycles)[::-1]
            lowest, lowest_count = min(list(_spans(lead_up, 1)) or [_shares(lead_up)], key=lambda span: span[0] @ along)
            has_moved = _is_real((shares - lowest) @ along, size, count, lowest_count)
            # An alert has already told of any change in level since the earlier cycle.
            is_as_far = self.alert_hour >= start - period or (shares - old) @ along >= _PART_OF_LEVEL
            if hours <= period - max(_SHIFTS) and has_moved and is_as_far:
                self.usual_hours[period] = users.hour
                return True
        return False

    def _recent(self, impressions: int) -> tuple[Floats, float, int] | None:
        """The shares in enough of the latest whole hours, their impressions, and how many hours those are."""
        latest_first = self.users.table()[-2::-1]
        hours = max(int(np.searchsorted(latest_first.sum(1).cumsum(), impressions)) + 1, _DEPARTURE_HOURS)
        return (*_shares(latest_first[:hours]), hours) if hours <= len(latest_first) else None

    def departure(self) -> tuple[Shares, Shares] | None:
        """The usual and the present shares, if the latest hours are unlike the same hours of the earlier cycles.

        This finds a change that looks like a usual move, by the move back that then fails to come.
        """
        if not (period := self._known_period()):
            return None
        for now, count, hours in filter(None, map(self._recent, _DEPARTURE_IMPRESSIONS)):
            if hours > period - max(_SHIFTS) or self.alert_hour >= self.users.hour - period - hours:
                return None
            usual, usual_count = self._nearest(now, hours, period, _ALL_CYCLES[period])
            if distance(usual, now) < max(_DEPARTURE, _DEPARTURE_ERRORS * _error(count, usual_count)):
                continue
            # The sum of the cycles may hold a holiday, or a level that an alert has since replaced.
            singly = (self._nearest(now, hours, back, (1,)) for back in (period, 2 * period, WEEKLY))
            if all(distance(then, now) >= MIN_CHANGE for then, then_count in singly if then_count):
                return self._named(usual), self._named(now)
        return None

    def _nearest(self, now: Floats, hours: int, period: int, cycles: Sequence[int]) -> tuple[Floats, float]:
        """The shares and impressions of the latest whole hours in earlier cycles, at the shift most like now."""
        table = self.users.table()
        spans = (_shares(_summed(table, len(table) - 1 - hours + shift, hours, period, cycles)) for shift in _SHIFTS)
        return min(spans, key=lambda span: distance(span[0], now) if span[1] else math.inf)

    def _named(self, shares: Floats) -> Shares:
        return dict(zip(self.users.goals, shares.tolist(), strict=True))


def _summed(table: Floats, first: int, hours: int, period: int, cycles: Sequence[int]) -> Floats:
    """The rows from `first` on, as they were in these earlier cycles together."""
    total = np.zeros((hours, table.shape[1]))
    for cycle in cycles:
        start = first - cycle * period
        rows = table[max(start, 0) : max(start + hours, 0)]
        total[max(-start, 0) :][: len(rows)] += rows
    return total


def _spans(rows: Floats, fewest_hours: int) -> Iterator[tuple[Floats, float]]:
    """Cuts the rows into spans that each have enough impressions, and gives their shares and impressions."""
    first = 0
    impressions = 0.0
    for last, count in enumerate(rows.sum(1).tolist(), 1):
        impressions += count
        if impressions >= _SPAN_IMPRESSIONS and last - first >= fewest_hours:
            yield _shares(rows[first:last])
            first = last
            impressions = 0.0


def _shares(rows: Floats) -> tuple[Floats, float]:
    users = rows.sum(0)
    impressions = float(users.sum())
    return users / (impressions or 1), impressions


def _error(impressions: float, other_impressions: float) -> float:
    """The largest standard error of a difference between two shares."""
    return 0.5 * math.sqrt(1 / impressions + 1 / other_impressions) if impressions and other_impressions else math.inf


def _is_real(part: float, size: float, impressions: float, other_impressions: float) -> bool:
    return bool(part >= _PART_OF_CHANGE and part * size >= _SAME_CHANGE_ERRORS * _error(impressions, other_impressions))
