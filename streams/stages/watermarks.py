"""The clock: how each input partition tells its time, and how a stage takes the lowest."""

from typing import Final

from msgspec import Struct
from xxhash import xxh32_intdigest

from models.events import NEVER, NO_TIME

# A producer may take this long to deliver to one partition what it has already delivered to another.
_DELIVERY_SPREAD_MS: Final = 1000
_CATCH_UP: Final = 2


class Close(Struct, array_like=True, frozen=True, order=True, gc=False):
    """The end of a log: close everything up to `through_ms`, and set the clock. `serial` rises with each log."""

    serial: int = 0
    through_ms: int = NO_TIME
    clock_ms: int = NO_TIME


class Mark(Struct, array_like=True, frozen=True, gc=False):
    """What a source says of itself after the records that it has sent."""

    time_ms: int = NO_TIME
    """It has got this far in event time."""
    latest_ms: int = NO_TIME
    """The time of its latest event, which no second event may have vouched for yet."""
    heard_ms: int = 0
    """Wall time of its latest event."""
    idle_as_of_ms: int = 0
    """Wall time at which it was seen to be caught up and silent; 0 while it is active."""
    close: Close = Close()
    joins: bool = False
    """It has sent records to the join stage, which must therefore be waited for too."""
    witness: int = 0
    """Tells who sent its latest event from others."""


class PartitionClock(Struct, array_like=True, gc=False):
    """An input partition's time. It takes two senders to move it, so one wrong clock cannot."""

    time_ms: int = NO_TIME
    latest_ms: int = NO_TIME
    witness: int = 0
    other_ms: int = NO_TIME
    """The time of the latest event from any other sender."""

    def observe(self, time_ms: int, sender: str, limit_ms: int = NEVER) -> None:
        witness = xxh32_intdigest(sender.encode()) >> 8
        if witness != self.witness:
            self.witness, self.other_ms = witness, self.latest_ms
        elif time_ms == self.latest_ms:
            return  # An event delivered twice cannot vouch for itself.
        # A sender that has the partition to itself misleads nobody.
        vouched_ms = min(time_ms, self.latest_ms if self.other_ms == NO_TIME else self.other_ms, limit_ms)
        if vouched_ms > self.time_ms:
            self.time_ms = vouched_ms
        self.latest_ms = time_ms


class Watermark(Struct, array_like=True, gc=False):
    """A stage's clock: the time of its slowest source that is not idle.

    It never reads the wall clock. Time passes only on an idle source's own word, so a dead worker, a
    lost broker or a backlog holds the clock instead of making events late.
    """

    marks: dict[str, Mark] = {}
    clock_ms: int = NO_TIME
    closed: Close = Close()
    rest_ms: int = NO_TIME
    """The clock when a source was last active."""
    proposed: tuple[int, int] | None = None
    """A time that the active sources have reached, and the wall time by which the idle ones must agree."""
    agreed_ms: int = NO_TIME
    """The latest time that they have agreed to."""
    lowest_ms: int = NO_TIME
    """Of the active sources, when the last mark came."""

    def expect(self, sources: list[str]) -> None:
        self.marks = {source: self.marks.get(source, Mark()) for source in sources}

    def room(self, source: str) -> int:
        """How far this source's records may move the clock by themselves."""
        others = [mark for name, mark in self.marks.items() if name != source]
        if any(mark.idle_as_of_ms for mark in others):
            return NO_TIME
        return min((mark.time_ms for mark in others), default=NEVER)

    def update(self, source: str, mark: Mark, idle_after_ms: int) -> Close | None:
        """Takes a source's mark. Returns the end of a log once every source has reached it."""
        self.marks[source] = mark
        if mark.idle_as_of_ms:
            self.clock_ms = max(self.clock_ms, min(self.agreed_ms, self.lowest_ms))
        active = [mark for mark in self.marks.values() if not mark.idle_as_of_ms]
        if active:
            self._follow(active)
            self.rest_ms = self.clock_ms
        else:
            self._run_on(idle_after_ms)
        close = min(mark.close for mark in self.marks.values())
        if close.serial <= self.closed.serial:
            return None
        self.closed = close
        self.clock_ms = max(self.clock_ms, close.clock_ms)
        self.rest_ms = max(self.rest_ms, close.clock_ms)
        return close

    def _follow(self, active: list[Mark]) -> None:
        lowest_ms = min(mark.time_ms for mark in active)
        gained_ms, self.lowest_ms = lowest_ms - self.lowest_ms, lowest_ms
        idle_as_of = [mark.idle_as_of_ms for mark in self.marks.values() if mark.idle_as_of_ms]
        if not idle_as_of:
            self.clock_ms, self.proposed = max(self.clock_ms, lowest_ms), None
            return
        # An idle source's word is about the past: a burst may have reached it since, and not been read yet.
        if self.proposed and min(idle_as_of) >= self.proposed[1]:
            self.agreed_ms, self.proposed = min(self.proposed[0], lowest_ms), None
        # Their word comes seconds apart. A leap would close all those seconds' pages at once, while clicks wait.
        is_moving = self.clock_ms != NO_TIME and lowest_ms > self.agreed_ms
        step_ms = _CATCH_UP * gained_ms if is_moving else NEVER
        self.clock_ms = max(self.clock_ms, min(self.clock_ms + step_ms, self.agreed_ms, lowest_ms))
        if self.proposed is None and lowest_ms > max(self.clock_ms, self.agreed_ms):
            self.proposed = lowest_ms, max(mark.heard_ms for mark in active) + _DELIVERY_SPREAD_MS

    def _run_on(self, idle_after_ms: int) -> None:
        marks = self.marks.values()
        quiet_ms = min(m.idle_as_of_ms for m in marks) - max(m.heard_ms for m in marks) - idle_after_ms
        # In thin traffic an event's only witness is on another partition.
        latest, *rest = sorted(marks, key=lambda mark: -mark.latest_ms)
        others = [mark.latest_ms for mark in rest if mark.witness != latest.witness and mark.latest_ms != NO_TIME]
        witnessed_ms = max(others or [mark.latest_ms for mark in rest], default=NO_TIME)
        start_ms = max(self.rest_ms, witnessed_ms, *(mark.time_ms for mark in marks))
        self.proposed = None
        if quiet_ms >= 0 and start_ms != NO_TIME:
            self.clock_ms = max(self.clock_ms, start_ms + quiet_ms)
