"""What stages send each other, and the two ends of the internal topics that carry it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar, final

from msgspec import Struct, json

from models.events import Click, Conversion, Dwell, Erased, Event, Impression, Revision
from models.impressions import ClosedImpression, FirstClick, SessionOutcome
from models.ranking.examples import Example
from models.records import Source
from models.sessions.traffic import Traffic
from models.sessions.ubi import UbiRecord
from models.watermarks import EndOfInput, Watermark
from streams.state.commands import Commands


class Quote(NamedTuple):
    """What `rejects` says of a record that has to be set aside."""

    app: str
    text: bytes
    source: Source | None = None
    """Of the input record behind it, if there is just one."""


class Routed(Protocol):
    """A record between two stages."""

    seq: int

    def quote(self) -> Quote: ...

    def redact(self, commands: Commands) -> bool:
        """Takes out whatever has been forgotten, and returns whether the rest is to be used."""


R = TypeVar("R", bound=Routed)


class RoutedEvent(Struct, array_like=True, gc=False):
    """An event on its way to its session. It carries the record as it was sent, in case that must be rejected."""

    seq: int
    clock_ms: int
    app: str
    session: str
    user: str
    event: Event | Revision | Erased
    source: Source
    raw: bytes
    more: tuple[Click | Dwell | Conversion, ...] = ()
    """The other events of its record."""

    def quote(self) -> Quote:
        """An impression that came without its record is written out again, with ids only."""
        event = self.event
        shown = event.impressions[-1] if isinstance(event, Revision) and event.impressions else event
        if self.raw or not isinstance(shown, Impression):
            return Quote(self.app, self.raw, self.source)
        names = {"type": "impression", "app": self.app, "session": self.session, "id": shown.id, "time": shown.time_ms}
        results = [{"id": name} for name in shown.as_sent or shown.results]
        return Quote(self.app, json.encode({**names, "query": shown.query, "results": results}), self.source)

    def redact(self, commands: Commands) -> bool:
        """The session's other events may not name the user, so it must still hear of one that is forgotten."""
        event = self.event
        if through_ms := commands.forgets(self.app, event.time_ms, self.session, self.user):
            self.event = event if type(event) is Erased else Erased(event.time_ms, through_ms, type(event) is Revision)
            self.user = ""
            self.more = ()
        if through_ms or commands.blank_queries(self.app, event.impressions if type(event) is Revision else [event]):
            self.raw = b""
        return True


class RoutedUbiRecord(Struct, array_like=True, gc=False):
    """A UBI record on its way to the others with its query id."""

    seq: int
    app: str
    search: str
    user: str
    record: UbiRecord
    source: Source
    raw: bytes
    event: Click | Conversion | None = None
    """The event itself, if only its list can tell its app or its session. Any other has gone straight there."""

    def quote(self) -> Quote:
        return Quote(self.app, self.raw, self.source)

    def redact(self, commands: Commands) -> bool:
        return not commands.forgets_ubi(self.app, self.record)


@final
class RoutedImpression(Struct, tag=0, array_like=True, gc=False):
    """A closed impression on its way to its query."""

    seq: int
    clock_ms: int
    impression: ClosedImpression
    due_ms: int
    """When it was due to close. In a backlog the clock jumps, and passes many such times at once."""

    def query_name(self) -> tuple[str, str]:
        return self.impression.query_name()

    def quote(self) -> Quote:
        closed = self.impression
        return Quote(closed.app, json.encode({"impression": closed.impression.id, "session": closed.session}))

    def redact(self, commands: Commands) -> bool:
        closed = self.impression
        shown = closed.impression
        return not commands.forgets(closed.app, shown.time_ms, closed.session, closed.user, shown.query)


@final
class RoutedFirstClick(Struct, tag=1, array_like=True, gc=False):
    """The first click of an impression that is still open, on its way to its query."""

    seq: int
    clock_ms: int
    app: str
    query: str
    click: FirstClick

    def query_name(self) -> tuple[str, str]:
        return self.app, self.query

    def quote(self) -> Quote:
        return Quote(self.app, json.encode({"session": self.click.who[0]}))

    def redact(self, commands: Commands) -> bool:
        session, user, _ = self.click.who
        return not commands.forgets(self.app, self.click.time_ms, session, user, self.query)


