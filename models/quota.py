"""Rate limits, which bound how much one session, user, client or app is learned from."""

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
    """Counts each recent name in fixed periods of event time, so that history is limited as it would have been live."""

    taken: dict[int, int] = {}

    def has_room(self, name: str, burst: int, every_ms: int, time_ms: int) -> bool:
        return self.taken.get(_key(name, burst * every_ms, time_ms), 0) < burst

    def take(self, name: str, burst: int, every_ms: int, time_ms: int) -> bool:
        """Whether the name is within its limit: `burst` in a period, which comes to one every `every_ms`."""
        taken = self.taken
        key = _key(name, burst * every_ms, time_ms)
        count = taken[key] = taken.pop(key, 0) + 1
        if len(taken) > _REMEMBERED:
            del taken[next(iter(taken))]
        return count <= burst

    def admits(self, who: Who, time_ms: int) -> bool:
        """Whether a query may learn from one more impression of this sender."""
        session, user, client = who
        return (
            (not client or self.take(f"c{client}", USER_BURST, REFILL_MS, time_ms))
            and (not user or self.take(f"u{user}", USER_BURST, REFILL_MS, time_ms))
            and self.take(f"s{session}", SESSION_BURST, REFILL_MS, time_ms)
        )

    def is_returning(self, who: Who, time_ms: int) -> bool:
        """Whether the user or client of an impression that has just been admitted had another in the same period."""
        names = (f"{kind}{name}" for kind, name in zip("uc", who[1:], strict=True) if name)
        return any(self.taken.get(_key(name, USER_BURST * REFILL_MS, time_ms), 0) > 1 for name in names)


def _key(name: str, period_ms: int, time_ms: int) -> int:
    return xxh3_64_intdigest(name.encode(), time_ms // period_ms) >> 64 - _NAME_BITS
