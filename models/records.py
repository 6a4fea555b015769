"""The records that goalstream publishes. Field names are the JSON that users read."""

import re
from typing import ClassVar, Final, Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType

OUTPUTS: Final = ("feedback-sessions", "goal-updates", "rerank-signals", "drift-alerts", "rejects")

_FIELD_AT_END: Final = re.compile(r" - at `\$\.([\w.\[\]]{1,60})`$")
_FIELD: Final = re.compile(r"(?!Expected)[^`'\"]*`([a-z][\w.\[\]]{0,60})`")

RejectKind: TypeAlias = Literal["invalid", "too_large", "late", "future"]
DriftKind: TypeAlias = Literal["shift", "new_goal", "goal_gone", "data_quality"]
Trouble: TypeAlias = Literal["clicks_vanished", "clicks_orphaned", "clicks_late"]


class Record(Struct, gc=False):
    output: ClassVar[str]

    id: str
    app: str
    time: int

    def key(self) -> tuple[str, str] | None:
        """Records with the same key keep their order."""
        return None


class FeedbackResult(Struct, gc=False):
    id: str
    clicked: bool = False
    satisfied: bool = False
    click_order: int | None = None
    converted: bool = False


class FeedbackSession(Record, gc=False):
    output = "feedback-sessions"

    impression: str
    session: str
    query: str
    offset: int
    sorted_or_filtered: bool
    results: list[FeedbackResult]
    """It is empty only in a later version, if late events have shown that the list had no click of its own."""
    arm: str | None = None
    version: int = 1

    def key(self) -> tuple[str, str]:
        return self.app, self.query


Basis = Literal["clicks", "clicked_text"]
"""`clicks`: one goal, or a split that clicks have proven. `clicked_text`: what users click, grouped by its text."""


class Goal(Struct, gc=False):
    id: str
    label: str
    keywords: list[str]
    share: float
    results: list[str]


class GoalUpdate(Record, gc=False):
    output = "goal-updates"

    query: str
    version: int
    sessions: int
    goals: list[Goal]
    basis: Basis = "clicks"

    def key(self) -> tuple[str, str]:
        return self.app, self.query


class GoalShare(Struct, gc=False):
    id: str
    label: str
    share: float


class DriftAlert(Record, omit_defaults=True, gc=False):
    output = "drift-alerts"

    query: str
    kind: DriftKind
    before: list[GoalShare]
    after: list[GoalShare]
    trouble: Trouble | None = None
    """With `detail`, only in an alert of kind `data_quality`, whose query is empty."""
    detail: str | None = None

    def key(self) -> tuple[str, str]:
        return self.app, self.query


class Count(Struct, frozen=True, cache_hash=True, gc=False):
    sat: int = 0
    unsat: int = 0


class Boosts(Struct, frozen=True, gc=False):
    """Factors to multiply the engine's scores by."""

    urls: dict[str, float] = {}
    domains: dict[str, float] = {}


class RerankSignal(Record, gc=False):
    output = "rerank-signals"

    session: str
    version: int
    urls: dict[str, Count]
    domains: dict[str, Count]
    boosts: Boosts = Boosts()
    truncated: bool | UnsetType = UNSET
    """Present if the earliest results were left out, to fit a Kafka message."""

    def key(self) -> tuple[str, str]:
        return self.app, self.session


class Source(Struct, omit_defaults=True, gc=False):
    """Where a record came from: a file and line; a topic, partition and offset; or a request and index."""

    file: str | None = None
    line: int | None = None
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    request: str | None = None
    index: int | None = None
    client: str | None = None
    """A hash of the address of a sender that is not trusted."""
    app: str | None = None
    """The only app that the record may reach, if its sender's key is held to some apps."""
    log: int | None = None
    """Identifies the run of `send --close` that published the record."""

    def place(self) -> "Source":
        """Without what it says of the sender."""
        return Source(self.file, self.line, self.topic, self.partition, self.offset, self.request, self.index)


class Reject(Record, gc=False):
    output = "rejects"

    kind: RejectKind
    reason: str
    source: Source
    record: str

    def cause(self) -> str:
        """Its kind and the field that its reason names, such as `invalid.time`. It holds none of the record's text."""
        named = _FIELD_AT_END.search(self.reason) or _FIELD.match(self.reason)
        return f"{self.kind}.{re.sub(r'[0-9]+', '', named[1]) if named else ''}"
