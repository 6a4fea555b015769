"""Terminal output: results on standard output, progress on standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import click
import regex
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from models.keys import printable
from streams.formats.files import Log
from streams.offline.replay import Report
from streams.serving.funnel import Loss
from streams.settings import PipelineSettings
from streams.wall import wall_ms

_ALWAYS_SHOWN: Final = (
    "records",
    "impressions",
    "clicks",
    "duplicates",
    "rejected",
    "orphan_clicks",
    "feedback_sessions",
)
_DETAILS: Final = {"skipped": "skipped_by_action", "rejected": "rejected_by_kind", "orphan_clicks": "orphans_by_cause"}
_LOG_LINE_EVERY_S: Final = 10
_WARNINGS_SHOWN: Final = 8
_FILE_COLUMNS: Final = 120

# Users' text is printed as it is, never read as Rich's markup.
out: Final = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _FILE_COLUMNS)
err: Final = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and elsewhere a line now and then. Yields a function that takes the number done."""
    if err.is_terminal:
        columns = TextColumn(doing), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=err, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    last_s = time.monotonic()

    def report(done: int) -> None:
        nonlocal last_s
        if time.monotonic() - last_s >= _LOG_LINE_EVERY_S:
            last_s = time.monotonic()
            err.print(f"{doing}: {done:,}" + (f" of {total:,}" if total else ""))

    yield report


def open_log(files: Sequence[str], settings: PipelineSettings) -> Log:
    with progress("Reading") as report:
        return Log(files, wall_ms() + settings.clock.future_after_ms, settings.formats, report)


def print_json(raw: bytes) -> None:
    """Prints a line of JSON. It means the same with its control codes escaped, and no terminal obeys those."""
    text = raw.decode(errors="backslashreplace").rstrip("\n")
    text = regex.sub(r"[^\P{C}\n\t\r]|[\p{Zl}\p{Zp}]", lambda found: json.dumps(found[0])[1:-1], text)
    click.echo(text.encode())


def print_counts(summary: Mapping[str, Any]) -> None:
    for name, count in summary.items():
        if isinstance(count, int) and (count or name in _ALWAYS_SHOWN):
            parts = ", ".join(f"{n:,} {printable(part)}" for part, n in summary.get(_DETAILS.get(name, ""), {}).items())
            out.print(f"{count:>11,}  {name.replace('_', ' ')}" + (f" ({parts})" if parts else ""), soft_wrap=True)


def print_rejects(report: Report, folder: Path | None = None) -> None:
    for reject in report.first_rejects:
        err.print(printable(f"Rejected {reject.source.file} line {reject.source.line}: {reject.reason}"))
    if more := report.counts["rejected"] - len(report.first_rejects):
        where = f", all in {folder / 'rejects.jsonl'}" if folder else "; `replay --out` keeps them all"
        err.print(f"...and {more:,} more{where}")


def print_warnings(problems: Sequence[Loss]) -> None:
    """What `check` would say, in short. Rejects have lines of their own."""
    others = [problem for problem in problems if not problem.cause.startswith("reason.")]
    for problem in others[:_WARNINGS_SHOWN]:
        advice = printable(problem.advice) if problem.example is None else ""
        err.print(f"Warning: {problem.count:,} {described(problem)}. {advice}".rstrip(), style="yellow")
    if others:
        more = f"{len(others) - _WARNINGS_SHOWN} more, and " * (len(others) > _WARNINGS_SHOWN)
        err.print(f"`goalstream check` shows {more}what to change.")


def described(loss: Loss) -> str:
    example = loss.example
    line = f" line {example.line}" if example and example.line else ""
    return printable(loss.what + (f" (such as {example.file}{line})" if example else ""))


def table(rows: Sequence[Mapping[str, object]]) -> Table:
    """Rows with the same keys, which become the headings."""
    shown = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for number, name in enumerate(rows[0]):
        shown.add_column(name.replace("_", " "), justify="right" if number else "left", overflow="fold")
    for row in rows:
        shown.add_row(*(Text(_cell(value)) for value in row.values()))
    return shown


def _cell(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, float) else "-" if value is None else printable(str(value))
