"""Which tasks there are, and which of them owns a session or a query."""

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from xxhash import xxh3_64_intdigest

from models.keys import digest, name_key
from streams.stores.base import Address

EMBEDDED_INPUT: Final = "events"
STAGES: Final = ("join", "sessions", "queries", "ranker")
"""Those that an internal topic feeds."""
QUERY_PREFIX: Final = "q:"
"""What has been learned of a query, which is too large for serving to read on every search."""
GOALS_PREFIX: Final = "g:"
"""What has been published, which serving reads."""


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

    def search_partition(self, app: str, search: str) -> int:
        return _partition(app, search, self.join)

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

    def board_partition(self, app: str) -> int:
        """The queries task that speaks for the app."""
        return _partition(app, "", self.queries)

    def ranker_partition(self, app: str) -> int:
        return _partition(app, "", self.ranker)

    def weights_address(self, app: str) -> Address:
        return Address("owned", str(TaskId("ranker", self.ranker_partition(app))), weights_key(app))

    def session_address(self, app: str, session: str) -> Address:
        task = TaskId("sessions", self.session_partition(app, session))
        return Address("resident", str(task), session_key(app, session))

    def goals_address(self, app: str, query: str, prefix: str = GOALS_PREFIX) -> Address:
        key = name_key(app, query)
        return Address("owned", f"queries/{self.key_partition(key)}", prefix + key)

    def query_address(self, app: str, query: str) -> Address:
        return self.goals_address(app, query, QUERY_PREFIX)


EMBEDDED: Final = Topology({EMBEDDED_INPUT: 1})


def session_key(app: str, session: str) -> str:
    return digest(app, session)


def app_key(app: str) -> str:
    return f"a:{digest(app)}"


def browsing_key(app: str) -> str:
    return f"b:{digest(app)}"


def ranker_key(app: str) -> str:
    return f"r:{digest(app)}"


def weights_key(app: str) -> str:
    """The part of the ranker that serving reads."""
    return f"w:{digest(app)}"


def popularity_key(app: str) -> str:
    return f"p:{digest(app)}"


def switch_address(app: str) -> Address:
    """Only an operator writes it."""
    return Address("shared", key=f"s:{digest(app)}")


def _partition(app: str, name: str, partitions: int) -> int:
    return xxh3_64_intdigest(f"{app}\0{name}".encode()) % partitions if partitions > 1 else 0
