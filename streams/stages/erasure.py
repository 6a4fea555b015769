"""What orders to forget do to sessions: those that are open, and events that were on their way."""

from collections.abc import Callable, Sequence

from models.events import NEVER, NO_TIME, Erased, Event, Impression, Revision
from models.session.rules import SessionRules
from models.session.session import Session
from streams.stages.messages import Routed
from streams.stages.orders import Orders
from streams.stages.topology import session_key

ErasedSessions = dict[str, tuple[int, int]]
"""By key: the time through which each is erased, and when to stop looking. Their later events may not name the user."""


class Erasure:
    def __init__(
        self, orders: Orders, rules: SessionRules, erased: ErasedSessions, drop: Callable[[tuple[str, str]], None]
    ) -> None:
        self._orders = orders
        self._rules = rules
        self._erased = erased
        self._drop = drop

    def sweep(self, session: Session, clock_ms: int) -> bool:
        """Drops an open session, or blanks its queries. Returns whether it did the second."""
        state, events = session.state, session.timeline.events()
        first_ms = min((event.time_ms for event in events), default=0)
        if through_ms := self._orders.forgets_person(state.app, state.id, state.user, first_ms):
            self._erase((state.app, state.id), max(session.timeline.latest_ms, clock_ms), through_ms)
            return False
        if blanked := self._blank_queries(state.app, events):
            state.encodings = None
        return blanked

    def stops(self, routed: Routed) -> bool:
        """Whether this event belongs to a session that is erased."""
        name, event = (routed.app, routed.session), routed.event
        if isinstance(event, Erased):
            self._erase(name, event.time_ms, event.through_ms)
            return True
        events: Sequence[Event] = event.impressions if isinstance(event, Revision) else [event]
        time_ms = min((one.time_ms for one in events), default=NEVER)
        if through_ms := self._orders.forgets_person(*name, routed.user, time_ms):
            self._erase(name, time_ms, through_ms)
        self._blank_queries(routed.app, events)
        return time_ms <= self._erased.get(session_key(*name), (NO_TIME, 0))[0]

    def expire(self, clock_ms: int) -> None:
        for key in [key for key, (_, until_ms) in self._erased.items() if until_ms <= clock_ms]:
            del self._erased[key]

    def _erase(self, name: tuple[str, str], time_ms: int, through_ms: int) -> None:
        until_ms = time_ms + self._rules.session_timeout_ms + self._rules.late_after_ms
        self._erased[session_key(*name)] = through_ms, until_ms
        self._drop(name)

    def _blank_queries(self, app: str, events: Sequence[Event]) -> bool:
        lists = (event for event in events if isinstance(event, Impression))
        forgotten = [shown for shown in lists if self._orders.forgets("query", app, shown.query, shown.time_ms)]
        for shown in forgotten:
            shown.query = ""
        return bool(forgotten)
