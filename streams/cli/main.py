"""The entry point, and logging that holds no secrets and no users' text."""

import gc
import importlib
import io
import logging
import os
import re
import signal
import sys
import traceback
from types import TracebackType
from typing import Final

import click

from streams.errors import GoalstreamError

_SECTIONS: Final = {
    "Try it": {"demo": "demo", "check": "logs", "replay": "logs"},
    "See what it has learned": {"failing": "goals", "goals": "goals", "group": "goals", "evaluate": "evaluate"},
    "Run it": {"serve": "servers", "ranker": "control", "status": "status"},
    "Run it on Kafka": {"topics": "topics", "worker": "servers", "send": "topics", "tail": "topics"},
    "Correct it": dict.fromkeys(("goal", "merge", "reset", "freeze", "thaw", "forget"), "control"),
    "More": {"export": "control", "import": "control", "train": "train", "schema": "servers"},
}
"""The commands by job, each with its module."""
_COMMANDS: Final = {name: module for commands in _SECTIONS.values() for name, module in commands.items()}


class _Commands(click.Group):
    """Imports a command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        found = vars(importlib.import_module(f"streams.cli.{_COMMANDS[cmd_name]}")).values()
        return next(one for one in found if isinstance(one, click.Command) and one.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(f"{one.name:8}", one.get_short_help_str(200)) for one in commands])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="goalstream")
def goalstream() -> None:
    """Learn the goals behind search queries from clicks, and re-rank within a session.

    Start with `goalstream demo`. Every setting is an option, a GOALSTREAM_* variable and a line of --config.
    """


def main() -> None:
    # Our matrices are tiny: BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Young collections are kept short. Open sessions are many and free of cycles, so others would find nothing.
    gc.set_threshold(2000, 100_000)
    # A container's first process ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    set_up_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A terminal may lack characters that users' text has.
    try:
        goalstream(prog_name="goalstream")
    except GoalstreamError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
    finally:
        gc.freeze()  # Or Python would spend seconds on freeing sessions one by one as it exits.


class _Discreet(logging.Formatter):
    """Libraries put records, requests and URLs in their messages' arguments, and any exception's text may quote one."""

    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith("streams")
        message = record.getMessage() if ours else f"{record.name}: {_without_values(record)}"
        _, error, frames = record.exc_info or (None, None, None)
        trace = f"\n{_trace(type(error), frames)}" if error else ""
        return f"{self.formatTime(record)} {record.levelname} {message}{trace}"


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Discreet())
    logging.basicConfig(handlers=[handler], level=logging.ERROR)
    logging.getLogger("streams").setLevel(logging.INFO)
    # These log every retry. What finally fails is raised, and printed once.
    for library in ("kafka", "aiokafka"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.excepthook = lambda kind, _, frames: print(_trace(kind, frames), file=sys.stderr)


def _without_values(record: logging.LogRecord) -> str:
    """Some messages come with their values already in them, in quotes."""
    return re.split("[\n'\"]", record.msg)[0] if isinstance(record.msg, str) else type(record.msg).__name__


def _trace(kind: type[BaseException], frames: TracebackType | None) -> str:
    return f"Traceback (most recent call last):\n{''.join(traceback.format_tb(frames))}{kind.__name__}"
