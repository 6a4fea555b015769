"""What the tasks' statuses add up to: the pipeline's health, and its counts as users see them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Final

from models.spans import Spans
from streams.state.schema import MAX_LISTED_APPS, Status, TaskId

Forgotten = Mapping[str, list[Spans]]
"""By app: the times of which each sessions task refuses events as late."""

_RECORD_COUNTS: Final = (
    "records",
    "impressions",
    "clicks",
    "dwells",
    "conversions",
    "ends",
    "items",
    "merged",
    "skipped",
    "duplicates",
    "rejected",
)
"""The rest add up to the first."""
_RESULT_COUNTS: Final = (
    "orphan_clicks",
    "sessions",
    "feedback_sessions",
    "amended_feedback_sessions",
    "goal_updates",
    "drift_alerts",
    "quality_alerts",
    "capped_pages",
    "paused_pages",
    "typing_impressions",
    "unusable_ids",
    "lost_records",
    "faults",
)
_DETAILS: Final = {
    "skipped_by_action": "skipped.",
    "rejected_by_kind": "rejected.",
    "orphans_by_cause": "orphan_clicks.",
}


@dataclass(frozen=True)
class Health:
    """The state of the whole pipeline."""

    tasks: dict[TaskId, Status]

    @property
    def clock_ms(self) -> int:
        return min(status.clock_ms for task, status in self.tasks.items() if task.stage == "sessions")

    @property
    def counts(self) -> Counter[str]:
        return added_up(status.counts for status in self.tasks.values())

    @property
    def progress_ms(self) -> int:
        """Of the stalest task. 0 if no worker has ever had it."""
        return min(status.progress_ms for status in self.tasks.values())

    @property
    def apps(self) -> dict[str, bool]:
        """The apps that the tasks list, and whether each has an outage."""
        apps: dict[str, bool] = {}
        for status in self.tasks.values():
            apps |= {app: outage or apps.get(app, False) for app, outage in status.apps.items()}
        return apps

    @property
    def lists_every_app(self) -> bool:
        return all(len(status.apps) < MAX_LISTED_APPS for status in self.tasks.values())

    @property
    def forgotten(self) -> Forgotten:
        tasks = [status.forgotten for task, status in self.tasks.items() if task.stage == "sessions"]
        return {app: [one.get(app, Spans()) for one in tasks] for app in tasks[0]}

    def has_applied(self, log_id: str, offset: int) -> bool:
        return all(status.commands[0] == log_id and status.commands[1] > offset for status in self.tasks.values())


def summary(counts: Mapping[str, int]) -> dict[str, object]:
    shown: dict[str, object] = {name: counts.get(name, 0) for name in (*_RECORD_COUNTS, *_RESULT_COUNTS)}
    for name, whole in _DETAILS.items():
        shown[name] = {key.removeprefix(whole): count for key, count in sorted(counts.items()) if key.startswith(whole)}
    return shown


def added_up(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """One stage's count can be below 0, which adding Counters would drop."""
    total = Counter[str]()
    for some in counts:
        total.update(some)
    return +total
