"""Turns an event as it was written into one that the models take, or says why it cannot be used."""

import secrets
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Final, TypeVar, final

from msgspec import UNSET, Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from models.events import (
    NO_TEXT,
    Click,
    Conversion,
    Dwell,
    End,
    Event,
    Fields,
    FieldValue,
    Impression,
    Text,
    shared_list,
)
from models.keys import name_hash, normal_query, record_id
from models.ranking.fields import MAX_FIELDS
from models.records import Reject, Source
from models.sessions.ubi import UbiRecord
from models.spans import Spans
from models.urls import normal_id, registrable_domain, without_tracking
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.native import app_of, text_of
from streams.formats.times import check_not_future, iso, time_ms
from streams.formats.values import MAX_FIELD_CHARS, NOBODY, fields_of, filters_of, finite, is_sorted, person

MAX_TITLE_CHARS: Final = 300
MAX_SNIPPET_CHARS: Final = 1000
_CACHED_LIST_BYTES: Final = 20_000
_REMEMBERED_LISTS: Final = 2048
_REMEMBERED_TEXTS: Final = 16384
# It is secret, so that nobody can make a list that is taken for another.
_SEED: Final = secrets.randbits(64)
_KEPT_OF_OVERSIZED_RECORD: Final = 10_000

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
    notices: tuple[str, ...] = ()
    """What was wrong with it, though it could be used."""
    more: tuple[Click | Dwell | Conversion, ...] = ()
    """The other events of its record: a list's clicks, or the same action on further results."""


@final
class Item(Struct, gc=False):
    """An update to the catalogue. What is None stays as it was."""

    app: str
    id: str
    title: str | None = None
    snippet: str | None = None
    domain: str | None = None
    url_domain: str | None = None
    links: tuple[str, ...] | None = None
    fields: dict[str, FieldValue | None] | None = {}
    """A value of None clears that field. None in the place of the whole clears them all."""
    is_deleted: bool = False
    is_hint: bool = False
    """It is only a title that an event happened to carry, and must not replace the catalogue's."""
    notices: tuple[str, ...] = ()

    def applied_to(self, old: Text | None) -> Text | None:
        if self.is_deleted:
            return None
        old = old or Text()
        if self.is_hint and old.title:
            return old
        url_domain = old.url_domain if self.url_domain is None else self.url_domain
        old_domain = "" if old.domain == old.url_domain else old.domain
        merged = {} if self.fields is None else (old.fields or {}) | self.fields
        fields = [(name, value) for name, value in merged.items() if value is not None]
        return Text(
            old.title if self.title is None else self.title,
            old.snippet if self.snippet is None else self.snippet,
            (old_domain if self.domain is None else self.domain) or url_domain,
            old.links if self.links is None else self.links,
            dict(fields[:MAX_FIELDS]) or None,
            url_domain,
        )


class Translated(Struct, gc=False):
    """What a record of any format amounts to."""

    app: str
    topic: str = "clicks"
    """The input that it travels on."""
    event: SessionEvent | Item | None = None
    search: str = ""
    ubi: UbiRecord | None = None
    """For the join stage, under the id `search`."""
    hint: Item | None = None
    """Text that it happens to carry, for use if the catalogue has none."""
    skipped: str = ""
    """The name of its action, if that means nothing to us."""
    unusable_ids: int = 0


def validate(written: native.EventIn, latest_ms: int, date_order: str = "auto") -> SessionEvent | Item:
    """`latest_ms` is the last time that is not yet the future."""
    app = app_of(written.app)
    if type(written) is native.ItemIn:
        return _item(app, written)
    at_ms = check_not_future(time_ms(written.time, "time", date_order), latest_ms)
    read = None
    event: Event
    if type(written) is native.ClickIn:
        dwell_ms = None if written.dwell_s is None else int(written.dwell_s * 1000)
        event = Click(at_ms, str(written.impression), normal_id(str(written.result)), dwell_ms)
    elif type(written) is native.ImpressionIn:
        event, read = _impression(app, at_ms, written)
    elif type(written) is native.DwellIn:
        dwell_ms = int(written.dwell_s * 1000)
        event = Dwell(at_ms, str(written.impression), normal_id(str(written.result)), dwell_ms)
    elif type(written) is native.ConversionIn:
        action = text_of(written.action)[:MAX_FIELD_CHARS]
        result = normal_id(str(written.result))
        event = Conversion(
            at_ms, result, action, finite(written.value), text_of(written.impression), text_of(written.id)
        )
    else:
        event = End(at_ms)
    valid = SessionEvent(
        app, str(written.session), "", event, read.listed if read else None, read.notices if read else ()
    )
    if written.user is not None and written.user != "":
        valid.user = person(written.user)
        valid.notices += () if valid.user else ("placeholder_user",)
        if valid.user and type(event) is Impression:
            event.person = name_hash(valid.user)
    if written.also:
        valid.more = tuple(_more(event, [normal_id(str(name)) for name in written.also]))
    if valid.session.casefold() in NOBODY:
        _replace_session(valid)
    return valid


