"""Rewrites one of a team's own JSON records as one of our events.

What the team says, by `--map` or by an action's name, outranks the record's shape.
"""

from contextlib import suppress
from typing import Any, Final

from models.events import offset_of
from models.keys import record_id
from streams.errors import BadRecordError
from streams.formats import columns, native
from streams.formats.columns import COLUMNS, Style, our_columns
from streams.formats.values import MAPPED, UNREADABLE, Record, dig, rank_in
from streams.settings import FormatSettings

OUR_TYPES: Final = ("impression", "click", "dwell", "conversion", "end", "item")
_ITEM_NAMES: Final = frozenset([*native.ItemIn.__struct_fields__, "type", "description", "time", "timestamp", MAPPED])


def mapped(record: Record, settings: FormatSettings, within: str = "") -> Record:
    """A mapping applies inside results too, unless one that starts with `results.` says otherwise."""
    pairs = sorted(settings.pairs, key=lambda pair: "." in pair[0])
    found = ((ours.removeprefix(within), dig(record, theirs)) for ours, theirs in pairs)
    return record | {ours: value for ours, value in found if value is not None and "." not in ours}


def with_results(event: Record, settings: FormatSettings) -> Record:
    if isinstance(results := event.get("results"), list):
        event["results"] = [mapped(r, settings, "results.") if isinstance(r, dict) else {"id": r} for r in results]
    return event


def typed(event: Record, settings: FormatSettings) -> Record:
    """Takes a record that has our names, and works out which event it is."""
    # These would have the record read as Metarank's or UBI's, if it failed as ours.
    event = {name: value for name, value in event.items() if name not in ("event", "user_query", "userQuery")}
    action = event.get("type")
    kind = _kind(event, settings)
    if kind == "impression":
        return _impression(event, settings)
    if kind == "item":
        return event if action == kind else _item(event, settings)
    if kind is None:
        return {"action_name": str(action), "app": event.get("app"), MAPPED: True}
    if "query" in event and "clicked" in event:
        reason = "a row for each result can be read only from a file: send a list as one event, with `results`"
        return {UNREADABLE: reason, "app": event.get("app"), "row": event}
    first, *others = _ids(event.get("result")) or [None]
    named = {"action": str(action)} if kind == "conversion" and action != kind else {}
    event = {"impression": None if kind == "conversion" else _list_id(event)} | named | event
    return event | {"type": kind, "result": first, "dwell_s": _dwell_s(event), native.ALSO: others}


def _kind(event: Record, settings: FormatSettings) -> str | None:
    """None for an action that means nothing to us."""
    action = event.get("type")
    if action in OUR_TYPES:
        return str(action)
    if action is not None and settings.is_conversion(str(action)):
        return "conversion"
    if action is not None and settings.is_click(str(action)):
        return "click"
    has_list = isinstance(results := event.get("results"), list) and (results or not event.get("result"))
    if has_list and (action is None or event.get("query") is not None or event.get("filters")):
        return "impression"
    if event.keys().isdisjoint(("session", "impression", "query", "user")):
        return "item"
    if action is None:
        return "click"
    return "dwell" if event.get("result") is not None and _dwell_s(event) is not None else None


def _impression(event: Record, settings: FormatSettings) -> Record:
    """One record may give a list and its clicks."""
    results = event["results"] if isinstance(event.get("results"), list) else []
    is_named = isinstance(event.get("clicked"), list) or "clicked" in settings.mapping
    # Some sources have one field for the results of a search and the result of a click.
    has_own_result = settings.mapping.get("result", "result") != settings.mapping.get("results")
    clicked = _ids(is_named and event.get("clicked")) or _ids(has_own_result and event.get("result"))
    clicked += [one.get("id") or one.get("url") for one in results if _cell(one, "clicked")]
    if settings.field_names:
        for one in results:
            one["fields"] = {name: dig(one, name) for name in settings.field_names} | (one.get("fields") or {})
    ranks = [rank_in(_value(one, "rank")) for one in results]
    known = sorted(rank for rank in ranks if rank is not None)
    # A `rank` that the team has not named may be a sales rank, so it counts only if the list has each place once.
    is_run = known == list(range(known[0], known[0] + len(known))) if known else False
    is_mapped = not settings.mapping.keys().isdisjoint(("rank", "results.rank"))
    if known and len(known) == len(ranks) and (is_run or is_mapped):
        first_rank = known[0] - offset_of(known[0], len(known))
        offset, results = columns.placed(
            [(rank or 0, one) for rank, one in zip(ranks, results, strict=True)], first_rank
        )
        event["offset"] = event.get("offset") or offset
    name = event.get("impression") or event.get("id") or _list_id(event)
    return event | {
        "type": "impression",
        "id": name,
        "results": results or event.get("results") or [],
        native.ALSO: clicked,
    }


def _item(document: Record, settings: FormatSettings) -> Record:
    """A document's other values are its fields."""
    taken = _ITEM_NAMES.union(settings.mapping, settings.mapping.values())
    others = {name: value for name, value in document.items() if name not in taken and not isinstance(value, dict)}
    snippet = {"snippet": document["description"]} if isinstance(document.get("description"), str) else {}
    return snippet | {"fields": others} | document | {"type": "item"}


def _list_id(event: Record) -> str:
    """A session's lists that have no ids share this one, so a click joins the latest that showed its result."""
    return record_id(str(event.get("session")))[:16]


def _ids(value: Any) -> list[Any]:
    return [
        one
        for one in (value if isinstance(value, list) else [value])
        if one not in (None, "") and type(one) is not bool
    ]


def _dwell_s(event: Record) -> Any:
    return event["dwell_s"] if event.get("dwell_s") is not None else _cell(event, "dwell_s") or _cell(event, "dwell_ms")


def _value(record: Record, name: str) -> Any:
    """The value under any of a column's names."""
    index = our_columns(tuple(record), ()).get(name)
    return None if index is None else list(record.values())[index]


def _cell(record: Record, name: str) -> Any:
    """The same, read as the cells of that column are. It is None if it cannot be."""
    with suppress(BadRecordError):
        return COLUMNS[name].parse(str(_value(record, name)), Style(name))
    return None
