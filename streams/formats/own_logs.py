"""Rewrites a team's own logs as our events, by the mapping that `--map` gives.

A log is either rows, with one for each result shown or each catalogue item, or JSON events with other field names.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, groupby
from typing import Any, Final

import msgspec

from models.keys import record_id
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.loose import Fields, dig
from streams.formats.recognise import UNREADABLE, is_bulk_action
from streams.formats.sheets import Row, column_name
from streams.formats.times import day_first, iso_ms, time_ms
from streams.formats.values import MISSING
from streams.settings import FormatSettings

_LIST_COLUMNS: Final = ("app", "session", "time", "query", "impression")
_RESULT_COLUMNS: Final = ("id", "url", "title", "snippet", "domain")
_NOT_A_FIELD: Final = re.compile(
    r"^(?:app|session|time|query|impression|id|url|title|snippet|domain|user|rank|position|sort|filters|arm|offset)$"
    r"|click|dwell|conver|purchas|cart|label"
)
_YES: Final = frozenset(["1", "1.0", "true", "t", "yes", "y", "x"])
_NO: Final = frozenset(["", "0", "0.0", "false", "f", "no", "n", "-", "null", "none", "n/a", "na", "nan"])
_NUMBER: Final = re.compile(r"\+?((?:\d{1,18}\.?\d{0,20}|\.\d{1,20})(?:e[+-]?0?\d)?) ?(?:s|secs?|seconds?)?", re.I)

Records = Iterator[tuple[int, bytes]]
_OBJECT: Final = msgspec.json.Decoder(dict[str, Any])
_OTHER_FORMATS: Final = frozenset(["action_name", "event", "user_query", "userQuery"])


def is_header(names: Iterable[str], settings: FormatSettings) -> bool:
    """Whether these columns are those of a log or a catalogue."""
    ours = set(renamed(dict.fromkeys(names, ""), settings.mapping))
    return bool(ours & {"id", "url"} and ours & {"query", "title", "snippet", "domain"})


def renamed(row: Row, mapping: Mapping[str, str]) -> Row:
    mapped = set(map(column_name, mapping.values()))
    ours = {name.replace(" ", "_"): cell for name, cell in row.items() if name not in mapped}
    return ours | {name: row[column_name(theirs)] for name, theirs in mapping.items() if column_name(theirs) in row}


def events_of_rows(path: str, rows: Iterable[tuple[int, Row]], settings: FormatSettings) -> Records:
    """Turns rows into events. A list's rows may be anywhere in the file, so they are gathered on disk."""
    with closing(sqlite3.connect("")) as db:
        db.execute("CREATE TABLE shown (list TEXT, line INTEGER, time TEXT, row BLOB)")
        for line, cells in rows:
            row = renamed(cells, settings.mapping)
            if "" in row:
                yield _unreadable(line, "the row has more cells than the header", cells)
            elif "query" in row:
                key = record_id(*(row.get(name, "") for name in _LIST_COLUMNS))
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
            yield from _events_of_list([(line, msgspec.json.decode(row)) for _, line, row in group], is_day_first)


