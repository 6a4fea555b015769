"""When each stage's partitions are fetched. Records wait in Kafka, not in a queue, and so come in larger slices."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from faust.types import TP

LEARNING: Final = ("queries", "ranker")
"""The stages that no search is waiting for."""
LEARNING_TURN_S: Final = 0.25
# Faust can drop an event, and then nobody says that its turn is over.
_LONGEST_TURN_S: Final = 5


class Turns:
    def __init__(self) -> None:
        self.stage_of: dict[str, str] = {}
        """By topic."""
        self._busy: set[str] = set()
        self._not_before_s: dict[str, float] = {}
        self._clear = asyncio.Event()
        self.reset()

    def reset(self) -> None:
        self._busy.clear()
        self._not_before_s.clear()
        self._clear.set()

    async def wanted(self, partitions: set[TP]) -> set[TP]:
        """Waits for the stages that serving depends on. The others are left out while they are busy."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_TURN_S):
                await self._clear.wait()
        self._busy.clear()
        self._clear.set()
        now_s = time.monotonic()
        resting = {stage for stage, at_s in self._not_before_s.items() if at_s > now_s}
        return {partition for partition in partitions if self.stage_of[partition.topic] not in resting}

    def begin(self, topics: Iterable[str]) -> None:
        for stage in map(self.stage_of.__getitem__, topics):
            if stage in LEARNING:
                self._not_before_s[stage] = time.monotonic() + _LONGEST_TURN_S
            else:
                self._busy.add(stage)
                self._clear.clear()

    def end(self, stage: str, took_s: float) -> None:
        if stage in LEARNING:
            self._not_before_s[stage] = time.monotonic() + LEARNING_TURN_S - took_s
        self._busy.discard(stage)
        if not self._busy:
            self._clear.set()
