"""Folders for a query's goals: learned from clicks or, until there are enough, guessed from the text."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from models.events import Text
from models.goals.labels import Member, name_goals
from models.goals.results import Usage
from models.goals.text_clusters import text_clusters
from models.goals.view import GoalView, centre_of
from models.grouping.assign import assign, vector_of
from models.grouping.folders import Folder
from models.records import Goal
from models.text.terms import plain, terms
from models.text.vectors import Vector, dot, term_weights, tf_idf, unit

Clusterer = Callable[[dict[int, Vector]], list[list[int]]]

_CLUSTERED_BY_TEXT: Final = 40
_SUB_GOAL_COSINE: Final = 0.12
_TREE_DEPTH: Final = 2


def goal_folders(view: GoalView, results: dict[str, Text], with_shares: bool = True) -> list[Folder]:
    """Those that have a result in this list, largest goal first."""
    members: dict[int | None, list[str]] = {}
    for name, place in assign(view, results).items():
        members.setdefault(place, []).append(name)

    def value(centre: Vector, name: str) -> float:
        return dot(vector_of(results[name], view.query), centre)

    return [
        Folder(goal.id, goal.label, members[place], partial(value, centre), goal.share if with_shares else None)
        for place, (goal, centre) in enumerate(zip(view.goals, view.centres, strict=True))
        if place in members
    ]


def text_view(
    query: str, results: dict[str, Text], clusterer: Clusterer = text_clusters, prefix: str = "text"
) -> GoalView:
    """Goals guessed from the top results' text. A result that resembles no other makes no goal."""
    names = list(results)[:_CLUSTERED_BY_TEXT]
    texts = [(plain(results[name].title), plain(results[name].snippet)) for name in names]
    vectors = tf_idf([term_weights(title, snippet, terms(query)) for title, snippet in texts])
    clusters = sorted((rows for rows in clusterer(dict(enumerate(vectors))) if len(rows) > 1), key=len, reverse=True)
    labels = name_goals(query, [[Member(names[n], *texts[n], vectors[n]) for n in rows] for rows in clusters])
    goals = [
        Goal(f"{prefix}.{number}", *label, 0.0, [names[n] for n in rows])
        for number, (rows, label) in enumerate(zip(clusters, labels, strict=True), 1)
    ]
    alone = sorted(set(names) - {name for goal in goals for name in goal.results})
    return GoalView(
        "", query, goals=goals, centres=[centre_of(vectors[n] for n in rows) for rows in clusters], unwanted=alone
    )


def add_sub_goals(
    folders: Sequence[Folder], query: str, results: dict[str, Text], usage: Usage, depth: int = 0
) -> None:
    """Divides each folder whose results fall into two or more sets, by their text and by users' moves between them."""
    for folder in folders:
        inside = {name: results[name] for name in folder.results}
        # What the folder's label says is true of all of it, so it cannot tell its parts apart.
        about = f"{query} {folder.label}"
        view = text_view(about, inside, partial(_sub_goals, list(inside), usage), folder.id)
        if len(view.goals) > 1:
            folder.children = goal_folders(view, inside, with_shares=False)
            if depth + 1 < _TREE_DEPTH:
                add_sub_goals(folder.children, about, results, usage, depth + 1)


def _sub_goals(names: list[str], usage: Usage, vectors: dict[int, Vector]) -> list[list[int]]:
    """Two results that users go between share a term of their own."""
    row_of, trails = {name: row for row, name in enumerate(names) if row in vectors}, {row: Vector() for row in vectors}
    for source, target, count in usage.named_moves():
        if source in row_of and target in row_of:
            term = "~".join(sorted(map(str, (row_of[source], row_of[target]))))
            for row in (row_of[source], row_of[target]):
                trails[row][term] = trails[row].get(term, 0.0) + count
    weighted = {row: {term: weight / 2 for term, weight in unit(trail).items()} for row, trail in trails.items()}
    return text_clusters({row: unit(vectors[row] | weighted[row]) for row in vectors}, _SUB_GOAL_COSINE)
