"""Ranks each of a log's impressions as /v1/rerank would have, just before it was shown."""

from collections.abc import Callable, Iterator

from models.events import NEVER, Impression
from models.records import Source
from streams.embedded import Pipeline
from streams.encoders.library import Encoders
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import native, recognise
from streams.formats.validate import SessionEvent
from streams.serving.requests import RerankRequest
from streams.serving.rerank import Known, Listed
from streams.stages.encodings import read_prepared
from streams.stages.texts import TextReader
from streams.wall import wall_ms

Batch = list[tuple[Source, bytes]]
OnSearch = Callable[[SessionEvent, Listed, Known], None]


def before_each_search(batch: Batch, pipeline: Pipeline, on_search: OnSearch) -> Iterator[Batch]:
    """Yields the batch in parts, and calls back for each impression when all before it has been fed, and no more."""
    start = 0
    for index, (_, raw) in enumerate(batch):
        try:
            now_ms = wall_ms()
            found = recognise.read(
                raw, None, pipeline.settings.formats, now_ms + pipeline.settings.clock.future_after_ms, now_ms
            )
        except BadRecordError:
            continue
        if found and found.piece:
            raise GoalstreamError(
                "a UBI query names no session, so its list cannot be ranked as a request would have been"
            )
        if (
            found
            and isinstance(written := found.written, native.ImpressionIn)
            and isinstance(valid := found.event, SessionEvent)
        ):
            yield batch[start:index]
            start, listed = index, Listed(_request(written))
            on_search(valid, listed, _known(pipeline, valid, listed))
    yield batch[start:]


def _request(shown: native.ImpressionIn) -> RerankRequest:
    """A list that was re-ranked when it was shown goes back to the engine's order."""
    numbered = enumerate(native.decode_results(shown.results), (shown.offset or 0) + 1)
    results = [result for _, result in sorted(numbered, key=lambda pair: pair[1].engine_rank or pair[0])]
    return RerankRequest(shown.query, results, shown.session, shown.app, shown.time, shown.offset, shown.sort)


def _known(pipeline: Pipeline, search: SessionEvent, listed: Listed) -> Known:
    """From the stages' memory, which is ahead of the store."""
    assert isinstance(search.event, Impression)
    app, ranking, ranker = search.app, pipeline.settings.ranking, pipeline.ranker.stage.ranker(search.app)
    known = Known(
        pipeline.queries.stage.view(app, search.event.query),
        "on",
        pipeline.sessions.stage.session(app, search.session),
        pipeline.sessions.stage.clock_ms,
        ranker.view(),
        ranker.popularity,
        TextReader(pipeline.store).items(app, list(listed.results)),
        Encoders(ranking.encoder).current(app, pipeline.store),
    )
    known.prepared = read_prepared(pipeline.store, known.wanted_encodings(listed), NEVER)
    return known
