"""Turns an event as it was written into one that the models take, or says why it cannot be used."""

from functools import lru_cache
from typing import Any, Final, TypeVar, final

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from models.events import NO_TEXT, Click, Conversion, Dwell, End, Event, Impression, Text
from models.keys import normal_query, record_id
from models.records import Reject, Source
from models.urls import may_have_tracking, registrable_domain, without_tracking
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.native import app_of, text_of
from streams.formats.times import iso, time_ms

MAX_TITLE_CHARS: Final = 300
MAX_SNIPPET_CHARS: Final = 1000
_CACHED_LIST_BYTES: Final = 20_000
_KEPT_OF_OVERSIZED_RECORD: Final = 10_000
_SHARED_VALUES: Final = 80_000

T = TypeVar("T")
R = TypeVar("R", bound=native.ResultIn)


@final
class SessionEvent(Struct, gc=False):
    app: str
    session: str
    user: str
    event: Event
    listed: list[native.ResultIn] | None = None
    """An impression's results as they were written, parallel to its ids."""


@final
class Item(Struct, gc=False):
    app: str
    id: str
    text: Text


def validate(written: native.EventIn, latest_ms: int) -> SessionEvent | Item:
    """`latest_ms` is the last time that is not yet the future."""
    app = app_of(written.app)
    if type(written) is native.ItemIn:
        text = readable(written)
        links = tuple(without_tracking(str(link)) for link in written.links or ())
        return Item(app, native.result_id(written), Text(text.title, text.snippet, domain(written), links))
    at_ms = check_not_future(time_ms(written.time), latest_ms)
    event: Event
    listed = None
    if type(written) is native.ClickIn:
        dwell_ms = None if written.dwell_s is None else int(written.dwell_s * 1000)
        event = Click(at_ms, str(written.impression), without_tracking(str(written.result)), dwell_ms)
    elif type(written) is native.ImpressionIn:
        event, listed = _impression(app, at_ms, written)
    elif type(written) is native.DwellIn:
        dwell_ms = int(written.dwell_s * 1000)
        event = Dwell(at_ms, str(written.impression), without_tracking(str(written.result)), dwell_ms)
    elif type(written) is native.ConversionIn:
        event = Conversion(at_ms, without_tracking(str(written.result)))
    else:
        event = End(at_ms)
    return SessionEvent(app, str(written.session), text_of(written.user), event, listed)


def check_not_future(at_ms: int, latest_ms: int, field: str = "time") -> int:
    if at_ms > latest_ms:
        raise BadRecordError(f"future: `{field}` is {iso(at_ms)}, ahead of the wall clock", "future")
    return at_ms


def check_not_late(at_ms: int, oldest_ms: int) -> None:
    if at_ms < oldest_ms:
        reason = f"late: `time` is {iso(at_ms)}, and its app is past taking events from before {iso(oldest_ms)}"
        raise BadRecordError(reason, "late")


def check_trusted(source: Source) -> None:
    if source.client:
        raise BadRecordError("a browser key cannot send an `item`: use a send key")


def check_app(app: str, source: Source) -> None:
    """The API authorises a record for one app. No later reading of the record may take it to another."""
    if source.app not in (None, app):
        raise BadRecordError("the record was authorised for another `app` than the one that it names")


def distinct(results: list[R]) -> dict[str, R]:
    """Results by id, in order. One that is listed twice keeps its first place."""
    listed, ids, _ = _identified(results)
    return dict(zip(ids, listed, strict=True))


def domain(result: native.ResultIn | native.ItemIn) -> str:
    if result.domain:
        return str(result.domain)
    return registrable_domain(result.url[: native.MAX_ID_CHARS]) if result.url else ""


def readable(result: native.ResultIn | native.ItemIn) -> Text:
    return Text(text_of(result.title)[:MAX_TITLE_CHARS], text_of(result.snippet)[:MAX_SNIPPET_CHARS])


def reject(error: BadRecordError, raw: bytes, source: Source, clock_ms: int, app: str = native.DEFAULT_APP) -> Reject:
    if len(raw) > native.MAX_RECORD_BYTES:
        raw = raw[:_KEPT_OF_OVERSIZED_RECORD]
    record = raw.decode(errors="backslashreplace").rstrip("\r\n")
    place = replace(source, app=None, log=None)
    reject_id = record_id("reject", place, raw)
    return Reject(reject_id, source.app or app, max(clock_ms, 0), error.kind, str(error), place, record)


class _List(Struct, gc=False):
    listed: list[native.ResultIn]
    ids: list[str]
    as_sent: list[str] | None
    texts: list[int]
    domains: list[str | None]
    engine_ranks: list[int | None] | None


def _impression(app: str, at_ms: int, written: native.ImpressionIn) -> tuple[Impression, list[native.ResultIn]]:
    raw = bytes(written.results)
    read = _cached_list(app, raw) if len(raw) < _CACHED_LIST_BYTES else _list(app, raw)
    impression = Impression(
        at_ms,
        str(written.id),
        normal_query(str(written.query)),
        read.ids,
        read.texts,
        read.domains.copy(),  # The sessions stage fills some in.
        written.offset or 0,
        bool(written.sort or written.filters)
        and (native.is_sorted(written.sort) or native.is_filtered(written.filters)),
        text_of(written.arm),
        read.engine_ranks,
        read.as_sent,
    )
    return impression, read.listed


def _identified(results: list[R]) -> tuple[list[R], list[str], list[str] | None]:
    """The distinct results, their ids, and the ids as they were sent, if any differs."""
    ids = sent = native.sent_ids(results)
    if may_have_tracking(sent):
        ids = list(map(without_tracking, sent))
    if len(set(ids)) < len(ids):
        firsts = sorted({name: index for index, name in reversed(list(enumerate(ids)))}.values())
        results, ids, sent = [results[n] for n in firsts], [ids[n] for n in firsts], [sent[n] for n in firsts]
    return results, ids, None if sent == ids else sent


def _list(app: str, raw: bytes) -> _List:
    listed, ids, as_sent = _identified(native.decode_results(raw))
    texts = [
        xxh3_64_intdigest(f"{app}\0{r.title}\0{r.snippet}".encode()) if r.title or r.snippet else NO_TEXT
        for r in listed
    ]
    domains = [None if r.url and r.id is None and r.domain is None else domain(r) for r in listed]
    engine_ranks = [r.engine_rank for r in listed]
    return _List(listed, _shared(ids), as_sent, _shared(texts), domains, engine_ranks if any(engine_ranks) else None)


def _shared(values: list[T]) -> list[T]:
    """A document is in many lists. Open sessions that hold one copy of its id are smaller, and quicker to write."""
    if len(_copies) > _SHARED_VALUES:
        _copies.clear()
    return list(map(_copies.setdefault, values, values))


_copies: dict[Any, Any] = {}
_cached_list = lru_cache(maxsize=512)(_list)
