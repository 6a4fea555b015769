"""Replies that only HTTP has."""

from msgspec import Struct, field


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
