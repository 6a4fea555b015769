"""A session's events, once validated.

These are stored and sent between stages as arrays, so tags and field order are part of the stored format.
They are final so that hot paths can test `type(event) is`, which is far quicker than a failing `isinstance`.
"""

from typing import Final, TypeAlias, final

from msgspec import Struct

NO_TIME: Final = -1
NEVER: Final = 2**62
NO_TEXT: Final = 0


class Text(Struct, array_like=True, frozen=True, gc=False):
    """What a user reads about a result. A catalogue item also has its domain, and the ids that it links to."""

    title: str = ""
    snippet: str = ""
    domain: str = ""
    links: tuple[str, ...] = ()


@final
class Impression(Struct, tag=0, array_like=True, gc=False):
    """A result list as the user saw it. `results`, `texts` and `domains` run in parallel."""

    time_ms: int
    id: str
    query: str
    results: list[str]
    texts: list[int]
    domains: list[str | None]
    """None where the id is the URL: its domain is worked out only if it is needed."""
    offset: int = 0
    sorted_or_filtered: bool = False
    arm: str = ""
    engine_ranks: list[int | None] | None = None
    as_sent: list[str] | None = None
    """The ids with their tracking parameters, if any had some."""
    provisional: bool = False
    """Its session is a guess, which a revision may take back."""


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


@final
class End(Struct, tag=4, array_like=True, gc=False):
    time_ms: int


@final
class Revision(Struct, tag=5, array_like=True, gc=False):
    """All of a session's lists under one id, in the place of those that it was sent before."""

    id: str
    impressions: list[Impression]


@final
class Erased(Struct, tag=6, array_like=True, gc=False):
    """Stands for an event of a user who has been forgotten. The rest of its session must go too."""

    time_ms: int
    through_ms: int


Event: TypeAlias = Impression | Click | Dwell | Conversion | End


def identity(event: Event) -> tuple[object, ...]:
    """Equal for two deliveries of one event, and sorts a session's events the same however they arrived."""
    if type(event) is Click:
        return event.time_ms, 1, event.impression, event.result
    if type(event) is Impression:
        return event.time_ms, 0, event.id
    if type(event) is Dwell:
        return event.time_ms, 2, event.impression, event.result, event.dwell_ms
    if type(event) is Conversion:
        return event.time_ms, 3, event.result
    return event.time_ms, 4