@final
class RoutedTraffic(Struct, tag=2, array_like=True, gc=False):
    """A period's traffic on its way to every partition of queries."""

    seq: int
    clock_ms: int
    traffic: Traffic

    def query_name(self) -> None:
        return None

    def quote(self) -> Quote:
        return Quote(self.traffic.app, json.encode({"traffic": self.traffic.time_ms}))

    def redact(self, commands: Commands) -> bool:
        if commands.forgets(self.traffic.app, self.traffic.time_ms, self.traffic.session):
            self.traffic.session = ""
        return True


@final
class RoutedOutcome(Struct, tag=3, array_like=True, gc=False):
    """A closed session's outcome, on its way through the queries stage to its app's ranker."""

    seq: int
    clock_ms: int
    outcome: SessionOutcome

    def query_name(self) -> None:
        return None

    def quote(self) -> Quote:
        return Quote(self.outcome.app, json.encode({"session": self.outcome.session}))

    def redact(self, commands: Commands) -> bool:
        return not commands.forgets_outcome(self.outcome)


ToQueries: TypeAlias = RoutedImpression | RoutedFirstClick | RoutedTraffic | RoutedOutcome


class RoutedExample(Struct, array_like=True, gc=False):
    """An example, or else a session's outcome, on its way to its app's ranker."""

    seq: int
    example: Example | None
    outcome: SessionOutcome | None = None

    def quote(self) -> Quote:
        subject = self.example or self.outcome
        return Quote(subject.app if subject else "", json.encode({"example": self.seq}))

    def redact(self, commands: Commands) -> bool:
        if made := self.example:
            return not any(commands.forgets_buyer(made.app, made.time_ms, key) for key in (made.buyer, made.user))
        return not (self.outcome and commands.forgets_outcome(self.outcome))


class Envelope(Struct, Generic[R], array_like=True, gc=False):
    """Records from one task to one partition of the next stage, and the sender's watermark after them.

    A record's `seq` rises within its source, and is the same however often and in whatever batches it is made.
    """

    source: str
    watermark: Watermark | None
    records: list[R]


Addressed: TypeAlias = tuple[str, int, Envelope[R]]
"""An envelope, with the stage and partition that it is for."""


class RepartitionWriter(Generic[R]):
    """The sending end. A watermark rides along with records. A broadcast takes it to the partitions that had none."""

    def __init__(self, source: str, stage: str, partitions: int) -> None:
        self._source = source
        self._stage = stage
        self._records: defaultdict[int, list[R]] = defaultdict(list)
        self._sent: list[Watermark | None] = [None] * partitions
        self._end: EndOfInput | None = None
        self._reached: set[int] = set()
        """The partitions that have had records since the last broadcast."""

    def add(self, partition: int, record: R) -> None:
        self._records[partition].append(record)

    def take(self, watermark: Watermark, broadcast: bool) -> list[Addressed[R]]:
        due = set(self._records)
        if broadcast or watermark.end != self._end:
            self._end = watermark.end
            for partition, sent in enumerate(self._sent):
                if watermark != sent and (sent is None or watermark.end != sent.end or partition not in self._reached):
                    due.add(partition)
        self._reached = set() if broadcast else self._reached | due
        envelopes = []
        for partition in sorted(due):
            self._sent[partition] = watermark
            envelopes.append(
                (self._stage, partition, Envelope(self._source, watermark, self._records.pop(partition, [])))
            )
        return envelopes


class Deduplicator(Struct, array_like=True, gc=False):
    """The receiving end. Delivery is at least once, so it drops the records that it has seen."""

    next_seq: dict[str, int] = {}

    def unseen(self, envelope: Envelope[R]) -> Iterator[R]:
        """A record counts as seen once the next is asked for, so a task may commit between any two."""
        next_seq = self.next_seq
        source = envelope.source
        first = next_seq.get(source, 0)
        for record in envelope.records:
            if record.seq >= first:
                yield record
                next_seq[source] = record.seq + 1
