"""Runs the pipeline for `evaluate` and `train`: collects a log's clicks, records re-ranking, and measures drift."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from statistics import median
from typing import Final

import msgspec
import numpy as np

from models.events import NEVER, Text
from models.impressions import ClosedImpression
from models.keys import printable
from models.measures.goals import ImpressionWithText
from models.measures.reranking import Lesson, Search, impression_key
from models.ranking.features import Columns, Feature
from models.ranking.rates import by_position
from models.ranking.settings import RankingSettings
from models.records import DriftAlert, Record, Source
from models.simulation.corpus import LabelledQuery
from models.simulation.traffic import SCENARIOS, START_MS, Audience, Schedule, scenario_events
from streams.embedded import Pipeline, open_store
from streams.formats.files import Log
from streams.formats.outputs import explained
from streams.formats.sheets import escape_formula
from streams.offline.replay import Report, replay
from streams.settings import PipelineSettings
from streams.stages.texts import TextReader
from streams.state.store import Write
from streams.wall import wall_ms

_BATCH: Final = 1000
# An alert within this many searches of the change counts towards `within_300`.
_PROMPT_SEARCHES: Final = 300


def clicked_impressions(
    log: Log, settings: PipelineSettings, progress: Callable[[int], None]
) -> tuple[list[ImpressionWithText], Report]:
    """Replays a log without learning, and returns the clicked impressions that could be learned from."""
    impressions: list[ImpressionWithText] = []
    known: dict[Text, Text] = {}

    def keep(closed: ClosedImpression) -> None:
        if closed.clicks and closed.is_trainable():
            found = reader.with_fields(closed.app, closed.impression, range(len(closed.impression.results)))
            texts = {position: Text(text.title, text.snippet) for position, text in found.items()}
            impressions.append(
                ImpressionWithText(closed, {position: known.setdefault(t, t) for position, t in texts.items()})
            )

    with open_store(None) as store:
        reader = TextReader(store)
        pipeline = Pipeline(store, replace(settings, ranking=RankingSettings()), learns=False)
        pipeline.on_closed = keep
        return impressions, replay(log, pipeline, progress=progress)


@dataclass
class Recording:
    """All that it takes to judge re-ranking on a log, with any set of features."""

    steps: list[Search | Lesson] = field(default_factory=list)
    impressions: list[ClosedImpression] = field(default_factory=list)
    propensity: dict[str, list[float]] = field(default_factory=dict)
    """Each app's chance that a rank is examined, as learned by the end of the log."""
    report: Report = field(default_factory=Report)


def record_reranking(
    log: Log, settings: PipelineSettings, trained: list[Write], progress: Callable[[int], None]
) -> Recording:
    """Replays a log from an empty store, which holds only the `trained` encoders."""
    recording = Recording()

    def on_ranked(search: Search, _: list[int]) -> None:
        if search.columns:
            search.closed.history = ()
            recording.steps.append(search)

    with open_store(None) as store:
        for write in trained:
            store.put(write)
        pipeline = Pipeline(store, settings)
        pipeline.on_closed = recording.impressions.append
        pipeline.ranker.stage.on_learned = lambda *lesson: recording.steps.append(Lesson(*lesson))
        recording.report = replay(log, pipeline, on_ranked=on_ranked, progress=progress)
        recording.propensity = {
            app: pipeline.queries.stage.propensity(app) for app in {closed.app for closed in recording.impressions}
        }
    return recording


def export_recording(recording: Recording, table: dict[str, Feature], folder: Path) -> None:
    columns = {impression_key(step.closed): step.columns for step in recording.steps if isinstance(step, Search)}
    clicked = [closed for closed in recording.impressions if closed.clicks and impression_key(closed) in columns]
    of_fields = {name for closed in clicked for name in columns[impression_key(closed)]} - table.keys()
    names = [*table, *sorted(of_fields)]
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "feature-names.txt").write_text("".join(f"{printable(name)}\n" for name in names), encoding="utf-8")
        sizes = "".join(f"{len(closed.impression.results)}\n" for closed in clicked)
        (folder / "features.svmlight.query").write_text(sizes)
        with (folder / "features.svmlight").open("w") as file:
            for closed in clicked:
                file.writelines(_feature_lines(closed, columns[impression_key(closed)], names))
        _export_rows(recording, clicked, folder / "rows.csv")
        _export_judgments(recording, folder / "judgments.csv")


def _grades(closed: ClosedImpression) -> list[int]:
    grades = [0] * len(closed.impression.results)
    for click in closed.clicks:
        grades[click.position] = max(grades[click.position], 1 + click.satisfied + click.converted)
    return grades


