"""Closing a session: when each part of it is due, and how what it says then differs from what was published before."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Final

from models.events import COUNT_NAMES, NO_TIME, Click, Conversion, Dwell, Event, Impression, shared_list
from models.impressions import (
    ArmTotals,
    ClosedImpression,
    JudgedClick,
    PastImpression,
    RankerUse,
    SessionOutcome,
    Visit,
    feedback_session,
    why_untrainable,
)
from models.records import FeedbackSession
from models.sessions.outcomes import outcome_of
from models.sessions.rules import SessionRules
from models.sessions.session import Moment, PublishedList, PublishedWindow, Session
from models.sessions.window import HISTORY, Search, Window
from models.tally import Occurrence, Tally

NO_CLICK: Final = "unused_pages.no_click"
_TYPING: Final = "typing_impressions"
_TWICE: Final = "logged_twice"
_SHARED: Final = "notice.shared_session"
_MOMENT: Final = itemgetter(0)

Closing = tuple[Moment, Window, Search | None]
"""One search closes ahead of its window, or else the whole window does."""


def closings(session: Session, windows: list[Window]) -> list[Closing]:
    """Those that are still to come, with the next one last."""
    quiet_ms = session.quiet_ms
    pending: list[Closing] = []
    for window in windows:
        at_ms = window.closes_ms
        for search in window.searches:
            if (own_ms := search.closes_ms) < at_ms and search.name() not in session.lists:
                moment = own_ms if own_ms > quiet_ms else quiet_ms, own_ms, search.impression.time_ms
                pending.append((moment, window, search))
        for next_ms in (*window.closes_again_ms, None):
            moment = at_ms if at_ms > quiet_ms else quiet_ms, at_ms, window.started_ms
            # Of the closings that a late event has put off, the last says all that the others would.
            if moment > session.closed and (next_ms is None or next_ms > quiet_ms):
                pending.append((moment, window, None))
            at_ms = next_ms or at_ms
    pending.sort(key=_MOMENT, reverse=True)
    return pending


class Outlet:
    """Takes what a publisher gives out. This one drops it."""

    def send_feedback(self, record: FeedbackSession) -> None:
        return

    def send_impression(self, closed: ClosedImpression, moment: Moment, clock_ms: int) -> None:
        return

    def send_outcome(self, outcome: SessionOutcome, clock_ms: int) -> None:
        return

    def ranker_use(self, closed: ClosedImpression, moment: Moment, clock_ms: int) -> RankerUse:
        return RankerUse.NOTHING

    def is_dropped(self, app: str, time_ms: int) -> bool:
        """Whether the app's sessions of this time are no longer kept."""
        return False


