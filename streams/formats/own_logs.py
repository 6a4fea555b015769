"""Rewrites a team's own files as our events.

A file has a row for each result shown, a row for each catalogue item, or a record for each event. Rows may come from a
sheet, from JSON or from Parquet.
"""

import re
import sqlite3
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, Final

import msgspec

from models.keys import record_id
from models.options import MINUTE, SECOND
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import metarank, native, recognise, sheets
from streams.formats.recognise import MAPPED, UNREADABLE
from streams.formats.sheets import Sheet, column_name
from streams.formats.times import as_written, cell_time_ms, date_order_of
from streams.formats.values import MISSING, Record, dig, from_json_text, is_missing, known_name
from streams.settings import FormatSettings

Records = Iterator[tuple[int, bytes]]
Notice = Callable[[str, int, str], None]
"""Is told of something that was passed over: the name of the notice, the line, and the detail."""
_Row = tuple[int, list[str]]

# Our columns, and their other usual names without case or punctuation. The first that a sheet has is taken.
_COLUMNS: Final = {
    "app": "application",
    "session": "sessionid sessid visitid",
    "user": "userid",
    "time": "timestamp datetime eventtime eventtimestamp searchtime ts createdat",
    "query": "userquery searchquery searchterm querytext keyword keywords",
    "impression": "searchid queryid listid",
    "rank": "position pos resultrank resultposition itemrank itemposition displayrank displayposition ordinal slot",
    "id": "resultid itemid productid docid documentid objectid sku",
    "url": "resulturl link",
    "title": "",
    "snippet": "description",
    "domain": "",
    "score": "relevancy",
    "engine_rank": "",
    "clicked": "isclicked wasclicked isclick click clicks",
    "click_time": "clickedat clicktimestamp",
    "dwell_s": "dwellseconds dwellsec dwelltimes dwelltimeseconds",
    "dwell_ms": "dwelltimems",
    "converted": "conversion purchased purchase bought",
    "added_to_cart": "addtocart",
    "value": "revenue",
    "sort": "sortby",
    "filters": "filter",
    "offset": "",
    "page": "pagenumber",
    "arm": "",
    "fields": "",
    "links": "",
    "deleted": "",
}
_CATALOGUE_COLUMNS: Final = ("app", "id", "url", "title", "snippet", "domain", "fields", "links", "deleted")
_LIST_COLUMNS: Final = ("app", "session", "impression", "query", "sort", "filters", "offset", "page")
_CONVERSIONS: Final = {"added_to_cart": "add_to_cart", "converted": "purchase"}
# A request cannot know these, so a ranker that learned from them would fail in use.
_OUTCOME: Final = re.compile(r"^(?:label|grade|relevance|target|y)$|(?:^|_)(?:clicked|dwell)|^(?:click|order)_")
_ROW_NUMBER: Final = re.compile(r"unnamed.*|index|_*index_level.*|(?:row|event)_?(?:id|number)?|impression_id")
_LIKE_RANK: Final = re.compile(r"rank|position|place|order|idx")
_YES: Final = frozenset(["1", "1.0", "true", "t", "yes", "y", "x", "✓", "clicked", "wahr", "vrai", "verdadero", "ja"])
_NO: Final = MISSING | {"0", "0.0", "false", "f", "no", "n", "falsch", "faux", "falso", "nein"}
_FLAGS: Final = {"true": True, "yes": True, "false": False, "no": False}
_MONEY: Final = re.compile(r"^(?:[$€£¥₹]|USD|EUR|GBP)\s?|\s?(?:[$€£¥₹%]|USD|EUR|GBP)$")
_DURATION: Final = re.compile(r"(.*?)\s*(ms|s|secs?|seconds?|m|mins?|minutes?)?", re.I | re.S)
_CLOCK: Final = re.compile(r"(?:0 days )?(\d\d?):(\d\d):(\d\d(?:\.\d+)?)")
# These are ="007" and '007, which stop a spreadsheet from changing an id, and 7.0, as a data frame writes 7.
_WRAPPED_ID: Final = re.compile(r"""="(.*)"|'(\d+)|(\d+)\.0""")
_EXPONENT_ID: Final = re.compile(r"(\d)(?:[.,](\d+))?E\+(\d\d?)", re.I)
_SPREADSHEET_DIGITS: Final = 15
_MAX_LIST_ROWS: Final = 5000
_MAX_JSON_COLUMNS: Final = 1000
_LISTS_COMPARED: Final = 5000
_CLICKS_TO_TELL: Final = 20

