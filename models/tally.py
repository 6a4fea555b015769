"""Counts what becomes of each app's records, and keeps an example of each way in which they fall out."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Final, NamedTuple

from msgspec import Struct

from models.events import NO_TIME, Event
from models.records import Reject, Source

# Some names hold users' text, such as that of a skipped action, so their number needs a bound.
_MAX_NAMES: Final = 200
_OTHERS: Final = "(others)"


class Occurrence(NamedTuple):
    """A record that fell out, as far as the stage that saw it knows."""

    source: Source | None = None
    session: str = ""
    event: Event | None = None
    detail: str = ""


class Example(Struct, omit_defaults=True, gc=False):
    """Where to find such a record. It holds nothing of a user's, so forgetting one need not look here."""

    time: int | None = None
    source: Source | None = None


class AppTally(Struct, array_like=True, gc=False):
    counts: dict[str, int] = {}
    examples: dict[str, Example] = {}
    """The latest of each."""

    def add(self, other: "AppTally") -> None:
        for name, number in other.counts.items():
            self.counts[name] = self.counts.get(name, 0) + number
        for name, example in other.examples.items():
            if (example.time or 0) >= (self.examples.get(name, example).time or 0):
                self.examples[name] = example


class Tally:
    """Of one task."""

    def __init__(self, counts: Counter[str]) -> None:
        self.counts = counts
        """Of all apps together."""
        self.first: dict[str, Occurrence] = {}
        """Since the task was loaded."""
        self.on_note: Callable[[str, str, Occurrence], None] | None = None
        self.unsaved: defaultdict[str, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._latest: defaultdict[str, dict[str, Occurrence]] = defaultdict(dict)

    def count(self, app: str, name: str, number: int = 1) -> None:
        self.counts[name] += number
        self.unsaved[app][name] += number

    def note(self, app: str, name: str, occurrence: Occurrence, number: int = 1) -> None:
        """Counts, and keeps an example."""
        if name not in self.counts and len(self.counts) >= _MAX_NAMES and name.startswith(("skipped.", "reason.")):
            name = f"{name.partition('.')[0]}.{_OTHERS}"
        self.count(app, name, number)
        self.first.setdefault(name, occurrence)
        self._latest[app][name] = occurrence
        if self.on_note:
            self.on_note(app, name, occurrence)

    def note_reject(self, reject: Reject) -> None:
        self.count(reject.app, "rejected")
        self.counts[f"rejected.{reject.kind}"] += 1
        self.note(reject.app, f"reason.{reject.cause()}", Occurrence(reject.source, detail=reject.reason))

    def take(self, app: str, clock_ms: int) -> AppTally:
        """What has been counted of an app since the last call."""
        taken = AppTally(dict(self.unsaved.pop(app)))
        for name, (source, _, event, _) in self._latest.pop(app, {}).items():
            time_ms = event.time_ms if event else clock_ms
            taken.examples[name] = Example(None if time_ms == NO_TIME else time_ms, source and source.place())
        return taken
