"""Turns a session id's events into windows. A window is one use of the id, from its first event to its close."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from models.events import NEVER, NO_TIME, Click, Conversion, Dwell, End, Event, Impression
from models.impressions import JudgedClick, PastImpression
from models.sessions.counters import Counters
from models.sessions.rules import SessionRules
from models.urls import Respellings

HISTORY: Final = 8
"""How many of a window's earlier impressions the models look back on."""
# Some trackers give every list the same id. A click searches only this many of them, which bounds its cost.
_IMPRESSIONS_SEARCHED: Final = 20
# A double click, or a tracker that fires twice, logs one action again within this time.
_REPEAT_MS: Final = 1000

Reaction = Click | Dwell | Conversion


class JoinedClick(Struct, gc=False):
    event: Click | Conversion
    """A conversion that had no click before it stands for one."""
    time_ms: int
    impression: Impression
    position: int
    result: str
    """As the list spells it."""
    dwell_ms: int | None = None
    next_ms: int = NEVER
    """When the user next searched or clicked."""
    reports: tuple[Dwell, ...] = ()

    def dwell_before(self, before_ms: int) -> int | None:
        """The dwell, from the events before a time. It is None if nothing had ended it by then."""
        dwell_ms = self.dwell_ms
        for report in self.reports:
            if report.time_ms < before_ms:
                dwell_ms = max(report.dwell_ms, dwell_ms or 0)
        return self.next_ms - self.time_ms if dwell_ms is None and self.next_ms < before_ms else dwell_ms


class Search(Struct, gc=False):
    """An impression, and the clicks that have joined it."""

    impression: Impression
    clicks: list[JoinedClick]
    number: int
    """How many searches of its window came before it."""
    namesake: "Search | None" = None
    """The previous search with the same id."""
    closes_ms: int = NEVER
    """When it is first published, unless its window closes sooner."""
    next: Impression | None = None
    twins: tuple[Impression, ...] = ()
    """The impressions that logged it again."""
    respellings: Respellings | None = None

    def name(self) -> tuple[str, int]:
        return self.impression.id, self.impression.time_ms

    def position_of(self, result: str) -> int | None:
        """Where the list shows a result, even if its id has been rewritten on the way."""
        try:
            return self.impression.results.index(result)
        except ValueError:
            self.respellings = self.respellings or Respellings(self.impression.results)
            return self.respellings.position(result)

    def is_edited(self, pause_ms: int) -> bool:
        """Whether another query soon replaced it. If it also has no click, it was only typing."""
        later = self.next
        return (
            later is not None
            and later.time_ms - self.impression.time_ms <= pause_ms
            and later.query != self.impression.query
        )


