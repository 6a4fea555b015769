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
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, Final, Self, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from models.events import NEVER, NO_TIME
from models.keys import fingerprint, printable
from models.records import Reject, Source
from models.tally import Occurrence, Tally
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import binary, framing, native, own_logs, recognise, sheets
from streams.formats.times import time_ms
from streams.settings import FormatSettings

_HINT: Final = ". Name your own columns or fields with --map"
_UNREAD_KINDS: Final = {
    b"PK\x03\x04": "a workbook or a zip archive: save the sheet as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook: save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it",
    b"\xfd7zXZ": "compressed with xz: unpack it",
    b"BZh9": "compressed with bzip2: unpack it",
    b"Obj\x01": "an Avro file, and Avro is read only from Kafka: convert it to JSON lines or Parquet",
}
# Twice this took no less CPU on the benchmarks' workload, and more memory.
_BATCH_BYTES: Final = 16_000_000
_MOST_RECORDS: Final = 30_000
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
    source: msgspec.Raw = msgspec.field(name="_source", default=msgspec.Raw())
    schema: msgspec.Raw = msgspec.Raw()


class _ItemName(msgspec.Struct, gc=False):
    app: Any = None
    item: Any = None
    id: Any = None
    url: Any = None


_ITEM_NAME: Final = msgspec.json.Decoder(_ItemName)
_TIME_TYPES: Final = int, float, str
_TIME_FIELDS: Final = msgspec.json.Decoder(_TimeFields)
# Most of an impression is its results, so one that gives its time before them is indexed without decoding it.
_USUAL_START: Final = re.compile(rb'\{"type": ?"impression",(?: ?"\w++": ?"[^"\\]*+",)*? ?"time": ?(\d{13}),')
_BULK_ACTION: Final = re.compile(rb'\s*\{\s*"(?:index|create)"\s*:\s*\{[^{}]*\}\s*\}\s*')
_STARTS_AS_JSON: Final = re.compile(rb"\s*(?:\{|\[\s*[\]{\"\d]|$)")
_HAS_JSON_LINE: Final = re.compile(rb'^[ \t]*+\{"', re.M)


