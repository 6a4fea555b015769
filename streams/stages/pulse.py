"""The sessions stage's work for drift: what the queries stage must hear of long before pages close."""

from collections.abc import Callable, Sequence
from typing import Final

from models.events import Click
from models.options import MINUTE
from models.pages import FirstClick, has_clicked_for
from models.session.census import Census
from models.session.glimpses import BusyQueries
from models.session.session import Session
from models.session.visit import Listing
from streams.stages.messages import Counted, Glimpse, Hop, Routed, ToQueries
from streams.stages.topology import Topology

_LATE_CLICKS_A_CLIENT: Final = 3
_GLIMPSED_RESULTS: Final = 30


class Pulse:
    def __init__(self, census: Census, topology: Topology, hop: Hop[ToQueries], number: Callable[[], int]) -> None:
        """`number` gives the hop's next `seq`."""
        self._census = census
        self._topology = topology
        self._hop = hop
        self._number = number
        self._busy = BusyQueries(topology.sessions)

    def note(self, session: Session, strays: Sequence[Click], clock_ms: int) -> None:
        """The session has taken an event or a revision, before which it had these stray clicks."""
        state, timeline = session.state, session.timeline
        if timeline.has_strayed:
            self._census.recount_strays(state.app, strays, timeline.strays())
        listings = timeline.visits[-1].listings if timeline.visits else ()
        listing = listings[-1] if listings else None
        if listing and listing.clicks and listing.impression.time_ms > state.glimpsed_ms:
            shown, first = listing.impression, listing.clicks[0]
            # The number is spent whether or not it is sent, so that numbers do not depend on what is in memory.
            seq, state.glimpsed_ms = self._number(), shown.time_ms
            # In a backlog, clicks that run far ahead of the clock come in no useful order.
            usable = first.click.time_ms < clock_ms + 2 * MINUTE and not (shown.offset or shown.sorted_or_filtered)
            if usable and not _is_repeated(listings) and self._busy.takes(state.app, shown.query, clock_ms):
                time_ms = min(first.click.time_ms, clock_ms + MINUTE)
                click = FirstClick(state.who(), time_ms, shown.results[:_GLIMPSED_RESULTS], first.position)
                partition = self._topology.query_partition(state.app, shown.query)
                self._hop.add(partition, Glimpse(seq, clock_ms, state.app, shown.query, click))

    def note_too_late(self, routed: Routed, clock_ms: int) -> None:
        name = f"late {routed.source.client or routed.user or routed.session}"
        if self._census.quota.take(name, _LATE_CLICKS_A_CLIENT, 10 * MINUTE, clock_ms):
            self._census.period(routed.app, clock_ms).late += 1

    def report(self, clock_ms: int) -> None:
        for traffic in self._census.finished(clock_ms):
            counted = Counted(self._number(), clock_ms, traffic)
            for partition in range(self._topology.queries):
                self._hop.add(partition, counted)


def _is_repeated(listings: Sequence[Listing]) -> bool:
    return len(listings) > 1 and has_clicked_for(listings[-1].impression.query, listings[:-1])
