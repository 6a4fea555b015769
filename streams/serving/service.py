"""The questions that can be asked of stored state, whichever store holds it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Final

import msgspec

from models.events import NO_TIME, Text
from models.goals.view import GoalView
from models.keys import normal_query
from models.records import GoalUpdate, RerankSignal
from models.session.rules import SessionRules
from models.session.session import Session, SessionState, signal
from streams.errors import GoalstreamError
from streams.formats.native import app_of, text_of
from streams.formats.validate import distinct
from streams.serving.group import GroupReply, group
from streams.serving.requests import GroupRequest, RerankRequest
from streams.serving.rerank import RerankReply, rerank
from streams.stages.base import Status, read_status
from streams.stages.sessions import STORED_SESSION
from streams.stages.texts import item_address, read_text
from streams.stages.topology import Topology
from streams.stores.base import Address

STORED_GOALS: Final = msgspec.msgpack.Decoder(GoalView)

Fetch = Callable[[Sequence[Address]], Awaitable[list[bytes | None]]]


class Service:
    """Only reads. If the store fails, lists come back in the engine's order: search must not break."""

    def __init__(self, fetch: Fetch, topology: Topology, rules: SessionRules) -> None:
        self._fetch = fetch
        self._topology = topology
        self._rules = rules

    async def rerank(self, request: RerankRequest) -> RerankReply:
        try:
            session, clock_ms = await self._session(app_of(request.app), text_of(request.session))
        except GoalstreamError:
            return rerank(request, None, NO_TIME, degraded=True)
        return rerank(request, session, clock_ms)

    async def group(self, request: GroupRequest) -> GroupReply:
        app, query = app_of(request.app), normal_query(str(request.query))
        bare = [name for name, result in distinct(request.results).items() if not (result.title or result.snippet)]
        try:
            stored, *items = await self._fetch(
                [self._topology.goals_address(app, query), *(item_address(app, name) for name in bare)]
            )
        except GoalstreamError:
            return group(request, GoalView(app, query), {}, degraded=True)
        catalogue: dict[str, Text] = {
            name: text for name, raw in zip(bare, items, strict=True) if (text := read_text(raw))
        }
        return group(request, _view(stored, app, query), catalogue)

    async def goals(self, app: str, query: str) -> GoalUpdate:
        query = normal_query(query)
        (stored,) = await self._fetch([self._topology.goals_address(app, query)])
        return _view(stored, app, query).update()

    async def session(self, app: str, session_id: str) -> RerankSignal:
        session, clock_ms = await self._session(app, session_id)
        return signal(session.state if session else SessionState(app, session_id), clock_ms)

    async def status(self) -> Status:
        """The slowest session partition's clock, and every task's counts added up."""
        tasks = self._topology.tasks()
        statuses = list(map(read_status, await self._fetch([Address("status", str(task)) for task in tasks])))
        counts = sum((Counter(status.counts) for status in statuses), Counter[str]())
        clocks = [status.clock_ms for task, status in zip(tasks, statuses, strict=True) if task.stage == "sessions"]
        return Status(min(clocks), dict(counts))

    async def _session(self, app: str, session_id: str) -> tuple[Session | None, int]:
        address = self._topology.session_address(app, session_id)
        raw, status = await self._fetch([address, Address("status", address.task)])
        stored = STORED_SESSION.decode(raw) if raw else None
        return Session(self._rules, stored.state, stored.events) if stored else None, read_status(status).clock_ms


def _view(stored: bytes | None, app: str, query: str) -> GoalView:
    return STORED_GOALS.decode(stored) if stored else GoalView(app, query)
