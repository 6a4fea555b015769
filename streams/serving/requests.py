"""The bodies of re-rank and group requests."""

from typing import Any, Final

import msgspec

from models.events import Text
from models.grouping.sorting import INNER_ORDERS, ORDERS
from streams.formats.native import Name, OptionalName, Query, Rank, ResultIn, Results, Time, sent_id
from streams.formats.validate import readable


class RerankRequest(msgspec.Struct, gc=False):
    query: Query
    results: Results
    session: OptionalName
    app: OptionalName = None
    time: Time | None = None
    offset: Rank | None = None
    sort: Any = None
    explain: bool | None = None
    cover_goals: Rank | None = None
    pinned: list[Name] | None = None
    page_start: Rank | None = None
    user: OptionalName = None
    filters: Any = None
    record: bool | None = None
    impression: OptionalName = None
    page_size: Rank | None = None


class GroupRequest(msgspec.Struct, gc=False):
    query: Query
    results: Results
    app: OptionalName = None
    session: OptionalName = None
    order: str | None = None
    within: str | None = None
    tree: bool | None = None
    facet: OptionalName = None
    seed: Rank | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (("order", self.order, ORDERS), ("within", self.within, INNER_ORDERS)):
            if value and value not in choices:
                raise ValueError(f"`{name}` must be one of: {', '.join(choices)}")


RERANK_REQUEST: Final = msgspec.json.Decoder(RerankRequest, strict=False)
GROUP_REQUEST: Final = msgspec.json.Decoder(GroupRequest, strict=False)


def id_as_sent(result: ResultIn) -> str | int:
    """A caller looks a result up by the very id that it sent, be that a number or a URL with tracking in it."""
    return result.id if isinstance(result.id, int) else sent_id(result)


def texts_of(results: dict[str, ResultIn], catalogue: dict[str, Text]) -> dict[str, Text]:
    """Each result's own text, or else the catalogue's."""
    return {name: readable(r) if r.title or r.snippet else catalogue.get(name, Text()) for name, r in results.items()}
