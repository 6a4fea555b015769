"""Limits how much one session or one user can teach a query."""

from typing import Final

from msgspec import Struct

from models.keys import fingerprint
from models.options import MINUTE

_SESSION_PAGES: Final = 2
_USER_PAGES: Final = 8
_ANOTHER_PAGE_MS: Final = 30 * MINUTE
# A client that falls out of so short a memory is too small a part of the traffic to matter.
_REMEMBERED: Final = 64


class Quota(Struct, array_like=True, gc=False):
    """A token bucket for each recent client, kept as the time at which it will be full again."""

    full_at_ms: dict[int, int] = {}

    def admits(self, session: str, user: str, time_ms: int) -> bool:
        return (not user or self._take(fingerprint("user", user), _USER_PAGES, time_ms)) and self._take(
            fingerprint(session), _SESSION_PAGES, time_ms
        )

    def _take(self, client: int, burst: int, time_ms: int) -> bool:
        full_at_ms = max(self.full_at_ms.pop(client, 0), time_ms)
        admitted = full_at_ms - time_ms <= (burst - 1) * _ANOTHER_PAGE_MS
        self.full_at_ms[client] = full_at_ms + admitted * _ANOTHER_PAGE_MS
        if len(self.full_at_ms) > _REMEMBERED:
            del self.full_at_ms[next(iter(self.full_at_ms))]
        return admitted
