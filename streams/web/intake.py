"""Where posted events go: into the embedded pipeline, or on to Kafka."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Final, Protocol

from models.records import Reject, Source
from streams.embedded import Pipeline
from streams.errors import GoalstreamError
from streams.formats.outputs import OutputFiles
from streams.wall import wall_ms

_TICK_S: Final = 1.0
log: Final = logging.getLogger(__name__)


class Intake(Protocol):
    async def accept(self, records: Sequence[tuple[Source, bytes]]) -> list[Reject]:
        """Returns the rejects, once the rest are durable."""


class EmbeddedIntake:
    """Outputs are written before the commit, so a crash can repeat one but not lose it."""

    def __init__(self, pipeline: Pipeline, files: OutputFiles) -> None:
        self._pipeline = pipeline
        self._files = files
        self._started_ms = wall_ms()

    async def accept(self, records: Sequence[tuple[Source, bytes]]) -> list[Reject]:
        with self._pipeline.transaction():
            outputs = self._pipeline.feed(records, wall_ms())
            self._files.write(outputs)
        return [record for record in outputs if isinstance(record, Reject)]

    async def keep_time(self) -> None:
        """Lets the clock run on in silence, but only after a first event: stored state can be looked at at leisure."""
        while True:
            await asyncio.sleep(_TICK_S)
            if self._pipeline.route.stage.heard_ms >= self._started_ms:
                try:
                    with self._pipeline.transaction():
                        self._files.write(self._pipeline.tick(wall_ms()))
                except GoalstreamError as error:
                    log.error("%s", error)
