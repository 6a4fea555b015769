"""The entry point."""

import gc
import importlib
import io
import os
import sys
from typing import Final

import click

from streams.cli.logs import set_up_logging
from streams.errors import GoalstreamError

_COMMANDS: Final = {
    **{name: name for name in ("demo", "check", "replay", "serve", "goals", "group", "ranker", "evaluate", "train")},
    **{name: name for name in ("worker", "topics", "send", "tail", "status")},
    **dict.fromkeys(("forget", "freeze", "thaw", "reset", "goal"), "orders"),
    **dict.fromkeys(("export", "import"), "backup"),
    "schema": "schema",
}
"""Each with its module."""


class _Commands(click.Group):
    """Imports a command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        found = vars(importlib.import_module(f"streams.cli.{_COMMANDS[cmd_name]}")).values()
        return next(one for one in found if isinstance(one, click.Command) and one.name == cmd_name)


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
