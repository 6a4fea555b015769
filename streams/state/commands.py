"""Operators' commands, as a log. Each task applies them itself, because its memory would undo any other write."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Final, Literal, TypeAlias
from zlib import crc32

import msgspec

from models.events import Impression
from models.impressions import SessionOutcome
from models.keys import name_key
from models.sessions.ubi import UbiQuery, UbiRecord
from streams.state.versions import FORMAT_VERSION, check_format

Subject: TypeAlias = Literal["user", "session", "query"]

EVERY_APP: Final = ""
"""No app has this name: an event with an empty `app` is in the app `default`."""


class _Command(msgspec.Struct, tag_field="order", kw_only=True, gc=False):
    app: str
    group: str = ""
    """The workers that it is for; "" for all."""
    format: int = FORMAT_VERSION


class Forget(_Command, tag="forget", gc=False):
    subject: Subject
    key: str
    """A hash of an app, or of `EVERY_APP`, and a name. The command must not keep what it erases."""
    through_ms: int
    buyer: str = ""
    """The key under which the ranker remembers this user or session."""
    hint: int | None = None
    """The name's `quick_hash`, which spares almost every event the slow hash of `key`."""


class Freeze(_Command, tag="freeze", gc=False):
    frozen: bool


class Reset(_Command, tag="reset", gc=False):
    key: str


class EditGoal(_Command, tag="edit", gc=False):
    key: str
    goal: str
    label: str | None = None
    hidden: bool | None = None


class MergeGoals(_Command, tag="merge", gc=False):
    key: str
    goal: str
    into: str | None
    """None separates the goals that were merged into `goal`."""


class Import(_Command, tag="import", gc=False):
    id: str
    merge: bool
    learned_ms: int
    skip_ms: int
    active: list[tuple[int, int]] = []
    """When the app had traffic."""

    @property
    def from_ms(self) -> int:
        """History from before the export's first traffic can still be added."""
        return self.active[0][0] if self.active else 0


Command: TypeAlias = Forget | Freeze | Reset | EditGoal | MergeGoals | Import


class _Versioned(msgspec.Struct):
    format: int


_COMMAND: Final = msgspec.json.Decoder(Command)


def quick_hash(name: str) -> int:
    return crc32(name.encode())


class Commands:
    """The log of commands, as far as this process has read it."""

    def __init__(self, group: str = "", log_id: str = "") -> None:
        self.log_id = log_id
        """Changes if the log is made anew."""
        self.end = 0
        self.forgotten: dict[tuple[str, str], int] = {}
        self._buyers: dict[tuple[str, str], int] = {}
        """By app and `buyer_key`."""
        self._through_ms = -1
        """No later event is forgotten, so live traffic needs no look-up."""
        self._hints: set[int | None] = set()
        self._group = group
        self._entries: list[tuple[int, Command]] = []

    def add(self, offset: int, raw: bytes) -> None:
        self.end = offset + 1
        check_format(msgspec.json.decode(raw, type=_Versioned).format, "the log of operators' commands")
        command: Command = _COMMAND.decode(raw)
        if command.group in ("", self._group):
            self._entries.append((offset, command))
        if isinstance(command, Forget):
            name = command.subject, command.key
            self.forgotten[name] = max(self.forgotten.get(name, 0), command.through_ms)
            self._hints.add(command.hint)
            self._buyers[command.app, command.buyer] = command.through_ms
            self._through_ms = max(self._through_ms, command.through_ms)

    def since(self, offset: int) -> list[tuple[int, Command]]:
        return self._entries[bisect_left(self._entries, offset, key=lambda entry: entry[0]) :]

    def forgets(self, app: str, time_ms: int, session: str = "", user: str = "", query: str = "") -> int:
        """The time through which one of these names is forgotten, if that covers `time_ms`; or else 0."""
        if time_ms > self._through_ms:
            return 0
        through_ms = 0
        for subject, name in ("session", session), ("user", user), ("query", query):
            if name and (quick_hash(name) in self._hints or None in self._hints):
                for scope in app, EVERY_APP:
                    through_ms = max(through_ms, self.forgotten.get((subject, name_key(scope, name)), 0))
        return through_ms if time_ms <= through_ms else 0

    def forgets_outcome(self, outcome: SessionOutcome) -> bool:
        return bool(self.forgets(outcome.app, outcome.time_ms, outcome.session, outcome.user))

    def forgets_buyer(self, app: str, time_ms: int, key: str) -> bool:
        return bool(key) and any(time_ms <= self._buyers.get((scope, key), -1) for scope in (app, EVERY_APP))

    def forgets_ubi_user(self, app: str, record: UbiRecord) -> int:
        """Like `forgets`. A user may be known by UBI's `client_id` too."""
        return max(self.forgets(app, record.time_ms, user=user) for user in (record.user, record.client))

    def forgets_ubi(self, app: str, record: UbiRecord) -> bool:
        query = record.query if isinstance(record, UbiQuery) else ""
        return bool(self.forgets_ubi_user(app, record) or self.forgets(app, record.time_ms, record.session, "", query))

    def blank_queries(self, app: str, events: Iterable[object]) -> bool:
        """Takes forgotten queries out of these events. Returns whether there were any."""
        lists = [event for event in events if type(event) is Impression]
        forgotten = [shown for shown in lists if self.forgets(app, shown.time_ms, query=shown.query)]
        for shown in forgotten:
            shown.query = ""
        return bool(forgotten)
