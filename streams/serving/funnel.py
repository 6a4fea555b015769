"""The funnel from records to goals: how many got through each step, why the rest fell out, and what to change.

`check`, `replay` and the API all make it from the same counts, so they say the same.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from msgspec import Struct

from models.events import COUNT_NAMES
from models.records import Source
from models.tally import Example

ExampleOf = Callable[[str], tuple[Example, str]]
"""From the name of a count to an example of it, and any detail that is known of that example."""


class Loss(Struct, gc=False):
    cause: str
    what: str
    count: int
    advice: str
    is_problem: bool
    """If not, every log has some of it."""
    example: Source | None = None
    time: int | None = None
    """Of the example."""


class Step(Struct, gc=False):
    name: str
    entered: int
    passed: int
    waiting: int
    """In sessions that are still open, or on the way between stages."""
    losses: list[Loss]


class Funnel(Struct, gc=False):
    steps: list[Step]
    problems: list[Loss]
    """The losses that need attention, and what was wrong with records that could still be used."""


class _Cause(NamedTuple):
    what: str
    advice: str
    usual_share: float = 0
    """Of its step. Up to this much of it is no problem."""


_ALL: Final = 1.0
_SAME_IDS: Final = "Use the same ids there as in the lists."
_CLOCK_ADVICE: Final = "Check the clock of whatever wrote it."
_REJECT_ADVICE: Final = {
    "invalid": "Mend the field, or give its name with --map.",
    "too_large": "Send less in one record or session.",
    "late": f"{_CLOCK_ADVICE} To remember events for longer, raise --late-after.",
    "future": "Check the clock and time zone of whatever wrote it. A time with no zone is read as UTC.",
}
_LIKE_A_CLICK: Final = re.compile(r"click|tap|select|cart|basket|purchase|order|buy|checkout", re.I)
_ACTION_ADVICE: Final = "If this is a click or a conversion, add it to --click-actions or --conversion-actions."

# fmt: off
_CAUSES: Final = {
    "duplicates": _Cause("duplicates", "They count once. Many may mean that a file or a topic was read twice.", 0.01),
    "logged_twice": _Cause(
        "actions logged twice within a moment", "They count once. Many may mean a tracker that fires twice.", 0.05),
    "skipped.(forgotten)": _Cause("events of forgotten users, sessions or queries", "An operator erased them.", _ALL),
    "skipped.(imported)": _Cause("events that an import covers", "They were learned from elsewhere.", _ALL),
    "orphan_clicks.impression_unknown": _Cause(
        "orphan clicks: impression unknown", "Log every list, and give its clicks the same list id, session and app."),
    "orphan_clicks.another_session": _Cause(
        "orphan clicks whose list is in another session",
        "Give a click the session that its list had, even if the session has been renewed since. If a spreadsheet or "
        "a data frame has been at one of the files, export `session` as text."),
    "orphan_clicks.another_app": _Cause(
        "orphan clicks whose list is in another app", "Name the same `app` on lists and on their clicks."),
    "orphan_clicks.another_spelling": _Cause(
        "orphan clicks that spell their list's id in another way", "Export the ids as text in both files."),
    "orphan_clicks.too_late": _Cause(
        "orphan clicks whose session is no longer kept",
        "Send them sooner, or raise --late-after and --keep-closed. If they were on time, check their time zone."),
    "orphan_clicks.result_not_shown": _Cause(
        "orphan clicks: result not shown", f"{_SAME_IDS} In UBI, set the plugin's object_id_field."),
    "orphan_conversions.result_not_shown": _Cause(
        "conversions of a result that their session was not shown", f"Some are found without search. {_SAME_IDS}", 0.2),
    "orphan_conversions.no_search": _Cause(
        "conversions in a session with no search", "Give a conversion the session and app of its search.", 0.2),
    "erased_clicks": _Cause("clicks and conversions in erased sessions", "They were forgotten or set aside.", _ALL),
    "typing_impressions": _Cause("pages that were only typing", "Another query came a moment later.", _ALL),
    "unused_pages.no_results": _Cause(
        "pages with no results",
        "`goalstream failing` lists the queries that find nothing. If there were results, log their ids: in UBI, as "
        "the hit list or `impression` events.", 0.2),
    "unused_pages.no_query": _Cause(
        "pages with no query", "Goals belong to a query. If it is under another name, give --map query=NAME.", 0.2),
    "unused_pages.sorted": _Cause(
        "sorted pages", "Clicks there follow the sort. Leave `sort` out when the order is the engine's own.", 0.2),
    "unused_pages.filtered": _Cause(
        "filtered pages", "A filter hides some goals. Leave out of `filters` any that is always on.", 0.2),
    "unused_pages.no_click": _Cause(
        "pages with no click", "They teach only click rates. If there should be clicks, see the step before.", _ALL),
    "unused_pages.capped": _Cause(
        "pages from a user or session that had taught their query enough",
        "Give each visitor a `user` and `session` of their own, and leave `user` out for those who have none. Name "
        "a proxy that has a public address with --trust-proxy.", 0.1),
    "unused_pages.paused": _Cause(
        "pages that closed in a freeze", "Run `thaw`."),
    "unused_pages.erased": _Cause("pages that were erased or imported", "An operator did that.", _ALL),
    "unusable_ids": _Cause("hits with no usable id", "Give the plugin an object_id_field that has one value."),
    "notice.unusable_fields": _Cause(
        "records with fields that were left out", "Give at most 32: numbers, booleans, strings or lists of strings."),
    "notice.placeholder_user": _Cause(
        "events whose `user` is a placeholder", "They were read as having no user. Leave `user` out for them."),
    "notice.placeholder_session": _Cause(
        "events whose `session` is a placeholder",
        "Each of their lists became a session of its own. Set the session before the first search."),
    "notice.app_on_one_side": _Cause(
        "records joined to a search that names its app on only one side",
        "A search with no event stays in the app `default`. Name the app on every record."),
    "notice.dwell_without_click": _Cause("dwells with no click", "Give a dwell its click's list, result and session."),
    "notice.bad_cell": _Cause("cells passed over", "The rest of each row was used. Mend the cell, or leave it empty."),
    "notice.unread_columns": _Cause(
        "files with columns that were left unread",
        "If one is ours, such as a rank or a dwell, name it with --map. If it describes a result, and is known before "
        "any click, name it with --fields."),
    "notice.shared_session": _Cause(
        "sessions with searches by several users", "They share their counters. Give each visitor a session id."),
    "notice.strays": _Cause("events stamped far past the rest of the log", _CLOCK_ADVICE),
    "notice.no_text": _Cause(
        "results shown without text",
        "Goals will have ids for labels. Add a catalogue file with id and title, with the ids spelt as in the lists."),
    "notice.only_clicked": _Cause(
        "lists with nothing but clicked results", "Log every result that was shown: those passed over teach as much."),
}
# fmt: on


def funnel(counts: Counter[str], example_of: ExampleOf, min_sessions: int) -> Funnel:
    """`min_sessions` is the traffic that a query needs for goals."""

    def loss(name: str, count: int, cause: _Cause, entered: int) -> Loss:
        return _loss(name, count, cause, count > cause.usual_share * entered, *example_of(name))

    def step(name: str, entered: int, passed: int, starts: tuple[str, ...]) -> Step:
        losses = [loss(key, count, _cause(key, counts), entered) for key, count in _named(counts, starts)]
        # Stages report at different moments, so a later one can be ahead.
        waiting = max(entered - passed - sum(one.count for one in losses), 0)
        return Step(name, entered, passed, waiting, losses)

    counts = counts.copy()
    understood = _understood(counts)
    records = records_read(counts)
    counts["duplicates"] -= counts["logged_twice"]
    # A session counts a conversion as an orphan, and the ranker may then find its list among its user's.
    for name, credited in _named(counts, ("credited_conversions.",)):
        orphans = name.replace("credited", "orphan")
        counts["joined"] += min(credited, counts[orphans])
        counts[orphans] -= min(credited, counts[orphans])
    interactions = counts["clicks"] + counts["conversions"]
    steps = [
        Step("records read", records, records, 0, []),
        step("events understood", records, understood, ("reason.", "skipped.", "duplicates", "logged_twice")),
        step(
            "clicks and conversions joined",
            interactions,
            counts["joined"],
            ("orphan_clicks.", "orphan_conversions.", "erased_clicks"),
        ),
        step("pages that can teach goals", counts["impressions"], counts["taught_pages"], ("unused_", "typing_")),
    ]
    busy = counts["busy_queries"]
    steps.append(Step("queries with enough traffic", max(counts["clicked_queries"], busy), busy, 0, []))
    if rare := steps[-1].entered - busy:
        # More traffic is the answer only if most of what could teach has done so.
        lost = sum(one.count for one in steps[3].losses if one.is_problem)
        lost += sum(one.count for one in steps[2].losses if one.is_problem)
        remedy = "Mend the losses above first." if lost > counts["taught_pages"] else "Give a longer log, or wait."
        advice = f"Goals need {min_sessions} clicked searches of one query. {remedy}"
        cause = _Cause("queries with too little traffic for goals", advice, _ALL if busy else 0)
        steps[-1].losses.append(loss("clicked_queries", rare, cause, steps[-1].entered))
    problems = [one for each in steps for one in each.losses if one.is_problem]
    problems += [notice(name, count, *example_of(name)) for name, count in _named(counts, ("notice.", "unusable_ids"))]
    if records and not (counts["impressions"] or steps[2].passed):
        advice = "Nothing can be learned. Add the file or the topic that has the result lists."
        problems.insert(0, Loss("no_searches", "log with no searches", 1, advice, True))
    elif records and not interactions:
        advice = "Nothing can be learned. Add the clicks; if a skipped action is one, name it with --click-actions."
        problems.insert(0, Loss("no_clicks", "log with no clicks", 1, advice, True))
    return Funnel(steps, problems)


def records_read(counts: Counter[str]) -> int:
    return _understood(counts) + counts["skipped"] + counts["duplicates"] + counts["rejected"]


def _understood(counts: Counter[str]) -> int:
    return sum(counts[name] for name in (*COUNT_NAMES.values(), "items", "merged"))


def notice(name: str, count: int, example: Example, detail: str) -> Loss:
    """Something that was wrong with records, though they could be used."""
    return _loss(name, count, _CAUSES[name], True, example, detail)


def _loss(name: str, count: int, cause: _Cause, is_problem: bool, example: Example, detail: str) -> Loss:
    what = f"{cause.what}: {detail}" if detail else cause.what
    return Loss(name, what, count, cause.advice, is_problem, example.source, example.time)


def _named(counts: Counter[str], starts: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """The largest first."""
    return ((name, count) for name, count in counts.most_common() if count > 0 and name.startswith(starts))


def _cause(name: str, counts: Counter[str]) -> _Cause:
    if name in _CAUSES:
        return _CAUSES[name]
    group, _, rest = name.partition(".")
    if group == "reason":
        kind, _, field = rest.partition(".")
        what = f"records rejected ({kind.replace('_', ' ')}" + (f", `{field}`)" if field else ")")
        return _Cause(what, _REJECT_ADVICE.get(kind, _REJECT_ADVICE["invalid"]))
    _, without, missing = rest.rpartition(" without ")
    if without:
        return _Cause(f"events skipped: {rest}", f"Give each its `{missing}`.")
    is_suspect = not counts["clicks"] or (_LIKE_A_CLICK.search(rest) and rest != "global_click")
    return _Cause(f"{rest} events skipped", _ACTION_ADVICE, 0 if is_suspect else _ALL)
