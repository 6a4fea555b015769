"""The durations and limits that give events their meaning."""

from dataclasses import dataclass

from models.options import MINUTE, SECOND, setting


@dataclass(frozen=True, slots=True)
class SessionRules:
    session_timeout_ms: int = setting(30 * MINUTE, "A session closes after this long without an event.")
    impression_timeout_ms: int = setting(
        5 * MINUTE, "Once a newer impression exists, an impression closes after this long without a click."
    )
    satisfied_dwell_ms: int = setting(30 * SECOND, "A click with this much dwell is satisfied.")
    typing_pause_ms: int = setting(
        3 * SECOND, "An unclicked list replaced this soon, by an edit of its query, was only typing."
    )
    late_after_ms: int = setting(30 * MINUTE, "An event further behind the clock is rejected as late.")
    max_session_events: int = setting(2000, "An open session's events past this number are rejected.")
