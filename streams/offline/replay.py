"""Runs a log through the embedded pipeline."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from models.records import OUTPUTS, Record, Reject, Source
from streams.embedded import Pipeline
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.files import Log
from streams.formats.outputs import OutputFiles, output_files
from streams.formats.validate import validate
from streams.serving.requests import RerankRequest
from streams.serving.rerank import rerank
from streams.stages.base import summary
from streams.wall import wall_ms

SHADOW: Final = "shadow-rankings"
_BATCH: Final = 500
_REJECTS_SHOWN: Final = 5

_Batch = list[tuple[Source, bytes]]


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    first_rejects: list[Reject] = field(default_factory=list)

    def summary(self) -> dict[str, object]:
        return summary(self.counts)


def replay(
    log: Log,
    pipeline: Pipeline,
    out: Path | None = None,
    *,
    keep_open: bool = False,
    shadow: bool = False,
    progress: Callable[[int], None] = lambda _: None,
) -> Report:
    """One transaction: a replay that fails or is interrupted leaves the state and earlier outputs as they were."""
    report, before, done = Report(), pipeline.counts, 0

    def keep(records: list[Record]) -> None:
        files.write(records)
        if len(report.first_rejects) < min(_REJECTS_SHOWN, pipeline.counts["rejected"] - before["rejected"]):
            report.first_rejects += [record for record in records if isinstance(record, Reject)]
            del report.first_rejects[_REJECTS_SHOWN:]

    with output_files(out, (*OUTPUTS, SHADOW) if shadow else OUTPUTS) as files, pipeline.transaction():
        pipeline.route.stage.clock_limit_ms = log.clock_limit_ms
        for batch in log.batches(_BATCH):
            for part in _ranked_in_shadow(batch, pipeline, files) if shadow else [batch]:
                keep(pipeline.feed(part, wall_ms()))
            progress(done := done + len(batch))
        if not keep_open:
            keep(pipeline.close(log.last_ms))
    report.counts = pipeline.counts - before
    return report


def _ranked_in_shadow(batch: _Batch, pipeline: Pipeline, files: OutputFiles) -> Iterator[_Batch]:
    """Yields the batch in parts, and ranks each impression when all before it has been fed and nothing after."""
    start, rankings = 0, []
    for index, (_, raw) in enumerate(batch):
        try:
            shown = native.decode_event(raw)
            validate(shown, wall_ms())
        except BadRecordError:
            continue
        if isinstance(shown, native.ImpressionIn):
            yield batch[start:index]
            start, sessions = index, pipeline.sessions.stage
            request = RerankRequest(
                shown.query,
                native.decode_results(shown.results),
                shown.session,
                shown.app,
                shown.time,
                shown.offset,
                shown.sort,
            )
            reply = rerank(request, sessions.session(native.app_of(shown.app), str(shown.session)), sessions.clock_ms)
            rankings.append({"impression": shown.id, "results": [result.id for result in reply.results]})
    yield batch[start:]
    files.write_to(SHADOW, rankings)
