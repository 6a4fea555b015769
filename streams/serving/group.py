"""Answers a group request from what has been read of the store."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from models.events import Text
from models.goals.method import method_class
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.grouping.categories.classifier import Facet
from models.grouping.folders import Folder, add_sub_goals, category_folders, goal_folders, text_view
from models.grouping.sorting import SortContext, pagerank, sort_folders
from models.records import Count
from streams.formats.native import ResultIn
from streams.serving.requests import GroupRequest, id_as_sent, texts_of


class Group(Struct, omit_defaults=True, gc=False):
    goal: str
    label: str
    results: list[str | int]
    share: float | None = None
    children: list["Group"] = []


class GroupReply(Struct, omit_defaults=True, gc=False):
    basis: str
    """What the groups rest on: `clicks`, `clicked_text`, `text`, `categories` or `none`."""
    groups: list[Group]
    other: list[str | int]
    degraded: bool = False


@dataclass
class GroupInputs:
    """What the store holds about a request."""

    view: GoalView
    catalogue: dict[str, Text] = field(default_factory=dict)
    session_clicks: dict[str, Count] = field(default_factory=dict)
    facet: Facet | None = None


def ungrouped(listed: dict[str, ResultIn]) -> GroupReply:
    return GroupReply("none", [], [id_as_sent(result) for result in listed.values()], degraded=True)


def group(
    request: GroupRequest, listed: dict[str, ResultIn], inputs: GroupInputs, settings: GoalSettings
) -> GroupReply:
    view = inputs.view
    texts = texts_of(listed, inputs.catalogue)
    if inputs.facet:
        urls = {name: result.url or "" for name, result in listed.items()}
        basis = "categories"
        folders = category_folders(inputs.facet, texts, urls, bool(request.tree))
    else:
        basis = view.basis if view.goals else "text"
        goals = view if view.goals else text_view(view.query, texts, method_class(settings.goal_method).text_clusters)
        folders = goal_folders(goals, texts, with_shares=bool(view.goals))
        if request.tree:
            add_sub_goals(folders, view.query, texts, view.usage)
    clicks = dict(zip(view.usage.results, view.usage.clicks, strict=True))
    facts = SortContext(view.query, texts, request.seed or 0, clicks, _session_clicks(folders, inputs))
    merit = _merit(request.within, list(listed), inputs)

    def as_sent(names: list[str]) -> list[str | int]:
        return [id_as_sent(listed[name]) for name in sorted(names, key=lambda name: -merit.get(name, 0.0))]

    def groups(some: list[Folder]) -> list[Group]:
        in_order = sort_folders(some, request.order or "session", facts)
        return [Group(f.id, f.label, as_sent(f.results), f.share, groups(f.children)) for f in in_order]

    placed = {name for folder in folders for name in folder.results}
    return GroupReply(
        basis if folders or view.goals else "none", groups(folders), as_sent([n for n in listed if n not in placed])
    )


def _merit(within: str | None, names: list[str], inputs: GroupInputs) -> dict[str, float]:
    """What results are sorted by inside a group. Ties keep the engine's order."""
    usage = inputs.view.usage
    if within == "visits":
        return usage.visit_rates()
    if within == "pagerank":
        links = [(name, target, 1.0) for name, item in inputs.catalogue.items() for target in item.links]
        return pagerank(names, links or usage.named_moves())
    return {}


def _session_clicks(folders: list[Folder], inputs: GroupInputs) -> dict[str, tuple[int, int]]:
    """A goal's results count even if this list does not show them."""
    of_goal = {goal.id: goal.results for goal in inputs.view.goals}
    found = {}
    for folder in _with_children(folders) if inputs.session_clicks else ():
        counts = [inputs.session_clicks.get(name, Count()) for name in {*folder.results, *of_goal.get(folder.id, ())}]
        found[folder.id] = sum(count.sat for count in counts), sum(count.unsat for count in counts)
    return found


def _with_children(folders: list[Folder]) -> Iterator[Folder]:
    for folder in folders:
        yield folder
        yield from _with_children(folder.children)
