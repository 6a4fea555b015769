"""Finds the records in a file or a request: JSON lines, arrays, or objects one after another."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import IO, Any, Final

import msgspec

from streams.errors import BadRecordError, GoalstreamError
from streams.formats.native import MAX_RECORD_BYTES, without_nan


class _Hits(msgspec.Struct):
    hits: msgspec.Raw


class _SearchReply(msgspec.Struct):
    hits: _Hits


_SEARCH_REPLY: Final = msgspec.json.Decoder(_SearchReply)
_ARRAY: Final = msgspec.json.Decoder(list[msgspec.Raw])
_VALUE: Final = msgspec.json.Decoder(msgspec.Raw)
_OPENS_ARRAY: Final = re.compile(rb"\s*\[")
_NOT_BLANK: Final = re.compile(rb"[^\s\xef\xbb\xbf]")
"""Neither white space nor part of a byte-order mark."""
_OPENS_DOCUMENT: Final = re.compile(rb'\s*+(\[|\{\s*([\r\n]|"(took|hits|_scroll_id|pit_id)")|[^\n]*?\}[ \r]*\{")')
_VALUES: Final = json.JSONDecoder(strict=False)
_BETWEEN: Final = re.compile(r"[ \t\r\n,:\xef\xbb\xbf]*")
_OPENS_HITS: Final = re.compile(
    r'\{\s*(?:"(?:took|_scroll_id|pit_id)"(?:(?!\}\s*\{).){0,20000}?)?"hits"\s*:\s*\{.{0,500}?"hits"\s*:\s*\[', re.S
)
_WINDOW_BYTES: Final = 2 * MAX_RECORD_BYTES
_LINE_BYTES: Final = MAX_RECORD_BYTES + 8
"""A record within the limit fits, with a byte-order mark and a line end."""


def spans_lines(start: bytes) -> bool:
    """Whether text that starts like this is anything but one record a line."""
    return bool(_OPENS_DOCUMENT.match(start))


def documents(path: str, stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each record of a file's arrays, OpenSearch replies and objects, with its line. Few are in memory at once."""
    window = _Window(stream)
    in_array = False
    # After a reply's hits, its other members are of no use. They end when this many objects have closed.
    unclosed = 0
    while first := window.next_value():
        if first == "]" and in_array:
            window.advance(window.at + 1)
            in_array = False
        elif unclosed and not in_array:
            unclosed -= first == "}"
            window.advance(window.at + 1 if first == "}" else _end_of_value(path, window, "a part of the reply"))
        elif first == "[" and not in_array:
            window.advance(window.at + 1)
            in_array = True
        elif not in_array and (reply := _OPENS_HITS.match(window.text, window.at)):
            window.advance(reply.end())
            in_array = True
            unclosed = 2
        else:
            line = window.line
            start = window.at
            try:
                window.advance(_end_of_value(path, window, "an element of the array"))
            except GoalstreamError:
                # Outside an array, the next record starts a line. Inside one, there is no telling where it starts.
                if in_array:
                    raise
                end = window.text.find("\n{", start)
                yield line, window.text[start : end if end > 0 else None].encode("latin-1")[:_LINE_BYTES]
                window.skip_to("\n{")
            else:
                yield line, window.text[start : window.at].encode("latin-1")
    if in_array or unclosed:
        raise GoalstreamError(f"{path} ends inside an array or a reply, at line {window.line}: was it cut short?")


def _end_of_value(path: str, window: "_Window", what: str) -> int:
    try:
        return _VALUES.raw_decode(window.text, window.at)[1]
    except (ValueError, RecursionError):
        fault = f"is not JSON, is cut short, or has over {MAX_RECORD_BYTES:,} bytes"
        raise GoalstreamError(f"{path} line {window.line}: {what} {fault}") from None


