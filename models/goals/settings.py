"""What users can set about goals."""

from dataclasses import dataclass
from typing import Final

from models.options import DAY, setting

METHODS: Final = ("mixture", "river")


@dataclass(frozen=True, slots=True)
class GoalSettings:
    goal_method: str = setting("mixture", "How goals are found.", choices=METHODS)
    goal_half_life_ms: int = setting(14 * DAY, "A click counts half as much after this long.")
    min_query_sessions: int = setting(8, "A query has no goals until it has this many feedback sessions.")
    min_goal_sessions: int = setting(3, "A goal is published once this many sessions support it.")
