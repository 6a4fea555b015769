"""Holds each drift alert back until the traffic behind it is known to be sound."""

from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from models.drift.monitor import ShareChange
from models.goals.view import GoalView
from models.keys import record_id
from models.options import MINUTE
from models.records import DriftAlert
from streams.stages.query_states import QueryStates

_LONGEST_HOLD_MS: Final = 2 * MINUTE


class HeldAlerts(Struct, array_like=True, gc=False):
    held: list[tuple[int, DriftAlert]] = []
    """Each with the time of the latest click behind it."""

    def add(self, view: GoalView, change: ShareChange, clicked_ms: int, clock_ms: int) -> None:
        alert_id = record_id("drift", view.app, view.query, clicked_ms)
        self.held.append((clicked_ms, DriftAlert(alert_id, view.app, max(clicked_ms, clock_ms), view.query, *change)))

    def release(self, states: QueryStates, clock_ms: int, everything: bool = False) -> Iterator[DriftAlert]:
        """Those that an outage explains are dropped."""
        held, self.held = self.held, []
        for clicked_ms, alert in held:
            quality = states.app(alert.app).quality
            if quality.in_outage(clicked_ms):
                continue
            if everything or quality.healthy_until_ms >= clicked_ms or clock_ms >= clicked_ms + _LONGEST_HOLD_MS:
                alert.time = max(alert.time, clock_ms)
                yield alert
            else:
                self.held.append((clicked_ms, alert))
