"""Limits how much one session, user or client can teach."""

from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from models.options import MINUTE
from models.pages import Who

_SESSION_PAGES: Final = 2
_USER_PAGES: Final = 8
_ANOTHER_PAGE_MS: Final = 30 * MINUTE
# A client that falls out of so short a memory is too small a part of the traffic to matter.
_REMEMBERED: Final = 64
# Enough to tell those apart, and too few to identify anybody.
_NAME_BITS: Final = 20


class Quota(Struct, array_like=True, gc=False):
    """A token bucket for each recent name, kept as the time at which it will be full again."""

    full_at_ms: dict[int, int] = {}

    def admits(self, who: Who, time_ms: int) -> bool:
        """For one page of one query."""
        session, user, client = who
        return (
            (not client or self.take(f"c{client}", _USER_PAGES, _ANOTHER_PAGE_MS, time_ms))
            and (not user or self.take(f"u{user}", _USER_PAGES, _ANOTHER_PAGE_MS, time_ms))
            and self.take(f"s{session}", _SESSION_PAGES, _ANOTHER_PAGE_MS, time_ms)
        )

    def is_returning(self, who: Who, time_ms: int) -> bool:
        """Whether the user or client of a page that has just been admitted had another lately."""
        names = (f"{kind}{name}" for kind, name in zip("uc", who[1:], strict=True) if name)
        return any(self.full_at_ms.get(_key(name), 0) > time_ms + _ANOTHER_PAGE_MS for name in names)

    def take(self, name: str, burst: int, every_ms: int, time_ms: int) -> bool:
        buckets, key = self.full_at_ms, _key(name)
        if (full_at_ms := buckets.pop(key, 0)) < time_ms:
            full_at_ms = time_ms
        admitted = full_at_ms - time_ms <= (burst - 1) * every_ms
        buckets[key] = full_at_ms + admitted * every_ms
        if len(buckets) > _REMEMBERED:
            del buckets[next(iter(buckets))]
        return admitted


def _key(name: str) -> int:
    return xxh3_64_intdigest(name.encode()) >> 64 - _NAME_BITS
