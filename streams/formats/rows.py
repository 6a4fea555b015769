"""Turns rows into our events. A log has a row for each result shown, and a catalogue a row for each item."""

import sqlite3
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, Final

import msgspec
from msgspec.structs import astuple

from models.keys import record_id
from models.options import MINUTE, SECOND
from streams.errors import BadRecordError
from streams.formats import columns
from streams.formats.columns import COLUMNS, Style, column_name, our_columns, plain_id
from streams.formats.native import MAX_RESULTS
from streams.formats.sheets import Sheet
from streams.formats.times import as_written, cell_time_ms, date_order_of
from streams.formats.values import MAPPED, UNREADABLE, Record, known_name
from streams.settings import FormatSettings

Written = tuple[str, int, bytes]
"""A record, with the file and the line that it comes from."""
Notice = Callable[[str, str, int, str], None]
"""Is told of something that was passed over: the name of the notice, the file, the line and the detail."""
_Cells = tuple[int, list[str]]

_OF_RESULT: Final = ("id", "url", "title", "snippet", "domain", "score", "engine_rank", "fields")
_OF_ITEM: Final = ("app", "id", "url", "title", "snippet", "domain", "fields", "links", "deleted")
_OF_LIST: Final = ("app", "session", "impression", "query", "sort", "filters", "offset", "page")
_CONVERSIONS: Final = {"added_to_cart": "add_to_cart", "converted": "purchase"}
_MAX_LIST_ROWS: Final = 5000

_encode: Final = msgspec.json.Encoder().encode
_RUN: Final = msgspec.msgpack.Decoder(list[_Cells])


def is_log(header: list[str], settings: FormatSettings) -> bool:
    """A catalogue may have a column of `keywords`, or of `clicks`, but it has no sessions."""
    ours = our_columns(tuple(header), settings.pairs).keys()
    return "session" in ours or ours >= {"query", "clicked"} or "query" in map(column_name, header)


