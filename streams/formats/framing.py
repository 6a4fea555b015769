"""Finds the records in a file or a request: JSON lines, one array, or one object."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, Final

import msgspec

from streams.errors import BadRecordError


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
_OPENS_DOCUMENT: Final = re.compile(rb"\s*(\[|\{\s*(\n|\"(took|hits|_scroll_id)\"))")


def spans_lines(start: bytes) -> bool:
    """Whether text that starts like this is an array or an indented object, and not one record a line."""
    return bool(_OPENS_DOCUMENT.match(start))


def records(text: bytes, most: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Each record of some UTF-8 text, with the number of the line where it starts.

    With `most`, only the first so many are given, and the rest take no memory.
    """
    try:
        is_array = _OPENS_ARRAY.match(text)
        whole = _elements(text, most) if is_array else _hits(text, most) or [bytes(_VALUE.decode(text))]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        yield from islice(_filled_lines(text), most)
        return
    line, start, end = 1, 0, 0
    for record in whole:
        found = text.index(record, end)
        line += text.count(b"\n", start, found)
        start, end = found, found + len(record)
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


def lines(stream: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(stream, 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        if record := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, record


def as_utf8(text: bytes) -> bytes:
    """JSON text in UTF-8, with no byte-order mark. Bytes that are not UTF-8 stay, to fail in their own record."""
    encoding = json.detect_encoding(text)
    if encoding.startswith("utf-8"):
        return text.removeprefix(codecs.BOM_UTF8)
    try:
        return text.decode(encoding).encode()
    except UnicodeError as error:
        raise BadRecordError(f"not text: {error}") from None
