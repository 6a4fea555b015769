"""A visit: one use of a session id, from its first event to its end or timeout."""

from collections.abc import Callable
from typing import Final

from msgspec import Struct

from models.events import NEVER, Click, Conversion, Dwell, Event, Impression
from models.pages import PageClick, PastPage
from models.records import Count
from models.session.rules import SessionRules
from models.urls import registrable_domain

_HISTORY: Final = 8
_FIRST: Final = Count(0, 1), Count(1, 0)

DomainLookup = Callable[[str, str], str]
"""From an app and a result id to the catalogue's domain for it, or ""."""


class JoinedClick(Struct, gc=False):
    click: Click
    impression: Impression
    position: int
    next_ms: int = NEVER
    """When the user next searched or clicked."""
    reports: tuple[Dwell, ...] = ()


class Listing(Struct, gc=False):
    """An impression and the clicks that it has taken so far."""

    impression: Impression
    clicks: list[JoinedClick]
    number: int
    """How many lists came before it."""
    closes_ms: int = NEVER
    next: Impression | None = None

    def is_continued(self) -> bool:
        return (
            self.next is not None
            and self.next.query == self.impression.query
            and self.next.offset > self.impression.offset
        )

    def is_typing(self, pause_ms: int) -> bool:
        if self.next is None or self.next.time_ms - self.impression.time_ms > pause_ms or self.clicks:
            return False
        query, later = self.impression.query, self.next.query
        return query != later and (later.startswith(query[:-1]) or query.startswith(later))


class Counters(Struct, array_like=True, gc=False):
    started_ms: int
    """Tells one visit from the next."""
    urls: dict[str, Count]
    domains: dict[str, Count]
    as_sent: dict[str, str] | None = None
    """For each URL that came with tracking parameters, how it was spelt when it was first clicked."""


