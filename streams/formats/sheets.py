"""Reads CSV and TSV as spreadsheets save them, and escapes cells for writing."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Final

from streams.errors import GoalstreamError

_HEADER_WITHIN_LINES: Final = 20
_DELIMITERS: Final = ",;\t|"

Row = dict[str, str]
"""Cells by their column's name. Cells past the last column are joined under the name ""."""


def column_name(cell: str) -> str:
    return " ".join(cell.casefold().split())


def escape_formula(cell: str) -> str:
    """Makes users' text safe to write to a sheet, where a cell that starts like a formula would be run as one."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def rows(path: str, stream: Iterable[bytes], is_header: Callable[[set[str]], bool]) -> Iterator[tuple[int, Row]] | None:
    """Each row with the line that it starts on, or None if none of the first lines is the header."""
    lines = _lines(path, stream)
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    for above, line in enumerate(top):
        for delimiter in _DELIMITERS:
            names = {column_name(cell.strip().strip("\"'")) for cell in line.split(delimiter)} - {""}
            if len(names) > 1 and is_header(names):
                return _rows(path, chain(top[above:], lines), delimiter, above)
    return None


def _lines(path: str, stream: Iterable[bytes]) -> Iterator[str]:
    for number, line in enumerate(chain.from_iterable(chunk.splitlines(keepends=True) for chunk in stream), 1):
        try:
            yield line.decode("utf-8-sig").replace("\0", "")
        except UnicodeDecodeError:
            raise GoalstreamError(f"{path} line {number} is not UTF-8: save the file as CSV UTF-8") from None


def _rows(path: str, lines: Iterable[str], delimiter: str, above: int) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(2**24)
    # In TSV a quotation mark is often just text, so quoting is not enforced there.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=delimiter != "\t")
    line = above + 1
    try:
        names = list(map(column_name, next(reader)))
        if repeated := sorted({name for name in names if name and names.count(name) > 1}):
            raise GoalstreamError(f"{path} has two columns named {repeated[0]}")
        line = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and list(map(column_name, cells)) != names:
                row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
                yield line, row | ({"": extra} if (extra := "".join(cells[len(names) :]).strip()) else {})
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise GoalstreamError(f"{path} line {line}: {error}; is a quotation mark left open?") from None
