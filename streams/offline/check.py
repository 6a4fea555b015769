"""Says what is in a log, and what stands in the way of learning from it."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Final

from models.events import Event
from models.impressions import ClosedImpression
from models.options import DAY
from models.ranking.settings import RankingSettings
from models.records import Record, Reject, Source
from models.tally import Occurrence
from streams.embedded import Pipeline, open_store
from streams.errors import BadRecordError
from streams.formats import recognise
from streams.formats.files import Log
from streams.formats.validate import SessionEvent
from streams.offline.replay import replay
from streams.settings import PipelineSettings
from streams.stages.texts import TextReader
from streams.state.status import summary
from streams.wall import wall_ms

_RANKS: Final = 20
# Looking text up is slow, so it is checked on this many impressions only.
_TEXT_SAMPLE: Final = 5000
_MAX_REASONS: Final = 20
_ORPHAN_ADVICE: Final = {
    "impression_unknown": "Log every list, and give its clicks the same list id, session and app.",
    "impression_closed": "They came long after their list. Raise --session-timeout or --impression-timeout.",
    "result_not_shown": "Use the same ids in clicks as in lists. In UBI, set the plugin's object_id_field.",
}
_REJECT_ADVICE: Final = {
    "invalid": "Mend the field, or give its name with --map.",
    "too_large": "Send less in one record or session.",
    "late": "Check the clock of whatever wrote it.",
    "future": "Check the clock and time zone of whatever wrote it. A time with no zone is read as UTC.",
}


@dataclass
class Problem:
    what: str
    count: int
    advice: str
    example: Source | None = None


@dataclass
class Findings:
    counts: dict[str, object] = field(default_factory=dict)
    click_rate_by_rank: list[float] = field(default_factory=list)
    queries: int = 0
    queries_with_enough_traffic: int = 0
    results_with_text: float = 0.0
    problems: list[Problem] = field(default_factory=list)


class _Observer:
    def __init__(self, texts: TextReader) -> None:
        self._texts = texts
        self.shown = Counter[int]()
        self.clicked = Counter[int]()
        self.sessions = Counter[object]()
        self.text = Counter[bool]()
        self.impressions = 0
        self.textless = ""
        self.rejects: dict[str, Problem] = {}

    def on_impression(self, closed: ClosedImpression) -> None:
        shown = closed.impression
        self.shown.update(range(shown.offset, min(shown.offset + len(shown.results), _RANKS)))
        self.clicked.update(shown.offset + position for position in closed.clicked_positions())
        if closed.is_trainable():
            self.sessions[closed.app, shown.query] += bool(closed.clicks)
        self.impressions += 1
        if self.impressions <= _TEXT_SAMPLE:
            self._texts.refresh()
            known = len(self._texts.texts(closed.app, shown, range(len(shown.results))))
            self.text.update({True: known, False: len(shown.results) - known})
            self.textless = self.textless or (shown.id if known < len(shown.results) else "")

    def on_records(self, records: list[Record]) -> None:
        for reject in (record for record in records if isinstance(record, Reject)):
            kind = re.sub(r"'.*'|\d+", "", reject.reason) if len(self.rejects) < _MAX_REASONS else reject.kind
            first = Problem(f"records rejected: {reject.reason}", 0, _REJECT_ADVICE[reject.kind], reject.source)
            self.rejects.setdefault(kind, first).count += 1


def check(log: Log, settings: PipelineSettings, progress: Callable[[int], None]) -> Findings:
    with open_store(None) as store:
        pipeline = Pipeline(store, replace(settings, ranking=RankingSettings()), learns=False)
        observer = _Observer(TextReader(store))
        pipeline.on_closed = observer.on_impression
        counts = replay(log, pipeline, on_records=observer.on_records, progress=progress).counts
    lines = _example_lines(
        log,
        settings,
        {n[14:]: o.event for n, o in pipeline.sessions.stage.tally.first.items() if n.startswith("orphan_clicks.")},
        observer.textless,
    )
    findings = Findings(
        summary(counts),
        [observer.clicked[rank] / max(observer.shown[rank], 1) for rank in range(max(observer.shown, default=-1) + 1)],
        len(observer.sessions),
        sum(count >= settings.goals.min_query_sessions for count in observer.sessions.values()),
        observer.text[True] / max(observer.text.total(), 1),
        list(observer.rejects.values()),
    )

    def add(count: int, what: str, advice: str, example: Source | None = None) -> None:
        if count:
            findings.problems.append(Problem(what, count, advice, example))

    add(
        not counts["clicks"],
        "log with no clicks",
        "Nothing can be learned. If one of the skipped actions is a click, name it with --click-actions.",
    )
    if skipped := [name for name, _ in counts.most_common() if name.startswith("skipped.")]:
        advice = "If any is a click or a conversion, add it to --click-actions or --conversion-actions."
        add(counts["skipped"], "events skipped", advice, lines.get(skipped[0]))
    for name, count in sorted(counts.items()):
        kind, _, detail = name.partition(".")
        if kind == "orphan_clicks" and detail:
            add(count, f"orphan clicks: {detail.replace('_', ' ')}", _ORPHAN_ADVICE[detail], lines.get(name))
    add(
        counts["duplicates"],
        "duplicates",
        "They count once. Many may mean a tracker that fires twice.",
        (pipeline.join.stage.tally.first | pipeline.sessions.stage.tally.first).get("duplicates", Occurrence()).source,
    )
    add(
        counts["unusable_ids"],
        "hits with no usable id",
        "Give the plugin an object_id_field that has one value.",
        lines.get("unusable_ids"),
    )
    add(lines.outliers, "events stamped far past the rest of the log", _REJECT_ADVICE["late"], lines.get("outlier"))
    add(
        observer.text[False],
        "results shown without text",
        "Goals will have ids for labels. Add a catalogue file with id and title.",
        lines.get("textless"),
    )
    enough = f"Goals need {settings.goals.min_query_sessions} clicked searches of one query. Give a longer log."
    add(
        bool(counts["clicks"]) and not findings.queries_with_enough_traffic,
        "log with too little traffic for goals",
        enough,
    )
    return findings


class _ExampleLines(dict[str, Source]):
    """The first line that shows each problem, and the number of events stamped far past the rest of the log."""

    outliers = 0


def _example_lines(
    log: Log, settings: PipelineSettings, orphans: dict[str, Event | None], textless: str
) -> _ExampleLines:
    """Reads the log again, since events do not carry their lines through a session."""
    lines = _ExampleLines()
    now_ms = wall_ms()
    for source, raw in (record for batch in log.batches(1000) for record in batch):
        try:
            found = recognise.read(raw, None, settings.formats, now_ms + settings.clock.future_after_ms, now_ms)
        except BadRecordError:
            continue
        if found is None:
            continue
        event = found.event.event if isinstance(found.event, SessionEvent) else None
        is_outlier = event is not None and 0 <= log.clock_limit_ms < event.time_ms - DAY
        lines.outliers += is_outlier
        shows = {
            f"skipped.{found.skipped}": found.skipped,
            "unusable_ids": found.unusable_ids,
            "outlier": is_outlier,
            "textless": textless and textless in (found.search, getattr(event, "id", None)),
            **{f"orphan_clicks.{cause}": click == event for cause, click in orphans.items()},
        }
        lines.update({name: source for name, shown in shows.items() if shown and name not in lines})
    return lines
