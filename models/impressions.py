"""Closed impressions: result lists that take no more clicks, with the clicks that they took."""

from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter
from typing import Final, NamedTuple

from msgspec import Struct

from models.events import NEVER, Impression
from models.keys import fingerprint, rates_name, record_id
from models.records import FeedbackResult, FeedbackSession
from models.sessions.counters import Counters

_SATISFIED: Final = attrgetter("satisfied")

Who = tuple[str, str, str]
"""A session, its user, and its client if that is not trusted. The last two may be empty."""


class FirstClick(Struct, array_like=True, gc=False):
    """The first click on an impression that is still open."""

    who: Who
    time_ms: int
    results: list[str]
    position: int


class JudgedClick(Struct, array_like=True, gc=False):
    position: int
    """Index into the impression's results."""
    time_ms: int
    satisfied: bool
    dwell_ms: int = 0
    converted: bool = False


class PastImpression(Struct, array_like=True, gc=False):
    impression: Impression
    clicks: list[JudgedClick]

    def clicked(self) -> list[str]:
        return [self.impression.results[click.position] for click in self.clicks]

    def skipped(self) -> list[str]:
        """The results above the lowest click that were passed over."""
        clicked = {click.position for click in self.clicks}
        return [name for n, name in enumerate(self.impression.results[: max(clicked, default=0)]) if n not in clicked]


class RankerUse(IntEnum):
    """What the ranker takes from a closed impression."""

    NOTHING = 0
    EXAMPLE = 2


class ClosedImpression(Struct, array_like=True, gc=False):
    app: str
    session: str
    user: str
    impression: Impression
    clicks: list[JudgedClick]
    history: Sequence[PastImpression] = ()
    """The session's earlier impressions, oldest first, as they stood when this one was shown.

    Only the ranker's examples carry them whole. The rest carry only the clicked ones, down to their lowest click.
    """
    encodings: dict[int, bytes] | None = None
    client: str = ""
    ranker_use: RankerUse = RankerUse.NOTHING
    counters: Counters | None = None
    """In an example, the session's counters as they stood when this impression was shown."""
    is_late: bool = False
    """It closed later than its own events would have had it close."""
    was_shown: bool = False
    """It has closed before, without a click, and its showing was counted then."""
    is_followed: bool = False
    """Its session searched again, and so may go on after this has closed."""

    def teaches_ranking(self) -> bool:
        """Unlike goals, rates and weights are learned from filtered lists and browse pages too."""
        return bool(self.clicks) and not self.impression.is_sorted()

    def is_satisfied(self) -> bool:
        return any(map(_SATISFIED, self.clicks))

    def query_name(self) -> tuple[str, str]:
        return self.app, rates_name(self.impression.query, self.impression.filters)

    def person(self) -> int:
        """Sixteen bits tell a few people apart, and are too few to identify anybody. Named users are negative."""
        person = fingerprint(self.impression.query, self.user or self.client or self.session) >> 48
        return ~person if self.user else person

    def is_trainable(self) -> bool:
        return not why_untrainable(self.impression)

    def clicked_positions(self) -> list[int]:
        """Each clicked position once, in the order of first clicks."""
        positions = []
        for click in self.clicks:
            if click.position not in positions:
                positions.append(click.position)
        return positions


class ArmTotals(NamedTuple):
    """What came of the impressions in one arm of an experiment."""

    sessions: float = 0
    pages: float = 0
    """Searches. All of a session's lists for one query and its filters are one search."""
    clicked: float = 0
    satisfied: float = 0
    """Searches with a satisfied click."""
    reciprocal_rank: float = 0
    """Of each search's first satisfied click."""
    conversions: float = 0
    value: float = 0
    people: float = 0


class Purchase(NamedTuple):
    """A session's conversions on one result. Its names are hashes."""

    result: int
    value: float
    action: int
    order: int
    """0 if the last conversion had no id."""

    def repeats(self, other: "Purchase") -> bool:
        """A cart and its purchase are one, and so is a purchase that is logged again. Two orders are two."""
        is_another_order = self.action == other.action and self.order and other.order and self.order != other.order
        return self.result == other.result and not is_another_order


class Visit(Struct, array_like=True, gc=False):
    """What one session of a named user leaves in that user's record."""

    liked: list[int] = []
    """The hashes of the results that satisfied."""
    bought: list[Purchase] = []


class SessionOutcome(Struct, array_like=True, gc=False):
    """What the ranker needs of a closed session beyond its examples."""

    app: str
    session: str
    user: str
    time_ms: int
    arms: dict[str, ArmTotals]
    """Negative totals take earlier ones back. Conversions with no arm are under "", for the user's last arm."""
    late_conversions: dict[str, str]
    """The results whose conversion no closed impression carries, each with its cause if it counts as an orphan."""
    closed_ms: int = NEVER
    visit: Visit | None = None
    """It replaces any that was sent for this session before."""


def why_untrainable(shown: Impression) -> str:
    """The name under which the funnel counts a list that can teach no goals, or "" if it can."""
    if not shown.results:
        return "unused_pages.no_results"
    if not shown.query:
        return "unused_pages.no_query"
    if shown.sorted_or_filtered:
        return "unused_pages.sorted" if shown.is_sorted() else "unused_pages.filtered"
    return ""


def has_clicked_for(query: str, earlier: Sequence[PastImpression]) -> bool:
    """Whether a session has already shown what it wants from a query."""
    return any(past.clicks and past.impression.query == query for past in earlier)


def feedback_session(
    app: str, session: str, shown: Impression, clicks: list[JudgedClick], version: int, clock_ms: int
) -> FeedbackSession:
    """The results of an impression, down to the lowest one clicked."""
    order = 0
    results: list[FeedbackResult] = []
    for click in clicks:
        if click.position >= len(results):
            results += map(FeedbackResult, (shown.as_sent or shown.results)[len(results) : click.position + 1])
        result = results[click.position]
        if not result.clicked:
            order += 1
            result.clicked = True
            result.click_order = order
        if click.satisfied:
            result.satisfied = True
        if click.converted:
            result.converted = True
    return FeedbackSession(
        record_id("feedback", app, session, shown.id, shown.time_ms),
        app,
        clock_ms,
        shown.id,
        session,
        shown.query,
        shown.offset,
        shown.sorted_or_filtered,
        results,
        shown.arm or None,
        version,
    )
