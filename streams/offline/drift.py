"""Measures drift alerts on simulated traffic, through the whole pipeline."""

from collections.abc import Sequence
from random import Random
from statistics import median
from typing import Final

import msgspec

from models.events import NEVER
from models.records import DriftAlert, Record, Source
from models.simulation.changes import SCENARIOS, START_MS, Schedule, searches
from models.simulation.corpus import Topic
from models.simulation.users import Audience
from streams.embedded import Pipeline, open_store
from streams.settings import PipelineSettings
from streams.wall import wall_ms

_BATCH: Final = 1000
_PROMPT: Final = 300


def measure_drift(
    topics: Sequence[Topic], schedule: Schedule, audience: Audience, settings: PipelineSettings, seed: int
) -> dict[str, float | None]:
    """Delays are in searches of the query, from the change to the alert."""
    found = {name: _alerts(topics, name, schedule, audience, settings, Random(f"{name}{seed}")) for name in SCENARIOS}
    after = [(query, at - schedule.change_at) for query, at in found["shifted"] if at >= schedule.change_at]
    delays = dict(sorted(after, reverse=True))
    return {
        "queries": len(topics),
        "detected": len(delays) / len(topics),
        "median_delay": round(median(delays.values())) if delays else None,
        "within_300": sum(delay <= _PROMPT for delay in delays.values()) / len(topics),
        "repeats": len(after) - len(delays),
        "false_steady": len(found["steady"]) + len(found["shifted"]) - len(after),
        "false_reshuffled": len(found["reshuffled"]),
    }


def _alerts(
    topics: Sequence[Topic],
    scenario: str,
    schedule: Schedule,
    users: Audience,
    settings: PipelineSettings,
    random: Random,
) -> list[tuple[str, int]]:
    events = (event for topic in topics for event in searches(topic, scenario, schedule, users, random))
    records = [(Source(), msgspec.json.encode(event)) for event in sorted(events, key=lambda event: event["time"])]
    with open_store(None) as store:
        pipeline, alerts = Pipeline(store, settings), list[DriftAlert]()

        def keep(made: list[Record]) -> None:
            alerts.extend(record for record in made if isinstance(record, DriftAlert) and not record.trouble)

        with pipeline.transaction():
            for first in range(0, len(records), _BATCH):
                keep(pipeline.feed(records[first : first + _BATCH], wall_ms()))
            pipeline.close(NEVER, keep)
    return [(alert.query, (alert.time - START_MS) // schedule.gap_ms) for alert in alerts]