class Visit:
    """Takes events in time order. Every `closes_ms` is the first moment that no longer belongs."""

    __slots__ = (
        "_counted",
        "_counters",
        "_reuses_ids",
        "_with_domains",
        "clicks",
        "closes_ms",
        "conversions",
        "events",
        "listings",
        "orphans",
        "repeats",
        "rules",
        "unmatched_dwells",
    )

    def __init__(self, rules: SessionRules) -> None:
        self.rules = rules
        self.closes_ms = 0
        self.events: list[Event] = []
        self.listings: list[Listing] = []
        self.clicks: list[JoinedClick] = []
        self.conversions: tuple[Conversion, ...] = ()
        self.unmatched_dwells: tuple[Dwell, ...] = ()
        self.orphans: tuple[tuple[str, Click], ...] = ()
        self.repeats = 0
        self._counters: Counters | None = None
        self._counted = self._with_domains = 0
        self._reuses_ids = False

    def listing(self, impression_id: str, result: str | None = None) -> Listing | None:
        """The latest list shown under this id that has the result, or else the latest."""
        latest = None
        for listing in reversed(self.listings):
            if listing.impression.id == impression_id:
                if result is None or not self._reuses_ids or result in listing.impression.results:
                    return listing
                latest = latest or listing
        return latest

    def show(self, impression: Impression) -> None:
        time_ms = impression.time_ms
        if self.listings:
            if earlier := self.listing(impression.id):
                if _is_resend(impression, earlier):
                    self.repeats += 1
                    return
                self._reuses_ids = True
            self.listings[-1].next = impression
            self.listings[-1].closes_ms = time_ms + self.rules.impression_timeout_ms
        self._move_on(time_ms, time_ms)
        self.listings.append(Listing(impression, [], len(self.listings)))

    def click(self, click: Click, listing: Listing) -> bool:
        """Returns whether it has joined the list."""
        self.events.append(click)
        shown = listing.impression
        # A browser's clock can stamp a click before the list that it was made on.
        time_ms = click.time_ms if click.time_ms > shown.time_ms else shown.time_ms
        if time_ms >= listing.closes_ms:
            self.orphans += (("impression_closed", click),)
            return False
        try:
            joined = JoinedClick(click, shown, shown.results.index(click.result))
        except ValueError:
            self.orphans += (("result_not_shown", click),)
            return False
        click.impression, click.result = shown.id, shown.results[joined.position]  # One copy of each is kept.
        self._move_on(click.time_ms, time_ms)
        if listing.closes_ms != NEVER:
            listing.closes_ms = time_ms + self.rules.impression_timeout_ms
        listing.clicks.append(joined)
        self.clicks.append(joined)
        if self.unmatched_dwells:
            waiting, self.unmatched_dwells = self.unmatched_dwells, ()
            for dwell in waiting:
                self.report_dwell(dwell)
        return True

    def report_dwell(self, dwell: Dwell) -> None:
        """A report belongs to the latest click on its result, or waits for the first."""
        for joined in reversed(self.clicks):
            if joined.click.result == dwell.result and joined.click.impression == dwell.impression:
                joined.reports += (dwell,)
                self.recount()
                return
        self.unmatched_dwells += (dwell,)

    def convert(self, conversion: Conversion) -> None:
        self.conversions += (conversion,)
        self.recount()

    def stay_open(self, time_ms: int) -> None:
        self.closes_ms = time_ms + self.rules.session_timeout_ms

    def satisfied(self, joined: JoinedClick, before_ms: int = NEVER) -> bool | None:
        """The verdict from events before a moment; None if nothing had ended the dwell by then."""
        for conversion in self.conversions:
            if conversion.result == joined.click.result and conversion.time_ms < before_ms:
                return True
        dwell_ms = _dwell(joined, before_ms)
        return None if dwell_ms is None else dwell_ms >= self.rules.satisfied_dwell_ms

    def page_clicks(self, listing: Listing) -> list[PageClick]:
        """Clicks as they stood when the list closed. Later events may have arrived early, and must not count."""
        if not listing.clicks:
            return []
        closed_ms = listing.closes_ms if listing.closes_ms < self.closes_ms else self.closes_ms
        return [self._judged(joined, closed_ms, self.rules.satisfied_dwell_ms) for joined in listing.clicks]

    def history(self, time_ms: int, pages: int) -> list[PastPage]:
        """The last of the first so many pages, as a search at this time would find them: it ends any running dwell."""
        past = []
        for listing in self.listings[pages - _HISTORY if pages > _HISTORY else 0 : pages]:
            if listing.clicks or not listing.is_typing(self.rules.typing_pause_ms):
                clicks = []
                for joined in listing.clicks:
                    if (since_ms := time_ms - joined.click.time_ms) > 0:
                        clicks.append(self._judged(joined, time_ms, since_ms))
                past.append(PastPage(listing.impression, clicks))
        return past

    def counters(self, next_event_ms: int | None = None) -> Counters:
        """Counts the judged clicks. `next_event_ms` ends a dwell that is still running.

        It is the same object until something changes, and is never changed itself.
        """
        clicks, counters = self.clicks, self._counters or Counters(self.listings[0].impression.time_ms, {}, {})
        # Only the latest click can be unjudged.
        while self._counted < len(clicks) and (satisfied := self.satisfied(clicks[self._counted])) is not None:
            counters = _with(counters, clicks[self._counted], satisfied)
            self._counted += 1
        self._counters = counters
        if next_event_ms is None or self._counted == len(clicks):
            return counters
        return _with(counters, clicks[-1], next_event_ms - clicks[-1].click.time_ms >= self.rules.satisfied_dwell_ms)

    def recount(self) -> None:
        """An earlier click's verdict or domain may have changed."""
        self._counters, self._counted = None, 0

    def find_domains(self, app: str, domain_of: DomainLookup, again: bool = False) -> None:
        """Fills in the domains of clicked results. With `again`, it asks once more for those the catalogue lacked."""
        clicks = self.clicks
        for joined in clicks if again else clicks[self._with_domains :]:
            domains, result = joined.impression.domains, joined.click.result
            if domains[joined.position] is None:
                domains[joined.position] = registrable_domain(result)
            elif not domains[joined.position] and (found := domain_of(app, result)):
                domains[joined.position] = found
                self.recount()
        self._with_domains = len(clicks)

    def _judged(self, joined: JoinedClick, before_ms: int, running_ms: int) -> PageClick:
        """`running_ms` stands for a dwell that nothing had ended."""
        dwell_ms = _dwell(joined, before_ms)
        dwell_ms = running_ms if dwell_ms is None else dwell_ms
        satisfied = dwell_ms >= self.rules.satisfied_dwell_ms or bool(
            self.conversions and self.satisfied(joined, before_ms)
        )
        return PageClick(joined.position, joined.click.time_ms, satisfied, dwell_ms if dwell_ms > 0 else 0)

    def _move_on(self, stamped_ms: int, time_ms: int) -> None:
        if self.clicks and self.clicks[-1].next_ms == NEVER:
            self.clicks[-1].next_ms = stamped_ms
        if (closes_ms := time_ms + self.rules.session_timeout_ms) > self.closes_ms:
            self.closes_ms = closes_ms


def _is_resend(impression: Impression, earlier: Listing) -> bool:
    """Some trackers stamp a list again when they retry it."""
    shown = earlier.impression
    return impression.time_ms < earlier.closes_ms and (shown.query, shown.results) == (
        impression.query,
        impression.results,
    )


def _dwell(joined: JoinedClick, before_ms: int) -> int | None:
    dwell_ms = joined.click.dwell_ms
    for report in joined.reports:
        if report.time_ms < before_ms:
            dwell_ms = max(report.dwell_ms, dwell_ms or 0)
    return joined.next_ms - joined.click.time_ms if dwell_ms is None and joined.next_ms < before_ms else dwell_ms


def _with(counters: Counters, joined: JoinedClick, satisfied: bool) -> Counters:
    domain = joined.impression.domains[joined.position]
    domains = _plus(counters.domains, domain, satisfied) if domain else counters.domains
    name, as_sent, spellings = joined.click.result, counters.as_sent, joined.impression.as_sent
    if spellings and name not in counters.urls:
        as_sent = {**(as_sent or {}), name: spellings[joined.position]}
    return Counters(counters.started_ms, _plus(counters.urls, name, satisfied), domains, as_sent)


def _plus(counts: dict[str, Count], name: str, satisfied: bool) -> dict[str, Count]:
    more, count = counts.copy(), counts.get(name)
    more[name] = _FIRST[satisfied] if count is None else Count(count.sat + satisfied, count.unsat + (not satisfied))
    return more
