"""Answers a group request from a query's published goals."""

from typing import Final

from msgspec import Struct

from models.events import Text
from models.goals.view import GoalView
from models.grouping.assign import assign
from streams.errors import BadRecordError
from streams.formats.validate import distinct, readable
from streams.serving.requests import GroupRequest, id_as_sent

ORDERS: Final = ("share", "min-rank")


class Group(Struct, gc=False):
    goal: str
    label: str
    share: float
    results: list[str | int]


class GroupReply(Struct, omit_defaults=True, gc=False):
    groups: list[Group]
    other: list[str | int]
    degraded: bool = False


def group(request: GroupRequest, view: GoalView, catalogue: dict[str, Text], degraded: bool = False) -> GroupReply:
    """`catalogue` has the text of results that came as bare ids."""
    order = request.order or ORDERS[0]
    if order not in ORDERS:
        raise BadRecordError(f"`order` must be one of: {', '.join(ORDERS)}")
    listed = distinct(request.results)
    places = assign(view, {name: catalogue.get(name) or readable(result) for name, result in listed.items()})
    members: dict[int | None, list[str | int]] = {}
    for name, place in places.items():
        members.setdefault(place, []).append(id_as_sent(name, listed[name]))
    found = [place for place in members if place is not None]
    groups = [
        Group(view.goals[place].id, view.goals[place].label, view.goals[place].share, members[place])
        for place in (sorted(found) if order == "share" else found)
    ]
    return GroupReply(groups, members.get(None, []), degraded)
