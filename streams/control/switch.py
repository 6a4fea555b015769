"""The re-ranking switch, which servers read on every search, and the modes that they serve where it is not set."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

from models.options import DAY, SECOND
from models.ranking.settings import MODES
from streams.errors import GoalstreamError
from streams.stages.signals import read_switch
from streams.state.commands import EVERY_APP
from streams.state.schema import SWITCH_PREFIX, server_mode_address, switch_address
from streams.state.store import Address, Reader, Store, Write
from streams.wall import wall_ms

_KEEP_MS: Final = 3650 * DAY
_REPORT_EVERY_S: Final = 3
_REPORT_FRESH_MS: Final = 15 * SECOND
_CAUTION: Final = {"off": 2, "shadow": 1}


def set_switch(store: Store, app: str, mode: str) -> None:
    """The switch for `EVERY_APP` also clears each app's own. It is set first, so no app is briefly left without one."""
    store.put(switch_write(switch_address(app).key, mode))
    if app == EVERY_APP:
        own = [key for key, _ in store.scan("", SWITCH_PREFIX) if key != switch_address(app).key]
        store.put(*(Write(key, b"", 0, 0) for key in own))


def switch_write(key: str, mode: str) -> Write:
    return Write(key, mode.encode(), wall_ms(), _KEEP_MS)


def stored_switch(store: Reader, key: str) -> str:
    """The switch that is in force for the app with this key."""
    return read_switch(*store.fetch([Address("shared", key=key), switch_address(EVERY_APP)]))


def is_more_cautious(mode: str, other: str) -> bool:
    return _CAUTION.get(mode, 0) > _CAUTION.get(other, 0)


def server_modes(store: Reader) -> list[str]:
    """The `--rerank` settings of the servers that are running."""
    reported = store.fetch(list(map(server_mode_address, MODES)))
    return [mode for mode, raw in zip(MODES, reported, strict=True) if int(raw or 0) > wall_ms() - _REPORT_FRESH_MS]


async def report_server_mode(mode: str, put: Callable[[Write], Awaitable[None]]) -> None:
    """A server runs this until it is cancelled. A failing store is reported elsewhere, and must not stop searches."""
    key = server_mode_address(mode).key
    try:
        while True:
            with suppress(GoalstreamError):
                await put(Write(key, b"%d" % wall_ms(), wall_ms(), _REPORT_FRESH_MS))
            await asyncio.sleep(_REPORT_EVERY_S)
    finally:
        with suppress(GoalstreamError):
            await put(Write(key, b"", 0, 0))
