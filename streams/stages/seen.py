"""Remembers the events of sessions that are no longer kept, so that one sent again still counts once."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from models.events import Event, identity
from models.keys import fingerprint
from models.options import DAY, HOUR, MINUTE
from models.spans import Spans
from streams.formats.validate import check_not_late
from streams.state.owned import OwnedValues
from streams.state.schema import AppMemory, seen_key

_MINUTES_IN_MEMORY: Final = 256
# Names of apps are users' text, so a task remembers only this many.
_MOST_APPS: Final = 1000


class SeenEvents:
    """It stores an 8-byte fingerprint of each event, by app and minute. Only a late event makes it read any."""

    def __init__(self, values: OwnedValues, apps: dict[str, AppMemory], keep_ms: int) -> None:
        self._values = values
        self._apps = apps
        self._keep_days = -(-keep_ms // DAY)
        self._minute = lru_cache(_MINUTES_IN_MEMORY)(lambda key: values.fetch([key])[0] or b"")

    def add(self, app: str, sessions: Iterable[tuple[str, list[Event]]], wall_ms: int) -> None:
        """Takes session ids, each with some of its events."""
        memory = self._apps[app] = self._apps.pop(app, AppMemory())
        if len(self._apps) > _MOST_APPS:
            del self._apps[next(iter(self._apps))]
        spans = memory.remembered.setdefault(wall_ms // DAY, Spans())
        minutes: defaultdict[int, bytearray] = defaultdict(bytearray)
        for session, events in sessions:
            for event in events:
                minutes[event.time_ms // MINUTE] += _mark(session, event)
            if events:
                spans.add(events[0].time_ms, events[-1].time_ms, HOUR)
        keys = [seen_key(app, minute) for minute in minutes]
        for key, stored, marks in zip(keys, self._values.fetch(keys), minutes.values(), strict=True):
            self._values.write(key, (stored or b"") + marks, (self._keep_days + 1) * DAY)
        self._minute.cache_clear()

    def note_dropped(self, app: str, first_ms: int, last_ms: int) -> None:
        self._apps[app].dropped.add(first_ms, last_ms, HOUR)

    def is_dropped(self, app: str, time_ms: int) -> bool:
        """Whether the app's sessions of this time are no longer kept."""
        return app in self._apps and time_ms in self._apps[app].dropped

    def has(self, app: str, session: str, event: Event, is_kept: bool) -> bool:
        """Whether an event was taken before. It raises if that is no longer known, unless its session `is_kept`."""
        if (memory := self._apps.get(app)) is None:
            return False
        if not is_kept:
            check_not_late(event.time_ms, memory.forgotten)
        if not any(event.time_ms in spans for spans in memory.remembered.values()):
            return False
        return _mark(session, event) in self._minute(seen_key(app, event.time_ms // MINUTE))

    def forget(self, wall_ms: int) -> None:
        """The store lets fingerprints expire by itself. This notes which times they were of."""
        for memory in self._apps.values():
            for day in [day for day in memory.remembered if day + self._keep_days < wall_ms // DAY]:
                for span in memory.remembered.pop(day).bounds:
                    memory.forgotten.add(*span, HOUR)


def _mark(session: str, event: Event) -> bytes:
    return (fingerprint(identity(event)) ^ fingerprint(session)).to_bytes(8, "little")
