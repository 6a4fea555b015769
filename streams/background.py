"""Work that goes on beside a server's own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class WorkThread(ThreadPoolExecutor):
    """One thread, which does in order the work that would hold up an event loop."""

    def __init__(self, name: str) -> None:
        super().__init__(1, name)

    async def run(self, work: Callable[..., T], *arguments: Any, inline: bool = False) -> T:
        """`inline` is for work that is too small to be worth a hand-over, or a wait behind larger work."""
        if inline:
            return work(*arguments)
        return await asyncio.wrap_future(self.submit(work, *arguments))


@asynccontextmanager
async def in_background(*works: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    tasks = list(map(asyncio.create_task, works))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
