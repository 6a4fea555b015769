"""Operators' commands, which wait until every task has applied them, and the re-ranking switch."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Final, Protocol

from msgspec import Struct

from models.keys import name_key, normal_query
from models.options import SECOND
from models.ranking.settings import MODES
from streams.errors import BadRecordError, GoalstreamError
from streams.serving.insights import Insights
from streams.stages.signals import read_switch
from streams.state.commands import EVERY_APP, Command, EditGoal, Forget, Freeze, MergeGoals, Reset, Subject, quick_hash
from streams.state.schema import MAX_LISTED_APPS, SWITCH_PREFIX, buyer_key, server_mode_address, switch_address
from streams.state.store import Address, Reader, Store, Write
from streams.wall import wall_ms

_MAX_LABEL_CHARS: Final = 200
_POLL_S: Final = 0.1
_PURGE_WAIT_S: Final = 5
_WAITING: Final = "each worker applies it when it runs"
_BEING_READ: Final = (
    "another program is reading the store, so the erased data is still in its files. "
    "It goes once that reader has finished: repeat the command to be sure"
)


class CommandLog(Protocol):
    async def submit(self, command: Command) -> tuple[str, int]:
        """Returns the log and the place in it, once the command is durable."""

    async def purge(self) -> bool:
        """Removes copies that the store keeps of deleted values. Returns false if it cannot yet."""


class CommandReply(Struct, omit_defaults=True, gc=False):
    applied: bool
    """If not, the command is safe, and `pending` says what it waits for."""
    pending: str = ""
    apps: list[str] | None = None
    """The apps that it reached, for a command that can reach several."""
    every_app: bool = False
    """It also reaches apps that are not known yet."""


class Operator:
    """Where a method takes `apps`, giving none means every app."""

    def __init__(self, log: CommandLog, insights: Insights, future_after_ms: int, wait_s: float) -> None:
        self._log = log
        self._insights = insights
        self._future_after_ms = future_after_ms
        self._wait_s = wait_s

    async def forget(self, apps: Sequence[str], subject: Subject, name: str) -> CommandReply:
        name = normal_query(name) if subject == "query" else name
        if not name:
            raise BadRecordError(f"`{subject}` is empty")
        scopes = list(apps) or [EVERY_APP]
        if subject == "query" and not apps:
            # A query is stored under a hash of its app and its text, and a command may not hold the text.
            health = await self._insights.health()
            if not health.lists_every_app:
                raise BadRecordError(f"there are over {MAX_LISTED_APPS} apps, so a query must be forgotten app by app")
            scopes += health.apps
        # An event that is already stored may have been stamped by a clock that runs ahead.
        through_ms = wall_ms() + self._future_after_ms
        more = through_ms, buyer_key(subject, name), quick_hash(name)
        reply = await self.give(*(Forget(subject, name_key(app, name), *more, app=app) for app in scopes))
        if reply.applied:
            reply = await self._forget_linked_sessions()
        if reply.applied and not await _within(_PURGE_WAIT_S, self._log.purge):
            reply = CommandReply(applied=False, pending=_BEING_READ)
        return await self.naming(apps, reply)

    async def freeze(self, apps: Sequence[str], frozen: bool) -> CommandReply:
        return await self.naming(apps, await self.give(*(Freeze(frozen, app=app) for app in apps or [EVERY_APP])))

    async def reset(self, app: str, query: str) -> CommandReply:
        return await self.give(Reset(name_key(app, normal_query(query)), app=app))

    async def edit_goal(self, app: str, query: str, goal: str, label: str | None, hidden: bool | None) -> CommandReply:
        if label is None and hidden is None:
            raise BadRecordError("give a `label`, or say whether it is `hidden`")
        if len(label or "") > _MAX_LABEL_CHARS:
            raise BadRecordError(f"`label` has over {_MAX_LABEL_CHARS} characters")
        await self._check_goals(app, query, goal=goal)
        key = name_key(app, normal_query(query))
        return await self.give(EditGoal(key, goal, label and label.strip(), hidden, app=app))

    async def merge_goals(self, app: str, query: str, goal: str, into: str | None) -> CommandReply:
        if goal == into:
            raise BadRecordError("`into` must be another goal")
        await self._check_goals(app, query, goal=goal, into=into)
        return await self.give(MergeGoals(name_key(app, normal_query(query)), goal, into, app=app))

    async def _check_goals(self, app: str, query: str, **ids: str | None) -> None:
        known = [one.id for one in (await self._insights.query(app, query)).goals]
        for name, goal in ids.items():
            if goal is not None and goal not in known:
                raise BadRecordError(f"`{name}` must be one of this query's: {', '.join(known) or 'it has none'}")

    async def give(self, *commands: Command) -> CommandReply:
        places = [await self._log.submit(command) for command in commands]

        async def is_applied() -> bool:
            return (await self._insights.health()).has_applied(*places[-1])

        if not places or await _within(self._wait_s, is_applied):
            return CommandReply(applied=True)
        return CommandReply(applied=False, pending=_WAITING)

    async def _forget_linked_sessions(self) -> CommandReply:
        """UBI spreads a user's records over tasks, and only some of those records name the user."""
        statuses = (await self._insights.health()).tasks.values()
        linked = {key: command for status in statuses for key, command in status.linked_sessions.items()}
        return await self.give(*linked.values())

    async def naming(self, apps: Sequence[str], reply: CommandReply) -> CommandReply:
        """Adds the apps that a command has reached to its reply."""
        reply.every_app = not apps
        reply.apps = sorted(apps)
        # The command is in the log whether or not the store can be read now.
        with suppress(GoalstreamError):
            reply.apps = sorted(apps or (await self._insights.health()).apps)
        return reply


async def _within(seconds: float, condition: Callable[[], Awaitable[bool]]) -> bool:
    with suppress(TimeoutError, GoalstreamError):
        async with asyncio.timeout(seconds):
            while not await condition():
                await asyncio.sleep(_POLL_S)
            return True
    return False


_REPORT_EVERY_S: Final = 3
_REPORT_FRESH_MS: Final = 15 * SECOND
_CAUTION: Final = {"off": 2, "shadow": 1}


def set_switch(store: Store, app: str, mode: str) -> None:
    """The switch for `EVERY_APP` also clears each app's own. It is set first, so no app is briefly left without one."""
    store.put(switch_write(switch_address(app).key, mode))
    if app == EVERY_APP:
        own = [key for key, _ in store.scan("", SWITCH_PREFIX) if key != switch_address(app).key]
        store.put(*(Write(key, b"") for key in own))


def switch_write(key: str, mode: str) -> Write:
    return Write(key, mode.encode())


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
                await put(Write(key, b"%d" % wall_ms(), _REPORT_FRESH_MS))
            await asyncio.sleep(_REPORT_EVERY_S)
    finally:
        with suppress(GoalstreamError):
            await put(Write(key, b""))
