"""The version of everything stored, and how values of earlier versions are brought up to it as they are read.

Stored structs are arrays, so a field that is added at the end, with a default, needs no migration. The functions here
work on plain lists, so that they keep working however the structs change later.
"""

from typing import Any, Final

import numpy as np
from msgspec import msgpack

from models.goals.view import GoalView
from models.impressions import RankerUse
from models.options import DAY, HOUR
from models.ranking.features import FEATURES
from models.ranking.rates import MAX_QUERY_ROWS, RateTable, hashes, with_total
from models.sessions.counters import Counters
from streams.errors import GoalstreamError
from streams.state.messages import Envelope, RoutedExample, RoutedImpression

FORMAT_VERSION: Final = 2
VERSION_1_MEMORY_MS: Final = 30 * 60_000
"""Version 1 remembers events for this long behind its clock, so it cannot tell whether earlier ones are repeats."""
_CLOSED_EVENTS: Final = 6
_MINUTES: Final = 2
_VERSION_1_FEATURES: Final = 22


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
    """Version 1 has no tag, and holds a quota that has moved to the sessions stage. It counts only minutes."""
    app, quality, summary, _, *rest = msgpack.decode(raw)
    for step_ms in (HOUR, DAY):
        totals: dict[int, list[int]] = {}
        for time_ms, counts in summary[_MINUTES].items():
            total = totals.setdefault(time_ms - time_ms % step_ms, [0, 0])
            total[0] += counts[0]
            total[1] += counts[1]
        summary.append(totals)
    return msgpack.encode([2, app, quality, summary, *rest])


def upgrade_session(raw: bytes) -> bytes:
    """Version 1 lists a session's closed events in its header. Only the time of the latest stays there."""
    header, events = msgpack.decode(raw)
    header[_CLOSED_EVENTS] = max((time_ms for _, time_ms in header[_CLOSED_EVENTS]), default=-1)
    return msgpack.encode([header, events])


def upgrade_ranker(raw: bytes) -> bytes:
    """Version 1 has each arm's totals in the view, and no experiment."""
    view, model = msgpack.decode(raw)
    arms = view["arms"].items()
    earlier = {name: [0, arm["pages"], 0, arm["satisfied"], arm["reciprocal_rank"], 0, 0] for name, arm in arms}
    return msgpack.encode([view, model, [None, {}, earlier]])


def upgrade_app_rates(raw: bytes) -> bytes:
    """Version 1 is an array with a row for the total and for each result: its key, satisfied clicks, examinations."""
    rows = np.frombuffer(raw).reshape(-1, 3)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    counts = np.column_stack([rows[:, 1], np.zeros(len(rows)), rows[:, 2]])
    return msgpack.encode([rows[:, 0].astype("<u8").tobytes(), counts.astype("<f4").tobytes()])


def rates_from_goals(view: GoalView) -> RateTable | None:
    """In version 1 a query's click rates are part of its goals, and have no key of their own."""
    usage = view.usage
    if not usage.results:
        return None
    table = RateTable()
    counts = np.column_stack([usage.satisfied, usage.clicks, usage.examinations])
    table.add(*with_total(hashes(usage.results), counts), MAX_QUERY_ROWS)
    return table


def closed_events(raw_session: bytes) -> list[tuple[int, int]]:
    """Their fingerprints and times, from a session of version 1."""
    header, _ = msgpack.decode(raw_session)
    return [(fingerprint, time_ms) for fingerprint, time_ms in header[_CLOSED_EVENTS]]


def upgrade_envelope(envelope: Envelope[Any], version: int) -> None:
    """In version 1 every closed impression carries its history, from which the ranker counted the session's clicks."""
    for record in envelope.records if version == 1 else ():
        if isinstance(record, RoutedExample) and record.example and record.example.features:
            # Its features have no names. They are the first of today's, followed by any encoders'.
            example = record.example
            matrix = np.frombuffer(example.features, "<f4").reshape(len(example.keys), -1)
            example.set_columns(dict(zip(list(FEATURES)[:_VERSION_1_FEATURES], matrix.T, strict=False)))
        if isinstance(record, RoutedImpression):
            closed = record.impression
            closed.ranker_use = RankerUse.EXAMPLE
            closed.counters = Counters()
            for past in closed.history:
                for click in past.clicks:
                    closed.counters.add(past.impression, click.position, click.satisfied)
