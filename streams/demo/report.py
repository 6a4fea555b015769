"""Simulated traffic through the real pipeline, and the answers that it then gives."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import msgspec

from models.options import HOUR, SECOND
from models.records import GoalUpdate, RerankSignal, Source
from models.simulation.corpus import DEMO_QUERIES, Document, LabelledQuery
from models.simulation.traffic import JsonEvent, failing_search, simulate
from streams.embedded import Pipeline, open_store
from streams.errors import GoalstreamError
from streams.formats.native import DEFAULT_APP, ResultIn
from streams.serving.group import GroupReply
from streams.serving.requests import GroupRequest, RerankRequest
from streams.serving.rerank import RerankReply
from streams.settings import PipelineSettings
from streams.wall import wall_ms

SESSIONS: Final = 1500
_SESSION: Final = "demo"
_BOUNCES: Final = 3
_BATCH: Final = 200


@dataclass
class Demo:
    counts: Counter[str]
    goals: list[GoalUpdate]
    labelled: LabelledQuery
    """The query whose list is regrouped and re-ranked."""
    grouped: GroupReply
    signal: RerankSignal
    reranked: RerankReply

    def document(self, url: object) -> Document:
        return next(document for document in self.labelled.documents if document.url == url)


def demo_traffic(end_ms: int) -> list[JsonEvent]:
    """Sessions that are all over by `end_ms`."""
    start_ms = end_ms - HOUR - SESSIONS * 5 * SECOND
    events = simulate(DEMO_QUERIES, SESSIONS, start_ms, gap_ms=5 * SECOND)
    events += [failing_search(number, start_ms + number * 50 * SECOND) for number in range(SESSIONS // 10)]
    return sorted(events, key=lambda event: event["time"])


async def run_demo(data: Path | None, settings: PipelineSettings, progress: Callable[[int], None]) -> Demo:
    """`progress` is told the percentage done."""
    now_ms = wall_ms()
    labelled = DEMO_QUERIES[1]
    with open_store(data) as store:
        pipeline = Pipeline(store, settings)
        check_empty(pipeline.counts, data)
        events = demo_traffic(now_ms)
        with pipeline.transaction():
            for first in range(0, len(events), _BATCH):
                _feed(pipeline, events[first : first + _BATCH])
                progress(100 * first // len(events))
            pipeline.close(events[-1]["time"])
            _feed(pipeline, _disappointed_session(labelled, now_ms))
        service = pipeline.service
        results = [ResultIn(None, d.url, d.title, d.snippet) for d in labelled.documents]
        return Demo(
            pipeline.counts,
            [await service.goals(DEFAULT_APP, each.query) for each in DEMO_QUERIES],
            labelled,
            await service.group(GroupRequest(labelled.query, results)),
            await service.session(DEFAULT_APP, _SESSION),
            await service.rerank(RerankRequest(labelled.query, results, _SESSION, time=now_ms)),
        )


def check_empty(counts: Counter[str], data: Path | None) -> None:
    if counts:
        raise GoalstreamError(f"{data} already holds state; simulated clicks must not be mixed into it")


def _disappointed_session(labelled: LabelledQuery, now_ms: int) -> list[JsonEvent]:
    """A user who keeps trying the top result and coming straight back, then stays on the second."""
    first, second = (document.url for document in labelled.documents[:2])
    start_ms = now_ms - 120 * SECOND
    common = {"session": _SESSION, "impression": "demo-1", "type": "click"}
    results = [document.as_result() for document in labelled.documents]
    return [
        {**common, "type": "impression", "id": "demo-1", "time": start_ms, "query": labelled.query, "results": results},
        *(
            {**common, "time": start_ms + n * 10 * SECOND, "result": first, "dwell_s": 4}
            for n in range(1, _BOUNCES + 1)
        ),
        {**common, "time": start_ms + 45 * SECOND, "result": second, "dwell_s": 70},
    ]


def _feed(pipeline: Pipeline, events: list[JsonEvent]) -> None:
    pipeline.feed([(Source("demo"), msgspec.json.encode(event)) for event in events], wall_ms())
