"""An export as a file: gzipped JSON lines, between a head and a tail."""

import gzip
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

import msgspec

from streams.errors import GoalstreamError
from streams.formats.outputs import explained
from streams.stores.base import FORMAT_VERSION, check_format


class _Head(msgspec.Struct, tag="goalstream-export"):
    format: int


class App(msgspec.Struct, tag="app"):
    """The entries that follow are this app's. Those before the first app are shared."""

    name: str
    learned_ms: int
    """Pages shown up to this time have been learned."""
    skip_ms: int
    """Events up to this time need not be read at all."""


class Entry(msgspec.Struct, tag="entry"):
    key: str
    value: bytes


class _Tail(msgspec.Struct, tag="end"):
    pass


_LINE: Final = msgspec.json.Decoder(App | Entry | _Tail)


def write_backup(path: Path, lines: Iterable[App | Entry]) -> None:
    """An earlier file of that name is replaced only by a whole one. Only its owner may read it."""
    with explained(path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with gzip.open(draft, "wb", compresslevel=3) as file:
            for part in ([_Head(FORMAT_VERSION)], lines, [_Tail()]):
                file.writelines(msgspec.json.encode(line) + b"\n" for line in part)
        draft.replace(path)


def read_backup(path: Path) -> Iterator[App | Entry]:
    try:
        with gzip.open(path) as file:
            check_format(msgspec.json.decode(file.readline(1000), type=_Head).format, str(path))
            for line in map(_LINE.decode, file):
                if isinstance(line, _Tail):
                    file.read()  # Checks the checksum.
                    return
                yield line
        raise EOFError("it has no end")
    except (OSError, EOFError, zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise GoalstreamError(f"{path} is not a whole goalstream export: {error}") from None