_encode: Final = msgspec.json.Encoder().encode
_ROWS: Final = msgspec.msgpack.Decoder(list[_Row])


def is_header(header: Sequence[str], settings: FormatSettings) -> bool:
    """Whether these are the columns of a log or a catalogue."""
    ours = _our_columns(header, settings).keys()
    has_results = ours & {"id", "url"} and ours & {"query", "filters", "title", "snippet", "domain", "deleted"}
    is_update = "id" in ours and ours.isdisjoint(("session", "time", "user", "clicked", "impression"))
    return bool(has_results or _has_events(header, settings) or (is_update and "id" in map(column_name, header)))


def is_own_json(record: Record, settings: FormatSettings) -> bool:
    """Whether a file that starts with this record needs rewriting."""
    record = {"id": record.get("_id"), **record["_source"]} if isinstance(record.get("_source"), dict) else record
    is_foreign = recognise.is_ubi(record) or "event" in record
    return bool(settings.map) or not (is_foreign or "type" in record or not is_header(list(record), settings))


def events_of_sheet(path: str, sheet: Sheet, settings: FormatSettings, notice: Notice) -> Records:
    if not _has_events(sheet.header, settings):
        return _Table(path, sheet, settings, notice).events()
    rows = ((line, _encode(_as_record(sheet.header, cells))) for line, cells in sheet.rows)
    return events_of_json(path, rows, settings, notice)


def events_of_json(
    path: str, records: Iterable[tuple[int, bytes]], settings: FormatSettings, notice: Notice
) -> Records:
    """Records that are rows wait on disk until all of their columns are known."""
    columns: dict[str, None] = {}
    with tempfile.TemporaryFile() as rows:
        for line, raw in records:
            record = recognise.as_object(raw)
            if record and (row := _as_row(recognise.unwrapped(record), settings)):
                columns |= dict.fromkeys(row)
                if len(columns) > _MAX_JSON_COLUMNS:
                    raise GoalstreamError(f"{path} line {line}: the rows have over {_MAX_JSON_COLUMNS:,} fields in all")
                rows.write(_encode((line, row)) + b"\n")
            else:
                event = record and recognise.own_event(record, settings, is_own=True)
                yield line, _encode(event) if event else raw
        if columns:
            rows.seek(0)
            cells = ((line, [row.get(name, "") for name in columns]) for line, row in map(msgspec.json.decode, rows))
            yield from _Table(path, Sheet(list(columns), cells), settings, notice).events()


def _our_columns(header: Sequence[str], settings: FormatSettings) -> dict[str, int]:
    return _columns_by_map(tuple(header), tuple(settings.mapping.items()))


@lru_cache(maxsize=256)
def _columns_by_map(header: tuple[str, ...], mapping: tuple[tuple[str, str], ...]) -> dict[str, int]:
    """The index of each of our columns that the header has."""
    names = list(map(column_name, header))
    found = {ours: names.index(column_name(theirs)) for ours, theirs in mapping if column_name(theirs) in names}
    unmapped = {_bare(name): index for index, name in enumerate(names) if index not in found.values()}
    for ours, others in _COLUMNS.items():
        if indexes := [unmapped[name] for name in (_bare(ours), *others.split()) if name in unmapped]:
            found.setdefault(ours, indexes[0])
    # With a URL and no column named `id`, a list's results go by their URLs, as its catalogue's will.
    if "url" in found and "id" in found and "id" not in dict(mapping) and _bare(names[found["id"]]) != "id":
        del found["id"]
    return found


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def _has_events(header: Sequence[str], settings: FormatSettings) -> bool:
    """Whether each row is a whole event."""
    names = set(map(column_name, header))
    names |= {ours for ours, theirs in settings.mapping.items() if column_name(theirs) in names}
    has_events = "session" in names and names & {"results", "result"}
    is_ubi = "action_name" in names or {"user_query", "query_response_hit_ids"} <= names
    return bool(has_events or is_ubi) and "clicked" not in names


