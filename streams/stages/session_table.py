"""Where a task's sessions are: open ones in memory, closed ones in the archive, and older ones as fingerprints."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Final

from models.events import Impression
from models.options import DAY
from models.sessions.session import Moment, Session, SessionName, join
from streams.stages.base import TaskContext
from streams.stages.seen import SeenEvents
from streams.state.archive import Archive, RecordKind
from streams.state.owned import OwnedValues
from streams.state.schema import SESSION_CODEC, SessionsCheckpoint, compress, pack, session_key
from streams.state.store import Changes, CountersWrite

Timers = list[tuple[int, int, int, SessionName]]
"""A heap of moments, each with its session. They are flat, because nested tuples are slow to compare."""


def _names(session: Session) -> list[str]:
    queries = [event.query for event in session.events if type(event) is Impression]
    return [session.id, *queries, *[user for _, user in session.users]]


_SESSIONS: Final = RecordKind(lambda one: compress(pack(one)), SESSION_CODEC.decode, Session.absorb, _names)


class SessionTable:
    def __init__(self, context: TaskContext, checkpoint: SessionsCheckpoint) -> None:
        settings = context.settings
        self._rules = rules = settings.session
        self.values = OwnedValues(str(context.task), context.store)
        self.archive = Archive(self.values, checkpoint.archive, _SESSIONS, rules.late_after_ms)
        # A disk has room to remember what it has replayed for longer than Redis has.
        memory_ms = settings.retention.query_retention_ms if context.topology.is_embedded() else DAY
        self.seen = SeenEvents(self.values, checkpoint.memory, max(rules.late_after_ms, memory_ms))
        stored = map(SESSION_CODEC.decode, context.store.open_state(str(context.task)))
        self.open = {(session.app, session.id): session for session in stored}
        self.timers = self.all_timers()
        self.changed: set[SessionName] = set()
        """Those that the next commit must write or delete."""
        self._stored = set(self.open)
        self._has_counters = not context.topology.is_embedded()
        self._last_counters: dict[SessionName, CountersWrite] = {}

    def all_timers(self) -> Timers:
        return sorted((*session.due, name) for name, session in self.open.items())

    def schedule(self, name: SessionName, session: Session, due: Moment) -> None:
        # A timer that has become too early is left to fire, which is cheaper than moving it at every event.
        if due < session.due:
            heapq.heappush(self.timers, (*due, name))
        session.due = due
        self.changed.add(name)

    def put_away(self, name: SessionName, session: Session, closed_ms: int) -> None:
        """Moves a closed session to the archive."""
        if self._has_counters and session.counters:
            self._last_counters[name] = self._counters_write(session)
        self._remove(name)
        session.encodings = None
        if session.events or session.counters:
            self.archive.put(session.app, session_key(*name), session, closed_ms, session.closed[0])

    def reopen(self, names: Iterable[SessionName]) -> Iterator[tuple[SessionName, Session]]:
        """Brings in what the archive has of these ids, in one round trip. Gives the sessions that this has added to."""
        wanted = sorted({name for name in names if name not in self.open or not self.open[name].has_all})
        for name, earlier in zip(wanted, self.archive.take([session_key(*name) for name in wanted]), strict=True):
            if session := join(self.open.get(name), earlier):
                session.has_all = True
                self.open[name] = session
            if session and earlier:
                heapq.heappush(self.timers, (*session.due, name))
                yield name, session

    def erase(self, session: Session, wall_ms: int) -> None:
        """The session may be open, or on its way out of the archive."""
        name = session.app, session.id
        self.seen.add(session.app, [(session.id, session.events)], wall_ms)
        self._last_counters[name] = CountersWrite(*name, 0, None, 0)
        self._remove(name)

    def drop_oldest(self, most_bytes: int, wall_ms: int) -> Iterator[None]:
        """Leaves only fingerprints of the closed sessions that are past their time, or for which there is no room."""
        for app, sessions in self.archive.drop_oldest(most_bytes):
            self.seen.add(app, [(session.id, session.events) for session in sessions], wall_ms)
            for events in (session.events for session in sessions if session.events):
                self.seen.note_dropped(app, events[0].time_ms, events[-1].time_ms + self._rules.session_timeout_ms)
            self.seen.forget(wall_ms)
            yield

    def take_changes(self) -> Changes:
        self.archive.flush()
        changes = Changes(b"", b"", owned=self.values.take_writes(), counters=list(self._last_counters.values()))
        for name in self.changed:
            session = self.open.get(name)
            changes.open_state[session_key(*name)] = pack(session) if session else None
            (self._stored.add if session else self._stored.discard)(name)
            if self._has_counters and session and session.counters:
                changes.counters.append(self._counters_write(session))
        self.changed.clear()
        self._last_counters.clear()
        return changes

    def _remove(self, name: SessionName) -> None:
        self.open.pop(name, None)
        (self.changed.add if name in self._stored else self.changed.discard)(name)

    def _counters_write(self, session: Session) -> CountersWrite:
        # Every change renews the counters' life, and a session changes at least when it times out.
        keep_ms = 2 * self._rules.session_timeout_ms
        return CountersWrite(session.app, session.id, session.version, session.counters, keep_ms)