class Log:
    """Indexes every record's time and place, then reads the records in time order.

    Only the index is in memory. Plain files are read where they are, and others from a temporary copy.
    Each item's first record comes before all events, so that a catalogue applies whenever it was exported. Its updates
    come at their own times. Records without a readable time come first too.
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
        self._first_items: dict[int, tuple[int, int]] = {}
        """By a hash of each item's name: the index and the time of its earliest record."""
        self._item_updates = array("q")
        self._previous_ms = NO_TIME
        self.notices = Tally(Counter())
        """What the files' readers have passed over."""
        # Copies are seldom read in the order written, so a large buffer would be filled afresh for each record.
        copies = tempfile.TemporaryFile()  # noqa: SIM115
        self._copies = self._cleanup.enter_context(copies)
        self._copied_bytes = 0
        self._numbers: dict[str, int] = {}
        """By name: where in `_files` the copies of a file's records are listed."""
        self._own = own_logs.OwnLogs(self._formats, self._notice, self._add_copy)
        try:
            with closing(self._own):
                required = [_name_of(path) for given in paths for path in self._index_all(given)]
                self._own.finish()
            self._require_events(required)
        except BaseException:
            self._cleanup.close()
            raise
        self._first_items.clear()
        times = np.delete(np.asarray(self._times), np.asarray(self._item_updates))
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

    def batches(self, size: int, span_ms: int = 0) -> Iterator[list[tuple[Source, bytes]]]:
        """In time order. Where `span_ms` of the log holds more than `size` records, batches are larger."""
        order = np.argsort(np.asarray(self._times), kind="stable")
        times_ms = np.asarray(self._times)[order]
        read_bytes = np.asarray(self._places)[3::4][order].cumsum()
        end = 0
        while (first := end) < len(order):
            wanted = max(first + size, int(times_ms.searchsorted(times_ms[first] + span_ms)))
            end = min(wanted, first + _MOST_RECORDS, int(read_bytes.searchsorted(read_bytes[first] + _BATCH_BYTES)))
            yield list(self._records(order[first:end]))

    def records_at(self, time_ms: int) -> Iterator[tuple[Source, bytes]]:
        return self._records(np.flatnonzero(np.asarray(self._times) == time_ms))

    def strays(self, beyond_ms: int) -> tuple[int, Source | None]:
        """How many events are this far past the rest of the log, and one of them."""
        times = np.asarray(self._times)
        is_stray = (times > self.clock_limit_ms + beyond_ms) & (times <= self._latest_ms) & (self.clock_limit_ms >= 0)
        found = np.setdiff1d(np.flatnonzero(is_stray), np.asarray(self._item_updates))
        return len(found), next((source for source, _ in self._records(found[:1])), None)

    def _records(self, indexes: NDArray[np.intp]) -> Iterator[tuple[Source, bytes]]:
        for file, line, start, length in np.asarray(self._places).reshape(-1, 4)[indexes].tolist():
            name, stream = self._files[file]
            stream.seek(start)
            yield Source(name, line), stream.read(length)

    def _index_all(self, path: str) -> list[str]:
        """Takes a file, or a folder such as Spark writes. Returns the names that must have an event."""
        if path == "-" or not Path(path).is_dir():
            is_parquet = self._index(path)
            return [] if is_parquet else [path]
        for part in sorted(Path(path).rglob("*")):
            if part.is_file() and not any(name.startswith(("_", ".")) for name in part.relative_to(path).parts):
                self._index(str(part))
        return []

    def _index(self, path: str) -> bool:
        """Returns whether the file is Parquet."""
        name = _name_of(path)
        self._previous_ms = NO_TIME
        with _read_errors(path), ExitStack() as scratch:
            stream, is_copy = _open_plain(path, scratch)
            start = _start_of(stream)
            if start.startswith(binary.PARQUET_START):
                self._own.add_json(name, binary.parquet_records(name, stream))
            elif sheet := self._sheet(name, stream):
                self._own.add_sheet(name, sheet)
            elif self._is_own(name, stream):
                self._own.add_json(name, records_of(name, stream))
            elif is_copy or len(self._files) >= _FILES_HELD_OPEN or framing.spans_lines(start):
                for line, record in records_of(name, stream):
                    self._add_copy((name, line, record))
            else:
                self._files.append((name, stream))
                for line, place, record in framing.lines(stream):
                    self._add(len(self._files) - 1, line, place, record)
                self._cleanup.push(scratch.pop_all())
        return start.startswith(binary.PARQUET_START)

    def _sheet(self, name: str, stream: IO[bytes]) -> sheets.Sheet | None:
        """None, with the stream unmoved, if the file is JSON."""
        position = stream.tell()
        start = _start_of(stream)
        for mark, kind in _UNREAD_KINDS.items():
            if start.startswith(mark):
                raise GoalstreamError(f"{name} is {kind}")
        if _STARTS_AS_JSON.match(start):
            return None
        if sheet := sheets.read(name, stream, self._own.is_header):
            return sheet
        if not _HAS_JSON_LINE.search(start) and len(columns := sheets.columns_in(start)) > 1:
            raise GoalstreamError(
                f"{name} has the columns {printable(', '.join(columns))[:500]}. A log needs session, time, query, "
                "clicked, and id or url; a catalogue needs id or url. Name yours as in --map id=COLUMN"
            )
        stream.seek(position)
        return None

    def _is_own(self, name: str, stream: IO[bytes]) -> bool:
        position = stream.tell()
        records = (recognise.as_object(raw) for _, raw in records_of(name, stream) if not _BULK_ACTION.fullmatch(raw))
        first = next(filter(None, records), None)
        stream.seek(position)
        return bool(first and self._own.is_own(first))

    def _notice(self, kind: str, name: str, line: int, detail: str) -> None:
        self.notices.note("", f"notice.{kind}", Occurrence(Source(name, line or None), detail=detail))

    def _add_copy(self, written: tuple[str, int, bytes]) -> None:
        name, line, record = written
        if name not in self._numbers:
            self._numbers[name] = len(self._files)
            self._files.append((name, self._copies))
        self._add(self._numbers[name], line, self._copied_bytes, record)
        self._copied_bytes += self._copies.write(record)

    def _add(self, file: int, line: int, start: int, record: bytes) -> None:
        usual = _USUAL_START.match(record)
        if (at_ms := int(usual[1]) if usual else self._time_of(record)) is None:
            return
        if usual:
            self._previous_ms = at_ms
        self._times.append(at_ms)
        self._places.extend((file, line, start, len(record)))
        if not len(self._times) % 4096:
            self._progress(len(self._times))

    def _time_of(self, record: bytes) -> int | None:
        """None for a bulk action line, which is no record."""
        at_ms = NO_TIME
        try:
            timed = native.decode(_TIME_FIELDS, record)
            if timed.source or timed.schema:
                record = msgspec.json.encode(recognise.unwrapped(recognise.as_object(record) or {}))
                timed = native.decode(_TIME_FIELDS, record)
            is_item = timed.type == "item" or timed.event in ("item", "metadata")
            written = timed.timestamp if timed.time is None else timed.time
            if isinstance(written, _TIME_TYPES):
                at_ms = time_ms(written, "time", self._formats.date_order)
            elif _BULK_ACTION.fullmatch(record):
                return None
            if is_item:
                at_ms = self._item_time(record, at_ms)
            elif at_ms != NO_TIME:
                self._previous_ms = at_ms
        except BadRecordError:
            at_ms = NO_TIME
        return at_ms

    def _item_time(self, record: bytes, at_ms: int) -> int:
        """An update that took effect from the start would show the ranker a later price than its users saw."""
        # An item with no time goes by the event before it in its file.
        at_ms = self._previous_ms if at_ms == NO_TIME else at_ms
        named = native.decode(_ITEM_NAME, record)
        name = fingerprint(str(named.app), str(named.item or named.id or named.url))
        index = len(self._times)
        first, first_ms = self._first_items.setdefault(name, (index, at_ms))
        if first == index:
            return NO_TIME
        if at_ms >= first_ms or at_ms == NO_TIME:
            self._item_updates.append(index)
            return at_ms
        self._first_items[name] = index, at_ms
        self._item_updates.append(first)
        self._times[first] = first_ms
        return NO_TIME

    def _require_events(self, names: list[str]) -> None:
        """Fails unless each file that has records, and each of these, has a readable event."""
        files = np.asarray(self._places)[::4]
        for number, (name, _) in enumerate(self._files):
            problem = ""
            for source, raw in (one for n in np.flatnonzero(files == number)[:, None] for one in self._records(n)):
                try:
                    recognise.read(raw, None, self._formats, NEVER, 0)
                    break
                except BadRecordError as error:
                    problem = problem or f"line {source.line}: {error}"
            else:
                if problem:
                    raise GoalstreamError(f"{name} has no readable event ({problem}){_HINT}")
        filled = {self._files[number][0] for number in np.unique(files).tolist()}
        if empty := [name for name in names if name not in filled] or ["the log"] * (not self):
            raise GoalstreamError(f"{empty[0]} has no readable event (it is empty)")
        # One --map may serve a team's logs and its catalogue, which can be given by itself.
        if (np.asarray(self._times) != NO_TIME).any():
            self._own.check_names()


def read_records(path: str) -> Iterator[tuple[int, bytes]]:
    """A JSON file's records in the order written, each with its line."""
    with open_text(path) as stream:
        yield from records_of(_name_of(path), stream)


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
    start = _start_of(stream)
    encoding = "utf-8" if start.startswith((binary.PARQUET_START, *_UNREAD_KINDS)) else json.detect_encoding(start)
    if encoding == "utf-8-sig":
        stream.seek(len(codecs.BOM_UTF8))
    elif encoding != "utf-8":
        stream = copied(codecs.EncodedFile(cast(BinaryIO, stream), "utf-8", encoding))
    return stream, stream is not opened


def _open(path: str, scratch: ExitStack) -> IO[bytes]:
    return scratch.enter_context(Path(path).open("rb", _BUFFER_BYTES))


def records_of(name: str, stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    if framing.spans_lines(_start_of(stream)):
        return framing.documents(name, stream)
    return ((line, record) for line, _, record in framing.lines(stream))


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
    start = stream.read(_BUFFER_BYTES)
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
