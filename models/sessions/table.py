"""A task's sessions, and when each is due: lateness delays a session's closing, so that nothing of it is lost."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Final

from models.events import NEVER, NO_TIME
from models.impressions import Timing
from models.sessions.key_state import SessionKeyState
from models.sessions.lateness import AppProgress
from models.sessions.rules import SessionRules

# At about 6 KB a session, these are 120 MB and 600 MB. Past the first, a late stream makes progress by its own times.
# Past the second, the sessions that have waited longest close whatever they may lack.
LATE_SESSIONS: Final = 20_000
MOST_HELD_SESSIONS: Final = 100_000

SessionName = tuple[str, str]
"""An app and a session id."""


class SessionTable:
    """A session is *held* while it is due by its own times, but more of it may still be on its way."""

    def __init__(self, rules: SessionRules, apps: Mapping[str, AppProgress]) -> None:
        self.sessions: dict[SessionName, SessionKeyState] = {}
        self.downtime = NO_TIME, NO_TIME
        """Sessions with no event since the first of these times are held until the second."""
        self._rules = rules
        self._apps = apps
        self._timers: list[tuple[int, int, SessionName]] = []
        self._timer_ms: dict[SessionName, int] = {}
        self._late: dict[SessionName, None] = {}
        """Held since a late event came. The longest quiet is first."""
        self._stalled: dict[SessionName, None] = {}
        """Held because a feed has stalled."""

    def restore(self, sessions: list[SessionKeyState], clock_ms: int) -> None:
        for session in sorted(sessions, key=lambda session: session.timeline.latest_ms):
            name = session.header.app, session.header.id
            self.sessions[name] = session
            self.schedule(name, session)
            if session.header.held_until_ms > clock_ms and session.is_open():
                self._late[name] = None

    def drop(self, name: SessionName) -> None:
        self.sessions.pop(name, None)
        self._timer_ms.pop(name, None)
        self.release(name)

    def release(self, name: SessionName) -> None:
        """The session no longer counts as held."""
        self._late.pop(name, None)
        self._stalled.pop(name, None)

    def hold(self, name: SessionName, session: SessionKeyState, until_ms: int) -> None:
        self._stalled.pop(name, None)
        session.header.held_until_ms = max(session.header.held_until_ms, until_ms)
        self._late.pop(name, None)
        self._late[name] = None

    def schedule(self, name: SessionName, session: SessionKeyState) -> None:
        """A timer that has become too early is left to fire, which is cheaper than moving it at every event."""
        due_ms = session.due_ms()
        held_ms = session.header.held_until_ms
        self._set_timer(name, held_ms if held_ms > due_ms else due_ms, due_ms)

    def has_due(self, clock_ms: int) -> bool:
        return bool(self._timers) and self._timers[0][0] <= clock_ms

    def due(
        self, clock_ms: int, unsettled: Mapping[SessionName, bool]
    ) -> Iterator[tuple[SessionName, SessionKeyState, int]]:
        """Each session with something to close, or that can be forgotten, with the time at which that was due."""
        timers = self._timers
        while timers and timers[0][0] <= clock_ms:
            fired_ms, _, name = heapq.heappop(timers)
            if self._timer_ms.get(name) != fired_ms:
                continue
            del self._timer_ms[name]
            if unsettled.get(name):
                continue  # Settling will set its timer again.
            session = self.sessions[name]
            session.lay_out()
            if (due_ms := session.due_ms()) > fired_ms:
                self._set_timer(name, due_ms, due_ms)
            elif session.is_open() and (until_ms := self._held_until(name, session, due_ms, clock_ms)) > clock_ms:
                self._set_timer(name, until_ms, due_ms)
            else:
                yield name, session, due_ms
                if name in self.sessions:
                    self.schedule(name, session)

    def overflow(self, progress_ms: int) -> Iterator[tuple[SessionName, SessionKeyState]]:
        """The held sessions that must close now, to bound memory. `progress_ms` is how far late events have got."""
        while len(self._late) > LATE_SESSIONS or len(self._late) + len(self._stalled) > MOST_HELD_SESSIONS:
            must_close = len(self._late) + len(self._stalled) > MOST_HELD_SESSIONS
            held = self._stalled if must_close and len(self._stalled) > len(self._late) else self._late
            name = next(iter(held))
            session = self.sessions[name]
            if not must_close and session.timeline.latest_ms + self._rules.session_timeout_ms > progress_ms:
                return
            if held is self._stalled:
                session.header.timing = Timing.MISSING_CLICKS
            del held[name]
            yield name, session

    def wake(self, app: str) -> None:
        """Some of the app's missing events have come, or never will."""
        for name in [name for name in self._stalled if name[0] == app]:
            del self._stalled[name]
            self.schedule(name, self.sessions[name])

    def _held_until(self, name: SessionName, session: SessionKeyState, due_ms: int, clock_ms: int) -> int:
        header = session.header
        if header.held_until_ms > clock_ms:
            return header.held_until_ms
        if self.downtime[1] > clock_ms and session.timeline.latest_ms <= self.downtime[0]:
            return self.downtime[1]
        if self._late:
            self._late.pop(name, None)
        app = self._apps.get(header.app)
        if app and app.may_lack(session.timeline.first_ms(), due_ms, clock_ms):
            if due_ms + self._rules.max_hold_ms > clock_ms:
                self._stalled[name] = None
                return due_ms + self._rules.max_hold_ms
            header.timing = header.timing or Timing.MISSING_CLICKS
        if self._stalled:
            self._stalled.pop(name, None)
        return NO_TIME

    def _set_timer(self, name: SessionName, at_ms: int, due_ms: int) -> None:
        if at_ms < self._timer_ms.get(name, NEVER):
            self._timer_ms[name] = at_ms
            heapq.heappush(self._timers, (at_ms, due_ms, name))
