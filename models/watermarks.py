"""Event time. A watermark is a task's statement of how far it has got, and a stage's clock follows the slowest."""

from itertools import filterfalse
from operator import attrgetter
from typing import Final

from msgspec import Struct
from xxhash import xxh32_intdigest

from models.events import NEVER, NO_TIME

# A producer may take this long to deliver to one partition what it has already delivered to another.
_DELIVERY_SPREAD_MS: Final = 1000
# After waiting for an idle source, the clock makes up the lost time at this multiple of the sources' own pace.
_CATCH_UP: Final = 2
_TIME: Final = attrgetter("time_ms")
_HEARD: Final = attrgetter("heard_ms")
_IDLE_AS_OF: Final = attrgetter("idle_as_of_ms")


class EndOfInput(Struct, array_like=True, frozen=True, order=True, gc=False):
    """The end of a log: close its sessions up to `through_ms`, and set the clock. `serial` rises with each log."""

    serial: int = 0
    through_ms: int = NO_TIME
    clock_ms: int = NO_TIME
    log: int = 0
    """Only sessions whose latest event came from this log are closed. 0 closes all."""


class Watermark(Struct, array_like=True, frozen=True, gc=False):
    """What a source task says of itself, after the records that it has sent."""

    time_ms: int = NO_TIME
    """It has got this far in event time."""
    latest_ms: int = NO_TIME
    """The time of its latest event, which no second sender may have confirmed yet."""
    heard_ms: int = 0
    """Wall time of its latest event."""
    idle_as_of_ms: int = 0
    """Wall time at which it was seen to be caught up and silent; 0 while it is active."""
    end: EndOfInput = EndOfInput()
    joins: bool = False
    """It has sent records to the join stage, which must therefore be waited for too."""
    sender: int = 0
    """A hash of the sender of its latest event."""


class PartitionClock(Struct, array_like=True, gc=False):
    """An input partition's time. It takes two senders to move it, so one wrong clock cannot."""

    time_ms: int = NO_TIME
    latest_ms: int = NO_TIME
    sender: int = 0
    other_ms: int = NO_TIME
    """The time of the latest event from any other sender."""

    def observe(self, time_ms: int, sender: str, limit_ms: int = NEVER) -> None:
        sender_hash = xxh32_intdigest(sender.encode()) >> 8
        if sender_hash != self.sender:
            self.sender = sender_hash
            self.other_ms = self.latest_ms
        elif time_ms == self.latest_ms:
            return  # An event that is delivered twice cannot confirm itself.
        # A sender that has the partition to itself misleads nobody, so its own previous event will do.
        confirmed_ms = min(time_ms, self.latest_ms if self.other_ms == NO_TIME else self.other_ms, limit_ms)
        if confirmed_ms > self.time_ms:
            self.time_ms = confirmed_ms
        self.latest_ms = time_ms


class WatermarkTracker(Struct, array_like=True, gc=False):
    """A stage's clock: the time of its slowest source that is not idle.

    It never reads the wall clock. Time passes in silence only when an idle source reports that it is still caught
    up, so a dead worker, a lost broker or a backlog holds the clock instead of making events late.
    """

    sources: dict[str, Watermark] = {}
    clock_ms: int = NO_TIME
    end: EndOfInput = EndOfInput()
    """The latest end of a log that every source has reached."""
    rest_ms: int = NO_TIME
    """The clock when a source was last active."""
    proposed: tuple[int, int] | None = None
    """A time that the active sources have reached, and the wall time as of which the idle ones must still be idle."""
    agreed_ms: int = NO_TIME
    """The latest proposed time that the idle sources have confirmed."""
    lowest_ms: int = NO_TIME
    """The time of the slowest active source, as of the last watermark."""

    def expect(self, sources: list[str]) -> None:
        self.sources = {source: self.sources.get(source, Watermark()) for source in sources}

    def wall_ms(self) -> int:
        """The latest wall time that any source has reported."""
        sources = self.sources.values()
        return max([0, *map(_HEARD, sources), *map(_IDLE_AS_OF, sources)])

    def room(self, source: str) -> int:
        """How far this source's records may move the clock by themselves."""
        others = self.sources.copy()
        others.pop(source, None)
        if any(map(_IDLE_AS_OF, others.values())):
            return NO_TIME
        return min(map(_TIME, others.values()), default=NEVER)

    def update(self, source: str, watermark: Watermark, idle_after_ms: int) -> EndOfInput | None:
        """Takes a source's watermark. Returns the end of a log once every source has reached it."""
        self.sources[source] = watermark
        if watermark.idle_as_of_ms:
            self.clock_ms = max(self.clock_ms, min(self.agreed_ms, self.lowest_ms))
        if active := list(filterfalse(_IDLE_AS_OF, self.sources.values())):
            self._follow(active)
            self.rest_ms = self.clock_ms
        else:
            self._run_on(idle_after_ms)
        if watermark.end.serial <= self.end.serial:
            return None
        end = min(one.end for one in self.sources.values())
        if end.serial <= self.end.serial:
            return None
        self.end = end
        self.clock_ms = max(self.clock_ms, end.clock_ms)
        self.rest_ms = max(self.rest_ms, end.clock_ms)
        return end

    def _follow(self, active: list[Watermark]) -> None:
        lowest_ms = min(map(_TIME, active))
        gained_ms = lowest_ms - self.lowest_ms
        self.lowest_ms = lowest_ms
        idle_as_of = list(filter(None, map(_IDLE_AS_OF, self.sources.values())))
        if not idle_as_of:
            self.clock_ms = max(self.clock_ms, lowest_ms)
            self.proposed = None
            return
        # An idle source's report is about the past: a burst may have reached it since, and not been read yet.
        if self.proposed and min(idle_as_of) >= self.proposed[1]:
            self.agreed_ms = min(self.proposed[0], lowest_ms)
            self.proposed = None
        # Idle sources report only every few seconds. If the clock leapt at each report, those seconds' impressions
        # would all close at once and keep new clicks waiting, so it catches up in steps.
        is_moving = self.clock_ms != NO_TIME and lowest_ms > self.agreed_ms
        step_ms = _CATCH_UP * gained_ms if is_moving else NEVER
        self.clock_ms = max(self.clock_ms, min(self.clock_ms + step_ms, self.agreed_ms, lowest_ms))
        if self.proposed is None and lowest_ms > max(self.clock_ms, self.agreed_ms):
            self.proposed = lowest_ms, max(map(_HEARD, active)) + _DELIVERY_SPREAD_MS

    def _run_on(self, idle_after_ms: int) -> None:
        """Every source is idle, so the clock runs on at wall speed from the latest confirmed time."""
        sources = self.sources.values()
        quiet_ms = min(one.idle_as_of_ms for one in sources) - max(one.heard_ms for one in sources) - idle_after_ms
        # In thin traffic, the only other event that can confirm the latest is on another partition.
        latest, *rest = sorted(sources, key=lambda one: -one.latest_ms)
        others = [one.latest_ms for one in rest if one.sender != latest.sender and one.latest_ms != NO_TIME]
        confirmed_ms = max(others or [one.latest_ms for one in rest], default=NO_TIME)
        start_ms = max(self.rest_ms, confirmed_ms, *(one.time_ms for one in sources))
        self.proposed = None
        if quiet_ms >= 0 and start_ms != NO_TIME:
            self.clock_ms = max(self.clock_ms, start_ms + quiet_ms)
