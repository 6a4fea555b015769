"""A session id's open events, laid out in time order and cut into visits."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Final

from models.events import NO_TIME, Click, Conversion, Dwell, Event, Impression, identity
from models.session.rules import SessionRules
from models.session.visit import Visit

_TIME: Final = attrgetter("time_ms")


class Timeline:
    """Depends only on which events it holds, never on the order in which they came.

    In a backlog one topic runs ahead of another, so it can hold several visits, and a gap between two may yet fill.
    """

    __slots__ = ("_placed_ms", "at_most", "has_strayed", "latest_ms", "rules", "visits", "waiting")

    def __init__(self, rules: SessionRules, events: Iterable[Event] = ()) -> None:
        self.rules = rules
        self.latest_ms = self._placed_ms = NO_TIME
        self.at_most = 0
        """No less than its length, and quicker to read."""
        self.has_strayed = False
        """If not, it has no strays."""
        self.visits: list[Visit] = []
        self.waiting: list[Click] = []
        """Clicks whose impression has not come."""
        if events:
            self._lay_out(events)

    def __len__(self) -> int:
        return len(self.waiting) + sum(len(visit.events) for visit in self.visits)

    def events(self) -> list[Event]:
        events: list[Event] = []
        for visit in self.visits:
            events += visit.events
        events += self.waiting
        return events

    def strays(self) -> list[Click]:
        """The clicks that have joined no list."""
        strays = self.waiting.copy()
        for visit in self.visits:
            if visit.orphans:
                strays += [click for _, click in visit.orphans]
        return strays

    def add(self, event: Event) -> None:
        if event.time_ms > self.latest_ms:
            self._append(event)
        elif type(event) is Impression and event.time_ms > self._placed_ms:
            # In a backlog clicks run ahead of their lists. Those that wait have changed nothing yet.
            first = bisect_left(self.waiting, event.time_ms, key=_TIME)
            self.waiting, later = self.waiting[:first], self.waiting[first:]
            self.at_most -= len(later)
            self._append(event)
            for click in later:
                self._append(click)
        else:
            self._lay_out([*self.events(), event])

    def replace(self, impression_id: str, impressions: list[Impression], kept: Collection[tuple[str, int]]) -> int:
        """Swaps the lists of this id for those, but for the `kept`. Returns by how many there are more."""
        events = self.events()
        others = [
            e for e in events if not isinstance(e, Impression) or e.id != impression_id or (e.id, e.time_ms) in kept
        ]
        self._lay_out([*others, *impressions])
        return len(others) + len(impressions) - len(events)

    def find(self, event: Event) -> Event | None:
        """An earlier delivery of this event."""
        if event.time_ms > (self.latest_ms if type(event) is Click else self._placed_ms):
            return None
        wanted = identity(event)
        return next(
            (held for held in self.events() if held.time_ms == event.time_ms and identity(held) == wanted), None
        )

    def visit_at(self, time_ms: int) -> Visit | None:
        """The visit that an event at this time would continue."""
        for visit in self.visits:
            if time_ms < visit.closes_ms:
                return visit
        return None

    def current(self) -> Visit | None:
        """The latest visit with a search in it."""
        visits = self.visits
        if visits and visits[-1].listings:
            return visits[-1]
        return next((visit for visit in reversed(visits) if visit.listings), None)

    def _lay_out(self, events: Iterable[Event]) -> None:
        self.visits, self.waiting, self.at_most, self._placed_ms = [], [], 0, NO_TIME
        for event in sorted(events, key=identity):
            self._append(event)

    def _append(self, event: Event) -> None:
        self.latest_ms = time_ms = event.time_ms
        self.at_most += 1
        visit = self.visit_at(time_ms)
        if type(event) is Click:
            if visit and (listing := visit.listing(event.impression, event.result)):
                self._placed_ms = time_ms
                if not visit.click(event, listing):
                    self.has_strayed = True
            else:
                self.waiting.append(event)
                self.has_strayed = True
            return
        self._placed_ms = time_ms
        if visit is None:
            visit = Visit(self.rules)
            self.visits.append(visit)
        visit.events.append(event)
        if type(event) is Impression:
            visit.show(event)
            if self.waiting:
                self._adopt_waiting(visit, event)
        elif type(event) is Dwell:
            visit.stay_open(time_ms)
            visit.report_dwell(event)
        elif type(event) is Conversion:
            visit.stay_open(time_ms)
            visit.convert(event)
        else:
            visit.closes_ms = time_ms + 1

    def _adopt_waiting(self, visit: Visit, impression: Impression) -> None:
        listing, waiting, self.waiting = visit.listing(impression.id), self.waiting, []
        for click in waiting:
            in_time = impression.time_ms < click.time_ms + self.rules.session_timeout_ms
            if listing and in_time and click.impression == impression.id:
                visit.click(click, listing)
            else:
                self.waiting.append(click)