def _events_of_list(rows: list[tuple[int, Row]], is_day_first: bool) -> Records:
    first = rows[0][1]
    listed = []
    for line, row in rows:
        try:
            at_ms = time_ms(_required(row, "time"), "time", is_day_first)
            _required(row, "session")
            listed.append((_number(row, "rank"), line, _result(row, required=True), _click(row, is_day_first)))
        except BadRecordError as error:
            yield _unreadable(line, str(error), row)
    if not listed:
        return
    listed.sort(key=lambda entry: (entry[0] is None, entry[0] or 0, entry[1]))
    common = {"session": first["session"], "app": first.get("app"), "user": first.get("user")}
    # The id does not depend on how the time was spelt, so that files that overlap count once.
    name = first.get("impression") or record_id(first["session"], at_ms, first["query"])[:16]
    ranks = [int(rank) for rank, *_ in listed if rank is not None]
    # Ranks that start beyond the list's own length mean a later page of results. A smaller gap is a missing row.
    offset = min(ranks) - 1 if ranks and min(ranks) > len(ranks) else 0
    impression = {
        "id": name,
        "time": iso_ms(at_ms),
        "query": first["query"],
        "offset": offset,
        "sort": first.get("sort"),
        "arm": first.get("arm"),
    }
    results = [result for _, _, result, _ in listed]
    yield (
        rows[0][0],
        msgspec.json.encode(
            {"type": "impression", **common, **impression, "filters": first.get("filters"), "results": results}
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
    result: dict[str, Any] = {name: row[name] for name in _RESULT_COLUMNS if row.get(name)}
    fields = {name: _field(cell) for name, cell in row.items() if cell and not _NOT_A_FIELD.search(name)}
    if isinstance(score := fields.pop("score", None), float):
        result["score"] = score
    if isinstance(engine_rank := fields.pop("engine_rank", None), float):
        result["engine_rank"] = engine_rank
    return result | {"fields": fields} if fields else result


def _field(cell: str) -> object:
    word = cell.casefold()
    if word in ("true", "yes", "false", "no"):
        return word in _YES
    if word in MISSING:
        return None
    try:
        return float(cell)
    except ValueError:
        return cell.split("|") if "|" in cell else cell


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
        click["time"] = iso_ms(time_ms(row["click_time"], "click_time", is_day_first))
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


def is_own_json(raw: bytes, settings: FormatSettings) -> bool:
    """Whether a file that starts with this record needs rewriting."""
    record = _decoded(raw)
    if record is None:
        return False
    if any(dig(record, theirs) is not None for theirs in settings.mapping.values()):
        return not ({"event", "timestamp", "id"} <= record.keys() or "action_name" in record)
    return "type" not in record and _OTHER_FORMATS.isdisjoint(record) and is_header(record, settings)


def events_of_json(path: str, records: Iterable[tuple[int, bytes]], settings: FormatSettings) -> Records:
    """Turns JSON records into events.

    From the first record that is a row, other events wait until all rows are read.
    """
    rest = iter(records)
    for line, raw in rest:
        if _row(raw, settings) is not None:
            bad: list[tuple[int, bytes]] = []
            yield from events_of_rows(path, _rows(chain([(line, raw)], rest), settings, bad), settings)
            yield from bad
        else:
            yield line, _event(raw, settings)


def _rows(
    records: Iterable[tuple[int, bytes]], settings: FormatSettings, others: list[tuple[int, bytes]]
) -> Iterator[tuple[int, Row]]:
    for line, raw in records:
        if (row := _row(raw, settings)) is None:
            others.append((line, _event(raw, settings)))
        else:
            yield line, row


def _row(raw: bytes, settings: FormatSettings) -> Row | None:
    record = _mapped(_decoded(raw) or {}, settings)
    if "query" not in record or "results" in record or "clicked" not in record:
        return None
    theirs = set(settings.mapping.values()) - settings.mapping.keys()
    return {name: "" if value is None else str(value) for name, value in record.items() if name and name not in theirs}


def _event(raw: bytes, settings: FormatSettings) -> bytes:
    found = _decoded(raw)
    if found is None or is_bulk_action(found):
        return raw
    record = _mapped(found, settings)
    action = record.get("type")
    if isinstance(record.get("results"), list):
        results = [_mapped(r, settings, "results.") if isinstance(r, dict) else {"id": r} for r in record["results"]]
        record |= {"type": "impression", "id": record.get("id") or record.get("impression"), "results": results}
    elif "session" not in record:
        record["type"] = "item"
    elif action is None or settings.is_click(str(action)):
        record["type"] = "click"
    elif settings.is_conversion(str(action)):
        record["type"] = "conversion"
    elif action not in ("dwell", "conversion", "end", "impression"):
        record = {"action_name": str(action), "app": record.get("app")}
    return msgspec.json.encode(record)


def _mapped(record: Fields, settings: FormatSettings, within: str = "") -> Fields:
    """A mapping applies inside results too, unless one that starts with `results.` says otherwise."""
    pairs = sorted(settings.mapping.items(), key=lambda pair: "." in pair[0])
    found = {ours.removeprefix(within): dig(record, theirs) for ours, theirs in pairs}
    return record | {ours: value for ours, value in found.items() if value is not None and "." not in ours}


def _decoded(raw: bytes) -> Fields | None:
    try:
        record = native.decode(_OBJECT, raw) if len(raw) <= native.MAX_RECORD_BYTES else None
    except BadRecordError:
        return None
    return (
        {"id": record.get("_id"), **record["_source"]} if record and isinstance(record.get("_source"), dict) else record
    )
