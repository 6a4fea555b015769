"""Collects a log's clicked pages, for measuring."""

import csv
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from statistics import median
from typing import Final

import msgspec

from models.arrays import Floats
from models.events import NEVER, Impression, Text
from models.goals.learner import teaches
from models.measures.goals import ImpressionWithText
from models.measures.reranking import ImpressionKey, RecordedStep, impression_key
from models.pages import Page
from models.ranking.examples import engine_ranks
from models.ranking.features import Feature
from models.ranking.ranker import Example
from models.ranking.settings import RankingSettings
from models.records import DriftAlert, Record, Source
from models.simulation.corpus import LabelledQuery
from models.simulation.traffic import SCENARIOS, START_MS, Audience, Schedule, scenario_events
from streams.embedded import Pipeline, open_store
from streams.formats.files import Log
from streams.formats.native import is_sorted
from streams.formats.outputs import explained
from streams.formats.sheets import escape_formula
from streams.formats.validate import SessionEvent
from streams.offline.replay import Report, replay
from streams.serving.rerank import Known, Listed, request_features
from streams.settings import PipelineSettings
from streams.stages.texts import TextReader
from streams.stores.base import Write
from streams.wall import wall_ms


def clicked_impressions(
    log: Log, settings: PipelineSettings, progress: Callable[[int], None]
) -> tuple[list[ImpressionWithText], Report]:
    pages: list[ImpressionWithText] = []
    known: dict[Text, Text] = {}

    def keep(page: Page) -> None:
        if page.clicks and teaches(page):
            texts = reader.texts(page.app, page.impression, range(len(page.impression.results)))
            pages.append(ImpressionWithText(page, {position: known.setdefault(t, t) for position, t in texts.items()}))

    with open_store(None) as store:
        reader = TextReader(store)
        pipeline = Pipeline(store, replace(settings, ranking=RankingSettings()), learns=False)
        pipeline.on_page = keep
        return pages, replay(log, pipeline, progress=progress)


@dataclass
class Recording:
    steps: list[RecordedStep] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    propensity: dict[str, list[float]] = field(default_factory=dict)
    """By app and rank, as learned by the end."""
    report: Report = field(default_factory=Report)


def record_reranking(
    log: Log, settings: PipelineSettings, trained: list[Write], progress: Callable[[int], None]
) -> Recording:
    """It starts from nothing but the `trained` encoders."""
    recording = Recording()

    def on_search(search: SessionEvent, listed: Listed, known: Known) -> None:
        assert isinstance(search.event, Impression)
        if listed.ranks and not is_sorted(listed.request.sort):
            name = search.app, search.session, search.event.id, search.event.time_ms
            recording.steps.append(
                RecordedStep(search.app, request_features(listed, known, listed.history(known), settings.ranking), name)
            )

    def on_learned(example: Example, matrix: Floats) -> None:
        recording.steps.append(RecordedStep(example.app, matrix, example))

    with open_store(None) as store:
        for write in trained:
            store.put(write)
        pipeline = Pipeline(store, settings)
        pipeline.on_page, pipeline.ranker.stage.on_learned = recording.pages.append, on_learned
        recording.report = replay(log, pipeline, on_search=on_search, progress=progress)
        recording.propensity = {
            app: pipeline.queries.stage.propensity(app) for app in {page.app for page in recording.pages}
        }
    return recording


def export_recording(recording: Recording, table: dict[str, Feature], folder: Path) -> None:
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "feature-names.txt").write_text("".join(f"{name}\n" for name in table), encoding="utf-8")
        _export_features(recording, folder / "features.svmlight")
        _export_judgments(recording, folder / "judgments.csv")