def _more(event: Event, results: list[str]) -> Iterator[Click | Dwell | Conversion]:
    """They have no times of their own, so they follow in the order given."""
    for at_ms, result in enumerate(dict.fromkeys(results), event.time_ms + 1):
        if type(event) is Impression:
            yield Click(at_ms, event.id, result)
        elif type(event) is Conversion:
            yield replace(event, time_ms=at_ms, result=result, value=None)
        elif isinstance(event, Click | Dwell):
            yield replace(event, time_ms=at_ms, result=result)


def _replace_session(valid: SessionEvent) -> None:
    """A list and its clicks still belong together, so each list becomes a session of its own."""
    event = valid.event
    name = event.id if isinstance(event, Impression) else "" if isinstance(event, End) else event.impression
    if not (name or valid.user) or name.casefold() in NOBODY - {""}:
        raise BadRecordError(f"`session` is {valid.session!r}, which is no id, and the event names no list or user")
    valid.session = name or valid.user
    valid.notices += ("placeholder_session",)


def check_not_late(at_ms: int, forgotten: Spans) -> None:
    if at_ms in forgotten:
        reason = f"late: `time` is {iso(at_ms)}, and its app no longer remembers which events of that time it has had"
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


def domain(result: native.ResultIn, catalogued: str = "") -> str:
    """A result's own domain comes first, then the catalogue's, and then that of its URL."""
    return text_of(result.domain) or catalogued or _url_domain(result.url)


def own_fields(written: dict[str, Any] | None) -> tuple[Fields | None, int]:
    """A result's fields, and the number that cannot be used."""
    if not written:
        return None, 0
    fields, unusable = fields_of(written)
    return {name: value for name, value in fields.items() if value is not None} or None, unusable


def readable(result: native.ResultIn) -> Text:
    return Text(text_of(result.title)[:MAX_TITLE_CHARS], text_of(result.snippet)[:MAX_SNIPPET_CHARS])


def reject(error: BadRecordError, raw: bytes, source: Source, clock_ms: int, app: str = native.DEFAULT_APP) -> Reject:
    if len(raw) > native.MAX_RECORD_BYTES:
        raw = raw[:_KEPT_OF_OVERSIZED_RECORD]
    record = raw.decode(errors="backslashreplace").rstrip("\r\n")
    place = replace(source, app=None, log=None)
    reject_id = record_id("reject", place, raw)
    return Reject(reject_id, source.app or app, max(clock_ms, 0), error.kind, str(error), place, record)


def _url_domain(url: str | None) -> str:
    return registrable_domain(url[: native.MAX_ID_CHARS]) if url else ""


def _item(app: str, written: native.ItemIn) -> Item:
    item = Item(app, native.result_id(written), is_deleted=bool(written.deleted))
    if written.title is not UNSET:
        item.title = text_of(written.title)[:MAX_TITLE_CHARS]
    if written.snippet is not UNSET:
        item.snippet = text_of(written.snippet)[:MAX_SNIPPET_CHARS]
    if written.domain is not UNSET:
        item.domain = text_of(written.domain)
    if written.url is not UNSET:
        item.url_domain = _url_domain(written.url)
    if written.links is not UNSET:
        item.links = tuple(normal_id(str(link)) for link in written.links or ())
    if written.fields is None:
        item.fields = None
    elif written.fields is not UNSET:
        item.fields, unusable = fields_of(written.fields)
        item.notices = ("unusable_fields",) if unusable else ()
    return item


