"""Reads log files as one log, in time order."""

import codecs
import gzip
import json
import re
import shutil
import sys
import tempfile
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, Final, Self, cast

import msgspec
import numpy as np

from models.events import NO_TIME
from models.keys import printable
from models.records import Reject, Source
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import framing, native, own_logs, recognise, sheets
from streams.formats.times import time_ms
from streams.settings import FormatSettings

_HINT: Final = ". A sheet needs a header with `query` and `url`; name your own columns or fields with --map"
# Further files are copied into one temporary file, to stay under the limit on open files.
_FILES_HELD_OPEN: Final = 100
_BUFFER_BYTES: Final = 1 << 16
# A few bad lines are usual in a real log. It takes both this many and this share to fail a run.
_MANY_REJECTS: Final = 20
_LARGE_SHARE: Final = 0.2


class _TimeFields(msgspec.Struct, gc=False):
    time: native.Time | None = None
    timestamp: Any = None
    type: Any = None
    event: Any = None
    source: "_TimeFields | None" = msgspec.field(name="_source", default=None)


_TIME_TYPES: Final = int, float, str
_TIME_FIELDS: Final = msgspec.json.Decoder(_TimeFields)
_BULK_ACTION: Final = re.compile(rb'\s*\{\s*"(?:index|create)"\s*:\s*\{[^{}]*\}\s*\}\s*')
_STARTS_AS_JSON: Final = re.compile(rb"\s*(?:\{|\[\s*[\]{]|$)")


