"""Replies that only HTTP has."""

from aiohttp import web
from msgspec import Struct, field, json


class ErrorReply(Struct, gc=False):
    error: str


class Refusal(Struct, gc=False):
    index: int
    reason: str


class EventsReply(Struct, gc=False):
    accepted: int
    rejected: list[Refusal]


class FeedbackReply(EventsReply, gc=False):
    """With the keys that Metarank's clients expect."""

    took_millis: int = field(name="tookMillis")
    status: str = "ok"
    updated: int = 0


class OrderReply(Struct, gc=False):
    applied: bool
    """If not, the order is safe, and the workers will apply it when they can."""


def as_json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=json.encode(value), status=status, content_type="application/json")