class _List(Struct, gc=False):
    listed: list[native.ResultIn]
    ids: list[str]
    as_sent: list[str] | None
    texts: list[int]
    domains: list[str | None]
    engine_ranks: list[int | None] | None = None
    scores: list[float | None] | None = None
    fields: list[Fields | None] | None = None
    url_domains: list[str] | None = None
    notices: tuple[str, ...] = ()


def _impression(app: str, at_ms: int, written: native.ImpressionIn) -> tuple[Impression, _List]:
    read = _cached_list(app, written.results)
    filters = filters_of(written.filters) if written.filters else ""
    has_sort = bool(written.sort) and is_sorted(written.sort)
    if written.query is None and not filters:
        raise BadRecordError("`query` is missing; only a page with `filters` may have none")
    impression = Impression(
        at_ms,
        str(written.id),
        normal_query(text_of(written.query)),
        read.ids,
        read.texts,
        read.domains,
        written.offset or 0,
        has_sort or bool(filters),
        text_of(written.arm),
        read.engine_ranks,
        read.as_sent,
        False,
        filters,
        bool(filters) and not has_sort,
        read.scores,
        read.fields,
        read.url_domains,
    )
    return impression, read


def _identified(results: list[R]) -> tuple[list[R], list[str], list[str] | None]:
    """The distinct results, their ids, and the ids as they were sent, if any differs."""
    sent = native.sent_ids(results)
    ids = list(map(normal_id, sent))
    if len(set(ids)) < len(ids):
        # To the engine, two encodings of a URL are two results, so a reply must hold both. The first takes the clicks.
        first_spellings: dict[str, str] = {}
        places: dict[str, int] = {}
        for place, (name, spelling) in enumerate(zip(ids, map(without_tracking, sent), strict=True)):
            is_first = first_spellings.setdefault(name, spelling) == spelling
            places.setdefault(name if is_first else f"{spelling}#again", place)
        results = [results[place] for place in places.values()]
        sent = [sent[place] for place in places.values()]
        ids = list(places)
    return results, ids, None if sent == ids else sent


def _cached_list(app: str, raw: Raw) -> _List:
    """A busy query's list comes again and again. One that is seen only once is not kept, which saves memory."""
    if len(raw) > _CACHED_LIST_BYTES:
        return _list(app, raw)
    entry = _cache_entry(app, xxh3_128_intdigest(raw, _SEED))
    read = entry.read or _list(app, raw)
    entry.read = read if entry.is_seen else None
    entry.is_seen = True
    return read


class _CacheEntry(Struct, gc=False):
    is_seen: bool = False
    read: _List | None = None


@lru_cache(maxsize=_REMEMBERED_LISTS)
def _cache_entry(app: str, list_hash: int) -> _CacheEntry:
    return _CacheEntry()


@lru_cache(maxsize=_REMEMBERED_TEXTS)
def _shared(text_hash: int) -> int:
    """A text is in many lists. Through this cache, open sessions share one copy of its hash."""
    return text_hash


def _list(app: str, raw: Raw) -> _List:
    listed, ids, as_sent = _identified(native.decode_results(raw))
    texts = [
        _shared(xxh3_64_intdigest(f"{app}\0{r.title}\0{r.snippet}".encode())) if r.title or r.snippet else NO_TEXT
        for r in listed
    ]
    domains = shared_list(*[None if r.id is None else "" for r in listed])
    # A copy of the ids has no spare room, which every open session would hold.
    read = _List(listed, ids.copy(), as_sent, shared_list(*texts), domains)
    # Most lists have none of the rest, so one pass finds that out.
    if [
        r
        for r in listed
        if r.engine_rank or r.fields or r.domain or r.score is not None or (r.id is not None and r.url)
    ]:
        read.domains = [str(r.domain) if r.domain else known for r, known in zip(listed, read.domains, strict=True)]
        engine_ranks = [r.engine_rank for r in listed]
        scores = [finite(r.score) for r in listed]
        fields = [own_fields(r.fields) for r in listed]
        url_domains = ["" if r.id is None else _url_domain(r.url) for r in listed]
        read.engine_ranks = engine_ranks if any(engine_ranks) else None
        read.scores = scores if scores.count(None) < len(scores) else None
        read.fields = [own for own, _ in fields] if any(own for own, _ in fields) else None
        read.url_domains = url_domains if any(url_domains) else None
        read.notices = ("unusable_fields",) if any(unusable for _, unusable in fields) else ()
    return read
