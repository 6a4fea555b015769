"""Reads CSV and TSV as spreadsheets and databases write them, and escapes cells for writing."""

import csv
import io
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Final, NamedTuple

from models.keys import printable
from streams.errors import GoalstreamError
from streams.formats.columns import column_name

_HEADER_WITHIN_LINES: Final = 20
_DELIMITERS: Final = ",;\t|"
_MAX_ROW_CHARS: Final = 1_000_000
_MAX_ROW_LINES: Final = 200
_MAX_COLUMNS: Final = 2000


class Sheet(NamedTuple):
    header: list[str]
    rows: Iterator[tuple[int, list[str]]]
    """Each with the line that it starts on. A row may have fewer cells than the header, or more."""
    delimiter: str = ","


def escape_formula(cell: str) -> str:
    """Makes users' text safe to write to a sheet, where a cell that starts like a formula would be run as one."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def read(path: str, stream: IO[bytes], is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """None if none of the first lines is the header."""
    lines = _Lines(path, stream)
    for above, line in enumerate(lines.ahead(_HEADER_WITHIN_LINES)):
        for delimiter in _DELIMITERS:
            header = _header(line, delimiter)
            if sum(map(bool, header)) > 1 and is_header(header):
                names = [name for name in map(column_name, header) if name]
                if repeated := sorted({name for name in names if names.count(name) > 1}):
                    raise GoalstreamError(f"{path} has two columns named {printable(repeated[0])}")
                # A title may stand above the header. A line that has as many cells as the header is a row.
                early = [(number, text.strip()) for number, text in enumerate(lines.ahead(above), 1)]
                early_rows = [(n, _header(text, delimiter)) for n, text in early if _is_row(text, delimiter, header)]
                lines.skip(above + 1)
                return Sheet(header, chain(early_rows, _rows(lines, delimiter, header)), delimiter)
    return None


def columns_in(start: bytes) -> list[str]:
    """What the header of a file that starts like this seems to be, for an error to show."""
    lines = start.decode(errors="replace").splitlines()[:_HEADER_WITHIN_LINES]
    splits = (list(filter(None, _header(line, delimiter))) for line in lines for delimiter in _DELIMITERS)
    return max(splits, key=lambda cells: sum(not cell[0].isdigit() for cell in cells), default=[])


class _Lines:
    """A file's lines, with a look ahead for a quoted cell that has line breaks in it."""

    def __init__(self, path: str, stream: IO[bytes]) -> None:
        self.number = 0
        self._ahead = deque[str]()
        self._unread = self._read(path, stream)

    def __iter__(self) -> Iterator[str]:
        while line := (self._ahead.popleft() if self._ahead else next(self._unread, "")):
            self.number += 1
            yield line

    def ahead(self, count: int) -> Iterator[str]:
        for index in range(count):
            if index == len(self._ahead):
                self._ahead.extend(islice(self._unread, 1))
            if index < len(self._ahead):
                yield self._ahead[index]

    def skip(self, count: int) -> None:
        deque(islice(self, count), 0)

    @staticmethod
    def _read(path: str, stream: IO[bytes]) -> Iterator[str]:
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
        try:
            for number, line in enumerate(iter(partial(text.readline, _MAX_ROW_CHARS + 1), ""), 1):
                if len(line) > _MAX_ROW_CHARS:
                    raise GoalstreamError(f"{path} line {number} has over {_MAX_ROW_CHARS:,} characters, the limit")
                if not line.isascii():
                    try:
                        # Files that were joined end to end have a byte-order mark at each seam.
                        line = line.encode().decode("utf-8-sig")
                    except UnicodeEncodeError:
                        advice = "save the file as CSV UTF-8"
                        raise GoalstreamError(f"{path} line {number} is not UTF-8: {advice}") from None
                yield line.replace("\0", "") or "\n"
        finally:
            # The stream is the caller's, and the wrapper would close it.
            if not stream.closed:
                text.detach()


def _header(line: str, delimiter: str) -> list[str]:
    cells = _quoted([line], delimiter) or line.split(delimiter)
    return [cell.strip().strip("\"'") for cell in cells] if len(cells) <= _MAX_COLUMNS else []


def _is_row(line: str, delimiter: str, header: list[str]) -> bool:
    return len(cells := _header(line, delimiter)) == len(header) and 2 * sum(map(bool, cells)) > len(header) + 1


def _rows(lines: _Lines, delimiter: str, header: list[str]) -> Iterator[tuple[int, list[str]]]:
    for line in lines:
        start = lines.number
        cells = _cells(line, lines, delimiter, len(header)) if '"' in line else line.split(delimiter)
        cells = list(map(str.strip, cells))
        if any(cells) and cells != header:
            yield start, cells


def _cells(line: str, lines: _Lines, delimiter: str, width: int) -> list[str]:
    """Reads a row that has quotation marks. Many programs never quote, so a mark that does not close is only text."""
    cells = _quoted([line], delimiter)
    if cells is not None and len(cells) == width:
        return cells
    plain = line.split(delimiter)
    if cells is not None:
        return plain if len(plain) == width else cells
    # MySQL and Spark write a quotation mark inside a cell as \".
    if '\\"' in line and len(escaped := _quoted([line], delimiter, "\\") or []) == width:
        return escaped
    spanned = [line]
    size = 0
    for later in lines.ahead(_MAX_ROW_LINES):
        size += len(later)
        if size > _MAX_ROW_CHARS or len(plain) == width == later.count(delimiter) + 1:
            break
        spanned.append(later)
        # The marks inside a cell are doubled, so the row ends on the first line that has an odd number.
        if later.count('"') % 2:
            cells = _quoted(spanned, delimiter)
            if cells is None or any(cells[width:]) or len(cells) < width:
                break
            lines.skip(len(spanned) - 1)
            return cells
    return plain


def _quoted(lines: list[str], delimiter: str, escape: str | None = None) -> list[str] | None:
    """None unless the lines are one row with every quoted cell closed."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", escapechar=escape, strict=True)
    try:
        return next(reader)
    except csv.Error:
        return None


csv.field_size_limit(2 * _MAX_ROW_CHARS)
