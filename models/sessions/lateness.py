"""How an app's events arrive: how far it has got, whether it uploads in batches, and whether a feed has stalled."""

from typing import Final

from msgspec import Struct, field

from models.events import NEVER, NO_TIME, Click, Event, Impression
from models.impressions import Timing
from models.options import MINUTE, SECOND
from models.sessions.key_state import SessionKeyState
from models.sessions.timeline import Timeline
from models.watermarks import PartitionClock

# An app uploads in batches while most of its events are late. The share is judged on this many events or more.
_FEWEST_EVENTS: Final = 20
_MOST_EVENTS: Final = 2000
# The next upload is waited for this much longer than the last one took, to allow for an uneven schedule.
_UPLOAD_MARGIN: Final = 1.25

# A run of sessions without a click is a stall once this many clicked ones were to be expected. By chance that happens
# about once in e^12 runs.
_EXPECTED_CLICKS: Final = 12
_SHORTEST_RUN: Final = 15
_LONGEST_RUN: Final = 600
# A feed that has never flowed has no usual rate. A wrong guess delays only the app's first few sessions.
_FIRST_RUN: Final = 6
_BLOCKS: Final = 3
# Until an app's own impressions have closed, a quarter of them are taken to have a click.
_PRIOR_CLICKED: Final = 5
_PRIOR_CLOSED: Final = 20
_REMEMBERED_IMPRESSIONS: Final = 2000
STALL_MS: Final = 2 * MINUTE
"""Shorter silences are not stalls. This is also how long one partition may trail another as a feed returns."""
# A feed that has resumed without what it missed gets at least this long to send that too.
_BACKFILL_WAIT_MS: Final = 15 * MINUTE
_MOST_GAPS: Final = 8
# A click this soon after the app's latest search is no sign that searches have stalled.
_CLICK_LEAD_MS: Final = 10 * SECOND
# Drift tests can bear impressions that are this far out of order.
_BEHIND_MS: Final = 5 * MINUTE


class Uploads(Struct, array_like=True, gc=False):
    """Finds the period of an app whose events come in batches, so that a session can wait for the next batch."""

    since_ms: int = NO_TIME
    """The clock when most events began to be late."""
    latest_ms: int = NO_TIME
    """The clock at the latest late event."""
    lateness_ms: int = 0
    late: int = 0
    events: int = 0

    def note(self, late_by_ms: int, clock_ms: int) -> int:
        """Takes an event, which is punctual if `late_by_ms` is 0. Returns how long to wait for the next batch."""
        is_over = clock_ms - self.latest_ms > 2 * self.lateness_ms
        if is_over or (self.events > _FEWEST_EVENTS and 2 * self.late < self.events):
            self.since_ms = clock_ms
            self.lateness_ms = self.late = self.events = 0
        if self.events > _MOST_EVENTS:
            self.late //= 2
            self.events //= 2
        if late_by_ms:
            self.late += 1
            self.latest_ms = clock_ms
            self.lateness_ms = max(self.lateness_ms, late_by_ms)
        self.events += bool(self.late)
        # One old file is no schedule, so the wait is never longer than late events have been coming for.
        return round(_UPLOAD_MARGIN * min(self.lateness_ms, self.latest_ms - self.since_ms))


class Gap(Struct, array_like=True, gc=False):
    """A span of event time for which one feed's events have come, and its sister feed's have not."""

    from_ms: int
    spacing_ms: int
    """A silence that is this short is no sign of a stall."""
    filled_ms: int
    """The time of the latest event that has come for it since."""
    released_ms: int
    """Sessions that were due by this time may close. It follows `filled_ms` a review behind."""
    next_released_ms: int
    until_ms: int = NEVER
    """Set when punctual events come again."""
    changed_ms: int = 0
    """The clock when it last ended or was filled further."""


