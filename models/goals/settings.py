"""What users can set about goals."""

from dataclasses import dataclass
from typing import Final

from models.options import DAY, setting

METHODS: Final = ("mixture", "river", "kmeans", "bisecting", "fuzzy", "distributional", "cuckoo")


@dataclass(frozen=True, slots=True)
class GoalSettings:
    goal_method: str = setting("mixture", "How goals are found.", choices=METHODS)
    goal_half_life_ms: int = setting(14 * DAY, "A click counts half as much after this long.")
    min_query_sessions: int = setting(8, "A query has no goals until it has this many feedback sessions.")
    min_goal_sessions: int = setting(3, "A goal is published once this many sessions support it.")
    false_alerts_a_day: float = setting(
        0.01, "The false drift alerts that you will bear, over all queries; 0 sends none."
    )
    goal_encoder: str = setting("", "An encoder whose likeness of texts adds to the mixture's prior.")
    pseudo_document: str = setting(
        "clicked", "Which results stand for a session when its text is clustered.", choices=("clicked", "skipped")
    )
    pseudo_document_scope: str = setting(
        "page", "Whether a pseudo-document pools the session's earlier pages too.", choices=("page", "session")
    )
    cap_gamma: float = setting(0.7, "How much CAP punishes parting results that were clicked together.")
