"""Everything that is stored: which task owns it, under which key, and how it is encoded.

Stored structs are arrays, so their field order is the format. `migrations.py` says how to change it.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final, Generic, Literal, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from cramjam import zstd
from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

from models.apps import AppState, HeldAlerts
from models.drift.monitor import ImpressionRate
from models.events import NEVER, NO_TIME, Text
from models.goals.app import AppStats
from models.goals.learner import Query
from models.goals.view import GoalView
from models.impressions import SessionOutcome
from models.keys import app_scope, digest, name_key, record_id
from models.ranking.buyers import Buyer
from models.ranking.examples import ExampleSampler
from models.ranking.ranker import RankerState, RankerView
from models.ranking.rates import StoredRates
from models.records import DriftAlert, GoalUpdate
from models.sessions.session import Session
from models.sessions.traffic import TrafficCounter
from models.sessions.ubi import UbiSearch
from models.spans import Spans
from models.tally import AppTally
from models.watermarks import EndOfInput, PartitionClock, WatermarkTracker
from streams.state.archive import ArchiveState, record_key
from streams.state.commands import EVERY_APP, Forget
from streams.state.messages import Deduplicator
from streams.state.store import Address

T = TypeVar("T")

EMBEDDED_INPUT: Final = "events"
STAGES: Final = ("join", "sessions", "queries", "ranker")
"""Those that an internal topic feeds."""
MAX_LISTED_APPS: Final = 100

# Keys that a task owns. Each goes on with a hash that starts with its app's `app_scope`.
QUERY_PREFIX: Final = "q:"
"""What has been learned of a query, which is too large for serving to read on every search."""
GOALS_PREFIX: Final = "g:"
"""What has been published of a query, which serving reads."""
RATES_PREFIX: Final = "k:"
"""The click rates of a query or a browse page."""
APP_PREFIX: Final = "a:"
INDEX_PREFIX: Final = "n:"
"""The list of an app's queries, which `query_index.py` lays out."""

# Keys that any task or command may write.
ITEM_PREFIX: Final = "i:"
CATALOGUE_PREFIX: Final = "c:"
MODEL_PREFIX: Final = "m:"
MODEL_VERSION_PREFIX: Final = "v:"
SWITCH_PREFIX: Final = "s:"
TEXT_PREFIX: Final = "t:"
WORKER_SETTINGS_KEY: Final = "settings"
JOIN_IN_USE: Final = Address("shared", key="join-in-use")
"""Set once any route task has sent a record to the join stage."""
TEXTS_DROPPED: Final = Address("shared", key="texts-dropped")
"""Set for a while after used texts have been deleted."""
UNSENT_ALERTS: Final = Address("shared", key="unsent-alerts")


class TaskId(NamedTuple):
    """One partition of one stage: the unit that is owned, committed and moved between workers."""

    stage: Literal["route", "join", "sessions", "queries", "ranker"]
    partition: int
    topic: str = ""
    """For a route task, the input topic."""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.stage, self.topic, str(self.partition))))