class Publisher:
    """Each closing says what the events before its own time say, so a late run ends as a punctual one does."""

    def __init__(self, rules: SessionRules, tally: Tally, outlet: Outlet) -> None:
        self._rules = rules
        self._tally = tally
        self._outlet = outlet

    def close(self, session: Session, closing: Closing, clock_ms: int) -> None:
        moment, window, alone = closing
        for search in (alone,) if alone else window.searches:
            old = session.lists.get(search.name())
            if old is None or old.revision != session.revision:
                self._close_search(session, window, search, old, moment, clock_ms)
        if alone is None:
            self._close_window(session, window, moment[1], clock_ms)
            session.note_closed(moment)

    def retract_windows(self, session: Session, windows: list[Window], clock_ms: int) -> None:
        """Takes back what was published of windows that a late event has moved, or joined to another."""
        for start_ms in sorted(session.windows.keys() - {window.started_ms for window in windows}):
            old = session.windows.pop(start_ms)
            self._recount(session, old.counts, {})
            self._retract_arms(session, start_ms, old, clock_ms)

    def set_fate(self, session: Session, shown: Impression, new: PublishedList | None) -> None:
        """Counts a list under its new fate, and no longer under its old one. With none, it has been withdrawn."""
        old = session.lists.pop((shown.id, shown.time_ms), None)
        if new:
            session.lists[shown.id, shown.time_ms] = new
        old_fate = old.fate if old else ""
        if (fate := new.fate if new else "") != old_fate:
            self._recount(session, _effects(old_fate, shown), _effects(fate, shown), [(fate, shown)])

    def count_as_erased(self, session: Session) -> None:
        """Its events are about to go, and the funnel must not wait for those that have not closed."""
        kinds = list(map(type, session.events))
        reactions = kinds.count(Click) + kinds.count(Conversion)
        reactions -= sum(window.reactions for window in session.windows.values())
        lists = kinds.count(Impression) - len(session.lists)
        self._recount(session, {}, {"erased_clicks": reactions, "unused_pages.erased": lists})

    def _close_search(
        self, session: Session, window: Window, search: Search, old: PublishedList | None, moment: Moment, clock_ms: int
    ) -> None:
        shown = search.impression
        clicks = window.judged(search.clicks, moment[1])
        is_twice = False
        for twin in search.twins:
            earlier = session.lists.get((twin.id, twin.time_ms))
            self._publish(session, twin, [], earlier, _TWICE, clock_ms)
            # A late original takes the place of a twin that has been learned from, and is not learned again.
            is_twice |= bool(clicks and earlier and earlier.version)
        if is_twice:
            fate = _TWICE
        elif not clicks and search.is_edited(self._rules.typing_pause_ms) and (old is None or old.fate == _TYPING):
            fate = _TYPING
        else:
            fate = why_untrainable(shown) or ("" if clicks else NO_CLICK)
            # A list goes to learning when it first closes, and once more if it gets its first click only after that.
            if old is None or (not old.version and (clicks or fate != old.fate)):
                user = session.user_before(moment[1]) if session.users else ""
                closed = ClosedImpression(session.app, session.id, user, shown, clicks, (), None, session.client)
                closed.is_late = moment[0] > moment[1]
                closed.was_shown = old is not None and old.fate == NO_CLICK
                if clicks:
                    closed.ranker_use = self._outlet.ranker_use(closed, moment, clock_ms)
                    _prepare(closed, session, window, search)
                self._outlet.send_impression(closed, moment, clock_ms)
        published = self._publish(session, shown, clicks, old, fate, clock_ms)
        published.revision = session.revision if moment[1] > session.events[-1].time_ms else 0

    def _publish(
        self,
        session: Session,
        shown: Impression,
        clicks: list[JudgedClick],
        old: PublishedList | None,
        fate: str,
        clock_ms: int,
    ) -> PublishedList:
        """Publishes the list's feedback session if that has changed. Once it has one, its fate stays as it is."""
        verdicts: dict[int, int] = {}
        for click in clicks:
            if click.satisfied or click.position not in verdicts:
                verdicts[click.position] = click.satisfied + click.converted
        new = PublishedList(fate, 0, shared_list(*verdicts.items()))
        if old and old.version:
            new.fate = old.fate
            new.version = old.version
        if new.verdicts != (old.verdicts if old else []):
            new.version += 1
            self._outlet.send_feedback(feedback_session(session.app, session.id, shown, clicks, new.version, clock_ms))
        self.set_fate(session, shown, new)
        return new

    def _close_window(self, session: Session, window: Window, before_ms: int, clock_ms: int) -> None:
        old = session.windows.get(window.started_ms) or PublishedWindow()
        joined = len(window.clicks)
        losses: list[tuple[str, Event]] = []
        uncredited: dict[str, str] = {}
        if window.conversions or window.closes_again_ms:
            joined = sum(click.time_ms < before_ms and type(click.event) is Click for click in window.clicks)
        for conversion, cause in window.conversion_causes(before_ms) if window.conversions else ():
            joined += not cause
            losses += [(f"orphan_conversions.{cause}", conversion)] * bool(cause)
            if (credit := (window.converted_ms[conversion.result], conversion.result)) not in session.credited:
                session.credited += (credit,)
                uncredited[conversion.result] = cause
        if window.strays or window.unshown or window.repeats or window.early_dwells:
            losses += [loss for loss in self._losses(session, window, before_ms) if loss[1].time_ms < before_ms]
        if len(session.users) > 1 and len({search.impression.person for search in window.searches} - {0}) > 1:
            losses.append((_SHARED, window.searches[-1].impression))
        user = session.user_before(before_ms) if session.users else ""
        counts = {"sessions": int(bool(window.searches)), "joined": joined}
        new = session.windows[window.started_ms] = PublishedWindow(counts, joined, user)
        new.arms, new.visit = outcome_of(window, before_ms, bool(user))
        for name, event in losses:
            new.reactions += isinstance(event, Click | Conversion)
            for key, count in _effects(name, event).items():
                counts[key] = counts.get(key, 0) + count
        self._recount(session, old.counts, counts, losses)
        if has_changed := (new.arms, new.visit, user) != (old.arms, old.visit, old.user):
            self._retract_arms(session, window.started_ms, old, clock_ms)
        # The ranker must hear of a user who logged in on the way, or it could not forget the whole of their session.
        if uncredited or (
            has_changed and (new.arms or new.visit or (user and session.users[0][0] > window.started_ms))
        ):
            arms = new.arms if has_changed else {}
            outcome = SessionOutcome(session.app, session.id, user, window.started_ms, arms, uncredited)
            outcome.visit = new.visit if has_changed else None
            self._outlet.send_outcome(outcome, clock_ms)

    def _losses(self, session: Session, window: Window, before_ms: int) -> Iterable[tuple[str, Event]]:
        """The clicks and dwells that have joined nothing, each with its name in the funnel."""
        early = [dwell for dwells in (window.early_dwells or {}).values() for dwell in dwells]
        for stray in (*window.strays, *early):
            if type(stray) is Dwell:
                yield "notice.dwell_without_click", stray
            elif type(stray) is Click and stray.time_ms + self._rules.session_timeout_ms <= before_ms:
                is_too_late = stray.time_ms < session.shed_ms or self._outlet.is_dropped(session.app, stray.time_ms)
                yield "orphan_clicks.too_late" if is_too_late else "orphan_clicks.impression_unknown", stray
        yield from (("orphan_clicks.result_not_shown", click) for click in window.unshown)
        yield from ((_TWICE, event) for event in window.repeats)

    def _retract_arms(self, session: Session, start_ms: int, old: PublishedWindow, clock_ms: int) -> None:
        if old.arms or old.visit:
            arms = {arm: ArmTotals(*(-total for total in totals)) for arm, totals in old.arms.items()}
            outcome = SessionOutcome(session.app, session.id, old.user, start_ms, arms, {}, visit=old.visit and Visit())
            self._outlet.send_outcome(outcome, clock_ms)

    def _recount(
        self, session: Session, old: dict[str, int], new: dict[str, int], examples: Sequence[tuple[str, Event]] = ()
    ) -> None:
        for name in new | old:
            if change := new.get(name, 0) - old.get(name, 0):
                self._tally.count(session.app, name, change)
        noted = old.copy()
        for name, event in examples:
            noted[name] = noted.get(name, 0) - 1
            if noted[name] < 0 and name:
                self._tally.note(session.app, name, Occurrence(None, session.id, event), 0)


