"""Logging that holds no secrets and no users' text."""

import logging
import re
import sys
import traceback
from types import TracebackType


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