@dataclass(frozen=True)
class Topology:
    inputs: dict[str, int]
    """The number of partitions of each input topic."""
    sessions: int = 1
    queries: int = 1
    ranker: int = 1
    join: int = 1

    def stateful_partitions(self) -> dict[str, int]:
        """The counts that decide where state is kept, and so can never change."""
        return {"sessions": self.sessions, "queries": self.queries, "ranker": self.ranker, "join": self.join}

    def route_tasks(self) -> list[TaskId]:
        return [TaskId("route", n, topic) for topic, count in self.inputs.items() for n in range(count)]

    def join_tasks(self) -> list[TaskId]:
        return [TaskId("join", n) for n in range(self.join)]

    def search_partition(self, search: str) -> int:
        """Not by the app, which may be named on only some of a search's records."""
        return _partition("default", search, self.join)

    def session_tasks(self) -> list[TaskId]:
        return [TaskId("sessions", n) for n in range(self.sessions)]

    def query_tasks(self) -> list[TaskId]:
        return [TaskId("queries", n) for n in range(self.queries)]

    def tasks(self) -> list[TaskId]:
        rankers = (TaskId("ranker", n) for n in range(self.ranker))
        return [*self.route_tasks(), *self.join_tasks(), *self.session_tasks(), *self.query_tasks(), *rankers]

    def session_partition(self, app: str, session: str) -> int:
        return _partition(app, session, self.sessions)

    def query_partition(self, app: str, query: str) -> int:
        return self.key_partition(name_key(app, query)) if self.queries > 1 else 0

    def key_partition(self, key: str) -> int:
        """By the key alone, so that state can be moved to another number of partitions."""
        return int(key[-8:], 16) % self.queries

    def summary_partition(self, app: str) -> int:
        """The queries task that speaks for the app."""
        return _partition(app, "", self.queries)

    def ranker_partition(self, app: str) -> int:
        return _partition(app, "", self.ranker)

    def weights_address(self, app: str) -> Address:
        return Address("owned", str(TaskId("ranker", self.ranker_partition(app))), weights_key(app))

    def ranker_addresses(self, app: str) -> list[Address]:
        """All that decides how an app is ranked: its weights, its own switch, and the switch for every app."""
        return [self.weights_address(app), switch_address(app), switch_address(EVERY_APP)]

    def is_embedded(self) -> bool:
        return self is EMBEDDED

    def session_address(self, app: str, session: str) -> Address:
        task = TaskId("sessions", self.session_partition(app, session))
        return Address("open", str(task), session_key(app, session))

    def closed_session_address(self, app: str, session: str) -> Address:
        address = self.session_address(app, session)
        return Address("owned", address.task, record_key(address.key))

    def goals_address(self, app: str, query: str, prefix: str = GOALS_PREFIX) -> Address:
        key = name_key(app, query)
        return Address("owned", f"queries/{self.key_partition(key)}", prefix + key)

    def query_address(self, app: str, query: str) -> Address:
        return self.goals_address(app, query, QUERY_PREFIX)


EMBEDDED: Final = Topology({EMBEDDED_INPUT: 1})


@lru_cache(maxsize=20_000)
def session_key(app: str, session: str) -> str:
    """Also names a UBI search, by its query id."""
    return digest(app, session)


def seen_key(app: str, minute: int) -> str:
    return f"d:{app_scope(app)}:{minute:x}"


@lru_cache(maxsize=20_000)
def counters_key(app: str, session: str) -> str:
    """Other programs build this key themselves, so it is the only one that holds users' text."""
    return f"counters:{quote(app, safe='')}:{quote(session, safe='')}"


def app_key(app: str) -> str:
    return APP_PREFIX + digest(app)


def click_stats_key(app: str) -> str:
    return f"b:{digest(app)}"


def ranker_key(app: str) -> str:
    return f"r:{digest(app)}"


def weights_key(app: str) -> str:
    """The part of the ranker that serving reads."""
    return f"w:{digest(app)}"


def app_rates_key(app: str) -> str:
    return f"p:{digest(app)}"


def tally_address(task: TaskId | None, app: str) -> Address:
    """What a task has counted of one app, for its funnel. With no task, the rejects of the servers in front."""
    key = f"f:{digest(app)}"
    return Address("owned", str(task), key) if task else Address("shared", key=key)


def buyer_key(subject: str, name: str) -> str:
    """Of a user or a session. It is the same for every app, so that one command can forget them in all."""
    return f"u:{digest(subject, name)}"


def status_address(task: TaskId) -> Address:
    return Address("status", str(task))


def suspect_address(task: str) -> Address:
    """Names the record that a task is trying by itself, and how many workers have died on it."""
    return Address("shared", key=f"suspect:{task}")


def switch_address(app: str) -> Address:
    """Where an operator sets the re-ranking mode of an app, or of `EVERY_APP`."""
    return Address("shared", key=SWITCH_PREFIX + digest(app))


def server_mode_address(mode: str) -> Address:
    """Holds the wall time at which a server with this `--rerank` last reported."""
    return Address("shared", key=f"servers:{mode}")


def item_address(app: str, item: str) -> Address:
    return Address("shared", key=ITEM_PREFIX + name_key(app, item))


