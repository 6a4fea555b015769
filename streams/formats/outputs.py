"""Output records as JSON lines, one file an output."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Final

import msgspec

from models.records import Record
from streams.errors import GoalstreamError

_JSON: Final = msgspec.json.Encoder()
# A larger buffer would be mapped afresh for every write.
_LINES_A_WRITE: Final = 100


class OutputFiles:
    def __init__(self, files: dict[str, IO[bytes]]) -> None:
        self._files = files

    def write(self, records: Iterable[Record]) -> None:
        if self._files:
            by_output: defaultdict[str, list[Record]] = defaultdict(list)
            for record in records:
                by_output[record.output].append(record)
            for output, some in by_output.items():
                self.write_to(output, some)

    def write_to(self, output: str, values: Sequence[object]) -> None:
        file = self._files[output]
        with explained(file.name):
            for first in range(0, len(values), _LINES_A_WRITE):
                file.write(_JSON.encode_lines(values[first : first + _LINES_A_WRITE]))
            file.flush()


@contextmanager
def output_files(folder: Path | None, outputs: Sequence[str], *, append: bool = False) -> Iterator[OutputFiles]:
    """Without `append`, earlier files are replaced only when the run has succeeded. With no folder, nothing is kept."""
    paths = {output: folder / f"{output}.jsonl" for output in outputs} if folder else {}
    drafts = paths if append else {output: path.with_suffix(".part") for output, path in paths.items()}
    with ExitStack() as cleanup:
        files: dict[str, IO[bytes]] = {}
        with explained(folder):
            for output, draft in drafts.items():
                draft.parent.mkdir(parents=True, exist_ok=True)
                if not append:
                    cleanup.callback(draft.unlink, missing_ok=True)
                files[output] = cleanup.enter_context(draft.open("ab" if append else "wb"))
                if append and _is_cut_short(draft):
                    files[output].write(b"\n")
        yield OutputFiles(files)
        with explained(folder):
            for output, draft in drafts.items():
                files[output].close()
                draft.replace(paths[output])


@contextmanager
def explained(where: object) -> Iterator[None]:
    """Turns a failure to write into a message for the user."""
    try:
        yield
    except OSError as error:
        raise GoalstreamError(f"cannot write to {where}: {error.strerror}") from None


def _is_cut_short(path: Path) -> bool:
    """Whether a crash or a full disk has left half a line, which would spoil the next one."""
    with path.open("rb") as file:
        return bool(size := file.seek(0, 2)) and file.seek(size - 1) >= 0 and file.read() != b"\n"
