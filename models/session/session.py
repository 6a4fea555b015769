"""Everything kept for one session id: what is open, and enough of what has closed to know a repeat."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from models.events import NEVER, NO_TIME, Click, Event, Revision, identity
from models.keys import fingerprint, next_version, record_id
from models.pages import Page, PastPage, Who
from models.records import RerankSignal
from models.session.rules import SessionRules
from models.session.timeline import Timeline
from models.session.visit import Counters, DomainLookup, Listing, Visit


class SessionState(Struct, array_like=True, gc=False):
    app: str
    id: str
    user: str = ""
    version: int = 0
    published: Counters | None = None
    closed_impressions: tuple[tuple[str, int], ...] = ()
    """Id and time of each list that has been sent on as a page."""
    closed_events: tuple[tuple[int, int], ...] = ()
    """Fingerprint and time of each closed event that could come again without being late."""
    forget_ms: int = 0
    encodings: dict[int, bytes] | None = None
    """Of its queries and clicked results, if there are encoders."""
    client: str = ""
    glimpsed_ms: int = NO_TIME
    """The time of the latest list whose first click has been noted."""
    in_census: bool = True

    def who(self) -> Who:
        return self.id, self.user, self.client


class StoredSession(Struct, array_like=True, gc=False):
    state: SessionState
    events: list[Event]


class Effects:
    """Collects what sessions give out."""

    def __init__(self, counts: Counter[str], domain_of: DomainLookup) -> None:
        self.counts = counts
        self.domain_of = domain_of
        self.clock_ms = NO_TIME
        self.first_orphans: dict[str, Click] = {}
        self.pages: list[Page] = []
        self.signals: list[RerankSignal] = []

    def orphan(self, cause: str, click: Click) -> None:
        self.first_orphans.setdefault(cause, click)
        self.counts["orphan_clicks"] += 1
        self.counts[f"orphan_clicks.{cause}"] += 1


class Session:
    """Counters follow each event as it arrives. Pages come out when the clock passes their closing time."""

    __slots__ = ("rules", "state", "timeline")

    def __init__(self, rules: SessionRules, state: SessionState, events: list[Event] | None = None) -> None:
        self.rules = rules
        self.state = state
        self.timeline = Timeline(rules, events or ())

    def snapshot(self) -> StoredSession:
        return StoredSession(self.state, self.timeline.events())

    def absorb_repeat(self, event: Event, effects: Effects) -> bool:
        """Whether this event was delivered before. A click sent again may add the dwell that it lacked."""
        held = self.timeline.find(event)
        if type(held) is Click and type(event) is Click and _dwell(event) > _dwell(held):
            held.dwell_ms = event.dwell_ms
            for visit in self.timeline.visits:
                visit.recount()
            self._publish_current(effects)
        if held is not None:
            return True
        closed = self.state.closed_events
        return bool(closed) and (fingerprint(identity(event)), event.time_ms) in closed

    def add(self, event: Event, effects: Effects) -> None:
        if self.state.closed_impressions and type(event) is Click and self._page_has_gone(event):
            effects.orphan("impression_closed", event)
            self._remember([event], effects.clock_ms)
            return
        self.timeline.add(event)
        if visit := self.timeline.current():
            self._publish(visit, None, effects)

    def revise(self, revision: Revision, effects: Effects) -> None:
        """A list whose page has gone stays as it was."""
        closed, oldest_ms = self.state.closed_impressions, effects.clock_ms - 2 * self.rules.late_after_ms
        fresh = [i for i in revision.impressions if (i.id, i.time_ms) not in closed and i.time_ms >= oldest_ms]
        more = self.timeline.replace(
            revision.id, [replace(shown, domains=list(shown.domains)) for shown in fresh], closed
        )
        effects.counts["impressions"] += more
        effects.counts["merged"] -= more
        self._publish_current(effects)

    def due_ms(self) -> int:
        """When something next closes or, with nothing open, when the session can be forgotten."""
        timeline, due_ms = self.timeline, NEVER
        if timeline.visits:
            visit = timeline.visits[0]
            due_ms = visit.closes_ms
            for listing in visit.listings:
                if listing.closes_ms < due_ms and not self._is_closed(listing):
                    due_ms = listing.closes_ms
        if timeline.waiting:
            due_ms = min(due_ms, timeline.waiting[0].time_ms + self.rules.session_timeout_ms)
        return self.state.forget_ms if due_ms == NEVER else due_ms

    def is_open(self) -> bool:
        return bool(self.timeline.visits or self.timeline.waiting)

    def close_due(self, time_ms: int, effects: Effects) -> None:
        """Closes what a clock at this time has passed."""
        visits = self.timeline.visits
        while visits and visits[0].closes_ms <= time_ms:
            self._close_first_visit(effects)
        if visits:
            for listing in visits[0].listings:
                if listing.closes_ms <= time_ms:
                    self._close_listing(visits[0], listing, effects)
        if self.timeline.waiting:
            self._give_up_waiting(time_ms - self.rules.session_timeout_ms, effects)

    def close_through(self, time_ms: int, effects: Effects) -> None:
        """The log ends at this time: closes every visit that has no later event."""
        visits = self.timeline.visits
        while visits and (
            self.timeline.latest_ms <= time_ms or all(event.time_ms <= time_ms for event in visits[0].events)
        ):
            self._close_first_visit(effects)
        if self.timeline.waiting:
            self._give_up_waiting(time_ms, effects)

    def counters_for_request(self, time_ms: int) -> Counters | None:
        """The counters if a search at this time were the session's next event."""
        visit = self._continued_at(time_ms)
        return visit.counters(max(time_ms, self.timeline.latest_ms)) if visit else None

    def history_for_request(self, time_ms: int) -> list[PastPage]:
        visit = self._continued_at(time_ms)
        return visit.history(max(time_ms, self.timeline.latest_ms + 1), len(visit.listings)) if visit else []

    def _continued_at(self, time_ms: int) -> Visit | None:
        """None if a search at this time would start afresh."""
        visit = self.timeline.current()
        return visit if visit and max(time_ms, self.timeline.latest_ms + 1) < visit.closes_ms else None

    def _close_first_visit(self, effects: Effects) -> None:
        visit = self.timeline.visits.pop(0)
        for listing in visit.listings:
            self._close_listing(visit, listing, effects)
        for cause, click in visit.orphans:
            effects.orphan(cause, click)
        if visit.repeats:
            effects.counts["impressions"] -= visit.repeats
            effects.counts["duplicates"] += visit.repeats
        if visit.listings:
            effects.counts["sessions"] += 1
            self._publish(visit, NEVER, effects)
            if self.timeline.visits:
                self._publish_current(effects)
        self._remember(visit.events, effects.clock_ms)
        if not self.timeline.visits:
            self.state.encodings = None
        self.state.forget_ms = max(self.state.forget_ms, visit.closes_ms + self.rules.late_after_ms)

    def _close_listing(self, visit: Visit, listing: Listing, effects: Effects) -> None:
        if not self._is_closed(listing):
            state, shown = self.state, listing.impression
            state.closed_impressions += ((shown.id, shown.time_ms),)
            if not listing.clicks and listing.is_typing(self.rules.typing_pause_ms):
                effects.counts["typing_impressions"] += 1
                return
            history = visit.history(shown.time_ms, listing.number) if listing.number else ()
            effects.pages.append(
                Page(
                    state.app,
                    state.id,
                    state.user,
                    shown,
                    visit.page_clicks(listing),
                    history,
                    state.encodings,
                    listing.is_continued(),
                    state.client,
                )
            )

    def _is_closed(self, listing: Listing) -> bool:
        return (listing.impression.id, listing.impression.time_ms) in self.state.closed_impressions

    def _page_has_gone(self, click: Click) -> bool:
        visit = self.timeline.visit_at(click.time_ms)
        listing = visit and visit.listing(click.impression, click.result)
        return bool(listing and self._is_closed(listing))

    def _give_up_waiting(self, through_ms: int, effects: Effects) -> None:
        waiting = self.timeline.waiting
        while waiting and waiting[0].time_ms <= through_ms:
            click = waiting.pop(0)
            was_shown = any(shown == click.impression for shown, _ in self.state.closed_impressions)
            effects.orphan("impression_closed" if was_shown else "impression_unknown", click)
            self._remember([click], effects.clock_ms)

    def _remember(self, events: list[Event], clock_ms: int) -> None:
        state, late_after_ms = self.state, self.rules.late_after_ms
        oldest_ms = clock_ms - late_after_ms
        fresh, latest_ms = [], NO_TIME
        for event in events:
            if (time_ms := event.time_ms) >= oldest_ms:
                fresh.append((fingerprint(identity(event)), time_ms))
                latest_ms = time_ms if time_ms > latest_ms else latest_ms
        if fresh:
            earlier = [seen for seen in state.closed_events if seen[1] >= oldest_ms] if state.closed_events else ()
            state.closed_events = (*earlier, *fresh)
            state.forget_ms = max(state.forget_ms, latest_ms + late_after_ms + 1)
        # An id in endless use must not grow without bound. No more lists than this can be open at once.
        state.closed_impressions = state.closed_impressions[-self.rules.max_session_events :]

    def _publish_current(self, effects: Effects) -> None:
        if visit := self.timeline.current():
            self._publish(visit, None, effects)

    def _publish(self, visit: Visit, next_event_ms: int | None, effects: Effects) -> None:
        state = self.state
        if visit.clicks:
            visit.find_domains(state.app, effects.domain_of, next_event_ms is not None)
        counters = visit.counters(next_event_ms)
        if counters is state.published or (not counters.urls and visit.listings[0].impression.provisional):
            return
        if counters != state.published:
            state.published = counters
            state.version = next_version(state.version, self.timeline.latest_ms)
            effects.signals.append(signal(state, effects.clock_ms))


def signal(state: SessionState, clock_ms: int) -> RerankSignal:
    counters = state.published or Counters(NO_TIME, {}, {})
    signal_id = record_id("signal", state.app, state.id, state.version)
    urls, as_sent = counters.urls, counters.as_sent
    urls = {as_sent.get(name, name): count for name, count in urls.items()} if as_sent else urls
    return RerankSignal(
        signal_id, state.app, clock_ms if clock_ms > 0 else 0, state.id, state.version, urls, counters.domains
    )


def _dwell(click: Click) -> int:
    return -1 if click.dwell_ms is None else click.dwell_ms
