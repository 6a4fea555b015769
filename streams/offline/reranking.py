"""Replays a log once, recording all that it takes to judge re-ranking with any set of features."""

import csv
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from models.arrays import Floats
from models.events import Impression
from models.measures.reranking import PageName, Step, page_name
from models.pages import Page
from models.ranking.examples import engine_ranks
from models.ranking.features import Feature
from models.ranking.ranker import Example
from streams.embedded import Pipeline, open_store
from streams.formats.files import Log
from streams.formats.native import is_sorted
from streams.formats.outputs import explained
from streams.formats.validate import SessionEvent
from streams.offline.replay import Report, replay
from streams.serving.rerank import Known, Listed, request_features
from streams.settings import PipelineSettings
from streams.stores.base import Write


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    attention: dict[str, list[float]] = field(default_factory=dict)
    """By app and rank, as learned by the end."""
    report: Report = field(default_factory=Report)


def record(log: Log, settings: PipelineSettings, trained: list[Write], progress: Callable[[int], None]) -> Recording:
    """It starts from nothing but the `trained` encoders."""
    recording = Recording()

    def on_search(search: SessionEvent, listed: Listed, known: Known) -> None:
        assert isinstance(search.event, Impression)
        if listed.ranks and not is_sorted(listed.request.sort):
            name = search.app, search.session, search.event.id, search.event.time_ms
            recording.steps.append(
                Step(search.app, request_features(listed, known, listed.history(known), settings.ranking), name)
            )

    def on_learned(example: Example, matrix: Floats) -> None:
        recording.steps.append(Step(example.app, matrix, example))

    with open_store(None) as store:
        for write in trained:
            store.put(write)
        pipeline = Pipeline(store, settings)
        pipeline.on_page, pipeline.ranker.stage.on_learned = recording.pages.append, on_learned
        recording.report = replay(log, pipeline, on_search=on_search, progress=progress)
        recording.attention = {
            app: pipeline.queries.stage.attention(app) for app in {page.app for page in recording.pages}
        }
    return recording


def export(recording: Recording, table: dict[str, Feature], folder: Path) -> None:
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "feature-names.txt").write_text("".join(f"{name}\n" for name in table), encoding="utf-8")
        _export_features(recording, folder / "features.svmlight")
        _export_judgments(recording, folder / "judgments.csv")


def _export_features(recording: Recording, path: Path) -> None:
    """Grades are 2 for a satisfied click and 1 for another. The comment is the weight that corrects for position."""
    matrices: dict[PageName, Floats] = {s.what: s.matrix for s in recording.steps if not isinstance(s.what, Example)}
    with path.open("w") as file:
        for number, page in enumerate((p for p in recording.pages if p.clicks and page_name(p) in matrices), 1):
            ranks, attention = engine_ranks(page.impression), recording.attention[page.app]
            for row, position in zip(
                matrices[page_name(page)], sorted(range(len(ranks)), key=ranks.__getitem__), strict=False
            ):
                grade = max((1 + click.satisfied for click in page.clicks if click.position == position), default=0)
                values = " ".join(f"{column}:{value:.5g}" for column, value in enumerate(row, 1))
                file.write(f"{grade} qid:{number} {values} # {1 / attention[min(position, len(attention) - 1)]:.3f}\n")


def _export_judgments(recording: Recording, path: Path) -> None:
    """A judgment is satisfied clicks over those expected at the ranks shown: 1 is average."""
    counts: defaultdict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0, 0, 0.0])
    totals: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0.0])
    for page in (page for page in recording.pages if not page.impression.sorted_or_filtered):
        good, attention = {click.position for click in page.clicks if click.satisfied}, recording.attention[page.app]
        for position, name in enumerate(page.impression.results):
            looks, count = attention[min(position, len(attention) - 1)], counts[page.app, page.impression.query, name]
            count[:] = count[0] + 1, count[1] + (position in good), count[2] + looks
            totals[page.app][:] = totals[page.app][0] + (position in good), totals[page.app][1] + looks
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["app", "query", "result", "shown", "satisfied_clicks", "expected_clicks", "judgment"])
        for names, (shown, satisfied, looks) in sorted(counts.items()):
            expected = looks * totals[names[0]][0] / totals[names[0]][1]
            writer.writerow(
                [*map(_as_text, names), shown, satisfied, f"{expected:.3f}", f"{(satisfied + 1) / (expected + 1):.3f}"]
            )


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