def _as_record(header: list[str], cells: list[str]) -> Record:
    """A flattened event, such as a dashboard exports, has dots in its columns' names and JSON in its cells."""
    if any(cells[len(header) :]):
        return {UNREADABLE: "the row has more cells than the header", "row": cells}
    record: Record = {}
    for name, cell in zip(header, cells, strict=False):
        *path, last = name.split(".")
        inner = record
        for part in path:
            inner = inner.setdefault(part, {}) if isinstance(inner.get(part, {}), dict) else {}
        is_query = last in ("query", "user_query")
        if is_query or not is_missing(cell):
            inner[last] = cell if is_query else from_json_text(cell)
    return record


def _as_row(record: Record, settings: FormatSettings) -> dict[str, str] | None:
    """A JSON record as cells, if it is one result of a list."""
    if "results" in record or "action_name" in record or metarank.is_event(record):
        return None
    nested = {theirs: dig(record, theirs) for theirs in settings.mapping.values() if "." in theirs}
    record = record | {name: value for name, value in nested.items() if value is not None}
    ours = _our_columns(list(record), settings)
    if "clicked" not in ours or "results" in ours or ours.keys().isdisjoint(("query", "filters")):
        return None
    return {name: _as_cell(value) for name, value in record.items()}


def _as_cell(value: object) -> str:
    return "" if value is None else _encode(value).decode() if isinstance(value, dict | list) else str(value).strip()


