"""What the sessions stage gives out: signals and feedback sessions for users, and records for the queries stage."""

from collections import Counter, deque
from operator import attrgetter
from typing import Any, Final

from models.events import NEVER, Click, Impression
from models.impressions import ClosedImpression, RankerUse, SessionOutcome
from models.records import FeedbackSession, Record, RerankSignal
from models.sessions.closing import Outlet
from models.sessions.session import Moment, Session, SessionName
from models.sessions.traffic import FirstClickSampler
from models.sessions.window import Window, current
from models.watermarks import Watermark
from streams.stages.base import TaskContext
from streams.stages.encodings import SessionEncoder
from streams.stages.seen import SeenEvents
from streams.stages.signals import BoostReader
from streams.stages.texts import TextReader
from streams.state.messages import (
    Addressed,
    RepartitionWriter,
    RoutedFirstClick,
    RoutedImpression,
    RoutedOutcome,
    RoutedTraffic,
    ToQueries,
)
from streams.state.schema import SessionsCheckpoint

# First clicks are a sample that a restart changes. They take the numbers in between, and so move no other record's.
_SEQ_STEP: Final = 2**16
_STRAYS: Final = attrgetter("strays")
_UNSHOWN: Final = attrgetter("unshown")


class SessionOutput(Outlet):
    """What goes to the queries stage depends only on the envelopes read, so a second reading repeats it."""

    def __init__(
        self, context: TaskContext, checkpoint: SessionsCheckpoint, seen: SeenEvents, counts: Counter[str]
    ) -> None:
        ranking = context.settings.ranking
        self._topology = topology = context.topology
        self._checkpoint = checkpoint
        self._traffic = checkpoint.traffic
        self._seen = seen
        self._example_every_ms = ranking.example_every_ms
        self._counts = counts
        self.texts = TextReader(context.store)
        self._boosts = BoostReader(context.store, topology, ranking)
        self._encoder = SessionEncoder(context.store, ranking.encoder, self.texts) if ranking.encoder else None
        self._sampler = FirstClickSampler(topology.sessions)
        self._to_queries = RepartitionWriter[ToQueries](str(context.task), "queries", topology.queries)
        self._first_clicks: deque[RoutedFirstClick] = deque()
        self._signals: dict[SessionName, RerankSignal] = {}
        self._records: list[Record] = []
        self.has_impressions = False

    def refresh(self) -> None:
        self.texts.refresh()
        self._boosts.refresh()
        if self._encoder:
            self._encoder.refresh()

    def count_traffic(self, session: Session, event: Click | Impression, clock_ms: int) -> None:
        self._traffic.count(session, event, clock_ms)
        if (
            session.counts_as_traffic
            and not session.is_late
            and (found := self._sampler.sample(session, event, clock_ms))
        ):
            self._first_clicks.append(RoutedFirstClick(0, clock_ms, session.app, *found))

    def follow(self, session: Session, windows: list[Window], clock_ms: int) -> bool:
        """Brings the counters up to date with the windows. Returns whether some event has not found its list."""
        if window := current(windows):
            if look_up := self.texts.domains_of(session.app):
                for each in windows:
                    each.find_domains(look_up)
            if self._encoder:
                self._encoder.encode(session, window)
            session.update_counters(window)
            if signal := session.take_signal(clock_ms):
                self._boosts.add_to(signal, session.user_before() if session.users else "")
                self._signals[session.app, session.id] = signal
        has_strays = any(map(_STRAYS, windows)) or any(map(_UNSHOWN, windows))
        if session.strays_ms or (has_strays and session.counts_as_traffic and not session.is_late):
            self._traffic.recount_strays(session, windows)
        return has_strays

    def leave_out(self, session: Session) -> None:
        """The session has been erased."""
        self._traffic.leave_out(session)
        self._signals.pop((session.app, session.id), None)

    def send_early(self, through_ms: int, everything: bool = False) -> None:
        """Sends the traffic counts and first clicks up to this time, so that they keep their place among closings."""
        traffic = self._traffic
        clicks = self._first_clicks
        while True:
            if clicks and clicks[0].clock_ms < min(traffic.due_ms, through_ms + 1):
                click = clicks.popleft()
                click.seq = self._checkpoint.sent = self._checkpoint.sent + 1
                self._to_queries.add(self._topology.query_partition(click.app, click.query), click)
            elif traffic.due_ms <= (NEVER - 1 if everything else through_ms):
                at_ms = min(traffic.due_ms, through_ms)
                for report in traffic.take_first():
                    routed = RoutedTraffic(self._next_seq(), at_ms, report)
                    for partition in range(self._topology.queries):
                        self._to_queries.add(partition, routed)
            else:
                return

    def send_feedback(self, record: FeedbackSession) -> None:
        self._counts["feedback_sessions" if record.version == 1 else "amended_feedback_sessions"] += 1
        self._records.append(record)

    def send_impression(self, closed: ClosedImpression, moment: Moment, clock_ms: int) -> None:
        partition = self._topology.query_partition(closed.app, closed.impression.query)
        self._to_queries.add(partition, RoutedImpression(self._next_seq(), clock_ms, closed, moment[1]))
        self.has_impressions = True

    def send_outcome(self, outcome: SessionOutcome, clock_ms: int) -> None:
        partition = self._topology.summary_partition(outcome.app)
        self._to_queries.add(partition, RoutedOutcome(self._next_seq(), clock_ms, outcome))

    def ranker_use(self, closed: ClosedImpression, moment: Moment, clock_ms: int) -> RankerUse:
        # An untrusted sender could get round the limits by giving false times, so its time is the clock's.
        time_ms = clock_ms if closed.client else moment[1]
        return self._checkpoint.sampler.choose(closed, time_ms, self._example_every_ms, self._topology.sessions)

    def is_dropped(self, app: str, time_ms: int) -> bool:
        return self._seen.is_dropped(app, time_ms)

    def take_records(self) -> list[Record]:
        """They end with the latest signal of each session whose counters have changed since the last call."""
        records = [*self._records, *self._signals.values()]
        self._signals.clear()
        self._records = []
        return records

    def take_envelopes(self, watermark: Watermark, broadcast: bool) -> list[Addressed[Any]]:
        self.has_impressions = False
        return self._to_queries.take(watermark, broadcast)

    def _next_seq(self) -> int:
        self._checkpoint.sent = (self._checkpoint.sent // _SEQ_STEP + 1) * _SEQ_STEP
        return self._checkpoint.sent
