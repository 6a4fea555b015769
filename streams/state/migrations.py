"""The version of everything stored, and how values of earlier versions are brought up to it as they are read.

Stored structs are arrays, so a field that is added at the end, with a default, needs no migration. The functions here
work on plain lists, so that they keep working however the structs change later.
"""

from typing import Any, Final

from msgspec import msgpack

from models.impressions import RankerUse
from models.sessions.counters import Counters
from streams.errors import GoalstreamError
from streams.state.messages import Envelope, RoutedImpression

FORMAT_VERSION: Final = 2
VERSION_1_MEMORY_MS: Final = 30 * 60_000
"""Version 1 remembers events for this long behind its clock, so it cannot tell whether earlier ones are repeats."""
_CLOSED_EVENTS: Final = 6


def check_format(version: int, where: str) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        raise GoalstreamError(
            f"{where} holds format version {version} and this goalstream reads up to version {FORMAT_VERSION}: "
            "upgrade goalstream. Nothing was changed."
        )


def upgrade_checkpoint(stage: str, raw: bytes, version: int) -> bytes:
    if version > 1 or stage == "route":
        return raw
    fields: list[Any] = msgpack.decode(raw)
    (watermarks, next_seq), *rest = [fields] if stage == "ranker" else fields
    if stage == "sessions":
        # The time at which a log ended is now read from the watermarks, which leaves only whether it has.
        rest[3:] = [closing_ms is not None for closing_ms in rest[3:]]
    elif stage == "queries":
        # Examples are now sampled in the sessions stage.
        del rest[0]
    return msgpack.encode([watermarks, [next_seq], *rest])


def upgrade_app(raw: bytes) -> bytes:
    """Version 1 has no tag, and holds a quota that has moved to the sessions stage."""
    app, quality, summary, _, *rest = msgpack.decode(raw)
    return msgpack.encode([2, app, quality, summary, *rest])


def upgrade_session(raw: bytes) -> bytes:
    """Version 1 lists a session's closed events in its header. Only the time of the latest stays there."""
    header, events = msgpack.decode(raw)
    header[_CLOSED_EVENTS] = max((time_ms for _, time_ms in header[_CLOSED_EVENTS]), default=-1)
    return msgpack.encode([header, events])


def closed_events(raw_session: bytes) -> list[tuple[int, int]]:
    """Their fingerprints and times, from a session of version 1."""
    header, _ = msgpack.decode(raw_session)
    return [(fingerprint, time_ms) for fingerprint, time_ms in header[_CLOSED_EVENTS]]


def upgrade_envelope(envelope: Envelope[Any], version: int) -> None:
    """In version 1 every closed impression carries its history, from which the ranker counted the session's clicks."""
    for record in envelope.records if version == 1 else ():
        if isinstance(record, RoutedImpression):
            closed = record.impression
            closed.ranker_use = RankerUse.EXAMPLE
            closed.counters = Counters()
            for past in closed.history:
                for click in past.clicks:
                    closed.counters.add(past.impression, click.position, click.satisfied)