def catalogue_address(app: str) -> Address:
    """Set if the app has any items."""
    return Address("shared", key=CATALOGUE_PREFIX + digest(app))


def text_address(text_hash: int) -> Address:
    return Address("shared", key=f"{TEXT_PREFIX}{text_hash:x}")


def encoding_address(app: str, encoder_version: str, sentence: str) -> Address:
    return Address("shared", key=f"e:{record_id(app, encoder_version, sentence)}")


def model_address(kind: str, app: str, name: str) -> Address:
    return Address("shared", key=MODEL_PREFIX + name_key(app, kind, name))


def version_address(kind: str, app: str, name: str) -> Address:
    """Of a trained model."""
    return Address("shared", key=MODEL_VERSION_PREFIX + name_key(app, kind, name))


def manifest_key(import_id: str) -> str:
    """An import waits in the store, in parts, for the tasks that will own it. This holds each task's part count."""
    return f"x:{import_id}"


def part_key(import_id: str, task: str, number: int) -> str:
    return f"x:{import_id}:{task}:{number}"


class Status(Struct, omit_defaults=True, gc=False):
    """What a task shows of itself to servers and commands."""

    format: int = 1
    """Of the task's checkpoint."""
    clock_ms: int = NO_TIME
    counts: dict[str, int] = {}
    offset: int = 0
    commands: tuple[str, int] = field(default=("", 0), name="orders")
    """The log of commands, and how far it has been applied."""
    apps: dict[str, bool] = {}
    """The apps that this task has seen or speaks for, and whether each has an outage."""
    forgotten: dict[str, Spans] = {}
    """By app: the times of which a sessions task refuses events, because it may have seen them and forgotten."""
    kept_from_ms: int = NEVER
    """When the oldest session that it keeps closed."""
    freezes_new_apps: bool = False
    linked_sessions: dict[str, Forget] = field(default_factory=dict, name="linked")
    """By their keys, the commands that would forget the sessions which turned out to be a forgotten user's."""
    progress_ms: int = 0
    """Wall time at which it last read something, or had nothing to read. Only workers set this and what follows."""
    owner: str = ""
    owner_bytes: int = 0
    topic_id: str = ""
    restarts: int = 0
    """How many owners in a row have taken the task over without finishing a batch."""


class _Clock(Struct, gc=False):
    """The one field of a status that every search reads."""

    clock_ms: int = NO_TIME


class RouteCheckpoint(Struct, array_like=True, gc=False):
    """The fields whose names start with an underscore only keep the others in their places."""

    clock: PartitionClock = field(default_factory=PartitionClock)
    heard_ms: int = 0
    """Wall time of the latest event."""
    idle_as_of_ms: int = 0
    end: EndOfInput = EndOfInput()
    watched_since_ms: int = 0
    joins: bool = False
    _was_idle: bool = False
    first_seq: int = 0
    """The number of the record at offset 0, which is not 0 if the topic has been made anew."""
    imported_ms: dict[str, int] = {}
    _oldest_ms: int = 0
    imported_from_ms: dict[str, int] = {}
    """By app: the events between these two times were replayed elsewhere."""


class Checkpoint(Struct, array_like=True, gc=False):
    """Of a stage that an internal topic feeds."""

    watermarks: WatermarkTracker = field(default_factory=WatermarkTracker)
    deduplicator: Deduplicator = field(default_factory=Deduplicator)
    sent: int = 0
    """Numbers the records that it sends on."""


class JoinCheckpoint(Checkpoint, gc=False):
    archive: ArchiveState = field(default_factory=ArchiveState)


class AppMemory(Struct, array_like=True, gc=False):
    """What a sessions task knows of the times for which it no longer has an app's sessions."""

    dropped: Spans = field(default_factory=Spans)
    """The archive has let the sessions of these times go."""
    remembered: dict[int, Spans] = {}
    """The times of the fingerprints that were stored on each day of the wall clock."""
    forgotten: Spans = field(default_factory=Spans)
    """The times whose fingerprints have expired."""


