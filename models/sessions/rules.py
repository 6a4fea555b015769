"""The durations and limits that give events their meaning."""

from dataclasses import dataclass

from models.options import DAY, MEGABYTE, MINUTE, SECOND, setting


@dataclass(frozen=True, slots=True)
class SessionRules:
    session_timeout_ms: int = setting(30 * MINUTE, "A session closes after this long without an event.")
    impression_timeout_ms: int = setting(
        5 * MINUTE, "Once a newer impression exists, an impression closes after this long without a click."
    )
    satisfied_dwell_ms: int = setting(30 * SECOND, "A click with this much dwell is satisfied.")
    typing_pause_ms: int = setting(
        3 * SECOND, "An unclicked list that another query replaces this soon was only typing."
    )
    late_after_ms: int = setting(7 * DAY, "A closed session is kept this long, for late events to amend.")
    keep_closed_bytes: int = setting(512 * MEGABYTE, "The room for closed sessions. When it is full, the oldest go.")
    max_session_events: int = setting(2000, "An open session's events past this number are rejected.")

    @property
    def quiet_ms(self) -> int:
        """An event further behind the clock is late, and its session closes after this much quiet. It is a minute."""
        return self.session_timeout_ms // 30
