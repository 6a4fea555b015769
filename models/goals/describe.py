"""From a method's clusters to goals with ids, names and shares."""

import math
from collections.abc import Callable
from typing import Final

from models.goals.identity import inherit_ids
from models.goals.labels import Member, Name, name_goals
from models.goals.methods.base import Cluster
from models.goals.results import ResultTable
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.records import Goal

MAX_GOALS: Final = 10
_MIN_SHARE: Final = 0.02
_STAYING_SUPPORT: Final = 0.7
_SHARE_STEP: Final = 0.02


def describe(
    clusters: list[Cluster],
    published: GoalView,
    results: ResultTable,
    settings: GoalSettings,
    sessions: float,
    new_id: Callable[[], str],
) -> list[Goal]:
    """The clusters that have enough support, largest first, in the place of the published goals that they continue."""
    names = {known.slot: name for name, known in results.by_id.items()}
    clusters = sorted(clusters, key=lambda cluster: -cluster.sessions)
    members = [
        [names[slot] for slot in sorted(c.members, key=lambda s: -c.members[s]) if slot in names] for c in clusters
    ]
    earlier = {goal.id: goal for goal in published.goals}
    ids = inherit_ids(
        {goal.id: set(goal.results) for goal in published.goals},
        [set(some) for some in members],
        {name: known.clicks for name, known in results.by_id.items()},
    )
    # Fading makes three recent sessions weigh a little under three. Staying takes less, or a goal would flicker.
    support = max(settings.min_goal_sessions - 0.5, _MIN_SHARE * sessions)
    kept = [
        (cluster.sessions, some, earlier.get(goal_id or ""))
        for cluster, some, goal_id in zip(clusters, members, ids, strict=True)
        if some and cluster.sessions >= support * (_STAYING_SUPPORT if goal_id else 1)
    ][:MAX_GOALS]
    total = sum(weight for weight, _, _ in kept)
    named = _names(published, results, [(some, before) for _, some, before in kept])
    return [
        Goal(before.id if before else new_id(), *name, math.floor(weight / total * 1e4) / 1e4, some)
        for (weight, some, before), name in zip(kept, named, strict=True)
    ]


def differ(published: list[Goal], found: list[Goal], sessions: float) -> bool:
    """Whether the change is worth publishing. A share must move by more than it would by chance."""
    earlier = {goal.id: goal for goal in published}
    return len(published) != len(found) or any(
        (old := earlier.get(new.id)) is None
        or (old.label, set(old.results)) != (new.label, set(new.results))
        or abs(old.share - new.share) >= max(_SHARE_STEP, math.sqrt(new.share * (1 - new.share) / sessions))
        for new in found
    )


def _names(published: GoalView, results: ResultTable, goals: list[tuple[list[str], Goal | None]]) -> list[Name]:
    same = [Name(old.label, old.keywords) for some, old in goals if old and set(old.results) == set(some)]
    if len(same) == len(goals) and published.text_changes == results.text_changes:
        return same
    published.text_changes = results.text_changes
    vectors, known = results.vectors(published.query), results.by_id
    members = [[Member(n, known[n].title, known[n].snippet, vectors[known[n].slot]) for n in some] for some, _ in goals]
    return name_goals(published.query, members, [old.label if old else None for _, old in goals])
