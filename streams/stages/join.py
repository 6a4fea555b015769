"""The join stage: UBI's query records name no session, so they meet their events here first."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any, Final

import msgspec

from models.keys import digest
from models.session.searches import Asked, Piece, Search
from streams.errors import BadRecordError
from streams.formats.validate import check_not_late, reject
from streams.stages.base import Stage, Start, pack
from streams.stages.messages import Envelope, Hop, Inbox, Routed, RoutedPiece
from streams.stages.orders import Forget, Order
from streams.stages.watermarks import Mark, Watermark
from streams.stores.base import Changes

_SEARCH: Final = msgspec.msgpack.Decoder(Search)


class _State(msgspec.Struct, array_like=True, gc=False):
    inbox: Inbox
    sent: int = 0


class JoinStage(Stage):
    """It holds nothing back: a list is sent on at once, and sent again as more of it becomes known."""

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        topology, residents = self._topology, self._store.residents(self._name)
        self._state = start.decoded(_State) or _State(Inbox(Watermark()))
        self._watermark = self._state.inbox.watermark
        self._watermark.expect([str(source) for source in topology.route_tasks()])
        self._hop: Hop[Routed] = Hop(self._name, topology.sessions)
        self._searches = {(search.app, search.id): search for search in map(_SEARCH.decode, residents)}
        self._timers = sorted((search.last_ms(), name) for name, search in self._searches.items())
        self.changed: set[tuple[str, str]] = set()

    @property
    def clock_ms(self) -> int:
        return self._watermark.clock_ms

    def process(self, envelopes: Iterable[Envelope[RoutedPiece]]) -> None:
        for envelope in envelopes:
            for routed in self._state.inbox.fresh(envelope):
                self._apply(routed)
            if envelope.mark:
                self._watermark.update(envelope.source, envelope.mark, self._settings.clock.idle_after_ms)
                self._forget_old()

    def take_changes(self) -> Changes:
        residents = {
            digest(*name): pack(self._searches[name]) if name in self._searches else None for name in self.changed
        }
        self.changed.clear()
        return Changes(pack(self._state), self._status(), residents)

    def _obey(self, orders: Sequence[Order]) -> None:
        if any(isinstance(order, Forget) for order in orders):
            for name, search in list(self._searches.items()):
                pieces: list[Piece] = [*search.asked, *search.met]
                if any(self._is_forgotten(search.app, search.user, piece) for piece in pieces):
                    del self._searches[name]
                    self.changed.add(name)

    def _is_forgotten(self, app: str, user: str, piece: Piece) -> bool:
        orders, time_ms = self._orders, piece.time_ms
        if isinstance(piece, Asked):
            return bool(
                orders.forgets("query", app, piece.query, time_ms)
                or orders.forgets_person(app, piece.client, user, time_ms)
            )
        return bool(orders.forgets_person(app, piece.session, user, time_ms))

    def _take_envelopes(self, broadcast: bool) -> list[tuple[str, int, Envelope[Any]]]:
        in_use = any(mark.joins for mark in self._watermark.marks.values())
        return (
            self._hop.take("sessions", Mark(self.clock_ms, close=self._watermark.closed), broadcast) if in_use else []
        )

    def _apply(self, routed: RoutedPiece) -> None:
        """A click or conversion has also gone straight to its session, and is counted there."""
        name, piece, rules = (routed.app, routed.search), routed.piece, self._settings.session
        search = self._searches.get(name) or Search(*name)
        is_whole_record = isinstance(piece, Asked) or piece.only_seen
        if self._orders.forgotten and self._is_forgotten(routed.app, routed.user, piece):
            if is_whole_record:
                self._skip("(forgotten)")
            if self._searches.pop(name, None):
                self.changed.add(name)
            return
        if piece in search:
            if is_whole_record:
                self._duplicate(routed.source)
            return
        try:
            check_not_late(piece.time_ms, self.clock_ms, rules.late_after_ms)
            if len(search.asked) + len(search.met) >= rules.max_session_events:
                raise BadRecordError(f"`query_id` has {rules.max_session_events:,} records, the limit", "too_large")
        except BadRecordError as error:
            if is_whole_record:
                self._reject(reject(error, routed.raw, routed.source, self.clock_ms, routed.app))
            return
        self.counts["merged"] += is_whole_record
        self._searches[name] = search
        search.add(piece)
        search.user = search.user or routed.user
        heapq.heappush(self._timers, (search.last_ms(), name))
        self.changed.add(name)
        for session, revision in search.revisions(rules, self.clock_ms):
            onward = Routed(
                self._state.sent, self.clock_ms, routed.app, session, search.user, revision, routed.source, b""
            )
            self._hop.add(self._topology.session_partition(routed.app, session), onward)
            self._state.sent += 1

    def _forget_old(self) -> None:
        rules = self._settings.session
        oldest_ms = self.clock_ms - rules.session_timeout_ms - rules.late_after_ms
        while self._timers and self._timers[0][0] < oldest_ms:
            _, name = heapq.heappop(self._timers)
            if name in self._searches and self._searches[name].last_ms() < oldest_ms:
                del self._searches[name]
                self.changed.add(name)