class Table:
    """One file's rows, and what only all of them can show: its order of dates, its decimal marks and its first rank."""

    def __init__(self, path: str, sheet: Sheet, settings: FormatSettings, notice: Notice) -> None:
        self.path = path
        self.header = sheet.header
        self.is_log = is_log(sheet.header, settings)
        self._sheet = sheet
        self._notice = notice
        self._date_order = settings.date_order
        ours = our_columns(tuple(sheet.header), settings.pairs)
        self.has = {name: ours[name] for name in (COLUMNS if self.is_log else _OF_ITEM) if name in ours}
        self.conversions = [name for name in _CONVERSIONS if name in self.has]
        # Each row gets one more cell, which is empty. A column that the file lacks is read from there.
        self._at = dict.fromkeys(COLUMNS, -1) | self.has
        self._of_result: list[str] = [name for name in (_OF_RESULT if self.is_log else _OF_ITEM) if name in self.has]
        names = {index: column_name(name) for index, name in enumerate(sheet.header) if name}
        others = {index: name for index, name in names.items() if index not in self.has.values()}
        # A log's other columns may record what the user did, and would then give the ranker its answer.
        asked = {index: name for index, name in names.items() if name in map(column_name, settings.field_names)}
        self._fields = {index: name.replace(" ", "_") for index, name in (asked if self.is_log else others).items()}
        if self.is_log and (unread := [name for index, name in others.items() if index not in asked]):
            notice("unread_columns", path, 0, ", ".join(unread))
        self._marks: dict[int, str] = {}
        self._counts: dict[str, set[str]] = {"rank": set(), "page": set()}
        self._parsers: dict[str, Callable[[str], Any]] = {}
        self._field_parsers: list[tuple[int, str, Callable[[str], Any]]] = []
        self.first = {"rank": 1, "page": 1}
        self.last_rank = 0

    def runs(self, write: Callable[[Written], None]) -> Iterator[tuple[str, str, list[_Cells]]]:
        """Neighbouring rows of one list and time, with the list's key and that time. `settle` must follow."""
        time = self._at["time"]
        identity = itemgetter(*(self._at[name] for name in _OF_LIST))
        for _, same in groupby(self._surveyed(write), lambda row: identity(row[1])):
            while rows := list(islice(same, MAX_RESULTS)):
                if len(cells := {row[1][time] for row in rows}) > 1:
                    self._mend_times(rows, set(filter(_is_time, cells)))
                for cell, run in groupby(rows, lambda row: row[1][time]):
                    yield self._key((first := list(run))[0][1]), cell, first

    def settle(self, times: Iterable[str]) -> None:
        """Makes each column's parser, now that the file has shown how it writes dates and numbers."""
        date_order = date_order_of(self.path, times, self._date_order)
        shown = set(self._marks.values())
        # With nothing to go by, 1,250 is a whole number, unless semicolons suggest a country with a decimal comma.
        usual = shown.pop() if len(shown) == 1 else "" if shown or self._sheet.delimiter == ";" else "."

        def parser(parse: columns.Parser, name: str, index: int) -> Callable[[str], Any]:
            style = Style(name, self._marks.get(index, usual), date_order)
            return lru_cache(4096)(lambda cell: parse(cell, style))

        self._parsers = {name: parser(COLUMNS[name].parse, name, index) for name, index in self.has.items()}
        self._field_parsers = [(n, name, parser(columns.field, name, n)) for n, name in self._fields.items()]
        counts = {name: {columns.number(cell) for cell in cells} for name, cells in self._counts.items()}
        self.first = {name: int(0 not in numbers) for name, numbers in counts.items()}
        self.last_rank = int(max(filter(None, counts["rank"]), default=0))

    def required(self, cells: list[str], name: str) -> Any:
        """A cell's value, or None if it is empty. It raises if the cell is bad."""
        return self._parsers[name](cell) if (cell := cells[self._at[name]]) else None

    def optional(self, row: _Cells, name: str) -> Any:
        """Like `required`, but a bad cell is only reported."""
        try:
            return self._parsers[name](cell) if (cell := row[1][self._at[name]]) else None
        except BadRecordError as error:
            self._notice("bad_cell", self.path, row[0], str(error).replace(name, self.header[self._at[name]], 1))
            return None

    def time_ms(self, cell: str) -> int | None:
        with suppress(BadRecordError):
            at_ms: int | None = self._parsers["time"](cell) if cell else None
            return at_ms
        return None

    def result(self, row: _Cells) -> Record:
        cells = row[1]
        result = {}
        for name in self._of_result:
            if (value := self.optional(row, name)) is not None:
                result[name] = value
        if "id" not in result:
            self.required(cells, "id")
            if "url" not in result:
                raise BadRecordError("the row needs `url` or `id`")
        if self._field_parsers or "fields" in result:
            fields = {name: parse(cells[index]) for index, name, parse in self._field_parsers if cells[index]}
            result["fields"] = fields | result["fields"] if isinstance(result.get("fields"), dict) else fields
        return result

    def has_no_result(self, row: _Cells) -> bool:
        """An outer join gives a search that found nothing one such row."""
        with suppress(BadRecordError):
            is_empty = all(self.required(row[1], name) is None for name in ("id", "url", "title", "rank"))
            return is_empty and not self.required(row[1], "clicked")
        return False

    def item(self, row: _Cells) -> Written:
        try:
            item = {"type": "item", **self.result(row), MAPPED: True}
            if "title" not in item and item.get("id", "").casefold() in ("total", "grand total", "sum"):
                raise BadRecordError("the row is a total, and no item")
        except BadRecordError as error:
            return self.unreadable(row, str(error))
        return self.path, row[0], _encode(item)

    def unreadable(self, row: _Cells, reason: str) -> Written:
        cells = dict(zip(self.header, row[1], strict=False)) if len(row[1]) == len(self.header) + 1 else row[1]
        app = row[1][self._at["app"]] if isinstance(cells, dict) else ""
        return self.path, row[0], _encode({UNREADABLE: reason, "app": app or None, "row": cells})

    def _surveyed(self, write: Callable[[Written], None]) -> Iterator[_Cells]:
        width = len(self.header)
        at = self._at
        identity = itemgetter(at["session"], at["time"], at["query"])
        numeric = {*self._fields, at["dwell_s"], at["dwell_ms"], at["score"], at["value"]} - {-1}
        counted = [(at[name], seen) for name, seen in self._counts.items() if name in self.has]
        above: list[str] = []
        for line, cells in self._sheet.rows:
            if len(cells) != width and (any(cells[width:]) or len(cells) <= max(at["clicked"], 1)):
                hint = "; a quotation mark may be left open" * any('"' in cell for cell in cells)
                write(
                    self.unreadable(
                        (line, [*cells, "", ""]), f"the row has {len(cells)} cells, and the header {width}{hint}"
                    )
                )
                continue
            cells[width:] = [""] * (width + 1 - min(len(cells), width))
            if above and self.is_log and identity(cells) == ("", "", ""):
                # A sheet with merged cells has the list's own values only on its first row.
                for name in (*_OF_LIST, "time", "user", "arm"):
                    cells[at[name]] = cells[at[name]] or above[at[name]]
            above = cells
            for index, seen in counted:
                if len(seen) < _MAX_LIST_ROWS:
                    seen.add(cells[index])
            for index in numeric:
                if not cells[index].isdecimal() and (mark := columns.decimal_mark(cells[index])):
                    self._marks[index] = mark
                    numeric = numeric - {index}
            yield line, cells

    def _mend_times(self, rows: list[_Cells], readable: set[str]) -> None:
        """One bad cell must not cost its row, when the row beside it says when the list was shown."""
        index = self._at["time"]
        time = next((cells[index] for _, cells in rows if cells[index] in readable), "")
        for line, cells in rows if readable else ():
            if cells[index] not in readable:
                self._notice("bad_cell", self.path, line, f"`{self.header[index]}` is {cells[index][:40]!r}")
                cells[index] = time
            time = cells[index]

    def _key(self, cells: list[str]) -> str:
        at = self._at
        parts = [plain_id(cells[at[name]]) for name in _OF_LIST]
        if not (known_name(cells[at["session"]]) or known_name(cells[at["impression"]])):
            parts += cells[at["user"]], cells[at["time"]]
        return record_id(*parts)


