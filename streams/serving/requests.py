"""The bodies of re-rank and group requests."""

from typing import Any, Final

import msgspec

from streams.formats.native import OptionalName, Query, Rank, ResultIn, Results, Time


class RerankRequest(msgspec.Struct, gc=False):
    query: Query
    results: Results
    session: OptionalName
    app: OptionalName = None
    time: Time | None = None
    offset: Rank | None = None
    sort: Any = None
    explain: bool | None = None


class GroupRequest(msgspec.Struct, gc=False):
    query: Query
    results: Results
    app: OptionalName = None
    session: OptionalName = None
    order: str | None = None


RERANK_REQUEST: Final = msgspec.json.Decoder(RerankRequest, strict=False)
GROUP_REQUEST: Final = msgspec.json.Decoder(GroupRequest, strict=False)


def id_as_sent(result_id: str, result: ResultIn) -> str | int:
    """A caller who sent a number looks the result up by that number."""
    return result.id if isinstance(result.id, int) else result_id