class _Table:
    """Turns rows into events. A list's rows may be anywhere in the file, so they are gathered on disk first.

    That pass also finds what only the whole file can show: the order of its dates, its decimal mark, where its ranks
    start, and which of its other columns describe a result.
    """

    def __init__(self, path: str, sheet: Sheet, settings: FormatSettings, notice: Notice) -> None:
        self._path = path
        self._sheet = sheet
        self._settings = settings
        self._notice = notice
        ours = _our_columns(sheet.header, settings)
        self._is_log = not ours.keys().isdisjoint(("query", "session", "clicked"))
        self._has = {name: index for name, index in ours.items() if self._is_log or name in _CATALOGUE_COLUMNS}
        # Each row gets one more cell, which is empty. A column that the sheet lacks is read from there.
        self._at = dict.fromkeys(_COLUMNS, -1) | self._has
        names = [column_name(name).replace(" ", "_") for name in sheet.header]
        others = {index: name for index, name in enumerate(names) if name and index not in self._has.values()}
        self._fields = {index: name for index, name in others.items() if not _ROW_NUMBER.fullmatch(name)}
        self._marks: dict[int, str] = {}
        """By column: the decimal mark that its numbers have shown."""
        self._date_order = settings.date_order
        self._ranks: set[str] = set()
        self._first_rank = 1
        self._last_rank = 0
        self._pages: set[str] = set()
        self._first_page = 1
        self._time_ms = lru_cache(maxsize=1024)(cell_time_ms)
        self._number = lru_cache(maxsize=65536)(sheets.number)
        self._field = lru_cache(maxsize=65536)(_field)

    def events(self) -> Records:
        with closing(sqlite3.connect("")) as db:
            db.execute("CREATE TABLE runs (list TEXT, time TEXT, line INTEGER, rows BLOB)")
            unreadable: list[tuple[int, bytes]] = []
            for key, time, run in self._runs(self._surveyed(self._whole_rows(unreadable))):
                db.execute("INSERT INTO runs VALUES (?, ?, ?, ?)", (key, time, run[0][0], msgspec.msgpack.encode(run)))
                yield from unreadable
                unreadable.clear()
            yield from unreadable
            if not self._is_log:
                for (run,) in db.execute("SELECT rows FROM runs"):
                    yield from map(self._item, _ROWS.decode(run))
                return
            times = (time for (time,) in db.execute("SELECT DISTINCT time FROM runs"))
            self._date_order = date_order_of(self._path, times, self._date_order)
            db.create_function("time_ms", 1, self._time_or_none)
            stored = db.execute("SELECT list, time_ms(time) AS ms, rows FROM runs ORDER BY list, ms, line")
            for _, runs in groupby(stored, itemgetter(0)):
                for at_ms, rows in self._lists((at_ms, _ROWS.decode(run)) for _, at_ms, run in runs):
                    yield from self._events_of_list(at_ms, rows)

    # Gathering

    def _whole_rows(self, unreadable: list[tuple[int, bytes]]) -> Iterator[_Row]:
        width = len(self._sheet.header)
        at = self._at
        identity = itemgetter(at["session"], at["time"], at["query"])
        above: list[str] = []
        for line, cells in self._sheet.rows:
            if len(cells) != width:
                if any(cells[width:]) or len(cells) <= max(at["clicked"], 1):
                    reason = f"the row has {len(cells)} cells, and the header {width}"
                    reason += "; a quotation mark may be left open" * any('"' in cell for cell in cells)
                    unreadable.append((line, _encode({UNREADABLE: reason, "row": cells})))
                    continue
                cells = (cells + [""] * width)[:width]
            cells.append("")
            if above and self._is_log and identity(cells) == ("", "", ""):
                # A sheet with merged cells has the list's own values only on its first row.
                for name in (*_LIST_COLUMNS, "time", "user", "arm"):
                    cells[at[name]] = cells[at[name]] or above[at[name]]
            above = cells
            yield line, cells

    def _surveyed(self, rows: Iterator[_Row]) -> Iterator[_Row]:
        at = self._at
        rank = at["rank"]
        page = at["page"]
        clicked = at["clicked"]
        numeric = {*self._fields, at["dwell_s"], at["dwell_ms"], at["score"], at["value"]} - {-1}
        is_log = self._is_log
        identity = itemgetter(*(at[name] for name in _LIST_COLUMNS))
        first_rows: dict[object, list[str]] = {}
        never_varied = set(self._fields) if is_log else set()
        only_if_clicked = never_varied.copy()
        seen = Counter[str]()
        for line, cells in rows:
            if len(self._ranks) < _MAX_LIST_ROWS:
                self._ranks.add(cells[rank])
            if cells[page] and len(self._pages) < _MAX_LIST_ROWS:
                self._pages.add(cells[page])
            for index in numeric:
                if not cells[index].isdecimal() and (mark := sheets.decimal_mark(_bare_number(cells[index]))):
                    self._marks[index] = mark
                    numeric = numeric - {index}
            if never_varied:
                if len(first_rows) > _LISTS_COMPARED:
                    first_rows.clear()
                if (first := first_rows.setdefault(identity(cells), cells)) is not cells:
                    seen["pairs"] += 1
                    never_varied = {index for index in never_varied if first[index] == cells[index]}
            if only_if_clicked:
                if cells[clicked].casefold() in _NO:
                    seen["unclicked"] += 1
                    only_if_clicked = {index for index in only_if_clicked if cells[index].casefold() in _NO}
                else:
                    seen["clicked"] += 1
            yield line, cells
        if is_log:
            is_proven = min(seen["clicked"], seen["unclicked"]) >= _CLICKS_TO_TELL
            self._settle_columns(never_varied if seen["pairs"] else set(), only_if_clicked if is_proven else set())

    def _settle_columns(self, of_lists: set[int], outcomes: set[int]) -> None:
        """A column that is the same all down a list, such as a device or an address, says nothing of a result."""
        ranks = [int(rank) for cell in self._ranks if (rank := sheets.number(cell, ".")) is not None and rank >= 0]
        self._first_rank = min([*ranks, 1])
        self._last_rank = max(ranks, default=0)
        self._first_page = 0 if "0" in self._pages else 1
        names = self._fields
        like_rank = [name for name in names.values() if _LIKE_RANK.search(name)]
        if "rank" not in self._has and like_rank:
            self._notice("no_rank_column", 0, like_rank[0])
        outcomes = outcomes | {index for index, name in names.items() if _OUTCOME.search(name)}
        for index in sorted(outcomes - of_lists):
            self._notice("dwell_column" if "dwell" in names[index] else "outcome_column", 0, names[index])
        self._fields = {index: name for index, name in names.items() if index not in outcomes | of_lists}

    def _runs(self, rows: Iterator[_Row]) -> Iterator[tuple[str, str, list[_Row]]]:
        """Neighbouring rows of one list and time, with the list's key and that time."""
        at = self._at
        identity = itemgetter(*(at[name] for name in _LIST_COLUMNS))
        time = at["time"]
        run: list[_Row] = []
        run_identity = run_time = None
        for row in rows:
            cells = row[1]
            is_same = identity(cells) == run_identity and len(run) < native.MAX_RESULTS
            if is_same and cells[time] != run_time:
                # One bad cell must not cost its row, when the row beside it says when the list was shown.
                is_same = not (self._has_time(cells) and self._has_time(run[0][1]))
                if is_same and self._has_time(cells) != self._has_time(run[0][1]):
                    self._bad_cell(run[0] if self._has_time(cells) else row, "time")
                if is_same and self._has_time(cells):
                    run.insert(0, row)
                    run_time = cells[time]
                    continue
            if not is_same:
                if run:
                    yield self._key(run[0][1]), run[0][1][time], run
                run = []
                run_identity = identity(cells)
                run_time = cells[time]
            run.append(row)
        if run:
            yield self._key(run[0][1]), run[0][1][time], run

    def _has_time(self, cells: list[str]) -> bool:
        return any(self._time_or_none(cells[self._at["time"]], order) is not None for order in ("dmy", "mdy"))

    def _time_or_none(self, cell: str, date_order: str = "") -> int | None:
        try:
            return self._time_ms(cell, "time", date_order or self._date_order)
        except BadRecordError:
            return None

    def _key(self, cells: list[str]) -> str:
        at = self._at
        parts = [_plain_id(cells[at[name]]) for name in _LIST_COLUMNS]
        if not (known_name(cells[at["session"]]) or known_name(cells[at["impression"]])):
            parts += cells[at["user"]], cells[at["time"]]
        return record_id(*parts)

    def _lists(self, runs: Iterable[tuple[int | None, list[_Row]]]) -> Iterator[tuple[int | None, list[_Row]]]:
        """Cuts one session's rows for a query into lists. Some trackers stamp each row with a time of its own."""
        at = self._at
        rank = at["rank"]
        result = itemgetter(at["id"], at["url"])
        rows: list[_Row] = []
        placed: dict[str, object] = {}
        first_ms = last_ms = None
        for at_ms, run in runs:
            if rows:
                gap_ms = 30 * MINUTE if known_name(run[0][1][at["impression"]]) else SECOND
                is_far = at_ms is None or last_ms is None or at_ms - last_ms >= gap_ms
                placed = placed or {cells[rank]: result(cells) for _, cells in rows}
                clashes = at_ms != last_ms and any(
                    cells[rank] and placed.get(cells[rank], result(cells)) != result(cells) for _, cells in run
                )
                if is_far or clashes or len(rows) > _MAX_LIST_ROWS:
                    yield first_ms, rows
                    rows = []
                    placed = {}
                else:
                    placed |= {cells[rank]: result(cells) for _, cells in run}
            if not rows:
                first_ms = at_ms
            rows += run
            last_ms = at_ms
        yield first_ms, rows

    # Writing events

    def _events_of_list(self, at_ms: int | None, rows: list[_Row]) -> Records:
        at = self._at
        first_line, first = rows[0]
        try:
            for name in ("session", "time", "clicked"):
                self._require(name)
            if "filters" not in self._has:
                self._require("query")
            at_ms = self._time_ms(first[at["time"]], "time", self._date_order) if at_ms is None else at_ms
            session, impression = (_exact_id(first[at[name]], name) for name in ("session", "impression"))
        except BadRecordError as error:
            yield from (self._unreadable(row, error) for row in rows)
            return
        results: dict[str, Record] = {}
        ranks: dict[str, float] = {}
        clicked: list[tuple[_Row, str]] = []
        ranked = self._ranked(rows)
        is_any_usable = False
        for rank, row in ranked:
            name = ""
            try:
                result = self._result(row)
                name = result.get("id") or result["url"]
                if ranks.setdefault(name, rank) != rank and _is_cut(name):
                    raise BadRecordError(f"`id` is {name} at two ranks: a spreadsheet keeps only 15 digits of a number")
                results.setdefault(name, result)
                if self._is_yes(row, "clicked") or (self._has_conversions and self._conversions(row)):
                    clicked.append((row, name))
                is_any_usable = True
            except BadRecordError as error:
                yield self._unreadable(row, error)
                # The row keeps its place, so that those below keep their ranks.
                name = name or f"(no id at line {row[0]})"
                results.setdefault(name, {"id": name})
        if not is_any_usable:
            return
        query = first[at["query"]]
        if query in ("NULL", "\\N") or (query.startswith("#") and query.casefold() in MISSING):
            self._bad_cell(rows[0], "query")
            query = ""
        offset = self._offset(first, [rank for rank, _ in ranked])
        impression = known_name(impression) or _list_id(session, at_ms, query, offset)
        user = _plain_id(first[at["user"]])
        common = {"session": session or "null", "app": self._text(first, "app"), "user": user or None, MAPPED: True}
        shown = {"type": "impression", "id": impression, "time": as_written(at_ms), "query": query, "offset": offset}
        page = {name: self._text(first, name) for name in ("sort", "filters", "arm") if name in self._has}
        yield first_line, _encode({**shown, **common, **page, "results": list(results.values())})
        places = {name: place for place, name in enumerate(results, 1)}
        for row, name in clicked:
            about = {**common, "impression": impression, "result": name}
            clicked_ms = self._click_ms(row, at_ms, places[name])
            if self._is_yes(row, "clicked"):
                click = {"type": "click", "time": as_written(clicked_ms), "dwell_s": self._dwell_s(row)}
                yield row[0], _encode(click | about)
            for action in self._conversions(row):
                value = self._amount(row, "value") if action == "purchase" else None
                conversion = {
                    "type": "conversion",
                    "time": as_written(clicked_ms + 1),
                    "action": action,
                    "value": value,
                }
                yield row[0], _encode(conversion | about)

    @property
    def _has_conversions(self) -> bool:
        return "converted" in self._has or "added_to_cart" in self._has

    def _ranked(self, rows: list[_Row]) -> list[tuple[float, _Row]]:
        """A row with no rank follows the one before it in the file."""
        ranked = []
        index = self._at["rank"]
        rank = -1.0
        for row in sorted(rows, key=itemgetter(0)):
            cell = row[1][index]
            if (given := self._number(cell, ".")) is not None and 0 <= given < 10**9:
                rank = given
            elif cell:
                self._bad_cell(row, "rank")
            ranked.append((rank, row))
        return sorted(ranked, key=itemgetter(0))

    def _offset(self, first: list[str], ranks: list[float]) -> int:
        at = self._at
        if (given := self._number(first[at["offset"]], ".")) is not None and 0 <= given < 10**9:
            return int(given)
        # Ranks that start beyond the list's own length mean a later page. A smaller gap is a missing row.
        above = int(ranks[0]) - self._first_rank
        if above >= len(ranks):
            return above
        page = self._number(first[at["page"]], ".") or 0
        size = max(self._last_rank - self._first_rank + 1, len(ranks))
        return min(max(int(page) - self._first_page, 0) * size, 10**9)

    def _result(self, row: _Row) -> Record:
        cells = row[1]
        at = self._at
        result: Record = {}
        if (cell := cells[at["id"]]) and (name := _exact_id(cell, "id")):
            result["id"] = name
        for name in ("url", "title", "snippet", "domain"):
            # A word such as "None" may be a title, and a short test is all that most cells need.
            if (cell := cells[at[name]]) and (len(cell) > 9 or not _is_empty(cell)):
                result[name] = cell
        if not ("id" in result or "url" in result):
            raise BadRecordError("the row needs `url` or `id`")
        if "score" in self._has:
            result["score"] = self._amount(row, "score")
        if "engine_rank" in self._has and (rank := self._amount(row, "engine_rank")) and 0 < rank < 10**9:
            result["engine_rank"] = int(rank)
        if self._fields or "fields" in self._has:
            given = from_json_text(cells[at["fields"]])
            fields = {name: self._field(cells[n], self._mark(n)) for n, name in self._fields.items() if cells[n]}
            result["fields"] = fields | given if isinstance(given, dict) else fields
        return result

    def _item(self, row: _Row) -> tuple[int, bytes]:
        cells = row[1]
        try:
            item = {"type": "item", "app": self._text(cells, "app"), **self._result(row), MAPPED: True}
            if "title" not in item and item.get("id", "").casefold() in ("total", "grand total", "sum"):
                raise BadRecordError("the row is a total, and no item")
            if "deleted" in self._has:
                item["deleted"] = self._is_yes(row, "deleted")
        except BadRecordError as error:
            return self._unreadable(row, error)
        if links := self._text(cells, "links"):
            item["links"] = listed if isinstance(listed := from_json_text(links), list) else links.split("|")
        return row[0], _encode(item)

    def _conversions(self, row: _Row) -> list[str]:
        actions = []
        for name, action in _CONVERSIONS.items():
            try:
                actions += [action] * self._is_yes(row, name)
            except BadRecordError:
                self._bad_cell(row, name)
        return actions

    def _click_ms(self, row: _Row, shown_ms: int, place: int) -> int:
        """Without times of their own, clicks are taken to have been made from the top down."""
        cells = row[1]
        if self._text(cells, "click_time"):
            if (at_ms := self._time_or_none(cells[self._at["click_time"]])) is not None:
                return at_ms
            self._bad_cell(row, "click_time")
        row_ms = self._time_or_none(cells[self._at["time"]]) or 0
        return row_ms if row_ms >= shown_ms + SECOND else shown_ms + place

    def _dwell_s(self, row: _Row) -> float | None:
        name = "dwell_s" if "dwell_s" in self._has else "dwell_ms"
        index = self._at[name]
        cell = row[1][index]
        if cell.casefold() in MISSING:
            return None
        if clock := _CLOCK.fullmatch(cell):
            return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
        written = _DURATION.fullmatch(cell[:60])
        assert written
        unit = (written[2] or name.removeprefix("dwell_")).lower()
        amount = self._number(written[1], self._mark(index))
        seconds = -1 if amount is None else amount / 1000 if unit == "ms" else amount * 60 if unit[0] == "m" else amount
        if 0 <= seconds <= 10**9:
            return seconds
        self._bad_cell(row, name)
        return None

    def _amount(self, row: _Row, name: str) -> float | None:
        index = self._at[name]
        amount = self._number(_bare_number(row[1][index]), self._mark(index))
        if amount is None and row[1][index].casefold() not in MISSING:
            self._bad_cell(row, name)
        return amount

    def _mark(self, index: int) -> str:
        """With nothing to go by, 1,250 is a whole number, unless semicolons suggest a country with a decimal comma."""
        shown = set(self._marks.values())
        fallback = shown.pop() if len(shown) == 1 else "" if shown or self._sheet.delimiter == ";" else "."
        return self._marks.get(index, fallback)

    def _is_yes(self, row: _Row, name: str) -> bool:
        cell = row[1][self._at[name]]
        if cell == "0" or (answer := cell.casefold().rstrip(".")) in _NO:
            return False
        if answer in _YES:
            return True
        if (count := self._number(answer, ".")) is None or count < 0 or count % 1:
            raise BadRecordError(f"`{name}` is neither yes nor no: {cell[:40]!r}")
        return count > 0

    def _text(self, cells: list[str], name: str) -> str | None:
        cell = cells[self._at[name]]
        return None if is_missing(cell) else cell

    def _require(self, name: str) -> None:
        if name not in self._has:
            raise BadRecordError(f"`{name}` is missing; if its column has another name, give --map {name}=NAME")

    def _bad_cell(self, row: _Row, name: str) -> None:
        index = self._at[name]
        self._notice("bad_cell", row[0], f"`{self._sheet.header[index]}` is {row[1][index][:40]!r}")

    def _unreadable(self, row: _Row, error: BadRecordError) -> tuple[int, bytes]:
        cells = dict(zip(self._sheet.header, row[1], strict=False))
        return row[0], _encode({UNREADABLE: str(error), "app": self._text(row[1], "app"), "row": cells})