def _is_time(cell: str) -> bool:
    for date_order in ("dmy", "mdy"):
        with suppress(BadRecordError):
            return cell_time_ms(cell, "time", date_order) >= 0
    return False


class _Row(msgspec.Struct, gc=False):
    table: Table
    cells: _Cells
    time_ms: int | None
    rank: int | None


class RowGatherer:
    """A list's rows may be anywhere in a log's files, so they are all gathered on disk before any list is written."""

    def __init__(self) -> None:
        self._tables: list[Table] = []
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE runs (list TEXT, file INTEGER, time TEXT, line INTEGER, rows BLOB)")
        self._db.create_function("time_ms", 2, lambda file, cell: self._tables[file].time_ms(cell))

    def close(self) -> None:
        self._db.close()

    def add(self, table: Table, write: Callable[[Written], None]) -> None:
        db = self._db
        file = len(self._tables)
        self._tables.append(table)
        (first,) = db.execute("SELECT coalesce(max(rowid), 0) FROM runs").fetchone()
        runs = ((key, file, time, run[0][0], msgspec.msgpack.encode(run)) for key, time, run in table.runs(write))
        db.executemany("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", runs)
        table.settle(time for (time,) in db.execute("SELECT DISTINCT time FROM runs WHERE rowid > ?", (first,)))
        if not table.is_log:
            for (run,) in db.execute("SELECT rows FROM runs WHERE rowid > ?", (first,)):
                for row in _RUN.decode(run):
                    write(table.item(row))
            db.execute("DELETE FROM runs WHERE rowid > ?", (first,))

    def events(self) -> Iterator[Written]:
        stored = self._db.execute(
            "SELECT list, file, time_ms(file, time) AS ms, rows FROM runs ORDER BY list, ms, file, line"
        )
        for _, runs in groupby(stored, itemgetter(0)):
            for rows in _lists(_rows(self._tables[file], at_ms, run) for _, file, at_ms, run in runs):
                yield from _events_of_list(rows)


def _rows(table: Table, at_ms: int | None, run: bytes) -> list[_Row]:
    return [_Row(table, row, at_ms, table.optional(row, "rank")) for row in _RUN.decode(run)]


def _lists(runs: Iterator[list[_Row]]) -> Iterator[list[_Row]]:
    """Cuts one session's rows for a query into lists. Some trackers stamp each row with a time of its own."""
    rows: list[_Row] = []
    placed: dict[int, str] = {}
    for run in runs:
        table, (_, cells), at_ms, _ = astuple(run[0])
        column = table.has.get("id", table.has.get("url", -1))
        names = {row.rank: row.cells[1][column] for row in run if row.rank is not None}
        if rows:
            last_ms = rows[-1].time_ms
            gap_ms = 30 * MINUTE if known_name(cells[table.has.get("impression", -1)]) else SECOND
            is_near = at_ms is not None and last_ms is not None and at_ms - last_ms < gap_ms
            clashes = at_ms != last_ms and any(placed.get(rank, name) != name for rank, name in names.items())
            if clashes or not is_near or len(rows) > _MAX_LIST_ROWS:
                yield rows
                rows = []
                placed = {}
        rows += run
        placed |= names
    yield rows