def _feature_lines(closed: ClosedImpression, columns: Columns, names: list[str]) -> Iterator[str]:
    """LightGBM reads neither `qid:` nor comments. Both it and XGBoost number the columns from 0."""
    grades = _grades(closed)
    rows = np.array([columns.get(name, np.zeros(len(grades))) for name in names]).T.tolist()
    for grade, row in zip(grades, rows, strict=True):
        yield f"{grade} " + " ".join(f"{column}:{value:.5g}" for column, value in enumerate(row)) + "\n"


def _export_rows(recording: Recording, clicked: list[ClosedImpression], path: Path) -> None:
    """A row for each line of the features. Its weight corrects for the position at which it was shown."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["qid", "app", "session", "impression", "query", "result", "grade", "weight"])
        for number, closed in enumerate(clicked):
            shown = closed.impression
            propensity = by_position(recording.propensity[closed.app], len(shown.results))
            for name, grade, chance in zip(shown.as_sent or shown.results, _grades(closed), propensity, strict=True):
                names = map(escape_formula, (closed.app, closed.session, shown.id, shown.query, name))
                writer.writerow([number, *names, grade, f"{1 / chance:.3f}"])


@dataclass
class _Counts:
    shown: int = 0
    satisfied: int = 0
    examinations: float = 0.0


def _export_judgments(recording: Recording, path: Path) -> None:
    """A judgment is a result's satisfied clicks over those expected at the ranks shown, so 1 is average."""
    counts: defaultdict[tuple[str, str, str], _Counts] = defaultdict(_Counts)
    totals: defaultdict[str, _Counts] = defaultdict(_Counts)
    for closed in recording.impressions:
        if closed.impression.is_sorted() or not closed.impression.query:
            continue
        good = {click.position for click in closed.clicks if click.satisfied}
        propensity = recording.propensity[closed.app]
        for position, name in enumerate(closed.impression.results):
            for count in (counts[closed.app, closed.impression.query, name], totals[closed.app]):
                count.shown += 1
                count.satisfied += position in good
                count.examinations += propensity[min(position, len(propensity) - 1)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["app", "query", "result", "shown", "satisfied_clicks", "expected_clicks", "judgment"])
        for names, count in sorted(counts.items()):
            total = totals[names[0]]
            expected = count.examinations * total.satisfied / total.examinations
            judgment = (count.satisfied + 1) / (expected + 1)
            writer.writerow(
                [*map(escape_formula, names), count.shown, count.satisfied, f"{expected:.3f}", f"{judgment:.3f}"]
            )


def measure_drift(
    queries: Sequence[LabelledQuery], schedule: Schedule, audience: Audience, settings: PipelineSettings, seed: int
) -> dict[str, float | None]:
    """Scores drift alerts on simulated traffic. A delay is in searches of the query, from the change to the alert."""
    found = {
        name: _drift_alerts(queries, name, schedule, audience, settings, Random(f"{name}{seed}")) for name in SCENARIOS
    }
    after = [(query, at - schedule.change_at) for query, at in found["shifted"] if at >= schedule.change_at]
    delays = dict(sorted(after, reverse=True))
    return {
        "queries": len(queries),
        "detected": len(delays) / len(queries),
        "median_delay": round(median(delays.values())) if delays else None,
        "within_300": sum(delay <= _PROMPT_SEARCHES for delay in delays.values()) / len(queries),
        "repeats": len(after) - len(delays),
        "false_steady": len(found["steady"]) + len(found["shifted"]) - len(after),
        "false_reshuffled": len(found["reshuffled"]),
    }


def _drift_alerts(
    queries: Sequence[LabelledQuery],
    scenario: str,
    schedule: Schedule,
    users: Audience,
    settings: PipelineSettings,
    random: Random,
) -> list[tuple[str, int]]:
    events = (event for labelled in queries for event in scenario_events(labelled, scenario, schedule, users, random))
    records = [(Source(), msgspec.json.encode(event)) for event in sorted(events, key=lambda event: event["time"])]
    with open_store(None) as store:
        pipeline = Pipeline(store, settings)
        alerts = list[DriftAlert]()

        def keep(made: list[Record]) -> None:
            alerts.extend(record for record in made if isinstance(record, DriftAlert) and not record.trouble)

        with pipeline.transaction():
            for first in range(0, len(records), _BATCH):
                keep(pipeline.feed(records[first : first + _BATCH], wall_ms()))
            pipeline.close(NEVER, keep)
    return [(alert.query, (alert.time - START_MS) // schedule.gap_ms) for alert in alerts]
