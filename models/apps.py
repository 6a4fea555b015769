"""What one partition of queries keeps of an app as a whole."""

from typing import Final

from msgspec import Struct, field

from models.board import Board
from models.drift.quality import Alarm, QualityMonitor
from models.events import NO_TIME
from models.goals.quota import Quota
from models.keys import record_id
from models.options import MINUTE
from models.pages import Page
from models.records import DriftAlert

_EXAMPLES_A_CLIENT: Final = 5
_EXAMPLES_A_SESSION: Final = 12
_ANOTHER_EXAMPLE_MS: Final = 30 * MINUTE
_TROUBLES: Final = {
    "clicks_vanished": "Clicks fell from {usual:.2f} to {now:.2f} a search.",
    "clicks_orphaned": "{now:.0%} of clicks match no impression; {usual:.0%} is usual.",
    "clicks_late": "{now:.0%} of clicks come late; {usual:.0%} is usual.",
}


class AppState(Struct, array_like=True, gc=False):
    app: str
    quality: QualityMonitor = field(default_factory=QualityMonitor)
    board: Board = field(default_factory=Board)
    quota: Quota = field(default_factory=Quota)
    frozen: bool = False
    seen_ms: int = NO_TIME
    """The latest event of any page."""
    imported_ms: int = NO_TIME
    """Pages shown up to this time were learned elsewhere."""

    def is_paused(self, time_ms: int) -> bool:
        return self.frozen or (bool(self.quality.outages) and self.quality.in_outage(time_ms))

    def may_teach_ranker(self, page: Page, time_ms: int) -> bool:
        """Across all queries."""
        burst = _EXAMPLES_A_CLIENT if page.client else _EXAMPLES_A_SESSION
        return self.quota.take(page.client or page.user or page.session, burst, _ANOTHER_EXAMPLE_MS, time_ms)


def quality_alert(app: str, alarm: Alarm, clock_ms: int) -> DriftAlert:
    trouble = alarm.outage.trouble
    detail = _TROUBLES[trouble].format(usual=alarm.usual, now=alarm.now) + " Learning is paused until that clears."
    alert_id = record_id("quality", app, alarm.outage.from_ms)
    return DriftAlert(alert_id, app, clock_ms, "", "data_quality", [], [], trouble, detail)