class Window(Struct, gc=False):
    """`assemble` gives it events in time order. Every closing time is the first moment that no longer belongs."""

    rules: SessionRules
    started_ms: int
    closes_ms: int
    """No later search belongs to it."""
    searches: list[Search] = []
    clicks: list[JoinedClick] = []
    by_id: dict[str, Search] = {}
    converted_ms: dict[str, int] = {}
    """The time of each result's first conversion."""
    converted_from: dict[str, set[int | None]] = {}
    """By result: the `id` of each list that a conversion names. With None, it counts for all clicks on the result."""
    conversions: tuple[Conversion, ...] = ()
    """Each names its result as the list that showed it does."""
    closes_again_ms: tuple[int, ...] = ()
    """Its later closings, for the events that name its lists and are stamped after `closes_ms`."""
    strays: tuple[Reaction, ...] = ()
    """The events that name a list which the session does not have."""
    unshown: tuple[Click, ...] = ()
    """The clicks on a result that their list did not show."""
    repeats: tuple[Click | Conversion, ...] = ()
    """The events that logged an action a second time."""
    early_dwells: dict[tuple[int, int | None], tuple[Dwell, ...]] | None = None
    """The reports that have no click yet, by the number of their search and their position."""
    previous: Event | None = None

    def show(self, impression: Impression) -> None:
        time_ms = impression.time_ms
        searches = self.searches
        namesake = self.by_id.get(impression.id)
        self.previous = impression
        if searches:
            latest = searches[-1]
            is_twin = time_ms - latest.impression.time_ms < _REPEAT_MS and _is_twin(impression, latest)
            if original := (namesake if namesake and _is_resend(impression, namesake) else is_twin and latest):
                original.twins += (impression,)
                self.by_id[impression.id] = original
                return
            latest.next = impression
            latest.closes_ms = time_ms + self.rules.impression_timeout_ms
        if self.clicks:
            self._move_on(time_ms, impression.person)
        searches.append(search := Search(impression, [], len(searches), namesake))
        self.by_id[impression.id] = search

    def react(self, event: Reaction) -> None:
        """A click or dwell must name one of the window's lists."""
        search = self.by_id.get(event.impression)
        if search and search.namesake:
            search = _showing(search, event.result)
        position = search.position_of(event.result) if search else None
        if type(event) is Click:
            if search is None or position is None:
                self.unshown += (event,)
                return
            self._click(event, search, position)
        elif type(event) is Conversion:
            self._convert(event, (search, position) if search and position is not None else None)
        elif search and type(event) is Dwell:
            self._report(event, search, position)
        self.previous = event

    def close_again(self, time_ms: int, after_ms: int) -> None:
        """An event at this time has it close once more, so much later, unless it is open until then anyway."""
        if time_ms + after_ms > max((self.closes_ms, *self.closes_again_ms[-1:])):
            self.closes_again_ms = (*(at_ms for at_ms in self.closes_again_ms if at_ms <= time_ms), time_ms + after_ms)

    def judged(self, clicks: Iterable[JoinedClick], before_ms: int, is_search: bool = False) -> list[JudgedClick]:
        """The clicks as they stood at a time. A search then ends a running dwell; otherwise the user has stayed."""
        enough_ms = self.rules.satisfied_dwell_ms
        judged = []
        for click in clicks:
            if click.time_ms < before_ms:
                if (dwell_ms := click.dwell_before(before_ms)) is None:
                    dwell_ms = before_ms - click.time_ms if is_search else enough_ms
                converted = bool(self.converted_ms) and self._is_converted(click, before_ms)
                satisfied = converted or dwell_ms >= enough_ms
                judged.append(
                    JudgedClick(click.position, click.time_ms, satisfied, dwell_ms * (dwell_ms > 0), converted)
                )
        return judged

    def is_running(self, click: JoinedClick) -> bool:
        """Whether nothing has given the click its verdict yet. That can be so only of the latest."""
        return click.dwell_before(NEVER) is None and not self._is_converted(click, NEVER)

    def counters(self, before_ms: int = NEVER, is_search: bool = False, leaves_running_out: bool = False) -> Counters:
        clicks = self.clicks
        if before_ms != NEVER:
            clicks = [click for click in clicks if click.time_ms < before_ms]
        if leaves_running_out and clicks and self.is_running(clicks[-1]):
            clicks = clicks[:-1]
        counters = Counters(self.searches[0].impression.time_ms, {}, {})
        for click, judged in zip(clicks, self.judged(clicks, before_ms, is_search), strict=True):
            counters.add(click.impression, click.position, judged.satisfied)
        return counters

    def history(self, time_ms: int, count: int) -> list[PastImpression]:
        """The last of the first `count` searches, as a search at this time finds them."""
        history = []
        for search in self.searches[max(count - HISTORY, 0) : count]:
            clicks = self.judged(search.clicks, time_ms, is_search=True)
            if clicks or not search.is_edited(self.rules.typing_pause_ms):
                history.append(PastImpression(search.impression, clicks))
        return history

    def conversion_causes(self, before_ms: int) -> Iterator[tuple[Conversion, str]]:
        """Each conversion, and why it is an orphan. The cause is empty if one of the lists showed its result."""
        listed = {result for search in self.searches for result in search.impression.results}
        cause = "result_not_shown" if self.searches else "no_search"
        return ((one, "" if one.result in listed else cause) for one in self.conversions if one.time_ms < before_ms)

    def find_domains(self, domain_of: Callable[[str], str]) -> None:
        """Fills in the catalogue's domains of the clicked results that have none."""
        for click in self.clicks:
            shown = click.impression
            if not shown.domains[click.position] and (found := domain_of(click.result)):
                # Equal lists share their domains.
                shown.domains = shown.domains.copy()
                shown.domains[click.position] = found

    def _is_converted(self, click: JoinedClick, before_ms: int) -> bool:
        if self.converted_ms.get(click.result, NEVER) >= before_ms:
            return False
        lists = self.converted_from[click.result]
        return None in lists or id(click.impression) in lists

    def _click(self, click: Click, search: Search, position: int) -> None:
        previous = self.previous
        if type(previous) is Click and click.time_ms - previous.time_ms < _REPEAT_MS:
            last = self.clicks[-1]
            if last.position == position and last.impression is search.impression:
                self.repeats += (click,)
                if click.dwell_ms is not None:
                    last.reports += (Dwell(click.time_ms, click.impression, click.result, click.dwell_ms),)
                return
        shown = search.impression
        if click.impression is not shown.id and (click.impression, click.result) == (shown.id, shown.results[position]):
            # The click drops its own copies of the ids, to save memory.
            click.impression = shown.id
            click.result = shown.results[position]
        self._join(click, search, position, click.dwell_ms)

    def _join(self, event: Click | Conversion, search: Search, position: int, dwell_ms: int | None) -> None:
        time_ms = event.time_ms
        shown = search.impression
        click = JoinedClick(event, time_ms, shown, position, shown.results[position], dwell_ms)
        if self.clicks:
            self._move_on(time_ms, shown.person)
        if search.next and time_ms < search.closes_ms < time_ms + self.rules.impression_timeout_ms:
            search.closes_ms = time_ms + self.rules.impression_timeout_ms
        if self.early_dwells:
            click.reports = self.early_dwells.pop((search.number, position), ())
        search.clicks.append(click)
        self.clicks.append(click)

    def _report(self, dwell: Dwell, search: Search, position: int | None) -> None:
        """A report belongs to the latest click on its result, or waits for the first."""
        positions = list(map(attrgetter("position"), reversed(search.clicks)))
        if position in positions:
            search.clicks[-1 - positions.index(position)].reports += (dwell,)
        else:
            early = self.early_dwells = self.early_dwells or {}
            early[search.number, position] = (*early.get((search.number, position), ()), dwell)

    def _convert(self, conversion: Conversion, named: tuple[Search, int] | None) -> None:
        previous = self.previous
        is_same = type(previous) is Conversion and replace(previous, time_ms=conversion.time_ms) == conversion
        if previous and is_same and conversion.time_ms - previous.time_ms < _REPEAT_MS:
            self.repeats += (conversion,)
            return
        result = conversion.result
        if found := named or self._latest_showing(result):
            search, position = found
            result = search.impression.results[position]
            if result not in map(attrgetter("result"), search.clicks if named else self.clicks):
                self._join(conversion, search, position, None)
        self.conversions += (replace(conversion, result=result),)
        self.converted_ms.setdefault(result, conversion.time_ms)
        self.converted_from.setdefault(result, set()).add(id(named[0].impression) if named else None)

    def _latest_showing(self, result: str) -> tuple[Search, int] | None:
        recent = self.searches[: -_IMPRESSIONS_SEARCHED - 1 : -1]
        for search in [search for search in recent if result in search.impression.results] or recent:
            if (position := search.position_of(result)) is not None:
                return search, position
        return None

    def _move_on(self, time_ms: int, person: int) -> None:
        """Somebody has searched or clicked, which ends the dwell of their own previous click."""
        for click in self.clicks[: -_IMPRESSIONS_SEARCHED - 1 : -1]:
            if not person or click.impression.person in (0, person):
                if time_ms < click.next_ms:
                    click.next_ms = time_ms
                return


