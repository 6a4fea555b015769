"""Keeps the events of sessions that have just closed, so that a person can still look at them."""

from typing import Final, Protocol

from msgspec import Struct, msgpack

from models.events import Event

# These bound what one task and one session spend on timelines. They are chosen, not tuned.
_TASK_BYTES: Final = 2_000_000
_SESSION_BYTES: Final = 100_000


class ClosedTimeline(Struct, array_like=True, gc=False):
    """The events of a session id's latest closed window."""

    events: list[Event]
    left_out: int = 0
    """How many of its earliest events did not fit."""


_encode: Final = msgpack.Encoder().encode
decode_timeline: Final = msgpack.Decoder(ClosedTimeline).decode


class _Header(Protocol):
    app: str
    id: str
    closed_timeline: bytes


class ClosedTimelines:
    """Shares a task's room among its sessions. While it is full, a session that closes costs nothing.

    At the end of a log the oldest timelines give way instead, because the log's last sessions are the ones that stay.
    """

    def __init__(self) -> None:
        self.evicted: set[tuple[str, str]] = set()
        """The sessions that have lost their timelines, and must be stored again."""
        self.evicts = False
        self._headers: dict[tuple[str, str], _Header] = {}
        self._bytes = 0

    def keep(self, header: _Header, events: list[Event]) -> None:
        self.release(header)
        if self._bytes >= _TASK_BYTES and not self.evicts:
            return
        while self._bytes >= _TASK_BYTES:
            name = next(iter(self._headers))
            self.release(self._headers[name])
            self.evicted.add(name)
        timeline = ClosedTimeline(events)
        while len(encoded := _encode(timeline)) > _SESSION_BYTES:
            left_out = (timeline.left_out + len(events) + 1) // 2
            timeline = ClosedTimeline(events[left_out:], left_out)
        header.closed_timeline = encoded
        self.count(header)

    def count(self, header: _Header) -> None:
        if header.closed_timeline:
            self._headers[header.app, header.id] = header
            self._bytes += len(header.closed_timeline)

    def release(self, header: _Header) -> None:
        if header.closed_timeline:
            del self._headers[header.app, header.id]
            self._bytes -= len(header.closed_timeline)
            header.closed_timeline = b""
