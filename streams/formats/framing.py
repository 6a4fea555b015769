"""Finds the records in a file or a request: JSON lines, one array, or one object."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Final

import msgspec

from streams.errors import BadRecordError


class _Hits(msgspec.Struct):
    hits: list[msgspec.Raw]


class _SearchReply(msgspec.Struct):
    hits: _Hits


_SEARCH_REPLY: Final = msgspec.json.Decoder(_SearchReply)
_ARRAY: Final = msgspec.json.Decoder(list[msgspec.Raw])
_VALUE: Final = msgspec.json.Decoder(msgspec.Raw)
_OPENS_DOCUMENT: Final = re.compile(rb"\s*(\[|\{\s*(\n|\"(took|hits|_scroll_id)\"))")


def spans_lines(start: bytes) -> bool:
    """Whether text that starts like this is an array or an indented object, and not one record a line."""
    return bool(_OPENS_DOCUMENT.match(start))


def records(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Each record of some UTF-8 text, with the number of the line where it starts."""
    try:
        whole = [bytes(value) for value in _ARRAY.decode(text)] if text.lstrip()[:1] == b"[" else None
        whole = [bytes(_VALUE.decode(text))] if whole is None else whole
        whole = _hits(text) or whole
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        yield from lines(io.BytesIO(text))
        return
    line, start, end = 1, 0, 0
    for record in whole:
        found = text.index(record, end)
        line += text.count(b"\n", start, found)
        start, end = found, found + len(record)
        yield line, record


def _hits(text: bytes) -> list[bytes]:
    """The hits, if this is a whole reply from OpenSearch."""
    try:
        return list(map(bytes, _SEARCH_REPLY.decode(text).hits.hits))
    except msgspec.DecodeError:
        return []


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