class Feed(Struct, array_like=True, gc=False):
    """An app's clicks, or its searches. In a stall, unlike on a quiet site, the other feed still starts sessions."""

    latest_ms: int = NO_TIME
    """The time of its latest event or, before the first, of the other feed's first session."""
    has_flowed: bool = False
    block_times_ms: list[int] = []
    """When each of the other feed's latest blocks of sessions started. Together they are one run."""
    block_left: int = 0
    gaps: list[Gap] = []
    awaited_ms: int = NO_TIME
    """When the other feed started its first session since `latest_ms`."""
    other_ms: int = NO_TIME
    """When it started its latest."""

    def note_session(self, time_ms: int, run: int) -> None:
        """The other feed has started a session. `run` such sessions are too many to go without an event of this one."""
        if self.latest_ms == NO_TIME:
            self.latest_ms = time_ms - 1
        if self.awaited_ms <= self.latest_ms:
            # In a backlog the other feed can be ahead, and has then been starting sessions all along.
            self.awaited_ms = self.latest_ms + 1 if self.other_ms > self.latest_ms else time_ms
        if time_ms > self.other_ms:
            self.other_ms = time_ms
        self.block_left -= 1
        if self.block_left <= 0:
            self.block_left = (run if self.has_flowed else _FIRST_RUN) // _BLOCKS
            self.block_times_ms = [*self.block_times_ms[-_BLOCKS:], time_ms]

    def note_event(self, time_ms: int, clock_ms: int) -> None:
        if clock_ms - self.latest_ms > STALL_MS:
            self._find_gap(clock_ms)
        if time_ms > self.latest_ms:
            self.latest_ms = time_ms
        if not self.has_flowed:
            self.has_flowed = True
            self.block_times_ms = []
        for gap in self.gaps:
            if gap.until_ms == NEVER and time_ms >= clock_ms - STALL_MS:
                gap.until_ms = time_ms
                gap.changed_ms = clock_ms
            elif gap.filled_ms < time_ms < gap.until_ms:
                gap.filled_ms = time_ms
                gap.changed_ms = clock_ms

    def may_lack(self, first_ms: int, due_ms: int, clock_ms: int) -> bool:
        """Whether events may be missing from a session that was open between these times."""
        if clock_ms - self.latest_ms > STALL_MS:
            self._find_gap(clock_ms)
        # The outage that a gap causes takes a while to clear, so the sessions just after it wait for its outcome too.
        return bool(self.gaps) and any(
            due_ms > gap.released_ms and first_ms < gap.until_ms + 2 * gap.spacing_ms for gap in self.gaps
        )

    def review(self, clock_ms: int, at_once: bool) -> None:
        """Releases what had been filled by the last review, or `at_once` all that has been."""
        kept = []
        for gap in self.gaps:
            unfilled_ms = gap.until_ms - gap.filled_ms
            is_filled = gap.filled_ms > gap.from_ms and unfilled_ms <= gap.spacing_ms
            filled_ms = NEVER if is_filled else gap.filled_ms
            gap.released_ms = filled_ms if at_once else gap.next_released_ms
            gap.next_released_ms = filled_ms
            if gap.released_ms != NEVER and clock_ms - gap.changed_ms <= max(_BACKFILL_WAIT_MS, 2 * unfilled_ms):
                kept.append(gap)
        self.gaps = kept

    def _find_gap(self, clock_ms: int) -> None:
        """Opens a gap if a whole run of sessions has started since the latest event."""
        times_ms = self.block_times_ms
        from_ms = self.latest_ms
        if len(times_ms) <= _BLOCKS or min(times_ms) <= from_ms or (self.gaps and self.gaps[-1].until_ms == NEVER):
            return
        # A burst of searches after a lull has no clicks at first, and that is no stall.
        has_just_begun = 0 <= clock_ms - self.awaited_ms <= STALL_MS
        if min(clock_ms, max(times_ms)) - from_ms > STALL_MS and not has_just_begun:
            spacing_ms = max(times_ms) - min(times_ms) + STALL_MS
            self.gaps = [*self.gaps[1 - _MOST_GAPS :], Gap(from_ms, spacing_ms, from_ms, from_ms, from_ms)]


