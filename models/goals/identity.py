"""Keeps a goal's id from one fit to the next."""

from typing import Final

_MIN_OVERLAP: Final = 0.3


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