class SessionsCheckpoint(Checkpoint, gc=False):
    traffic: TrafficCounter = field(default_factory=TrafficCounter)
    erased: dict[str, tuple[int, int]] = {}
    """By session key: the time through which it is erased, and when to stop looking for its events."""
    is_closing: bool = False
    """A log has ended, and some of its sessions are still to be closed."""
    sampler: ExampleSampler = field(default_factory=ExampleSampler)
    archive: ArchiveState = field(default_factory=ArchiveState)
    memory: dict[str, AppMemory] = {}


class QueriesCheckpoint(Checkpoint, gc=False):
    rate: ImpressionRate = field(default_factory=ImpressionRate)
    alerts: HeldAlerts = field(default_factory=HeldAlerts)
    unpublished: list[GoalUpdate] = []
    """What was changed while the task was not running."""
    new_queries: ImpressionRate = field(default_factory=ImpressionRate)


class RankerCheckpoint(Checkpoint, gc=False):
    early: list[SessionOutcome] = []
    """Outcomes with late conversions that are ahead of the clock, so that their examples may still be on their way."""


ImportPart = list[tuple[str, bytes]]
"""Keys and values."""

pack: Final = msgspec.msgpack.Encoder().encode

_PLAIN_BYTES: Final = 4000
_ZSTD_MAGIC: Final = b"\x28\xb5\x2f\xfd"
"""No MessagePack array or map starts so."""


def compress(raw: bytes, plain_bytes: int = _PLAIN_BYTES) -> bytes:
    """For large values that name the same results many times. Every codec reads them either way."""
    return raw if len(raw) <= plain_bytes else bytes(zstd.compress(raw, 1))


class Codec(Generic[T]):
    """Decodes one kind of value. `pack` encodes them all."""

    def __init__(self, kind: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind)

    def decode(self, raw: bytes) -> T:
        value: T = self._decoder.decode(zstd.decompress(raw) if raw.startswith(_ZSTD_MAGIC) else raw)
        return value

    def read(self, raw: bytes | None) -> T | None:
        """For a value that may be missing from the store."""
        return self.decode(raw) if raw else None


STATUS_CODEC: Final = Codec[Status](Status)
SESSION_CODEC: Final = Codec[Session](Session)
UBI_SEARCH_CODEC: Final = Codec[UbiSearch](UbiSearch)
QUERY_CODEC: Final = Codec[Query](Query)
GOALS_CODEC: Final = Codec[GoalView](GoalView)
APP_CODEC: Final = Codec[AppState](AppState)
CLICK_STATS_CODEC: Final = Codec[AppStats](AppStats)
RANKER_CODEC: Final = Codec[RankerState](RankerState)
RATES_CODEC: Final = Codec[StoredRates](StoredRates)
BUYER_CODEC: Final = Codec[dict[str, Buyer]](dict[str, Buyer])
"""By app."""
WEIGHTS_CODEC: Final = Codec[RankerView](RankerView)
TALLY_CODEC: Final = Codec[AppTally](AppTally)
TEXT_CODEC: Final = Codec[Text](Text)
ENCODING_CODEC: Final = Codec[tuple[int, bytes]](tuple[int, bytes])
"""The event time from which the vector was known, and the vector."""
ALERTS_CODEC: Final = Codec[list[DriftAlert]](list[DriftAlert])
MANIFEST_CODEC: Final = Codec[dict[str, int]](dict[str, int])
PART_CODEC: Final = Codec[ImportPart](ImportPart)
_CLOCK_CODEC: Final = Codec[_Clock](_Clock)


@lru_cache(maxsize=20_000)
def read_item(raw: bytes) -> Text:
    """The same items are read again and again, so they are decoded once and shared."""
    return TEXT_CODEC.decode(raw)


def read_status(raw: bytes | None) -> Status:
    return STATUS_CODEC.read(raw) or Status()


def read_clock(raw: bytes | None) -> int:
    return _CLOCK_CODEC.decode(raw).clock_ms if raw else NO_TIME


def _partition(app: str, name: str, partitions: int) -> int:
    return xxh3_64_intdigest(f"{app}\0{name}".encode()) % partitions if partitions > 1 else 0
