"""What the stages need from a store. `tests/streams/stores` holds both stores to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple, Protocol

from streams.errors import GoalstreamError

FORMAT_VERSION: Final = 1
"""Of everything stored, and of the messages between stages."""


class Address(NamedTuple):
    """Where a value is.

    resident  a task's working set, loaded whole when the task is claimed (open sessions)
    owned     written by one task, read on demand (a query's goals)
    shared    written by any task, and harmless to write twice (text, catalogue items)
    status    a task's clock and counts
    """

    space: Literal["resident", "owned", "shared", "status"]
    task: str = ""
    key: str = ""


class Write(NamedTuple):
    """A value that expires `keep_ms` after `time_ms`. An empty value deletes its key."""

    key: str
    value: bytes
    time_ms: int
    keep_ms: int
    if_absent: bool = False


@dataclass(slots=True)
class Changes:
    """What a stage has changed since its last commit. A resident of None is deleted."""

    state: bytes
    status: bytes
    residents: dict[str, bytes | None] = field(default_factory=dict)
    owned: list[Write] = field(default_factory=list)
    shared: list[Write] = field(default_factory=list)


@dataclass(slots=True)
class Claim:
    """The right to commit for a task, and the task as it was last committed."""

    task: str
    token: str
    serial: int = 0
    offset: int | None = None
    state: bytes = b""
    outbox: bytes = b""


class Reader(Protocol):
    def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]: ...

    def residents(self, task: str) -> Iterator[bytes]: ...

    def scan(self, task: str, prefix: str) -> Iterator[tuple[str, bytes]]:
        """The task's owned keys that start with these letters, and their values. Task "" has the shared ones."""


class Store(Reader, Protocol):
    def claim(self, task: str) -> Claim:
        """Takes the task over. Every earlier claim on it is void."""

    def holds(self, claim: Claim) -> bool:
        """Whether the claim is the latest, and the task is as the claim left it."""

    def commit(self, claim: Claim, offset: int, changes: Changes, outbox: bytes) -> None:
        """Writes state, offset and outbox together and moves the claim on, or raises `FencedError`."""

    def put(self, *writes: Write) -> None:
        """Writes shared values that no task has made."""

    def clear_outbox(self, claim: Claim) -> None:
        """The last commit's outputs have been delivered. Does nothing if the claim is void."""


def check_format(version: int, where: str) -> None:
    if version != FORMAT_VERSION:
        raise GoalstreamError(
            f"{where} holds format version {version} and this goalstream reads version {FORMAT_VERSION}: "
            "upgrade goalstream. Nothing was changed."
        )
