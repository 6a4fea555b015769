"""Runs a log through the embedded pipeline, and can rank each of its lists in shadow on the way."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from models.impressions import ClosedImpression
from models.measures.reranking import Search
from models.options import MINUTE
from models.ranking.app_features import app_features, user_features
from models.ranking.features import goal_numbers, sold_out
from models.ranking.ordering import bounces
from models.records import OUTPUTS, Record, Reject
from streams.embedded import Pipeline
from streams.formats.files import FileUse, Log
from streams.formats.outputs import output_files
from streams.state.schema import buyer_key
from streams.state.status import summary
from streams.wall import wall_ms

# With fewer examples than this before it, a list's order says nothing of what can be learned.
_FEW_EXAMPLES: Final = 10


class Shadow:
    """It takes impressions from the sessions stage, so it works for every format."""

    def __init__(self, pipeline: Pipeline, on_ranked: Callable[[Search, list[int]], None]) -> None:
        """`on_ranked` gets each list with our order of it. A UBI list comes again whenever it is revised."""
        self._pipeline = pipeline
        self._on_ranked = on_ranked
        self._counts = Counter[str]()
        pipeline.watch_searches(self._rank)

    def why_nothing_learned(self, counts: Counter[str]) -> str | None:
        """The cause, if no list was ranked with the help of earlier clicks. `counts` are the replay's."""
        if self._counts["informed"]:
            return None
        if not self._counts["lists"]:
            return "the log has no result lists, or only ones that the user sorted"
        if not counts["feedback_sessions"]:
            return "no click joined a result list: `goalstream check` says why"
        rankers = self._pipeline.ranker.stage
        if sum(rankers.ranker(app).view.examples for app in self._pipeline.sessions.stage.status.apps) < _FEW_EXAMPLES:
            return f"fewer than {_FEW_EXAMPLES} unsorted lists have both a satisfied click and a result without one"
        return (
            "its lists were all shown before its sessions had closed, and only closed ones are learned from. Give a "
            "log that spans well over --session-timeout, with its events' real times"
        )

    def _rank(self, closed: ClosedImpression) -> None:
        shown = closed.impression
        if not shown.results or shown.is_sorted():
            self._on_ranked(Search(closed, {}, {}), list(range(len(shown.results))))
            return
        ranker = self._pipeline.ranker.stage.ranker(closed.app)
        situation, (columns, keys, lookups) = self._pipeline.queries.stage.examples.describe(closed)
        liked = self._pipeline.ranker.stage.liked(
            closed.app, closed.user and buyer_key("user", closed.user), shown.time_ms
        )
        columns = (
            columns | app_features(keys, lookups, ranker.rates) | user_features(keys, goal_numbers(situation), liked)
        )
        settings = self._pipeline.settings.ranking
        search = Search(closed, columns, bounces(situation), sold_out(situation.listing, settings.stock_field))
        self._counts["lists"] += 1
        self._counts["informed"] += ranker.view.examples >= _FEW_EXAMPLES
        self._on_ranked(search, search.order(ranker.view.serving_weights(), settings.max_move))


SHADOW: Final = "shadow-rankings"
_BATCH: Final = 500
# A session gets one signal for all of its events in a batch, so a busy log is read this much at a time.
_BATCH_MS: Final = 4 * MINUTE
# The catalogue, and the clock of UBI records, move a batch at a time. Ranking needs them closer to each list.
_RANKED_BATCH: Final = 50
_REJECTS_SHOWN: Final = 5


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    first_rejects: list[Reject] = field(default_factory=list)
    use: FileUse = field(default_factory=FileUse)
    why_nothing_learned: str | None = None
    """Only a replay that ranks its lists sets this."""

    def summary(self) -> dict[str, object]:
        return summary(self.counts)


def replay(
    log: Log,
    pipeline: Pipeline,
    out: Path | None = None,
    *,
    keep_open: bool = False,
    shadow: bool = False,
    on_ranked: Callable[[Search, list[int]], None] | None = None,
    on_records: Callable[[list[Record]], None] = lambda _: None,
    progress: Callable[[int], None] = lambda _: None,
) -> Report:
    """One transaction: a replay that fails or is interrupted leaves the state and earlier outputs as they were."""
    report = Report()
    before = pipeline.counts
    done = 0
    ranked: list[dict[str, object]] = []

    def keep(records: list[Record]) -> None:
        files.write(records)
        if ranked:
            files.write_to(SHADOW, ranked)
            ranked.clear()
        on_records(records)
        for reject in [record for record in records if type(record) is Reject]:
            report.use.note_rejected(reject)
            if len(report.first_rejects) < _REJECTS_SHOWN:
                report.first_rejects.append(reject)

    # A UBI list is revised as its records come, so its line waits until it closes.
    revisable: dict[tuple[str, str, int], dict[str, object]] = {}

    def write_ranking(search: Search, order: list[int]) -> None:
        shown = search.closed.impression
        names = shown.as_sent or shown.results
        line: dict[str, object] = {"impression": shown.id, "results": [names[position] for position in order]}
        if pipeline.join.stage.counts:
            revisable[search.closed.app, shown.id, shown.time_ms] = line
        else:
            ranked.append(line)

    on_closed = pipeline.on_closed

    def write_final(closed: ClosedImpression) -> None:
        if on_closed:
            on_closed(closed)
        if line := revisable.pop((closed.app, closed.impression.id, closed.impression.time_ms), None):
            ranked.append(line)

    if shadow:
        on_ranked = write_ranking
        pipeline.on_closed = write_final
    with output_files(out, (*OUTPUTS, SHADOW) if shadow else OUTPUTS) as files, pipeline.transaction():
        pipeline.route.stage.clock_limit_ms = log.clock_limit_ms
        ranking = Shadow(pipeline, on_ranked) if on_ranked else None
        for batch in log.batches(_RANKED_BATCH) if ranking else log.batches(_BATCH, _BATCH_MS):
            report.use.note_read(batch)
            keep(pipeline.feed(batch, wall_ms()))
            progress(done := done + len(batch))
        if not keep_open:
            pipeline.close(log.last_ms, keep)
        ranked += revisable.values()
        keep([])
        if ranking:
            report.why_nothing_learned = ranking.why_nothing_learned(pipeline.counts - before)
    report.counts = pipeline.counts - before
    return report
