"""What the stages need from a store. `tests/streams/state` holds both stores to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple, Protocol

from models.options import DAY
from models.sessions.counters import Counters

LASTING_MS: Final = 3650 * DAY
"""The life of a value that a stage deletes for itself, because its age is counted in its app's traffic."""


class Address(NamedTuple):
    """Where a value is.

    open      a task's working set, loaded whole when the task is claimed (open sessions)
    owned     written by one task, read on demand (a query's goals)
    shared    written by any task, and harmless to write twice (text, catalogue items)
    status    a task's clock and counts
    """

    space: Literal["open", "owned", "shared", "status"]
    task: str = ""
    key: str = ""


class Write(NamedTuple):
    """A value that expires `keep_ms` after it is written. An empty value deletes its key."""

    key: str
    value: bytes
    keep_ms: int = LASTING_MS
    update: Callable[[bytes | None], bytes] | None = None
    """For a shared value: makes it from the stored one, in the place of `value`. No other write can come between."""


class CountersWrite(NamedTuple):
    """A session's counters for other programs to read, where the store offers that. None deletes them."""

    app: str
    session: str
    version: int
    counters: Counters | None
    keep_ms: int


@dataclass(slots=True)
class Changes:
    """What a stage has changed since its last commit. Open state that is None is deleted."""

    checkpoint: bytes
    status: bytes
    open_state: dict[str, bytes | None] = field(default_factory=dict)
    owned: list[Write] = field(default_factory=list)
    shared: list[Write] = field(default_factory=list)
    counters: list[CountersWrite] = field(default_factory=list)


@dataclass(slots=True)
class Lease:
    """The right to commit for a task, and the task as it was last committed."""

    task: str
    token: str
    serial: int = 0
    offset: int | None = None
    state: bytes = b""
    outbox: bytes = b""


class Commit(NamedTuple):
    lease: Lease
    offset: int
    changes: Changes
    outbox: bytes = b""


class Reader(Protocol):
    def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]: ...

    def open_state(self, task: str) -> Iterator[bytes]: ...

    def scan(self, task: str, prefix: str) -> Iterator[tuple[str, bytes]]:
        """The task's owned keys that start with these letters, and their values. Task "" has the shared ones."""


class Store(Reader, Protocol):
    def claim(self, task: str) -> Lease:
        """Takes the task over. Every earlier lease on it is void."""

    def holds(self, lease: Lease) -> bool:
        """Whether the lease is the latest, and the task is as the lease left it."""

    def commit(self, *commits: Commit) -> None:
        """Writes each whole, and moves its lease on. Then it raises `FencedError` for any whose lease is void."""

    def put(self, *writes: Write) -> None:
        """Writes shared values that no task has made."""

    def drop_older(self, prefix: str, age_ms: int) -> None:
        """Deletes the lasting shared values that start with these letters, and were last written that long ago."""

    def clear_outbox(self, *leases: Lease) -> None:
        """The last commits' outputs have been delivered. Does nothing for a lease that is void."""
