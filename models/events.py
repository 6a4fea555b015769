"""A session's events, once validated.

These are stored and sent between stages as arrays, so tags and field order are part of the stored format.
They are final so that hot paths can test `type(event) is`, which is far quicker than a failing `isinstance`.
"""

from functools import lru_cache
from typing import Final, TypeAlias, TypeVar, final

from msgspec import Struct

from models.urls import registrable_domain

NO_TIME: Final = -1
NEVER: Final = 2**62
NO_TEXT: Final = 0

T = TypeVar("T")

FieldValue: TypeAlias = float | bool | str | tuple[str, ...]
Fields: TypeAlias = dict[str, FieldValue]
"""A team's own facts about a result, such as its price. Events share these, so they are never changed in place."""


class Text(Struct, array_like=True, frozen=True, gc=False):
    """What a user reads about a result. A catalogue item also has its domain, links and fields."""

    title: str = ""
    snippet: str = ""
    domain: str = ""
    links: tuple[str, ...] = ()
    fields: Fields | None = None
    url_domain: str = ""
    """What `domain` is while the item has none of its own."""


@final
class Impression(Struct, tag=0, array_like=True, gc=False):
    """A result list as the user saw it. Its lists run in parallel."""

    time_ms: int
    id: str
    query: str
    results: list[str]
    texts: list[int]
    domains: list[str | None]
    """A result's own, or the catalogue's once it has been looked up. None marks a URL as an id, with neither."""
    offset: int = 0
    sorted_or_filtered: bool = False
    arm: str = ""
    engine_ranks: list[int | None] | None = None
    as_sent: list[str] | None = None
    """The ids with their tracking parameters, if any had some."""
    provisional: bool = False
    """Its session is a guess, which a revision may take back."""
    filters: str = ""
    """In one spelling, such as `brand=acme&category=boots`. With an empty query, they say which page this is."""
    is_only_filtered: bool = False
    scores: list[float | None] | None = None
    fields: list[Fields | None] | None = None
    """The results' own, which override the catalogue's one by one."""
    url_domains: list[str] | None = None
    """Of results that have both an id and a URL."""
    person: int = 0
    """A hash of its `user`, if it has one. Two people can be given one session id."""

    def is_sorted(self) -> bool:
        return self.sorted_or_filtered and not self.is_only_filtered

    def domain(self, position: int, catalogued: str = "") -> str:
        """A result's own domain comes first, then the catalogue's, and then that of its URL."""
        own = self.domains[position]
        if own or catalogued:
            return own or catalogued
        if own is None:
            return registrable_domain(self.results[position])
        return self.url_domains[position] if self.url_domains else ""


@final
class Click(Struct, tag=1, array_like=True, gc=False):
    time_ms: int
    impression: str
    result: str
    dwell_ms: int | None = None


@final
class Dwell(Struct, tag=2, array_like=True, gc=False):
    time_ms: int
    impression: str
    result: str
    dwell_ms: int


@final
class Conversion(Struct, tag=3, array_like=True, gc=False):
    time_ms: int
    result: str
    action: str = ""
    value: float | None = None
    impression: str = ""
    order: str = ""
    """The id that its sender gave it, such as an order's."""


@final
class End(Struct, tag=4, array_like=True, gc=False):
    time_ms: int


@final
class Revision(Struct, tag=5, array_like=True, gc=False):
    """A session's lists under one id, in the place of those that it was sent before."""

    id: str
    impressions: list[Impression]
    time_ms: int = NO_TIME
    last_ms: int = NEVER
    """These two are the times of the first and last list that it brings or replaces."""
    was_shown: bool = False
    """Its lists have closed without a click in the session that they were provisionally in."""


@final
class Erased(Struct, tag=6, array_like=True, gc=False):
    """Stands for an event of a user who has been forgotten. The rest of its session must go too."""

    time_ms: int
    through_ms: int
    is_counted: bool = False
    """The join stage has counted the records behind it."""


Event: TypeAlias = Impression | Click | Dwell | Conversion | End
COUNT_NAMES: Final = {
    Impression: "impressions",
    Click: "clicks",
    Dwell: "dwells",
    Conversion: "conversions",
    End: "ends",
}


@lru_cache(maxsize=512)
def shared_list(*values: T) -> list[T]:
    """One copy for all the sessions that hold these values. None of them may change it."""
    return list(values)


def offset_of(first_position: int, count: int) -> int:
    """Of a part of a list. Positions count from 1, unless the part starts at a multiple of its own length."""
    return first_position if count > 1 and not first_position % count else max(first_position - 1, 0)


def identity(event: Event) -> tuple[object, ...]:
    """Equal for two deliveries of one event, and sorts a session's events the same however they arrived."""
    if type(event) is Click:
        return event.time_ms, 1, event.impression, event.result
    if type(event) is Impression:
        return event.time_ms, 0, event.id
    if type(event) is Dwell:
        return event.time_ms, 2, event.impression, event.result, event.dwell_ms
    if type(event) is Conversion:
        return (event.time_ms, 3, event.result, event.action) if event.action else (event.time_ms, 3, event.result)
    return event.time_ms, 4