class Log:
    """Indexes every record's time and place, then reads the records in time order.

    Only the index is in memory. Plain files are read where they are, and others from a temporary copy.
    Items, and records without a readable time, come first.
    """

    def __init__(
        self,
        paths: Sequence[str],
        latest_ms: int,
        formats: FormatSettings | None = None,
        progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`latest_ms` is the last time that is not yet the future. `progress` is told how many records are indexed."""
        self._formats = formats or FormatSettings()
        self._latest_ms = latest_ms
        self._progress = progress
        self._cleanup = ExitStack()
        self._files: list[tuple[str, IO[bytes]]] = []
        self._times = array("q")
        self._places = array("q")
        copies = tempfile.TemporaryFile(buffering=_BUFFER_BYTES)  # noqa: SIM115
        self._copies = self._cleanup.enter_context(copies)
        try:
            for path in paths:
                self._index(path)
        except BaseException:
            self._cleanup.close()
            raise
        times = np.asarray(self._times)
        times = times[(times != NO_TIME) & (times <= latest_ms)]
        self.last_ms = int(times.max(initial=NO_TIME))
        # The clock may advance to a time only if two neighbouring records have reached it. Neighbours are taken in the
        # order written, because sorting would put records from wrong clocks side by side.
        self.clock_limit_ms = int(np.minimum(times[1:], times[:-1]).max(initial=NO_TIME))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __len__(self) -> int:
        return len(self._times)

    def batches(self, size: int) -> Iterator[list[tuple[Source, bytes]]]:
        order = np.argsort(np.asarray(self._times), kind="stable")
        places = np.asarray(self._places).reshape(-1, 4)
        for first in range(0, len(order), size):
            batch = []
            for file, line, start, length in places[order[first : first + size]].tolist():
                name, stream = self._files[file]
                stream.seek(start)
                batch.append((Source(name, line), stream.read(length)))
            yield batch

    def _index(self, path: str) -> None:
        name = _name_of(path)
        first = len(self)
        with _read_errors(path), ExitStack() as scratch:
            stream, is_copy = _open_plain(path, scratch)
            if rewritten := self._rewritten(name, stream):
                self._index_copy(name, rewritten)
            elif is_copy or len(self._files) >= _FILES_HELD_OPEN or framing.spans_lines(_start_of(stream)):
                self._index_copy(name, records_of(stream))
            else:
                self._index_in_place(name, stream)
                self._cleanup.push(scratch.pop_all())
        self._require_an_event(name, first)

    def _rewritten(self, name: str, stream: IO[bytes]) -> Iterator[tuple[int, bytes]] | None:
        """A sheet or a team's own JSON, as our events. None, with the stream unmoved, if it needs no rewriting."""
        start = stream.tell()
        formats = self._formats
        if not _STARTS_AS_JSON.match(_start_of(stream)):
            if rows := sheets.rows(name, stream, lambda names: own_logs.is_header(names, formats)):
                return own_logs.events_of_rows(name, rows, formats)
        else:
            first = next((raw for _, raw in records_of(stream) if not _BULK_ACTION.fullmatch(raw)), b"")
            stream.seek(start)
            if own_logs.is_own_json(first, formats):
                return own_logs.events_of_json(name, records_of(stream), formats)
        stream.seek(start)
        return None

    def _index_in_place(self, name: str, stream: IO[bytes]) -> None:
        self._files.append((name, stream))
        end = stream.tell()
        for number, line in enumerate(stream, 1):
            end += len(line)
            record = line.removeprefix(codecs.BOM_UTF8)
            if record and not record.isspace():
                self._add(number, end - len(record), record)

    def _index_copy(self, name: str, records: Iterator[tuple[int, bytes]]) -> None:
        self._files.append((name, self._copies))
        start = self._copies.seek(0, 2)
        for number, record in records:
            self._add(number, start, record)
            start += self._copies.write(record)

    def _add(self, line: int, start: int, record: bytes) -> None:
        try:
            timed = native.decode(_TIME_FIELDS, record)
            timed = timed.source or timed
            written = timed.timestamp if timed.time is None else timed.time
            if written is None and _BULK_ACTION.fullmatch(record):
                return
            is_item = timed.type == "item" or timed.event in ("item", "metadata")
            self._times.append(time_ms(written) if isinstance(written, _TIME_TYPES) and not is_item else NO_TIME)
        except BadRecordError:
            self._times.append(NO_TIME)
        self._places.extend((len(self._files) - 1, line, start, len(record)))
        if not len(self._times) % 4096:
            self._progress(len(self._times))

    def _require_an_event(self, name: str, first: int) -> None:
        """Fails unless the latest file, whose records start at index `first`, has at least one readable event."""
        stream = self._files[-1][1]
        problem = ""
        for index in range(first, len(self)):
            _, line, start, length = self._places[4 * index : 4 * index + 4]
            stream.seek(start)
            try:
                recognise.read(stream.read(length), None, self._formats, self._latest_ms, 0)
            except BadRecordError as error:
                if error.kind == "future":
                    return
                problem = problem or f"line {line}: {error}"
            else:
                return
        raise GoalstreamError(f"{name} has no readable event ({problem or 'it is empty'}){_HINT * bool(problem)}")


def read_records(path: str) -> Iterator[tuple[int, bytes]]:
    """A JSON file's records in the order written, each with its line."""
    with open_text(path) as stream:
        yield from records_of(stream)


@contextmanager
def open_text(path: str) -> Iterator[IO[bytes]]:
    """A file as uncompressed UTF-8, with no byte-order mark."""
    with _read_errors(path), ExitStack() as scratch:
        yield _open_plain(path, scratch)[0]


def _open_plain(path: str, scratch: ExitStack) -> tuple[IO[bytes], bool]:
    """A seekable stream, and whether it is a temporary copy."""

    def copied(source: Any) -> IO[bytes]:
        copy = scratch.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(source, copy)
        copy.seek(0)
        return copy

    stream = opened = sys.stdin.buffer if path == "-" else _open(path, scratch)
    if path == "-" or not Path(path).is_file():
        stream = copied(stream)
    if _start_of(stream).startswith(b"\x1f\x8b"):
        stream = copied(gzip.GzipFile(fileobj=stream))
    encoding = json.detect_encoding(_start_of(stream))
    if encoding == "utf-8-sig":
        stream.seek(len(codecs.BOM_UTF8))
    elif encoding != "utf-8":
        stream = copied(codecs.EncodedFile(cast(BinaryIO, stream), "utf-8", encoding))
    return stream, stream is not opened


def _open(path: str, scratch: ExitStack) -> IO[bytes]:
    return scratch.enter_context(Path(path).open("rb", _BUFFER_BYTES))


def records_of(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    return framing.records(stream.read()) if framing.spans_lines(_start_of(stream)) else framing.lines(stream)


def _name_of(path: str) -> str:
    return "stdin" if path == "-" else path.encode(errors="replace").decode()


@contextmanager
def _read_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise GoalstreamError(f"cannot read {_name_of(path)}: {getattr(error, 'strerror', None) or error}") from None


def _start_of(stream: IO[bytes]) -> bytes:
    position = stream.tell()
    start = stream.read(256)
    stream.seek(position)
    return start


class FileUse:
    """Counts how much of each file was rejected, because a run that used little of one must not pass for a success."""

    def __init__(self) -> None:
        self._records = Counter[str | None]()
        self._rejected = Counter[tuple[str | None, str]]()
        self._examples: dict[tuple[str | None, str], Reject] = {}

    def note_read(self, batch: list[tuple[Source, bytes]]) -> None:
        self._records.update([source.file for source, _ in batch])

    def note_rejected(self, reject: Reject) -> None:
        cause = reject.source.file, reject.kind
        self._rejected[cause] += 1
        self._examples.setdefault(cause, reject)

    def check(self) -> None:
        for file, records in self._records.items():
            causes = Counter({cause: count for cause, count in self._rejected.items() if cause[0] == file})
            if causes.total() >= max(_MANY_REJECTS, records * _LARGE_SHARE):
                ((cause, _),) = causes.most_common(1)
                example = self._examples[cause]
                raise GoalstreamError(
                    f"{causes.total():,} of the {records:,} records in {file} were rejected, most like line "
                    f"{example.source.line}: {printable(example.reason)}. The rest were used. Mend the file and "
                    "give it again: what was used will count once"
                )
