"""What stages send each other."""

from collections import defaultdict
from typing import Generic, Protocol, TypeAlias, TypeVar, final

from msgspec import Struct, json

from models.events import Erased, Event, Impression, Revision
from models.goals.learner import teaches
from models.pages import FirstClick, Page
from models.ranking.ranker import Example
from models.records import Source
from models.session.census import Traffic
from models.session.searches import Piece
from streams.stages.watermarks import Mark, Watermark


class Numbered(Protocol):
    seq: int


R = TypeVar("R", bound=Numbered)


class Routed(Struct, array_like=True, gc=False):
    """An event on its way to its session. It carries the record as it was sent, in case that must be rejected."""

    seq: int
    clock_ms: int
    app: str
    session: str
    user: str
    event: Event | Revision | Erased
    source: Source
    raw: bytes

    def record(self) -> bytes:
        """A list that came without its record is written out again, with ids only."""
        if self.raw or not isinstance(shown := self.event, Impression):
            return self.raw
        names = {"type": "impression", "app": self.app, "session": self.session, "id": shown.id, "time": shown.time_ms}
        return json.encode(
            {**names, "query": shown.query, "results": [{"id": n} for n in shown.as_sent or shown.results]}
        )


class RoutedPiece(Struct, array_like=True, gc=False):
    """Part of a UBI search, on its way to the rest."""

    seq: int
    app: str
    search: str
    user: str
    piece: Piece
    source: Source
    raw: bytes


@final
class ClosedPage(Struct, tag=0, array_like=True, gc=False):
    """A page on its way to its query."""

    seq: int
    clock_ms: int
    page: Page
    due_ms: int
    """When it was due to close. In a backlog the clock jumps, and passes many such times at once."""

    def query_name(self) -> tuple[str, str] | None:
        return (self.page.app, self.page.impression.query) if teaches(self.page) else None

    def about(self) -> tuple[str, bytes]:
        """Its app, and what to say of it if it must be set aside."""
        return self.page.app, json.encode({"impression": self.page.impression.id, "session": self.page.session})


@final
class Glimpse(Struct, tag=1, array_like=True, gc=False):
    """A first click on its way to its query."""

    seq: int
    clock_ms: int
    app: str
    query: str
    click: FirstClick

    def query_name(self) -> tuple[str, str]:
        return self.app, self.query

    def about(self) -> tuple[str, bytes]:
        return self.app, json.encode({"session": self.click.who[0]})


@final
class Counted(Struct, tag=2, array_like=True, gc=False):
    """A period's traffic on its way to every partition of queries."""

    seq: int
    clock_ms: int
    traffic: Traffic

    def query_name(self) -> None:
        return None

    def about(self) -> tuple[str, bytes]:
        return self.traffic.app, b"{}"


ToQueries: TypeAlias = ClosedPage | Glimpse | Counted


class Sampled(Struct, array_like=True, gc=False):
    """An example on its way to its app's ranker."""

    seq: int
    example: Example


class Envelope(Struct, Generic[R], array_like=True, gc=False):
    """Records from one task to one partition of the next stage, and the sender's mark after them.

    A record's `seq` rises within its source, and is the same however often and in whatever slices it is made.
    """

    source: str
    mark: Mark | None
    records: list[R]


class Inbox(Struct, array_like=True, gc=False):
    """The receiving end of a hop. Delivery is at least once, so it drops what it has seen."""

    watermark: Watermark
    next_seq: dict[str, int] = {}

    def fresh(self, envelope: Envelope[R]) -> list[R]:
        records, next_seq = envelope.records, self.next_seq.get(envelope.source, 0)
        if records and records[0].seq < next_seq:
            records = [record for record in records if record.seq >= next_seq]
        if records:
            self.next_seq[envelope.source] = records[-1].seq + 1
        return records


class Hop(Generic[R]):
    """The sending end. A mark rides along with records, and goes to every partition when it is broadcast."""

    def __init__(self, source: str, partitions: int) -> None:
        self._source = source
        self._records: defaultdict[int, list[R]] = defaultdict(list)
        self._sent: list[Mark | None] = [None] * partitions

    def add(self, partition: int, record: R) -> None:
        self._records[partition].append(record)

    def take(self, stage: str, mark: Mark, broadcast: bool) -> list[tuple[str, int, Envelope[R]]]:
        envelopes = []
        for partition, sent in enumerate(self._sent):
            records = self._records.pop(partition, [])
            if records or (mark != sent and (broadcast or sent is None or mark.close != sent.close)):
                self._sent[partition] = mark
                envelopes.append((stage, partition, Envelope(self._source, mark, records)))
        return envelopes
