"""Keeps a search from waiting on us, whether the store is slow or this process is overloaded."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Final, TypeVar

from streams.errors import UnreachableError

T = TypeVar("T")

_IN_FLIGHT: Final = 48
_LONGEST_QUEUE_S: Final = 0.1


class Hurry:
    """A read that is given up on runs on: cancelling would drop its connection, and any model it was loading."""

    def __init__(self, timeout_ms: int | None) -> None:
        self._timeout_s = timeout_ms and timeout_ms / 1000
        self._running: set[asyncio.Task[Any]] = set()

    async def __call__(self, reading: Coroutine[Any, Any, T]) -> T:
        if len(self._running) >= _IN_FLIGHT:
            reading.close()
            raise UnreachableError("too many requests are waiting")
        loop, read_at = asyncio.get_running_loop(), 0.0

        async def timed() -> T:
            nonlocal read_at
            try:
                return await reading
            finally:
                read_at = loop.time()

        task = loop.create_task(timed())
        self._running.add(task)
        task.add_done_callback(self._done)
        await asyncio.wait([task], timeout=self._timeout_s)
        if not task.done() or loop.time() - read_at > (self._timeout_s or _LONGEST_QUEUE_S):
            raise UnreachableError("no answer in time")
        return task.result()

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Nobody may be waiting any more, and asyncio would log it.
