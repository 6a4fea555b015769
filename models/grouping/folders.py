"""Puts a list's results into folders: by learned goal, by goals guessed from text, or by category."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Final

from models.events import Text
from models.goals.labels import GoalResult, Labeller
from models.goals.results import Usage
from models.goals.view import GoalView, centre_of
from models.grouping.categories.classifier import CategoryPath, Classification, Facet
from models.records import Goal
from models.text.clusters import text_clusters
from models.text.terms import plain, terms
from models.text.vectors import Vector, dot, result_vectors, term_weights, unit

# Text places a result only if it is this close to one goal, and this many times closer than to the next. Stricter
# limits misplace fewer results, and leave more in "other".
_MIN_COSINE: Final = 0.1
_MIN_LEAD_RATIO: Final = 1.5
# Clustering runs within a request, so only the top results are clustered.
_CLUSTERED_BY_TEXT: Final = 40
# A goal's results are already alike, so sub-goals merge at a higher cosine than goals do.
_SUB_GOAL_COSINE: Final = 0.12
_TREE_DEPTH: Final = 2


@dataclass
class Folder:
    id: str
    label: str
    results: list[str]
    """Its results in the engine's order, including those of its children."""
    value: Callable[[str], float]
    """Says how well a result fits the folder, as a cosine or a classifier's margin."""
    share: float | None = None
    """The share of the query's users who want it, if clicks have shown that."""
    children: list["Folder"] = field(default_factory=list)


def assign(view: GoalView, results: dict[str, Text]) -> dict[str, int | None]:
    """Each result's index into the view's goals, or None. Clicks decide; text places a result that has had none."""
    known: dict[str, int | None] = dict.fromkeys(view.unwanted)
    known.update({result: index for index, goal in enumerate(view.goals) for result in goal.results})
    by_text = _text_classifier(view.query, view.language, tuple([tuple(centre.items()) for centre in view.centres]))
    return {
        name: known[name] if name in known else by_text(Text(text.title, text.snippet))
        for name, text in results.items()
    }


def vector_of(text: Text, query: str, language: str) -> Vector:
    return unit(term_weights(plain(text.title), plain(text.snippet), terms(query, language), language))


@lru_cache(maxsize=128)
def _text_classifier(
    query: str, language: str, centres: tuple[tuple[tuple[str, float], ...], ...]
) -> Callable[[Text], int | None]:
    """A function from a result's text to its goal. It is cached, since requests repeat both goals and texts."""
    goals_of: dict[str, list[tuple[int, float]]] = {}
    for goal, centre in enumerate(centres):
        for term, weight in centre:
            goals_of.setdefault(term, []).append((goal, weight))

    @lru_cache(maxsize=256)
    def place(text: Text) -> int | None:
        vector = vector_of(text, query, language)
        cosines = [0.0] * len(centres)
        for term in sorted(vector.keys() & goals_of.keys()):
            for goal, weight in goals_of[term]:
                cosines[goal] += vector[term] * weight
        runner_up, best = sorted([0.0, *cosines])[-2:]
        return cosines.index(best) if best >= max(_MIN_COSINE, _MIN_LEAD_RATIO * runner_up) else None

    return place if centres else lambda _: None


Clusterer = Callable[[dict[int, Vector]], list[list[int]]]


def goal_folders(view: GoalView, results: dict[str, Text], with_shares: bool = True) -> list[Folder]:
    """A folder for each goal that has a result in this list, largest goal first."""
    members: dict[int | None, list[str]] = {}
    for name, place in assign(view, results).items():
        members.setdefault(place, []).append(name)

    def value(centre: Vector, name: str) -> float:
        return dot(vector_of(results[name], view.query, view.language), centre)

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
    vectors, language = result_vectors(query, texts)
    clusters = sorted((rows for rows in clusterer(dict(enumerate(vectors))) if len(rows) > 1), key=len, reverse=True)
    members = [[GoalResult(names[n], *texts[n]) for n in rows] for rows in clusters]
    labels = Labeller(query, members, language).labels()
    goals = [
        Goal(f"{prefix}.{number}", *label, 0.0, [names[n] for n in rows])
        for number, (rows, label) in enumerate(zip(clusters, labels, strict=True), 1)
    ]
    alone = sorted(set(names) - {name for goal in goals for name in goal.results})
    centres = [centre_of(vectors[n] for n in rows) for rows in clusters]
    return GoalView("", query, goals=goals, centres=centres, unwanted=alone, language=language)


def add_sub_goals(
    folders: Sequence[Folder], query: str, results: dict[str, Text], usage: Usage, depth: int = 0
) -> None:
    """Divides each folder whose results fall into two or more sets, by their text and by users' moves between them."""
    for folder in folders:
        inside = {name: results[name] for name in folder.results}
        # What is true of all of the folder cannot tell its parts apart. A label may be true of only some of it.
        said = [set(terms(plain(f"{text.title} {text.snippet}"))) for text in inside.values()]
        common = [word for word in folder.label.split() if 2 * sum(t.issuperset(terms(word)) for t in said) > len(said)]
        about = " ".join([query, *common])
        view = text_view(about, inside, partial(_sub_goals, list(inside), usage), folder.id)
        if len(view.goals) > 1:
            folder.children = goal_folders(view, inside, with_shares=False)
            if depth + 1 < _TREE_DEPTH:
                add_sub_goals(folder.children, about, results, usage, depth + 1)


def _sub_goals(names: list[str], usage: Usage, vectors: dict[int, Vector]) -> list[list[int]]:
    """Clusters by text, after giving a shared term to any two results that users move between."""
    row_of = {name: row for row, name in enumerate(names) if row in vectors}
    links = {row: Vector() for row in vectors}
    for source, target, count in usage.named_moves():
        if source in row_of and target in row_of:
            term = "~".join(sorted(map(str, (row_of[source], row_of[target]))))
            for row in (row_of[source], row_of[target]):
                links[row][term] = links[row].get(term, 0.0) + count
    weighted = {row: {term: weight / 2 for term, weight in unit(link).items()} for row, link in links.items()}
    return text_clusters({row: unit(vectors[row] | weighted[row]) for row in vectors}, _SUB_GOAL_COSINE)


def category_folders(facet: Facet, results: Mapping[str, Text], urls: Mapping[str, str], tree: bool) -> list[Folder]:
    """The top categories and, for a tree, all those below them. A result without text is in none."""
    classified = {
        name: found
        for name, text in results.items()
        if (text.title or text.snippet) and (found := facet.classify(text.title, text.snippet, urls.get(name, "")))
    }
    return _category_tree(classified, 1, tree)


def _category_tree(classified: dict[str, Classification], level: int, tree: bool) -> list[Folder]:
    members: dict[CategoryPath, dict[str, Classification]] = {}
    for name, found in classified.items():
        if len(found.path) >= level:
            members.setdefault(found.path[:level], {})[name] = found
    return [
        Folder(
            "/".join(path),
            path[-1],
            list(inside),
            {name: found.margins[level - 1] for name, found in inside.items()}.__getitem__,
            children=_category_tree(inside, level + 1, tree) if tree else [],
        )
        for path, inside in members.items()
    ]