def assemble(events: Sequence[Event], rules: SessionRules) -> list[Window]:
    """The events must be in the order of their `identity`. The result depends on nothing else.

    An event that names a list belongs to that list's window, even if that has closed. A browser's clock can stamp an
    event before its list, so a list that comes soon afterwards takes it instead.
    """
    windows: list[Window] = []
    closes_ms = NO_TIME
    owners: dict[str, Window] = {}
    unplaced: dict[int, tuple[Reaction, Window, Window | None]] = {}
    waiting: dict[str, list[int]] = {}
    timeout_ms = rules.session_timeout_ms
    for event in events:
        if event.time_ms >= closes_ms:
            closes_ms = event.time_ms + timeout_ms
            windows.append(window := Window(rules, event.time_ms, closes_ms))
        if type(event) is Impression:
            window.show(event)
            owners[event.id] = window
            for early in waiting.pop(event.id, ()) if waiting else ():
                reaction, _, owner = unplaced[early]
                if event.time_ms - reaction.time_ms < (rules.quiet_ms if owner else timeout_ms):
                    window.react(unplaced.pop(early)[0])
        elif type(event) is End:
            window.closes_ms = closes_ms = event.time_ms + 1
            continue
        elif (owner := owners.get(event.impression)) is window:
            window.react(event)
        elif type(event) is Conversion and owner is None:
            window.react(event)
            window.strays += (event,) * bool(event.impression)
        else:
            unplaced[id(event)] = event, window, owner
            waiting.setdefault(event.impression, []).append(id(event))
            continue
        window.closes_ms = closes_ms = event.time_ms + timeout_ms
    for reaction, window, owner in unplaced.values():
        if owner:
            owner.close_again(reaction.time_ms, rules.quiet_ms)
            owner.react(reaction)
        else:
            window.close_again(reaction.time_ms, rules.session_timeout_ms)
            window.strays += (reaction,)
    return windows


def current(windows: list[Window]) -> Window | None:
    """The latest window with a search in it."""
    for window in reversed(windows):
        if window.searches:
            return window
    return None


def _showing(latest: Search, result: str) -> Search:
    """The latest of the searches under one id that shows a result, or else the latest of all."""
    search = latest
    for _ in range(_IMPRESSIONS_SEARCHED):
        if result in search.impression.results:
            return search
        search = search.namesake or search
    return latest


def _is_resend(impression: Impression, earlier: Search) -> bool:
    """Some trackers stamp an impression again when they retry it."""
    shown = earlier.impression
    is_same = shown.query == impression.query and shown.results == impression.results
    return is_same and impression.time_ms < earlier.closes_ms


def _is_twin(impression: Impression, earlier: Search) -> bool:
    """A page that renders twice logs its list twice, each time under a new id."""
    shown = earlier.impression
    is_same = (shown.query, shown.offset, shown.filters) == (impression.query, impression.offset, impression.filters)
    return is_same and not earlier.clicks and bool(shown.results) and shown.results == impression.results