class AppProgress(Struct, array_like=True, gc=False):
    """One task's knowledge of one app. Lateness and expiry are judged by this, and never by another app's events."""

    clock: PartitionClock = field(default_factory=PartitionClock)
    heard_ms: int = 0
    """Wall time at which its latest session started."""
    remembered_from_ms: int = NO_TIME
    """The task no longer knows which earlier events it has seen."""
    uploads: Uploads = field(default_factory=Uploads)
    clicks: Feed = field(default_factory=Feed)
    searches: Feed = field(default_factory=Feed)
    clicked: int = _PRIOR_CLICKED
    closed: int = _PRIOR_CLOSED

    def note_arrival(self, session: SessionKeyState, event: Event, is_late: bool, clock_ms: int) -> None:
        """Takes an event that is about to be added to its session, and marks the session if its searches are late."""
        header = session.header
        timeline = session.timeline
        time_ms = event.time_ms
        # A session that is late as a whole has another producer, and says nothing of whether a feed has resumed.
        is_of_live_feed = not is_late or (timeline.length > 0 and header.timing is not Timing.LATE)
        is_evidence = not is_late and header.counts_as_traffic
        if type(event) is Impression:
            if is_of_live_feed:
                self.searches.note_event(time_ms, clock_ms)
            if is_evidence and (not timeline.windows or timeline.windows[-1].closes_ms <= time_ms):
                run = _EXPECTED_CLICKS * self.closed // max(self.clicked, 1)
                self.clicks.note_session(time_ms, min(max(run, _SHORTEST_RUN), _LONGEST_RUN))
        elif type(event) is Click:
            if is_of_live_feed:
                self.clicks.note_event(time_ms, clock_ms)
            is_evidence = is_evidence and time_ms > self.searches.latest_ms + _CLICK_LEAD_MS
            if is_evidence and not session.expects(event) and not _has_just_waited(timeline, event):
                self.searches.note_session(time_ms, _SHORTEST_RUN)
        if is_late and (type(event) is Impression or not timeline.current()):
            header.timing = Timing.LATE
            header.is_behind |= time_ms < self.clock.time_ms - _BEHIND_MS

    def note_closed(self, is_clicked: bool) -> None:
        self.closed += 1
        self.clicked += is_clicked
        if self.closed > _REMEMBERED_IMPRESSIONS:
            self.closed //= 2
            self.clicked //= 2

    def may_lack(self, first_ms: int, due_ms: int, clock_ms: int) -> bool:
        return self.clicks.may_lack(first_ms, due_ms, clock_ms) or self.searches.may_lack(first_ms, due_ms, clock_ms)

    def note_session(self, time_ms: int, sender: str, clock_ms: int, wall_ms: int, memory_ms: int) -> None:
        self.forget(wall_ms, memory_ms)
        self.heard_ms = wall_ms
        self.clock.observe(time_ms, sender, clock_ms)

    def forget(self, wall_ms: int, memory_ms: int) -> None:
        """What has been seen is remembered for `memory_ms`, of the app's own time or of silence."""
        is_silent = self.heard_ms and wall_ms - self.heard_ms > memory_ms
        forgotten_ms = (
            max(self.clock.time_ms, self.clock.latest_ms) + 1 if is_silent else self.clock.time_ms - memory_ms
        )
        if forgotten_ms > self.remembered_from_ms:
            self.remembered_from_ms = forgotten_ms

    def oldest_ms(self, late_after_ms: int) -> int:
        """An earlier event is refused as late."""
        return max(self.remembered_from_ms, self.clock.time_ms - late_after_ms)

    def now_ms(self, wall_ms: int) -> int:
        """Its own time, which runs on while it is silent."""
        return self.clock.time_ms + max(wall_ms - self.heard_ms, 0)


def _has_just_waited(timeline: Timeline, click: Click) -> bool:
    return bool(timeline.waiting) and timeline.waiting[-1].impression == click.impression
