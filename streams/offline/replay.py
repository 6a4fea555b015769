"""Runs a log through the embedded pipeline."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from models.events import Impression
from models.records import OUTPUTS, Record, Reject
from streams.embedded import Pipeline
from streams.formats.files import FileUse, Log
from streams.formats.outputs import output_files
from streams.formats.validate import SessionEvent
from streams.offline.shadow import OnSearch, before_each_search
from streams.serving.rerank import RerankInputs, RerankList, rerank
from streams.state.status import summary
from streams.wall import wall_ms

SHADOW: Final = "shadow-rankings"
_BATCH: Final = 500
_REJECTS_SHOWN: Final = 5


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    first_rejects: list[Reject] = field(default_factory=list)
    use: FileUse = field(default_factory=FileUse)

    def summary(self) -> dict[str, object]:
        return summary(self.counts)


def replay(
    log: Log,
    pipeline: Pipeline,
    out: Path | None = None,
    *,
    keep_open: bool = False,
    shadow: bool = False,
    on_search: OnSearch | None = None,
    on_records: Callable[[list[Record]], None] = lambda _: None,
    progress: Callable[[int], None] = lambda _: None,
) -> Report:
    """One transaction: a replay that fails or is interrupted leaves the state and earlier outputs as they were."""
    report = Report()
    before = pipeline.counts
    done = 0

    def keep(records: list[Record]) -> None:
        files.write(records)
        on_records(records)
        for reject in [record for record in records if type(record) is Reject]:
            report.use.note_rejected(reject)
            if len(report.first_rejects) < _REJECTS_SHOWN:
                report.first_rejects.append(reject)

    def rank_in_shadow(search: SessionEvent, listed: RerankList, inputs: RerankInputs) -> None:
        assert isinstance(search.event, Impression)
        reply = rerank(listed, inputs, pipeline.settings.ranking)
        files.write_to(
            SHADOW, [{"impression": search.event.id, "results": [str(result.id) for result in reply.results]}]
        )

    on_search = rank_in_shadow if shadow else on_search
    with output_files(out, (*OUTPUTS, SHADOW) if shadow else OUTPUTS) as files, pipeline.transaction():
        pipeline.route.stage.clock_limit_ms = log.clock_limit_ms
        for batch in log.batches(_BATCH):
            report.use.note_read(batch)
            for part in before_each_search(batch, pipeline, on_search) if on_search else [batch]:
                keep(pipeline.feed(part, wall_ms()))
            progress(done := done + len(batch))
        if not keep_open:
            pipeline.close(log.last_ms, keep)
    report.counts = pipeline.counts - before
    return report
