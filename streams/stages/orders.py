"""Operators' orders. Each task applies them itself, because its memory would undo any other write."""

from bisect import bisect_left
from typing import Final, Literal, TypeAlias

import msgspec

from models.keys import name_key
from streams.stores.base import FORMAT_VERSION, check_format

Subject: TypeAlias = Literal["user", "session", "query"]


class _Order(msgspec.Struct, tag_field="order", kw_only=True, gc=False):
    app: str
    group: str = ""
    """The workers that it is for; "" for all."""
    format: int = FORMAT_VERSION


class Forget(_Order, tag="forget", gc=False):
    subject: Subject
    key: str
    """A hash, so that the order does not keep what it erases."""
    through_ms: int


class Freeze(_Order, tag="freeze", gc=False):
    frozen: bool


class Reset(_Order, tag="reset", gc=False):
    key: str


class EditGoal(_Order, tag="edit", gc=False):
    key: str
    goal: str
    label: str | None = None
    hidden: bool | None = None


class Import(_Order, tag="import", gc=False):
    id: str
    merge: bool
    learned_ms: int
    skip_ms: int


Order: TypeAlias = Forget | Freeze | Reset | EditGoal | Import


class _Versioned(msgspec.Struct):
    format: int


_ORDER: Final = msgspec.json.Decoder(Order)


class Orders:
    """The log of orders, as far as this process has read it."""

    def __init__(self, group: str = "", log_id: str = "") -> None:
        self.log_id = log_id
        """Changes if the log is made anew."""
        self.end = 0
        self.forgotten: dict[tuple[Subject, str], int] = {}
        self._group = group
        self._entries: list[tuple[int, Order]] = []

    def add(self, offset: int, raw: bytes) -> None:
        self.end = offset + 1
        check_format(msgspec.json.decode(raw, type=_Versioned).format, "the log of operators' orders")
        order: Order = _ORDER.decode(raw)
        if order.group in ("", self._group):
            self._entries.append((offset, order))
        if isinstance(order, Forget):
            name = order.subject, order.key
            self.forgotten[name] = max(self.forgotten.get(name, 0), order.through_ms)

    def since(self, offset: int) -> list[tuple[int, Order]]:
        return self._entries[bisect_left(self._entries, offset, key=lambda entry: entry[0]) :]

    def forgets(self, subject: Subject, app: str, name: str, time_ms: int) -> int:
        """The time through which it is forgotten, if that covers this time; or else 0."""
        through_ms = self.forgotten.get((subject, name_key(app, name)), 0) if name else 0
        return through_ms if time_ms <= through_ms else 0

    def forgets_person(self, app: str, session: str, user: str, time_ms: int) -> int:
        return self.forgets("session", app, session, time_ms) or self.forgets("user", app, user, time_ms)
