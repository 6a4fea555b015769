"""Gives orders, and waits until every task has obeyed them."""

import asyncio
from contextlib import suppress
from typing import Final, Protocol

from models.keys import name_key, normal_query
from streams.errors import BadRecordError, GoalstreamError
from streams.serving.insights import Insights
from streams.stages.orders import EditGoal, Forget, Freeze, Order, Reset, Subject
from streams.wall import wall_ms

_MAX_LABEL_CHARS: Final = 200
_POLL_S: Final = 0.1


class Desk(Protocol):
    async def submit(self, order: Order) -> tuple[str, int]:
        """Returns the log and the place in it, once the order is durable."""


class Operator:
    """Each method says whether the order has been obeyed in time. If not, it will be."""

    def __init__(self, desk: Desk, insights: Insights, future_after_ms: int, wait_s: float) -> None:
        self._desk = desk
        self._insights = insights
        self._future_after_ms = future_after_ms
        self._wait_s = wait_s

    async def forget(self, app: str, subject: Subject, name: str) -> bool:
        name = normal_query(name) if subject == "query" else name
        if not name:
            raise BadRecordError(f"`{subject}` is empty")
        # An event that is already stored may have been stamped by a clock that runs ahead.
        return await self.give(Forget(subject, name_key(app, name), wall_ms() + self._future_after_ms, app=app))

    async def freeze(self, app: str, frozen: bool) -> bool:
        return await self.give(Freeze(frozen, app=app))

    async def reset(self, app: str, query: str) -> bool:
        return await self.give(Reset(name_key(app, normal_query(query)), app=app))

    async def edit_goal(self, app: str, query: str, goal: str, label: str | None, hidden: bool | None) -> bool:
        if label is None and hidden is None:
            raise BadRecordError("give a `label`, or say whether it is `hidden`")
        if len(label or "") > _MAX_LABEL_CHARS:
            raise BadRecordError(f"`label` has over {_MAX_LABEL_CHARS} characters")
        known = [one.id for one in (await self._insights.query(app, query)).goals]
        if goal not in known:
            raise BadRecordError(f"`goal` must be one of this query's: {', '.join(known) or 'it has none'}")
        return await self.give(
            EditGoal(name_key(app, normal_query(query)), goal, label and label.strip(), hidden, app=app)
        )

    async def give(self, *orders: Order) -> bool:
        places = [await self._desk.submit(order) for order in orders]
        with suppress(TimeoutError, GoalstreamError):
            async with asyncio.timeout(self._wait_s):
                while places and not (await self._insights.health()).has_obeyed(*places[-1]):
                    await asyncio.sleep(_POLL_S)
                return True
        return False
