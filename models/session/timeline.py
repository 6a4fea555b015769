"""A session id's open events, laid out in time order and cut into visits."""

from collections.abc import Collection, Iterable

from models.events import NO_TIME, Click, Conversion, Dwell, Event, Impression, identity
from models.session.rules import SessionRules
from models.session.visit import Visit


class Timeline:
    """Depends only on which events it holds, never on the order in which they came.

    In a backlog one topic runs ahead of another, so it can hold several visits, and a gap between two may yet fill.
    """

    __slots__ = ("latest_ms", "rules", "visits", "waiting")

    def __init__(self, rules: SessionRules, events: Iterable[Event] = ()) -> None:
        self.rules = rules
        self.latest_ms = NO_TIME
        self.visits: list[Visit] = []
        self.waiting: list[Click] = []
        """Clicks whose impression has not come."""
        if events:
            self._lay_out(events)

    def __len__(self) -> int:
        visits = self.visits
        return len(self.waiting) + (len(visits[0].events) if len(visits) == 1 else sum(len(v.events) for v in visits))

    def events(self) -> list[Event]:
        return [*(event for visit in self.visits for event in visit.events), *self.waiting]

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
        if event.time_ms > self.latest_ms:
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
        for visit in reversed(self.visits):
            if visit.listings:
                return visit
        return None

    def _lay_out(self, events: Iterable[Event]) -> None:
        self.visits, self.waiting = [], []
        for event in sorted(events, key=identity):
            self._append(event)

    def _append(self, event: Event) -> None:
        self.latest_ms = time_ms = event.time_ms
        visit = self.visit_at(time_ms)
        if isinstance(event, Click):
            listing = visit and visit.listing(event.impression, event.result)
            if visit and listing:
                visit.events.append(event)
                visit.click(event, listing)
            else:
                self.waiting.append(event)
            return
        if visit is None:
            visit = Visit(self.rules)
            self.visits.append(visit)
        visit.events.append(event)
        if isinstance(event, Impression):
            visit.show(event)
            if self.waiting:
                self._adopt_waiting(visit, event)
        elif isinstance(event, Dwell):
            visit.stay_open(time_ms)
            visit.report_dwell(event)
        elif isinstance(event, Conversion):
            visit.stay_open(time_ms)
            visit.convert(event)
        else:
            visit.closes_ms = time_ms + 1

    def _adopt_waiting(self, visit: Visit, impression: Impression) -> None:
        listing, waiting, self.waiting = visit.listing(impression.id), self.waiting, []
        for click in waiting:
            in_time = impression.time_ms < click.time_ms + self.rules.session_timeout_ms
            if listing and in_time and click.impression == impression.id:
                visit.events.append(click)
                visit.click(click, listing)
            else:
                self.waiting.append(click)
