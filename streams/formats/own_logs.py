"""Reads a team's own sheets, JSON and Parquet. A file holds rows, or else a record for each event."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

import msgspec

from models.keys import printable
from streams.errors import GoalstreamError
from streams.formats import metarank, recognise
from streams.formats.columns import COLUMNS, column_name, listed, our_columns
from streams.formats.rows import Notice, RowGatherer, Table, Written
from streams.formats.sheets import Sheet
from streams.formats.values import UNREADABLE, Record, dig, from_json_text, is_missing
from streams.settings import FormatSettings

_MAX_JSON_COLUMNS: Final = 1000
_EVENT_NAMES: Final = (*COLUMNS, "type", "results", "result")

_encode: Final = msgspec.json.Encoder().encode


class OwnLogs:
    """Takes the files of one log, and gives `write` their records as ours. `finish` must follow the last file."""

    def __init__(self, settings: FormatSettings, notice: Notice, write: Callable[[Written], None]) -> None:
        self._settings = settings
        self._notice = notice
        self._write = write
        self._rows = RowGatherer()
        self.close = self._rows.close
        self.unfound = {column_name(theirs): f"--map {ours}={theirs}" for ours, theirs in settings.pairs}
        """The names that the settings give and no record has had yet, each with its option."""
        self.unfound |= {column_name(name): f"--fields {name}" for name in settings.field_names}

    def is_header(self, header: Sequence[str]) -> bool:
        """Whether these are the columns of a log or a catalogue."""
        ours = self._ours(header).keys()
        has_results = ours & {"id", "url"} and ours & {"query", "filters", "title", "snippet", "domain", "deleted"}
        is_update = "id" in map(column_name, header) and ours.isdisjoint(
            ("session", "time", "user", "clicked", "impression")
        )
        return bool(has_results or is_update or self._has_events(header))

    def is_own(self, record: Record) -> bool:
        """Whether a file that starts with this record needs rewriting."""
        record = {"id": record.get("_id"), **record["_source"]} if isinstance(record.get("_source"), dict) else record
        is_known = recognise.is_ubi(record) or "event" in record or "type" in record
        return bool(self._settings.map) or (not is_known and self.is_header(list(record)))

    def add_sheet(self, path: str, sheet: Sheet) -> None:
        self._note_names(sheet.header)
        if self._has_events(sheet.header):
            # A sheet's header may be in any case, and a record's names may not.
            spellings = {column_name(name): name for name in (*_EVENT_NAMES, *self._settings.mapping.values())}
            header = [spellings.get(column_name(name), name) for name in sheet.header]
            self.add_json(path, ((line, _encode(self._as_record(header, cells))) for line, cells in sheet.rows))
        else:
            self._rows.add(Table(path, sheet, self._settings, self._notice), self._write)

    def add_json(self, path: str, records: Iterable[tuple[int, bytes]]) -> None:
        """Records that are rows wait on disk until all of their columns are known."""
        names: dict[str, None] = {}
        with tempfile.TemporaryFile() as rows:
            for line, raw in records:
                record = recognise.as_object(raw)
                if record and self.unfound:
                    self._note_names(_paths(record))
                if record and (row := self._as_row(recognise.unwrapped(record))):
                    names |= dict.fromkeys(row)
                    if len(names) > _MAX_JSON_COLUMNS:
                        raise GoalstreamError(f"{path} line {line}: the rows have over {_MAX_JSON_COLUMNS:,} fields")
                    rows.write(_encode((line, row)) + b"\n")
                else:
                    event = record and recognise.own_event(record, self._settings, is_own=True)
                    self._write((path, line, _encode(event) if event else raw))
            if names:
                rows.seek(0)
                cells = ((line, [row.get(name, "") for name in names]) for line, row in map(msgspec.json.decode, rows))
                self._rows.add(Table(path, Sheet(list(names), cells), self._settings, self._notice), self._write)

    def finish(self) -> None:
        for written in self._rows.events():
            self._write(written)

    def check_names(self) -> None:
        if self.unfound:
            options = printable(", ".join(self.unfound.values()))
            raise GoalstreamError(f"no record has the name in {options}: mend its spelling, or leave it out")

    def _note_names(self, names: Iterable[str]) -> None:
        for name in names:
            self.unfound.pop(column_name(name), None)

    def _ours(self, header: Sequence[str]) -> dict[str, int]:
        return our_columns(tuple(header), self._settings.pairs)

    def _has_events(self, header: Sequence[str]) -> bool:
        """Whether each row is a whole event, and not one result of a list."""
        ours = self._ours(header).keys()
        names = ours | set(map(column_name, header))
        is_row = "clicked" in ours and ours & {"id", "url"} and "results" not in ours
        is_ubi = "action_name" in names or {"user_query", "query_response_hit_ids"} <= names
        return not is_row and bool(is_ubi or ("session" in names and names & {"results", "result"}))

    def _as_record(self, header: list[str], cells: list[str]) -> Record:
        """A flattened event, such as a dashboard exports, has dots in its columns' names and JSON in its cells."""
        if any(cells[len(header) :]):
            return {UNREADABLE: "the row has more cells than the header", "row": cells}
        ours = {index: name for name, index in self._ours(header).items() if name in self._settings.mapping}
        record: Record = {}
        for index, (name, cell) in enumerate(zip(header, cells, strict=False)):
            *path, last = name.split(".")
            inner = record
            for part in path:
                inner = inner.setdefault(part, {}) if isinstance(inner.get(part, {}), dict) else {}
            meaning = ours.get(index, last)
            if meaning in ("query", "user_query"):
                inner[last] = cell
            elif meaning == "results" or (meaning in ("result", "clicked") and cell.startswith("[")):
                inner[last] = listed(cell)
            elif not is_missing(cell):
                inner[last] = from_json_text(cell)
        return record

    def _as_row(self, record: Record) -> dict[str, str] | None:
        """A JSON record as cells, if it is one result of a list."""
        if "results" in record or "action_name" in record or metarank.is_event(record):
            return None
        nested = {theirs: dig(record, theirs) for _, theirs in self._settings.pairs if "." in theirs}
        cells = record | {name: value for name, value in nested.items() if value is not None}
        ours = self._ours(list(cells))
        if "clicked" not in ours or "results" in ours or ours.keys().isdisjoint(("query", "filters")):
            return None
        outer = {name.partition(".")[0] for name in nested}
        return {name: _as_cell(value) for name, value in cells.items() if name not in outer}


def _as_cell(value: object) -> str:
    return "" if value is None else _encode(value).decode() if isinstance(value, dict | list) else str(value).strip()


def _paths(value: Any, depth: int = 8) -> Iterator[str]:
    """Every dotted name that `--map` could find in a record, in one of its results or among Metarank's fields."""
    for one in (value if isinstance(value, list) else [value]) if depth else ():
        for name, inner in one.items() if isinstance(one, dict) else ():
            yield from (name, str(inner)) if name == "name" and "value" in one else (name,)
            for path in _paths(inner, depth - 1):
                yield from (path, f"{name}.{path}")
