"""Turns a method's clusters into goals, with lasting ids, labels and shares."""

import math
from collections.abc import Callable
from typing import Final

from models.goals.labels import GoalLabel, GoalResult, GoalText, Labeller, Searched
from models.goals.method import Cluster
from models.goals.results import ResultTable
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.records import Goal
from models.text.terms import terms

# Goals beyond these limits would be too many, or too small, to show to a user.
MAX_GOALS: Final = 10
_MIN_SHARE: Final = 0.05
# Up to this share of the sessions are taken for stray clicks by the published goals' users. Any more that are in no
# published goal are left out of the shares, which then add up to less than 1.
_STRAY_SHARE: Final = 0.1
# If a label names this share of a goal's clicks, a result that it does not name is a stray, unless it is clicked at
# this part of the others' rate. Both were read off Best Buy, and checked on AMBIENT with simulated clicks.
_NEARLY_ALL: Final = 0.85
_STRAY_RATE: Final = 0.25
# A new goal needs this many times the support that keeps a published one, so that it does not flicker.
_HYSTERESIS: Final = 1.1
# A smaller step keeps published shares fresher, and publishes more updates.
_SHARE_STEP: Final = 0.02
# A cluster continues a goal if they share this part of the smaller one's clicks.
_MIN_OVERLAP: Final = 0.3
# A result whose whole text is the query is what the query means if it has this share. It was read off Best Buy.
_NAMED_SHARE: Final = 0.3


def with_variants_joined(clusters: list[Cluster], results: ResultTable, query: str) -> list[Cluster]:
    """If the query is the whole name of a much wanted result, the results that extend that name are its editions."""
    by_slot = {known.slot: known for known in results.by_id.values()}
    language = results.language(query)
    name = set(terms(query, language))
    variants = []
    is_a_name = False
    for cluster in clusters:
        if top := by_slot.get(max(cluster.members, key=cluster.members.__getitem__, default=-1)):
            said = set(terms(f"{top.title} {top.snippet}", language))
            variants += [cluster] * (said >= name)
            is_a_name |= said == name and cluster.sessions >= _NAMED_SHARE * sum(one.sessions for one in clusters)
    if not (name and is_a_name):
        return clusters
    members = {slot: clicks for cluster in variants for slot, clicks in cluster.members.items()}
    return [Cluster(sum(one.sessions for one in variants), members), *(one for one in clusters if one not in variants)]


def describe(
    clusters: list[Cluster],
    published: GoalView,
    results: ResultTable,
    settings: GoalSettings,
    new_id: Callable[[], str],
    searched: Searched,
    relabel: bool,
) -> list[Goal]:
    """The clusters that have enough support, largest first. One that continues a published goal takes its id.

    Labelling is slow. Unless told to `relabel`, it waits until a goal's results, or their text, have changed.
    """
    known = results.by_id
    names = {result.slot: name for name, result in known.items()}
    members = [
        [names[slot] for slot in sorted(c.members, key=lambda s: -c.members[s]) if slot in names] for c in clusters
    ]
    earlier = {goal.id: goal for goal in published.goals}
    ids = inherit_ids(
        {goal.id: set(goal.results) for goal in published.goals},
        [set(result_ids) for result_ids in members],
        {name: result.clicks for name, result in known.items()},
    )
    total_sessions = sum(cluster.sessions for cluster in clusters)
    kept = []
    for cluster, result_ids, goal_id in zip(clusters, members, ids, strict=True):
        # A click model also credits a goal with users whose clicks it cannot explain, but each must have made one.
        weight = min(cluster.sessions, sum(known[name].clicks for name in result_ids) / (1 - _STRAY_SHARE))
        # Half a session is allowed for decay, which makes three recent sessions weigh a little under three.
        needed = max(settings.min_goal_sessions - 0.5, _MIN_SHARE * _HYSTERESIS * total_sessions)
        if result_ids and weight >= needed / (_HYSTERESIS if goal_id else 1):
            kept.append((weight, result_ids, earlier.get(goal_id or "")))
    kept = sorted(kept, key=lambda goal: -goal[0])[:MAX_GOALS]
    total = max(sum(weight for weight, _, _ in kept), (1 - _STRAY_SHARE) * total_sessions)
    relabel = relabel or published.text_changes != results.text_changes or (len(kept) == 1) != (len(earlier) == 1)
    labels = _labels(published, results, [(result_ids, before) for _, result_ids, before in kept], searched, relabel)
    return [
        Goal(before.id if before else new_id(), *name, math.floor(weight / total * 1e4) / 1e4, named)
        for (weight, _, before), (name, named) in zip(kept, labels, strict=True)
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
) -> list[tuple[GoalLabel, list[str]]]:
    """Each goal's label, and its results without the strays."""
    language = results.language(published.query)

    def described(result_ids: list[str]) -> list[GoalResult]:
        found = sorted(((name, results.by_id[name]) for name in result_ids), key=lambda pair: -pair[1].clicks)
        return [GoalResult(name, one.title, one.snippet, one.clicks, one.values) for name, one in found]

    def without_strays(result_ids: list[str], label: str) -> list[str]:
        """A label that names nearly all of a goal's clicks says what the goal is."""
        text = GoalText(described(result_ids), language)
        rows = text.rows(terms(label.partition(", ")[0], language))
        if text.share(rows) < _NEARLY_ALL:
            return result_ids
        rates = [results.by_id[one.id].visit_rate() for one in text.results]
        least = _STRAY_RATE * max(rates[row] for row in rows)
        # A page about the query can be on the goal's subject in other words. A bare title has no other words.
        rows |= {row for row in text.rows(terms(published.query, language)) if text.results[row].snippet}
        strays = {one.id for row, one in enumerate(text.results) if row not in rows and rates[row] < least}
        return [name for name in result_ids if name not in strays]

    settled: list[GoalLabel | None] = []
    members = []
    for result_ids, old in goals:
        is_same = old and set(old.results) == set(result_ids)
        members.append(without_strays(result_ids, old.label) if old and not is_same else result_ids)
        is_settled = old and not relabel and set(old.results) == set(members[-1])
        settled.append(GoalLabel(old.label, old.keywords) if old and is_settled else None)
    if all(settled):
        return list(zip(filter(None, settled), members, strict=True))
    published.text_changes = results.text_changes
    labeller = Labeller(published.query, [described(ids) for ids, _ in goals], language, searched, all_wanted=True)
    labels = labeller.labels([old.label if old else "" for _, old in goals], settled)
    return [(name, without_strays(ids, name.label)) for name, (ids, _) in zip(labels, goals, strict=True)]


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
