"""Ranks each of a log's impressions as /v1/rerank would have, just before it was shown."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from models.events import Impression
from models.records import Source
from streams.embedded import Pipeline
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import native, recognise
from streams.formats.validate import SessionEvent
from streams.serving.requests import RerankRequest
from streams.serving.rerank import RerankInputs, RerankList
from streams.wall import wall_ms

_Records = list[tuple[Source, bytes]]
OnSearch = Callable[[SessionEvent, RerankList, RerankInputs], None]


def before_each_search(batch: _Records, pipeline: Pipeline, on_search: OnSearch) -> Iterator[_Records]:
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
        if found and found.ubi:
            raise GoalstreamError(
                "a UBI query names no session, so its list cannot be ranked as a request would have been"
            )
        if (
            found
            and isinstance(written := found.written, native.ImpressionIn)
            and isinstance(valid := found.event, SessionEvent)
        ):
            yield batch[start:index]
            start, listed = index, RerankList(_request(written))
            on_search(valid, listed, _inputs(pipeline, valid, listed))
    yield batch[start:]


def _request(shown: native.ImpressionIn) -> RerankRequest:
    """A list that was re-ranked when it was shown goes back to the engine's order."""
    numbered = enumerate(native.decode_results(shown.results), (shown.offset or 0) + 1)
    results = [result for _, result in sorted(numbered, key=lambda pair: pair[1].engine_rank or pair[0])]
    return RerankRequest(
        native.text_of(shown.query), results, shown.session, shown.app, shown.time, shown.offset, shown.sort
    )


def _inputs(pipeline: Pipeline, search: SessionEvent, listed: RerankList) -> RerankInputs:
    assert isinstance(search.event, Impression)
    ranker = pipeline.ranker.stage.ranker(search.app)
    sessions = pipeline.sessions.stage
    view = pipeline.queries.stage.view(search.app, search.event.query)
    session = sessions.session(search.app, search.session)
    in_memory = RerankInputs(view, "on", session, sessions.clock_ms, ranker.view(), ranker.popularity)
    # The embedded store never waits, so the coroutine finishes in one step, without an event loop.
    with suppress(StopIteration):
        pipeline.service.rerank_inputs(listed, in_memory).send(None)
    return in_memory