def add_context(closed: ClosedImpression, session: Session, window: Window, earlier: int) -> None:
    """Adds what a request for the impression would have found. `earlier` searches of the window came before it."""
    time_ms = closed.impression.time_ms
    closed.history = window.history(time_ms, earlier)
    closed.counters = window.counters(time_ms, is_search=True)
    closed.counters.started_ms = NO_TIME
    closed.encodings = session.encodings


def _prepare(closed: ClosedImpression, session: Session, window: Window, search: Search) -> None:
    """Readies a clicked impression for learning. Only the ranker's few examples need the session's whole context."""
    shown = closed.impression
    for click in closed.clicks if window.conversions else ():
        if click.converted:
            session.credited += ((window.converted_ms[shown.results[click.position]], shown.results[click.position]),)
    if closed.ranker_use is RankerUse.EXAMPLE:
        closed.is_followed = search.next is not None
        add_context(closed, session, window, search.number)
    elif search.number:
        history = closed.history = []
        for earlier in window.searches[max(search.number - HISTORY, 0) : search.number]:
            if earlier.clicks and (clicks := window.judged(earlier.clicks, shown.time_ms, is_search=True)):
                past = earlier.impression
                results = past.results[: max([click.position for click in clicks]) + 1]
                history.append(PastImpression(Impression(past.time_ms, "", past.query, results, [], []), clicks))


def _effects(name: str, event: Event) -> dict[str, int]:
    """What counting one event under this name does to the tally."""
    if name == _TWICE:
        return {name: 1, "duplicates": 1, COUNT_NAMES[type(event)]: -1}
    if name.startswith("orphan_clicks."):
        return {name: 1, "orphan_clicks": 1}
    return {name: 1} if name else {}
