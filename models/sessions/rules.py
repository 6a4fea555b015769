"""The durations and limits that give events their meaning."""

from dataclasses import dataclass

from models.options import DAY, HOUR, MINUTE, SECOND, setting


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
    late_after_ms: int = setting(7 * DAY, "An event further behind its own app is rejected as late.")
    max_hold_ms: int = setting(3 * HOUR, "The longest that a session waits for a stalled feed, or for the next upload.")
    max_session_events: int = setting(2000, "An open session's events past this number are rejected.")

    @property
    def keep_closed_ms(self) -> int:
        """How long a closed session's counters stay."""
        return min(self.late_after_ms, 30 * MINUTE)

    @property
    def punctual_ms(self) -> int:
        """An event that is further behind the clock is late. By default that is a minute."""
        return self.session_timeout_ms // 30
