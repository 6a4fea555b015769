"""What each task shows of itself in the store, and its counts as users see them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final

import msgspec

from models.events import NO_TIME

_RECORD_COUNTS: Final = (
    "records",
    "impressions",
    "clicks",
    "dwells",
    "conversions",
    "ends",
    "items",
    "merged",
    "skipped",
    "duplicates",
    "rejected",
)
"""The rest add up to the first."""
_RESULT_COUNTS: Final = (
    "orphan_clicks",
    "sessions",
    "feedback_sessions",
    "goal_updates",
    "drift_alerts",
    "quality_alerts",
    "capped_pages",
    "paused_pages",
    "typing_impressions",
    "unusable_ids",
    "lost_records",
    "faults",
)
_DETAILS: Final = {
    "skipped_by_action": "skipped.",
    "rejected_by_kind": "rejected.",
    "orphans_by_cause": "orphan_clicks.",
}


class Status(msgspec.Struct, omit_defaults=True, gc=False):
    clock_ms: int = NO_TIME
    counts: dict[str, int] = {}
    offset: int = 0
    orders: tuple[str, int] = ("", 0)
    """The log of orders, and how far it has been obeyed."""
    apps: dict[str, bool] = {}
    """The apps that this task speaks for, and whether each has an outage."""
    progress_ms: int = 0
    """Wall time at which it last read something, or had nothing to read. Only workers set this and what follows."""
    owner: str = ""
    owner_bytes: int = 0
    topic_id: str = ""


class _Clock(msgspec.Struct, gc=False):
    clock_ms: int = NO_TIME


_STATUS: Final = msgspec.msgpack.Decoder(Status)
_CLOCK: Final = msgspec.msgpack.Decoder(_Clock)


def read_status(stored: bytes | None) -> Status:
    return _STATUS.decode(stored) if stored else Status()


def read_clock(stored: bytes | None) -> int:
    return _CLOCK.decode(stored).clock_ms if stored else NO_TIME


def summary(counts: Mapping[str, int]) -> dict[str, object]:
    shown: dict[str, object] = {name: counts.get(name, 0) for name in (*_RECORD_COUNTS, *_RESULT_COUNTS)}
    for name, whole in _DETAILS.items():
        shown[name] = {key.removeprefix(whole): count for key, count in sorted(counts.items()) if key.startswith(whole)}
    return shown


def added_up(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """One stage's count can be below 0, which adding Counters would drop."""
    total = Counter[str]()
    for some in counts:
        total.update(some)
    return +total
