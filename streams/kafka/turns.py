"""When each stage's partitions are fetched. Records wait in Kafka, not in a queue, and so come in larger slices."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from faust.types import TP

LEARNING: Final = ("queries", "ranker")
"""The stages that no search is waiting for. The others are urgent."""
LEARNING_TURN_S: Final = 0.25
# Faust can drop an event, and then nobody says that its turn is over.
_LONGEST_TURN_S: Final = 5
_GIVING_WAY_S: Final = 1
_BACKLOG_TURN_S: Final = 0.1


class Turns:
    """Two busy threads only pass the interpreter's lock to and fro, so urgent work and learning keep apart."""

    def __init__(self) -> None:
        self.stage_of: dict[str, str] = {}
        """By topic."""
        self._urgent = 0
        self._learning: set[str] = set()
        self._began_s: dict[str, float] = {}
        self._urgent_began_s = self._patient_until_s = 0.0
        self._ended = asyncio.Event()
        self._clear = threading.Event()
        self.reset()

    def reset(self) -> None:
        self._urgent = 0
        self._learning.clear()
        self._began_s.clear()
        self._clear.set()
        self._ended.set()

    async def wanted(self, partitions: set[TP]) -> set[TP]:
        """Waits for the urgent stages. The others are left out while they are busy, and for a while after."""
        if self._urgent:
            await self._wait(lambda: not self._urgent, _LONGEST_TURN_S)
            self._urgent = 0
            self._clear.set()
            # In a backlog there is no lull for learning to use.
            if (took_s := time.monotonic() - self._urgent_began_s) > _BACKLOG_TURN_S:
                await self._wait(lambda: not self._learning, min(2 * took_s, _GIVING_WAY_S))
        now_s = time.monotonic()
        resting = {
            stage
            for stage, began_s in self._began_s.items()
            if now_s - began_s < (_LONGEST_TURN_S if stage in self._learning else LEARNING_TURN_S)
        }
        return {partition for partition in partitions if self.stage_of[partition.topic] not in resting}

    def begin(self, stage: str) -> None:
        now_s = time.monotonic()
        if stage in LEARNING:
            self._learning.add(stage)
            self._began_s[stage], self._patient_until_s = now_s, now_s + _GIVING_WAY_S
            return
        if not self._urgent:
            self._urgent_began_s = now_s
            self._clear.clear()
        self._urgent += 1

    def end(self, stage: str) -> None:
        if stage in LEARNING:
            self._learning.discard(stage)
        else:
            self._urgent = max(self._urgent - 1, 0)
        if not self._urgent:
            self._clear.set()
        self._ended.set()

    def give_way(self) -> None:
        """For the thread that learns: waits while there is urgent work, but not so long as to fall behind."""
        if not self._clear.is_set():
            self._clear.wait(max(self._patient_until_s - time.monotonic(), 0))

    async def _wait(self, done: Callable[[], bool], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not done():
                    self._ended.clear()
                    await self._ended.wait()
