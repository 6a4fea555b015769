"""The one table of the columns that a team's own files can have, and how the cells of each are read."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, Final, NamedTuple

from price_parser.parser import parse_number

from streams.errors import BadRecordError
from streams.formats.native import MAX_RESULTS
from streams.formats.times import cell_time_ms
from streams.formats.values import MISSING, Record, finite, from_json_text, is_missing

_YES: Final = frozenset(["true", "t", "yes", "y", "x", "✓", "clicked", "wahr", "vrai", "verdadero", "ja"])
_NO: Final = MISSING | {"false", "f", "no", "n", "falsch", "faux", "falso", "nein"}
_FLAGS: Final = {"true": True, "yes": True, "false": False, "no": False}
# A word such as "None" may be a title or a query, so only these spellings leave a text empty.
_NO_TEXT: Final = re.compile(r"NULL|null|\\N|NaN|nan|N/?A|#(?:N/[AD]|NV|[A-Z/0]+[!?])")
_UNIT: Final = re.compile(r"^(?:[$€£¥₹]|USD|EUR|GBP|\+)\s?|\s?(?:[$€£¥₹%]|USD|EUR|GBP|ms|s|min)$")
_SECONDS_IN: Final = {"ms": 0.001, "s": 1, "min": 60}
_CLOCK: Final = re.compile(r"(?:0 days )?(\d\d?):(\d\d):(\d\d(?:\.\d+)?)")
_NUMBER: Final = re.compile(
    r"-?(?:[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*(?:[.,]\d+)?|\d*(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?)"
)
_EITHER_MARK: Final = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
# These are ="007" and '007, which stop a spreadsheet from changing an id, and 7.0, as a data frame writes 7.
_WRAPPED_ID: Final = re.compile(r"""="(.*)"|'(\d+)|(\d+)\.0""")
_EXPONENT_ID: Final = re.compile(r"(\d)(?:[.,](\d+))?E\+(\d\d?)", re.I)
SPREADSHEET_DIGITS: Final = 15


class Style(NamedTuple):
    """How a file writes one column."""

    name: str
    decimal_mark: str = "."
    """It is empty if the file leaves that in doubt."""
    date_order: str = "auto"


def decimal_mark(cell: str) -> str:
    """The mark before the fraction, if this number leaves no doubt of it. 1,250 could be a fraction or not."""
    if not (found := _NUMBER.fullmatch(text := _digits(cell))) or _EITHER_MARK.fullmatch(text):
        return ""
    if found[1] in (".", ","):
        return "," if found[1] == "." else "."
    return "," if "," in text else "." if "." in text else ""


def number(cell: str, mark: str = ".") -> float | None:
    """Reads a number in any country's style. `mark` is the decimal mark of the numbers around it, if that is known."""
    text = _digits(cell)
    mark = decimal_mark(text) or mark
    is_clear = _NUMBER.fullmatch(text) and (mark or "," not in text)
    parsed = parse_number(text.replace("'", ""), mark or ".") if is_clear else None
    return None if parsed is None else finite(float(parsed))


def _digits(cell: str) -> str:
    """A number with ordinary digits and spaces, and without its unit."""
    return _UNIT.sub("", unicodedata.normalize("NFKC", cell).replace("’", "'")) if len(cell) <= 40 else "?"


def plain_id(cell: str) -> str:
    found = _WRAPPED_ID.fullmatch(cell)
    return found[found.lastindex or 0] if found else cell


def _id(cell: str, style: Style) -> str | None:
    """An id as it was before a spreadsheet or a data frame had it. One that has lost digits is refused."""
    if found := _EXPONENT_ID.fullmatch(cell):
        digits = found[1] + (found[2] or "")
        if len(digits) != int(found[3]) + 1 or len(digits) > SPREADSHEET_DIGITS:
            raise BadRecordError(f"`{style.name}` is {cell!r}, which a spreadsheet has rounded: export it as text")
        return digits
    return None if is_missing(cell) else plain_id(cell)


def _text(cell: str, style: Style) -> str | None:
    return None if len(cell) < 10 and _NO_TEXT.fullmatch(cell) else cell


def _name(cell: str, style: Style) -> str | None:
    return None if is_missing(cell) else cell


def _amount(cell: str, style: Style) -> float | None:
    if (amount := number(cell, style.decimal_mark)) is None and cell.casefold() not in MISSING:
        raise BadRecordError(f"`{style.name}` is {cell[:40]!r}")
    return amount


def _size(amount: float | None, style: Style) -> float | None:
    if amount is not None and not 0 <= amount < 10**9:
        raise BadRecordError(f"`{style.name}` is {amount:g}")
    return amount


def _count(cell: str, style: Style) -> int | None:
    amount = _size(_amount(cell, style), style)
    return None if amount is None else int(amount)


def _seconds(cell: str, style: Style, unit: str = "s") -> float | None:
    """A unit in the cell outranks the column's own."""
    if clock := _CLOCK.fullmatch(cell):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    amount = _amount(cell, style)
    return _size(amount and amount * _SECONDS_IN[next(filter(cell.endswith, _SECONDS_IN), unit)], style)