class _Window:
    """The next part of a file. As Latin-1, each byte is one character, and comes back unchanged."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.text = ""
        self.at = 0
        self.line = 1

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def next_value(self) -> str:
        """Moves to the next value, with enough after it for any record. Gives its first character, or "" at the end."""
        while True:
            between = _BETWEEN.match(self.text, self.at)
            self.advance(between.end() if between else self.at)
            if not self._fill():
                return self.text[self.at : self.at + 1]

    def skip_to(self, mark: str) -> None:
        while (found := self.text.find(mark, self.at)) < 0:
            self.advance(max(len(self.text) - len(mark), self.at))
            if not self._fill():
                found = len(self.text)
                break
        self.advance(found)

    def _fill(self) -> bool:
        more = self._stream.read(_WINDOW_BYTES) if len(self.text) - self.at < _WINDOW_BYTES else b""
        if more:
            self.text = self.text[self.at :] + more.decode("latin-1")
            self.at = 0
        return bool(more)


def records(text: bytes, most: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Each record of a request's body, with the number of the line where it starts.

    With `most`, only the first so many are given, and the rest take no memory.
    """
    try:
        is_array = _OPENS_ARRAY.match(text)
        whole = _elements(text, most) if is_array else _hits(text, most) or [bytes(_VALUE.decode(text))]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        mended = without_nan(text)
        yield from records(mended, most) if mended else islice(_filled_lines(text), most)
        return
    line = 1
    start = 0
    end = 0
    for record in whole:
        found = text.index(record, end)
        line += text.count(b"\n", start, found)
        start = found
        end = found + len(record)
        yield line, record


def _elements(array: bytes, most: int | None) -> list[bytes]:
    if most is None or array.count(b",") < most:
        return list(map(bytes, _ARRAY.decode(array)))
    return [bytes(value) for value in msgspec.structs.astuple(_first_elements(most).decode(array)) if value is not None]


@cache
def _first_elements(count: int) -> msgspec.json.Decoder[Any]:
    """msgspec builds a whole list before it checks the length, but it skips elements beyond a struct's fields."""
    fields = [(f"element_{number}", msgspec.Raw, None) for number in range(count)]
    return msgspec.json.Decoder(msgspec.defstruct("FirstElements", fields, array_like=True, gc=False))


def _hits(text: bytes, most: int | None) -> list[bytes]:
    """The hits, if this is a whole reply from OpenSearch."""
    try:
        return _elements(bytes(_SEARCH_REPLY.decode(text).hits.hits), most)
    except msgspec.DecodeError:
        return []


def _filled_lines(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Like `lines`, but a run of blank lines is passed over in one step."""
    number = 1
    end = 0
    while found := _NOT_BLANK.search(text, end):
        start = text.rfind(b"\n", 0, found.start()) + 1
        number += text.count(b"\n", end, start)
        end = text.find(b"\n", start)
        if end < 0:
            end = len(text)
        yield number, text[start:end].removeprefix(codecs.BOM_UTF8).strip()


def lines(stream: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """Each record with its line and its place in the file. Of a line past the limit, only the start is read."""
    end = stream.tell()
    read = partial(stream.readline, _LINE_BYTES)
    for number, line in enumerate(iter(read, b""), 1):
        end += len(line)
        # Files that were joined end to end have a byte-order mark at each seam.
        record = line.removeprefix(codecs.BOM_UTF8)
        start = end - len(record)
        while len(line) == _LINE_BYTES and not line.endswith(b"\n"):
            line = read()
            end += len(line)
        if record and not record.isspace():
            yield number, start, record.rstrip(b"\r\n")


def as_utf8(text: bytes) -> bytes:
    """JSON text in UTF-8, with no byte-order mark. Bytes that are not UTF-8 stay, to fail in their own record."""
    encoding = json.detect_encoding(text)
    if encoding.startswith("utf-8"):
        return text.removeprefix(codecs.BOM_UTF8)
    try:
        return text.decode(encoding).encode()
    except UnicodeError as error:
        raise BadRecordError(f"not text: {error}") from None


def from_latin_1(text: bytes) -> bytes:
    """For a sender that may use Latin-1 or UTF-8. Latin-1 with an accent in it is almost never valid as UTF-8."""
    try:
        text.decode(json.detect_encoding(text))
    except UnicodeError:
        return text.decode("latin-1").encode()
    return text
