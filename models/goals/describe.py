"""Turns a method's clusters into goals, with lasting ids, labels and shares."""

import math
from collections.abc import Callable
from typing import Final

from models.goals.labels import GoalLabel, GoalResult, Searched, label_goals
from models.goals.method import Cluster
from models.goals.results import ResultTable
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.records import Goal

# Goals beyond these limits would be too many, or too small, to show to a user.
MAX_GOALS: Final = 10
_MIN_SHARE: Final = 0.02
# Up to this share of the sessions are taken for stray clicks by the published goals' users. Any more that are in no
# published goal are left out of the shares, which then add up to less than 1.
_STRAY_SHARE: Final = 0.1
# A published goal stays while it has this part of the support that a new one needs, so that it does not flicker.
_HYSTERESIS: Final = 0.7
# A smaller step keeps published shares fresher, and publishes more updates.
_SHARE_STEP: Final = 0.02
# A cluster continues a goal if they share this part of the smaller one's clicks.
_MIN_OVERLAP: Final = 0.3


def describe(
    clusters: list[Cluster],
    published: GoalView,
    results: ResultTable,
    settings: GoalSettings,
    sessions: float,
    new_id: Callable[[], str],
    searched: Searched,
    relabel: bool,
) -> list[Goal]:
    """The clusters that have enough support, largest first. One that continues a published goal takes its id.

    Labelling is slow. Unless told to `relabel`, it waits until a goal's results, or their text, have changed.
    """
    names = {known.slot: name for name, known in results.by_id.items()}
    clusters = sorted(clusters, key=lambda cluster: -cluster.sessions)
    members = [
        [names[slot] for slot in sorted(c.members, key=lambda s: -c.members[s]) if slot in names] for c in clusters
    ]
    earlier = {goal.id: goal for goal in published.goals}
    ids = inherit_ids(
        {goal.id: set(goal.results) for goal in published.goals},
        [set(result_ids) for result_ids in members],
        {name: known.clicks for name, known in results.by_id.items()},
    )
    # Half a session is allowed for decay, which makes three recent sessions weigh a little under three.
    support = max(settings.min_goal_sessions - 0.5, _MIN_SHARE * sessions)
    kept = [
        (cluster.sessions, result_ids, earlier.get(goal_id or ""))
        for cluster, result_ids, goal_id in zip(clusters, members, ids, strict=True)
        if result_ids and cluster.sessions >= support * (_HYSTERESIS if goal_id else 1)
    ][:MAX_GOALS]
    total = max(sum(weight for weight, _, _ in kept), (1 - _STRAY_SHARE) * sum(c.sessions for c in clusters))
    relabel = relabel or published.text_changes != results.text_changes or (len(kept) == 1) != (len(earlier) == 1)
    labels = _labels(published, results, [(result_ids, before) for _, result_ids, before in kept], searched, relabel)
    return [
        Goal(before.id if before else new_id(), *name, math.floor(weight / total * 1e4) / 1e4, result_ids)
        for (weight, result_ids, before), name in zip(kept, labels, strict=True)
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


def _labels(
    published: GoalView,
    results: ResultTable,
    goals: list[tuple[list[str], Goal | None]],
    searched: Searched,
    relabel: bool,
) -> list[GoalLabel]:
    settled = [
        GoalLabel(old.label, old.keywords) if old and not relabel and set(old.results) == set(result_ids) else None
        for result_ids, old in goals
    ]
    if all(settled):
        return list(filter(None, settled))
    published.text_changes = results.text_changes
    vectors = results.vectors(published.query)
    known = results.by_id
    members = [
        [
            GoalResult(name, known[name].title, known[name].snippet, vectors[known[name].slot], known[name].clicks)
            for name in sorted(result_ids, key=lambda name: -known[name].clicks)
        ]
        for result_ids, _ in goals
    ]
    earlier = [old.label if old else None for _, old in goals]
    language = results.language(published.query)
    return label_goals(published.query, members, earlier, language, searched, is_whole_query=True, settled=settled)


def inherit_ids(earlier: dict[str, set[str]], later: list[set[str]], clicks: dict[str, float]) -> list[str | None]:
    """For each new set of results, the id of the goal that it continues, or None if it is a new goal.

    Overlap is counted in clicks, so after a split or a merge the id follows the users.
    """

    def weight(results: set[str]) -> float:
        return sum(clicks.get(result, 0.0) + 0.01 for result in sorted(results))

    pairs = [
        (shared, goal_id, index)
        for goal_id, old in earlier.items()
        for index, new in enumerate(later)
        if (shared := weight(old & new)) and shared >= _MIN_OVERLAP * min(weight(old), weight(new))
    ]
    ids: list[str | None] = [None] * len(later)
    for _, goal_id, index in sorted(pairs, reverse=True):
        if ids[index] is None and goal_id not in ids:
            ids[index] = goal_id
    return ids
