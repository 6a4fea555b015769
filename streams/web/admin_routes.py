"""The routes that give orders."""

from typing import Final, TypeVar

import msgspec
from aiohttp import web

from streams.errors import BadRecordError
from streams.formats import framing, native
from streams.formats.native import Name, OptionalName, Query
from streams.operations.operator import Operator
from streams.stages.orders import Subject
from streams.web.access import Access
from streams.web.bodies import BodyReader
from streams.web.replies import OrderReply, as_json

_MAX_BODY_BYTES: Final = 100_000
_SUBJECTS: Final[tuple[Subject, ...]] = ("user", "session", "query")


class _Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    app: OptionalName = None


class ForgetRequest(_Request, gc=False):
    user: Name | None = None
    session: Name | None = None
    query: Query | None = None


class FreezeRequest(_Request, gc=False):
    frozen: bool


class ResetRequest(_Request, gc=False):
    query: Query


class GoalRequest(_Request, gc=False):
    query: Query
    goal: str
    label: str | None = None
    hidden: bool | None = None


R = TypeVar("R", bound=_Request)


class AdminRoutes:
    def __init__(self, operator: Operator, access: Access) -> None:
        self._operator = operator
        self._access = access
        self._bodies = BodyReader(_MAX_BODY_BYTES)

    def routes(self) -> list[web.RouteDef]:
        handlers = {"forget": self._forget, "freeze": self._freeze, "reset": self._reset, "goal": self._goal}
        return [web.post(f"/v1/admin/{name}", handler) for name, handler in handlers.items()]

    async def _forget(self, request: web.Request) -> web.Response:
        app, body = await self._read(request, ForgetRequest)
        named = [subject for subject in _SUBJECTS if getattr(body, subject) is not None]
        if len(named) != 1:
            raise BadRecordError("give one of `user`, `session` and `query`")
        return _reply(await self._operator.forget(app, named[0], str(getattr(body, named[0]))))

    async def _freeze(self, request: web.Request) -> web.Response:
        app, body = await self._read(request, FreezeRequest)
        return _reply(await self._operator.freeze(app, body.frozen))

    async def _reset(self, request: web.Request) -> web.Response:
        app, body = await self._read(request, ResetRequest)
        return _reply(await self._operator.reset(app, str(body.query)))

    async def _goal(self, request: web.Request) -> web.Response:
        app, body = await self._read(request, GoalRequest)
        return _reply(await self._operator.edit_goal(app, str(body.query), body.goal, body.label, body.hidden))

    async def _read(self, request: web.Request, kind: type[R]) -> tuple[str, R]:
        key = self._access.require(request, "admin")
        async with self._bodies.read(request) as raw:
            body = native.decode(msgspec.json.Decoder(kind), framing.as_utf8(raw))
        return key.app(body.app or request.query.get("app")), body


def _reply(applied: bool) -> web.Response:
    return as_json(OrderReply(applied), 200 if applied else 202)
