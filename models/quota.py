"""Token buckets in event time, which limit how much one session, user, client or app is learned from."""

from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from models.impressions import Who
from models.options import MINUTE

# A person rarely repeats one query more often than this, so the limits cost little honest traffic.
SESSION_BURST: Final = 2
USER_BURST: Final = 8
REFILL_MS: Final = 30 * MINUTE
# A sender that falls out of so short a memory is too small a part of the traffic to matter.
_REMEMBERED: Final = 64
# These bits are enough to tell the remembered names apart, and too few to identify anybody.
_NAME_BITS: Final = 20


class Quota(Struct, array_like=True, gc=False):
    """A token bucket for each recent name, kept as the time at which it will be full again."""

    full_at_ms: dict[int, int] = {}

    def has_token(self, name: str, burst: int, every_ms: int, time_ms: int) -> bool:
        return self.full_at_ms.get(_key(name), 0) - time_ms <= (burst - 1) * every_ms

    def take(self, name: str, burst: int, every_ms: int, time_ms: int) -> bool:
        """Takes a token from a bucket that holds `burst`, and gains one every `every_ms`. False if it is empty."""
        buckets = self.full_at_ms
        key = _key(name)
        if (full_at_ms := buckets.pop(key, 0)) < time_ms:
            full_at_ms = time_ms
        admitted = full_at_ms - time_ms <= (burst - 1) * every_ms
        buckets[key] = full_at_ms + admitted * every_ms
        if len(buckets) > _REMEMBERED:
            del buckets[next(iter(buckets))]
        return admitted

    def admits(self, who: Who, time_ms: int) -> bool:
        """Whether a query may learn from one more impression of this sender."""
        session, user, client = who
        return (
            (not client or self.take(f"c{client}", USER_BURST, REFILL_MS, time_ms))
            and (not user or self.take(f"u{user}", USER_BURST, REFILL_MS, time_ms))
            and self.take(f"s{session}", SESSION_BURST, REFILL_MS, time_ms)
        )

    def is_returning(self, who: Who, time_ms: int) -> bool:
        """Whether the user or client of an impression that has just been admitted had another lately."""
        names = (f"{kind}{name}" for kind, name in zip("uc", who[1:], strict=True) if name)
        return any(self.full_at_ms.get(_key(name), 0) > time_ms + REFILL_MS for name in names)


def _key(name: str) -> int:
    return xxh3_64_intdigest(name.encode()) >> 64 - _NAME_BITS