def _milliseconds(cell: str, style: Style) -> float | None:
    return _seconds(cell, style, "ms")


def _yes(cell: str, style: Style) -> bool:
    if (answer := cell.casefold().rstrip(".")) in _YES or answer in _NO:
        return answer in _YES
    if (count := number(answer)) is None or count < 0 or count % 1:
        raise BadRecordError(f"`{style.name}` is neither yes nor no: {cell[:40]!r}")
    return count > 0


def _time(cell: str, style: Style) -> int | None:
    return None if is_missing(cell) else cell_time_ms(cell, style.name, style.date_order)


def _json(cell: str, style: Style) -> object:
    return None if is_missing(cell) else from_json_text(cell)


def listed(cell: str, style: Style | None = None) -> list[Any]:
    """A list as JSON, as Python or Spark prints one, or with bars between its values."""
    if isinstance(value := from_json_text(cell), list):
        return value
    parts = cell[1:-1].split(",") if cell.startswith("[") and cell.endswith("]") else cell.split("|")
    return [name for part in parts if not is_missing(name := part.strip().strip("'"))]


def field(cell: str, style: Style) -> Any:
    """A flag, a number, a list or text. A number with a leading zero is a code, and "80s" is a word."""
    if (word := cell.casefold()) in MISSING or word.lstrip("+-") in ("inf", "infinity"):
        return None
    if cell[-1] not in "sn" and not re.match(r"0\d", cell) and (amount := number(cell, style.decimal_mark)) is not None:
        return amount
    return listed(cell) if cell.startswith("[") or "|" in cell else _FLAGS.get(word, cell)


Parser = Callable[[str, Style], Any]
"""Takes a cell that is not empty. It gives None for no value, and raises `BadRecordError` for a bad one."""


class Column(NamedTuple):
    parse: Parser
    other_names: str = ""
    """Without case or punctuation. The first that a file has is taken."""


COLUMNS: Final = {
    "app": Column(_name, "application"),
    "session": Column(_id, "sessionid sessid visitid"),
    "user": Column(_id, "userid"),
    "time": Column(_time, "timestamp datetime eventtime eventtimestamp searchtime ts createdat"),
    "query": Column(_text, "userquery searchquery searchterm querytext keyword keywords"),
    "impression": Column(_id, "searchid queryid listid"),
    "sort": Column(_name, "sortby"),
    "filters": Column(_name, "filter"),
    "offset": Column(_count),
    "page": Column(_count, "pagenumber"),
    "arm": Column(_name),
    "rank": Column(
        _count, "position pos resultrank resultposition itemrank itemposition displayrank displayposition ordinal slot"
    ),
    "id": Column(_id, "resultid itemid productid docid documentid objectid sku"),
    "url": Column(_text, "resulturl link"),
    "title": Column(_text),
    "snippet": Column(_text, "description"),
    "domain": Column(_text),
    "score": Column(_amount, "relevancy"),
    "engine_rank": Column(_count),
    "fields": Column(_json),
    "clicked": Column(_yes, "isclicked wasclicked isclick click clicks"),
    "click_time": Column(_time, "clickedat clicktimestamp"),
    "dwell_s": Column(_seconds, "dwellseconds dwellsec dwelltimes dwelltimeseconds"),
    "dwell_ms": Column(_milliseconds, "dwelltimems"),
    "converted": Column(_yes, "conversion purchased purchase bought"),
    "added_to_cart": Column(_yes, "addtocart"),
    "value": Column(_amount, "revenue"),
    "links": Column(listed),
    "deleted": Column(_yes),
}


def column_name(cell: str) -> str:
    return " ".join(cell.casefold().split())


@lru_cache(maxsize=256)
def our_columns(header: tuple[str, ...], mapping: tuple[tuple[str, str], ...]) -> dict[str, int]:
    """The index of each of our columns that a header has. What `--map` says outranks the table's names."""
    names = list(map(column_name, header))
    found = {ours: names.index(column_name(theirs)) for ours, theirs in mapping if column_name(theirs) in names}
    unmapped = {_bare(name): index for index, name in enumerate(names) if index not in found.values()}
    for ours, column in COLUMNS.items():
        if indexes := [unmapped[name] for name in (_bare(ours), *column.other_names.split()) if name in unmapped]:
            found.setdefault(ours, indexes[0])
    return found


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def placed(results: Sequence[tuple[int, Record]], first_rank: int) -> tuple[int, list[Record]]:
    """Takes results with their ranks. Gives the list's offset, and its results with a stand-in at each missing rank."""
    ranked = sorted(results, key=lambda pair: pair[0])
    in_order = [result for _, result in ranked[:1]]
    has_room = bool(ranked) and ranked[-1][0] - ranked[0][0] < MAX_RESULTS
    for (above, _), (rank, result) in pairwise(ranked):
        in_order += [{"id": f"(no id at rank {missing})"} for missing in range(above + 1, rank * has_room)]
        in_order.append(result)
    return max(ranked[0][0] - first_rank, 0) if ranked else 0, in_order
