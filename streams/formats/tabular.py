"""Logs with one row for each result shown, and catalogues with one for each item, rewritten as our events."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import groupby
from typing import Any, Final

import msgspec

from models.keys import record_id
from streams.errors import BadRecordError
from streams.formats.dates import day_first, written_time_ms
from streams.formats.recognise import UNREADABLE
from streams.formats.sheets import Row, column_name
from streams.formats.times import iso_ms
from streams.settings import FormatSettings

_LIST: Final = ("app", "session", "time", "query", "impression")
_RESULT: Final = ("id", "url", "title", "snippet", "domain")
_YES: Final = frozenset(["1", "1.0", "true", "t", "yes", "y", "x"])
_NO: Final = frozenset(["", "0", "0.0", "false", "f", "no", "n", "-", "null", "none", "n/a", "na", "nan"])
_NUMBER: Final = re.compile(r"\+?((?:\d{1,18}\.?\d{0,20}|\.\d{1,20})(?:e[+-]?0?\d)?) ?(?:s|secs?|seconds?)?", re.I)

Records = Iterator[tuple[int, bytes]]


def is_header(names: Iterable[str], settings: FormatSettings) -> bool:
    ours = set(renamed(dict.fromkeys(names, ""), settings.mapping))
    return bool(ours & {"id", "url"} and ours & {"query", "title", "snippet", "domain"})


def renamed(row: Row, mapping: Mapping[str, str]) -> Row:
    ours = {name.replace(" ", "_"): cell for name, cell in row.items()}
    return ours | {name: row[column_name(theirs)] for name, theirs in mapping.items() if column_name(theirs) in row}


def events(path: str, rows: Iterable[tuple[int, Row]], settings: FormatSettings) -> Records:
    """A list's rows may be anywhere in the file, so they are gathered on disk."""
    with closing(sqlite3.connect("")) as db:
        db.execute("CREATE TABLE shown (list TEXT, line INTEGER, time TEXT, row BLOB)")
        for line, cells in rows:
            row = renamed(cells, settings.mapping)
            if "" in row:
                yield _unreadable(line, "the row has more cells than the header", cells)
            elif "query" in row:
                key = record_id(*(row.get(name, "") for name in _LIST))
                db.execute(
                    "INSERT INTO shown VALUES (?, ?, ?, ?)", (key, line, row.get("time", ""), msgspec.json.encode(row))
                )
            elif "session" in row:
                yield _unreadable(line, "the row has no `query` cell", cells)
            else:
                yield line, msgspec.json.encode({"type": "item", "app": row.get("app"), **_result(row)})
        is_day_first = day_first(
            path, (time for (time,) in db.execute("SELECT DISTINCT time FROM shown")), settings.date_order
        )
        stored = db.execute("SELECT list, line, row FROM shown ORDER BY list, line")
        for _, group in groupby(stored, lambda row: row[0]):
            yield from _of_one_list([(line, msgspec.json.decode(row)) for _, line, row in group], is_day_first)


def _of_one_list(rows: list[tuple[int, Row]], is_day_first: bool) -> Records:
    first, listed = rows[0][1], []
    for line, row in rows:
        try:
            at_ms = written_time_ms(_required(row, "time"), is_day_first, "time")
            _required(row, "session")
            listed.append((_number(row, "rank"), line, _result(row, required=True), _click(row, is_day_first)))
        except BadRecordError as error:
            yield _unreadable(line, str(error), row)
    if not listed:
        return
    listed.sort(key=lambda entry: (entry[0] is None, entry[0] or 0, entry[1]))
    common = {"session": first["session"], "app": first.get("app"), "user": first.get("user")}
    # The same id however the time was spelt, so that files that overlap count once.
    name = first.get("impression") or record_id(first["session"], at_ms, first["query"])[:16]
    ranks = [int(rank) for rank, *_ in listed if rank is not None]
    # A later page starts further down than a whole list's length; otherwise a row is merely missing.
    offset = min(ranks) - 1 if ranks and min(ranks) > len(ranks) else 0
    page = {"id": name, "time": iso_ms(at_ms), "query": first["query"], "offset": offset, "sort": first.get("sort")}
    results = [result for _, _, result, _ in listed]
    yield (
        rows[0][0],
        msgspec.json.encode(
            {"type": "impression", **common, **page, "filters": first.get("filters"), "results": results}
        ),
    )
    order = {result: n for n, result in enumerate(dict.fromkeys(r.get("id") or r["url"] for r in results), 1)}
    for _, line, result, click in listed:
        if click is not None:
            result_id = result.get("id") or result["url"]
            # Without times, clicks are taken to have been made from the top down.
            made = {"impression": name, "result": result_id, "time": iso_ms(at_ms + order[result_id]), **click}
            yield line, msgspec.json.encode({"type": "click", **common, **made})


def _result(row: Row, required: bool = False) -> dict[str, Any]:
    if required and not (row.get("id") or row.get("url")):
        raise BadRecordError("the row needs `url` or `id`")
    return {name: row[name] for name in _RESULT if row.get(name)}


def _click(row: Row, is_day_first: bool) -> dict[str, Any] | None:
    if "clicked" not in row:
        raise BadRecordError("the row has no `clicked` cell; name its column with --map clicked=NAME")
    answer = row["clicked"].casefold().rstrip(".").replace(",", ".")
    if answer in _NO:
        return None
    if answer not in _YES and not answer.isdecimal():
        raise BadRecordError(f"`clicked` is neither yes nor no: {row['clicked'][:40]!r}")
    click: dict[str, Any] = {"dwell_s": _number(row, "dwell_s")}
    if row.get("click_time"):
        click["time"] = iso_ms(written_time_ms(row["click_time"], is_day_first, "click_time"))
    return click


def _required(row: Row, name: str) -> str:
    if not row.get(name):
        raise BadRecordError(f"`{name}` is missing; if its column has another name, give --map {name}=NAME")
    return row[name]


def _number(row: Row, name: str) -> float | None:
    text = row.get(name, "").replace(",", ".")
    if found := _NUMBER.fullmatch(text):
        return float(found[1])
    if text.casefold() in _NO:
        return None
    raise BadRecordError(f"`{name}` is not a number of 0 or more: {row[name][:40]!r}")


def _unreadable(line: int, reason: str, row: Row) -> tuple[int, bytes]:
    return line, msgspec.json.encode({UNREADABLE: reason, "row": row})
