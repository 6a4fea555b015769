"""The state of the whole pipeline, from its tasks' statuses."""

from collections import Counter
from dataclasses import dataclass

from streams.stages.status import Status, added_up
from streams.stages.topology import TaskId


@dataclass(frozen=True)
class Health:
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
        """Whether each has an outage."""
        return {app: outage for status in self.tasks.values() for app, outage in status.apps.items()}

    def has_obeyed(self, log_id: str, offset: int) -> bool:
        return all(status.orders[0] == log_id and status.orders[1] > offset for status in self.tasks.values())
