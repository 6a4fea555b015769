"""A session's satisfied and unsatisfied clicks, by result and by domain."""

from typing import Final

from msgspec import Struct

from models.events import NO_TIME, Impression
from models.records import Count

_FIRST_CLICK: Final = Count(0, 1), Count(1, 0)


class Counters(Struct, array_like=True, gc=False):
    """The one table behind the re-rank signal, the hash in Redis and the ranker's click features."""

    started_ms: int = NO_TIME
    """The time of the window's first impression, which tells one use of a session id from the next."""
    urls: dict[str, Count] = {}
    domains: dict[str, Count] = {}
    as_sent: dict[str, str] | None = None
    """For each URL that came with tracking parameters, how it was spelt when it was first clicked."""

    def add(self, shown: Impression, position: int, satisfied: bool) -> None:
        name = shown.results[position]
        if shown.as_sent and name not in self.urls:
            self.as_sent = self.as_sent or {}
            self.as_sent[name] = shown.as_sent[position]
        _count(self.urls, name, satisfied)
        if domain := shown.domain(position):
            _count(self.domains, domain, satisfied)

    def urls_as_sent(self) -> dict[str, Count]:
        """`urls` under the very ids that were sent, because users look results up by those."""
        as_sent = self.as_sent
        return {as_sent.get(name, name): count for name, count in self.urls.items()} if as_sent else self.urls


def _count(counts: dict[str, Count], name: str, satisfied: bool) -> None:
    if (count := counts.get(name)) is None:
        counts[name] = _FIRST_CLICK[satisfied]
    else:
        counts[name] = Count(count.sat + satisfied, count.unsat + (not satisfied))
