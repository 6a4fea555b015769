"""Folders for the categories of a facet."""

from collections.abc import Mapping

from models.categories.model import Facet, Path, Verdict
from models.events import Text
from models.grouping.folders import Folder


def category_folders(facet: Facet, results: Mapping[str, Text], urls: Mapping[str, str], tree: bool) -> list[Folder]:
    """The top categories and, for a tree, all those below them. A result without text is in none."""
    verdicts = {
        name: verdict
        for name, text in results.items()
        if (text.title or text.snippet) and (verdict := facet.classify(text.title, text.snippet, urls.get(name, "")))
    }
    return _folders(verdicts, 1, tree)


def _folders(verdicts: dict[str, Verdict], level: int, tree: bool) -> list[Folder]:
    members: dict[Path, dict[str, Verdict]] = {}
    for name, verdict in verdicts.items():
        if len(verdict.path) >= level:
            members.setdefault(verdict.path[:level], {})[name] = verdict
    return [
        Folder(
            "/".join(path),
            path[-1],
            list(inside),
            {name: verdict.margins[level - 1] for name, verdict in inside.items()}.__getitem__,
            children=_folders(inside, level + 1, tree) if tree else [],
        )
        for path, inside in members.items()
    ]
