"""Where posted events and commands go when the pipeline is in this process."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

import msgspec

from models.ranking.settings import MODES
from models.records import DriftAlert, Record, Reject, Source
from streams.background import WorkThread
from streams.control.operator import set_switch
from streams.embedded import Pipeline
from streams.errors import GoalstreamError
from streams.formats.outputs import OutputFiles
from streams.state.commands import Command
from streams.state.schema import ALERTS_CODEC, UNSENT_ALERTS, pack, server_mode_address
from streams.state.store import Write
from streams.wall import wall_ms
from streams.webhook import GIVE_UP_MS, Webhook

_TICK_S: Final = 1.0
_MAX_UNSENT: Final = 1000

log: Final = logging.getLogger(__name__)


class EmbeddedIntake:
    """Outputs are written before the commit, so a crash can repeat one but not lose it.

    The pipeline, its store and the files belong to `thread`. Only the private methods touch them, and they run there.
    """

    def __init__(self, thread: WorkThread, pipeline: Pipeline, files: OutputFiles, webhook: Webhook | None) -> None:
        self._thread = thread
        self._pipeline = pipeline
        self._files = files
        self._webhook = webhook
        self._started_ms = wall_ms()
        # No other server has this folder, whatever one that was killed last reported.
        pipeline.store.put(*(Write(server_mode_address(mode).key, b"") for mode in MODES))
        self.failure: str | None = None
        """Why the last transaction failed, if it did."""

    async def accept(self, records: Sequence[tuple[Source, bytes]]) -> list[Reject]:
        return await self._thread.run(self._accept, records)

    async def submit(self, command: Command) -> tuple[str, int]:
        return "", await self._thread.run(self._submit, msgspec.json.encode(command))

    async def purge(self) -> bool:
        return await self._thread.run(self._pipeline.store.purge)

    async def put(self, write: Write) -> None:
        await self._thread.run(self._pipeline.store.put, write)

    async def switch(self, app: str, mode: str) -> None:
        await self._thread.run(set_switch, self._pipeline.store, app, mode)

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            # The error has been logged and is in `failure`, and the next tick tries again.
            with suppress(GoalstreamError):
                await self._thread.run(self._tick)

    async def forward_alerts(self) -> None:
        """They wait in the store, so a restart loses none."""
        while self._webhook:
            try:
                for alert in await self._thread.run(self._unsent):
                    await self._webhook.send(alert)
                    await self._thread.run(self._mark_sent, alert.id)
            except GoalstreamError as error:
                log.error("%s", error)
            await asyncio.sleep(_TICK_S)

    def _accept(self, records: Sequence[tuple[Source, bytes]]) -> list[Reject]:
        outputs = self._run(lambda: self._pipeline.feed(records, wall_ms()))
        return [record for record in outputs if isinstance(record, Reject)]

    def _submit(self, command: bytes) -> int:
        number = self._pipeline.store.add_command(command)
        self._run(self._pipeline.take_pending)
        return number

    def _tick(self) -> None:
        """Lets the clock run on in silence, but only after a first event: stored state can be looked at at leisure."""
        if self._pipeline.route.stage.heard_ms >= self._started_ms:
            self._run(lambda: self._pipeline.tick(wall_ms()))
        elif self.failure or self._pipeline.has_commands() or self._pipeline.needs_purge:
            self._run(self._pipeline.take_pending)

    def _mark_sent(self, alert_id: str) -> None:
        self._keep_unsent([alert for alert in self._unsent() if alert.id != alert_id])

    def _run(self, step: Callable[[], list[Record]]) -> list[Record]:
        try:
            with self._pipeline.transaction():
                outputs = step()
                self._files.write(outputs)
                if self._webhook and (alerts := [record for record in outputs if isinstance(record, DriftAlert)]):
                    self._keep_unsent([*self._unsent(), *alerts][-_MAX_UNSENT:])
        except GoalstreamError as error:
            if self.failure != str(error):
                log.error("%s", error)
            self.failure = str(error)
            raise
        self.failure = None
        return outputs

    def _unsent(self) -> list[DriftAlert]:
        return ALERTS_CODEC.read(*self._pipeline.store.fetch([UNSENT_ALERTS])) or []

    def _keep_unsent(self, alerts: list[DriftAlert]) -> None:
        value = pack(alerts) if alerts else b""
        self._pipeline.store.put(Write(UNSENT_ALERTS.key, value, GIVE_UP_MS))