def _events_of_list(rows: list[_Row]) -> Iterator[Written]:
    table, first, at_ms, _ = astuple(rows[0])
    try:
        for name in ("session", "time", "clicked", "filters" if "filters" in table.has else "query"):
            if name not in table.has:
                raise BadRecordError(f"`{name}` is missing; if its column has another name, give --map {name}=NAME")
        session, impression, _ = (table.required(first[1], name) for name in ("session", "impression", "time"))
        if at_ms is None:
            raise BadRecordError("`time` is empty")
    except BadRecordError as error:
        yield from (row.table.unreadable(row.cells, str(error)) for row in rows)
        return
    results: dict[str, tuple[int, Record]] = {}
    chosen: list[tuple[_Row, str]] = []
    unreadable = []
    rank = table.first["rank"] - 1
    found_nothing = len(rows) == 1 and table.has_no_result(first)
    for row in [] if found_nothing else sorted(rows, key=attrgetter("cells")):
        # A row with no rank follows the one before it in the file.
        rank = rank + 1 if row.rank is None else row.rank
        name = ""
        try:
            result = row.table.result(row.cells)
            name = result.get("id") or result["url"]
            if results.setdefault(name, (rank, result))[0] != rank:
                _check_not_cut(name)
                rank -= row.rank is None
            if row.table.required(row.cells[1], "clicked") or (row.table.conversions and _conversions(row)):
                chosen.append((row, name))
        except BadRecordError as error:
            unreadable.append(row.table.unreadable(row.cells, str(error)))
            # The row keeps its place, so that those below keep their ranks.
            name = name or f"(no id at line {row.cells[0]})"
            results.setdefault(name, (rank, {"id": name}))
    yield from unreadable
    if len(unreadable) == len(rows):
        return
    above, listed = columns.placed(list(results.values()), table.first["rank"])
    page = {name: table.optional(first, name) for name in ("app", "user", "query", "sort", "filters", "arm", "offset")}
    if page["offset"] is None:
        earlier_pages = max((table.optional(first, "page") or 0) - table.first["page"], 0)
        page["offset"] = above or min(
            earlier_pages * max(table.last_rank + 1 - table.first["rank"], len(listed)), 10**9
        )
    page["query"] = page["query"] or ""
    impression = known_name(impression or "") or _list_id(session or "", at_ms, page["query"], page["offset"])
    common = {"session": session or "null", "app": page["app"], "user": page["user"], MAPPED: True}
    shown = {"type": "impression", "id": impression, "time": as_written(at_ms), **page, **common, "results": listed}
    yield table.path, first[0], _encode(shown)
    places = {one.get("id") or one["url"]: place for place, one in enumerate(listed, 1)}
    for row, name in chosen:
        about = {**common, "impression": impression, "result": name}
        for event in _reactions(row, at_ms, places[name]):
            yield row.table.path, row.cells[0], _encode(event | about)


def _conversions(row: _Row) -> list[str]:
    return [_CONVERSIONS[name] for name in row.table.conversions if row.table.optional(row.cells, name)]


def _reactions(row: _Row, shown_ms: int, place: int) -> Iterator[Record]:
    """Without times of their own, clicks are taken to have been made from the top down."""
    table, cells, row_ms, _ = astuple(row)
    is_own_time = row_ms is not None and row_ms >= shown_ms + SECOND
    at_ms: int = table.optional(cells, "click_time") or (is_own_time and row_ms) or shown_ms + place
    if table.required(cells[1], "clicked"):
        dwell_s = table.optional(cells, "dwell_s" if "dwell_s" in table.has else "dwell_ms")
        yield {"type": "click", "time": as_written(at_ms), "dwell_s": dwell_s}
    for action in _conversions(row):
        value = table.optional(cells, "value") if action == "purchase" else None
        yield {"type": "conversion", "time": as_written(at_ms + 1), "action": action, "value": value}


def _check_not_cut(name: str) -> None:
    if (
        name.isdecimal()
        and len(name) > columns.SPREADSHEET_DIGITS
        and not name[columns.SPREADSHEET_DIGITS :].strip("0")
    ):
        raise BadRecordError(f"`id` is {name} at two ranks: a spreadsheet keeps only 15 digits of a number")


def _list_id(session: str, at_ms: int, query: str, offset: int) -> str:
    """It does not depend on how the file was saved, so that files that overlap count once."""
    parts = session, at_ms, unicodedata.normalize("NFC", query)
    return (record_id(*parts, offset) if offset else record_id(*parts))[:16]