def _export_features(recording: Recording, path: Path) -> None:
    """Grades are 2 for a satisfied click and 1 for another. The comment is the weight that corrects for position."""
    matrices: dict[ImpressionKey, Floats] = {
        s.what: s.matrix for s in recording.steps if not isinstance(s.what, Example)
    }
    with path.open("w") as file:
        for number, page in enumerate((p for p in recording.pages if p.clicks and impression_key(p) in matrices), 1):
            ranks, propensity = engine_ranks(page.impression), recording.propensity[page.app]
            for row, position in zip(
                matrices[impression_key(page)], sorted(range(len(ranks)), key=ranks.__getitem__), strict=False
            ):
                grade = max((1 + click.satisfied for click in page.clicks if click.position == position), default=0)
                values = " ".join(f"{column}:{value:.5g}" for column, value in enumerate(row, 1))
                file.write(
                    f"{grade} qid:{number} {values} # {1 / propensity[min(position, len(propensity) - 1)]:.3f}\n"
                )


def _export_judgments(recording: Recording, path: Path) -> None:
    """A judgment is satisfied clicks over those expected at the ranks shown: 1 is average."""
    counts: defaultdict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0, 0, 0.0])
    totals: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0.0])
    for page in (page for page in recording.pages if not page.impression.sorted_or_filtered):
        good, propensity = {click.position for click in page.clicks if click.satisfied}, recording.propensity[page.app]
        for position, name in enumerate(page.impression.results):
            examinations, count = (
                propensity[min(position, len(propensity) - 1)],
                counts[page.app, page.impression.query, name],
            )
            count[:] = count[0] + 1, count[1] + (position in good), count[2] + examinations
            totals[page.app][:] = totals[page.app][0] + (position in good), totals[page.app][1] + examinations
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["app", "query", "result", "shown", "satisfied_clicks", "expected_clicks", "judgment"])
        for names, (shown, satisfied, examinations) in sorted(counts.items()):
            expected = examinations * totals[names[0]][0] / totals[names[0]][1]
            writer.writerow(
                [
                    *map(escape_formula, names),
                    shown,
                    satisfied,
                    f"{expected:.3f}",
                    f"{(satisfied + 1) / (expected + 1):.3f}",
                ]
            )


_BATCH: Final = 1000
_PROMPT: Final = 300


def measure_drift(
    topics: Sequence[LabelledQuery], schedule: Schedule, audience: Audience, settings: PipelineSettings, seed: int
) -> dict[str, float | None]:
    """Delays are in searches of the query, from the change to the alert."""
    found = {name: _alerts(topics, name, schedule, audience, settings, Random(f"{name}{seed}")) for name in SCENARIOS}
    after = [(query, at - schedule.change_at) for query, at in found["shifted"] if at >= schedule.change_at]
    delays = dict(sorted(after, reverse=True))
    return {
        "queries": len(topics),
        "detected": len(delays) / len(topics),
        "median_delay": round(median(delays.values())) if delays else None,
        "within_300": sum(delay <= _PROMPT for delay in delays.values()) / len(topics),
        "repeats": len(after) - len(delays),
        "false_steady": len(found["steady"]) + len(found["shifted"]) - len(after),
        "false_reshuffled": len(found["reshuffled"]),
    }


def _alerts(
    topics: Sequence[LabelledQuery],
    scenario: str,
    schedule: Schedule,
    users: Audience,
    settings: PipelineSettings,
    random: Random,
) -> list[tuple[str, int]]:
    events = (event for topic in topics for event in scenario_events(topic, scenario, schedule, users, random))
    records = [(Source(), msgspec.json.encode(event)) for event in sorted(events, key=lambda event: event["time"])]
    with open_store(None) as store:
        pipeline, alerts = Pipeline(store, settings), list[DriftAlert]()

        def keep(made: list[Record]) -> None:
            alerts.extend(record for record in made if isinstance(record, DriftAlert) and not record.trouble)

        with pipeline.transaction():
            for first in range(0, len(records), _BATCH):
                keep(pipeline.feed(records[first : first + _BATCH], wall_ms()))
            pipeline.close(NEVER, keep)
    return [(alert.query, (alert.time - START_MS) // schedule.gap_ms) for alert in alerts]
