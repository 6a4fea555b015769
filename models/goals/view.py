"""A query's published goals: all that serving needs."""

from msgspec import Struct

from models.keys import record_id
from models.records import Goal, GoalUpdate
from models.text.vectors import Vector


class GoalView(Struct, gc=False):
    app: str
    query: str
    version: int = 0
    time_ms: int = 0
    sessions: int = 0
    goals: list[Goal] = []
    centres: list[Vector] = []
    """Each goal's main terms, to place results that the query has not shown before."""
    unwanted: list[str] = []
    """Results that have been shown often and belong to no goal."""

    def update(self) -> GoalUpdate:
        update_id = record_id("goals", self.app, self.query, self.version)
        return GoalUpdate(update_id, self.app, self.time_ms, self.query, self.version, self.sessions, self.goals)
