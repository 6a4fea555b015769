"""A page: a result list that takes no more clicks, with the clicks that it took."""

from collections.abc import Sequence, Sized
from typing import Protocol

from msgspec import Struct

from models.events import Impression
from models.keys import record_id
from models.records import FeedbackResult, FeedbackSession

Who = tuple[str, str, str]
"""A session, its user, and its client if that is not trusted. The last two may be empty."""


class FirstClick(Struct, array_like=True, gc=False):
    """Of a page that is still open."""

    who: Who
    time_ms: int
    results: list[str]
    position: int


class PageClick(Struct, array_like=True, gc=False):
    position: int
    """Index into the impression's results."""
    time_ms: int
    satisfied: bool
    dwell_ms: int = 0


class PastPage(Struct, array_like=True, gc=False):
    impression: Impression
    clicks: list[PageClick]

    def clicked(self) -> list[str]:
        return [self.impression.results[click.position] for click in self.clicks]

    def skipped(self) -> list[str]:
        """The results above the lowest click that were passed over."""
        clicked = {click.position for click in self.clicks}
        return [name for n, name in enumerate(self.impression.results[: max(clicked, default=0)]) if n not in clicked]


class Page(Struct, array_like=True, gc=False):
    app: str
    session: str
    user: str
    impression: Impression
    clicks: list[PageClick]
    history: Sequence[PastPage] = ()
    """The session's latest pages, oldest first, as they stood when this one was shown."""
    encodings: dict[int, bytes] | None = None
    continued: bool = False
    """The user went on to the list's next page, so a lack of clicks here is no failed search."""
    client: str = ""

    def clicked_positions(self) -> list[int]:
        """Each clicked position once, in the order of first clicks."""
        positions = []
        for click in self.clicks:
            if click.position not in positions:
                positions.append(click.position)
        return positions


class _Clicked(Protocol):
    @property
    def impression(self) -> Impression: ...

    @property
    def clicks(self) -> Sized: ...


def has_clicked_for(query: str, earlier: Sequence[_Clicked]) -> bool:
    """Whether a session has already shown what it wants from a query."""
    return any(page.clicks and page.impression.query == query for page in earlier)


def feedback_session(page: Page, clock_ms: int) -> FeedbackSession:
    """The results of a clicked page, down to the lowest one clicked."""
    shown, order = page.impression, 0
    results: list[FeedbackResult] = []
    for click in page.clicks:
        if click.position >= len(results):
            results += map(FeedbackResult, (shown.as_sent or shown.results)[len(results) : click.position + 1])
        result = results[click.position]
        if not result.clicked:
            result.clicked, result.click_order = True, (order := order + 1)
        if click.satisfied:
            result.satisfied = True
    return FeedbackSession(
        record_id("feedback", page.app, page.session, shown.id, shown.time_ms),
        page.app,
        clock_ms,
        shown.id,
        page.session,
        shown.query,
        shown.offset,
        shown.sorted_or_filtered,
        results,
    )