def _list_id(session: str, at_ms: int, query: str, offset: int) -> str:
    """It does not depend on how the file was saved, so that files that overlap count once."""
    parts = session, at_ms, unicodedata.normalize("NFC", query)
    return (record_id(*parts, offset) if offset else record_id(*parts))[:16]


def _is_empty(cell: str) -> bool:
    return cell in ("NULL", "null", "\\N", "NaN", "nan", "NA", "N/A") or (cell[0] == "#" and cell.casefold() in MISSING)


def _plain_id(cell: str) -> str:
    found = _WRAPPED_ID.fullmatch(cell)
    return found[found.lastindex or 0] if found else cell


def _exact_id(cell: str, column: str) -> str:
    """An id as it was before a spreadsheet or a data frame had it, or "" for none. One that lost digits is refused."""
    if found := _EXPONENT_ID.fullmatch(cell):
        digits = found[1] + (found[2] or "")
        if len(digits) != int(found[3]) + 1 or len(digits) > _SPREADSHEET_DIGITS:
            raise BadRecordError(f"`{column}` is {cell!r}, which a spreadsheet has rounded: export the column as text")
        return digits
    return "" if is_missing(cell) and column != "session" else _plain_id(cell)


def _is_cut(name: str) -> bool:
    return name.isdecimal() and len(name) > _SPREADSHEET_DIGITS and not name[_SPREADSHEET_DIGITS:].strip("0")


def _bare_number(cell: str) -> str:
    """Without its currency or its seconds."""
    return _MONEY.sub("", cell).removesuffix(" s") if len(cell) <= 40 else ""


def _field(cell: str, mark: str) -> Any:
    """A cell as a flag, a number, a list or text. A number with a leading zero is a code."""
    word = cell.casefold()
    if word in MISSING or word.lstrip("+-") in ("inf", "infinity"):
        return None
    if word in _FLAGS:
        return _FLAGS[word]
    if not re.match(r"0\d", cell) and (amount := sheets.number(_bare_number(cell), mark)) is not None:
        return amount
    if cell.startswith("["):
        # Python writes a list with single quotation marks.
        return from_json_text(cell if '"' in cell else cell.replace("'", '"'))
    return [part.strip() for part in cell.split("|")] if "|" in cell else cell
