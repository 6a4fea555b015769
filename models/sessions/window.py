"""A session window: one use of a session id, from its first event to its end or timeout."""

from collections.abc import Callable, Iterator
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from models.events import NEVER, Click, Conversion, Dwell, Event, Impression
from models.impressions import ArmTotals, JudgedClick, PastImpression
from models.sessions.counters import Counters
from models.sessions.rules import SessionRules
from models.urls import Respellings

HISTORY: Final = 8
"""How many of a window's earlier impressions the models look back on."""
# Some trackers give every list the same id. A click searches only this many of them, which bounds its cost.
_IMPRESSIONS_SEARCHED: Final = 20
# Most windows are shorter than this, and an index would cost them more than it saves.
_UNINDEXED_IMPRESSIONS: Final = 8
# A double click, or a tracker that fires twice, logs one action again within this time.
_REPEAT_MS: Final = 1000

DomainLookup = Callable[[str], Callable[[str], str] | None]
"""From an app, if it has a catalogue, to a function that gives a result's domain there, or ""."""
_Target = tuple[str, str]
"""An impression id and a result id."""


class JoinedClick(Struct, gc=False):
    click: Click
    impression: Impression
    position: int
    next_ms: int = NEVER
    """When the user next searched or clicked."""
    reports: tuple[Dwell, ...] = ()
    is_implied: bool = False
    """It stands for a conversion that had no click before it."""


class OpenImpression(Struct, gc=False):
    """An impression in a window, and the clicks that it has taken so far."""

    impression: Impression
    clicks: list[JoinedClick]
    number: int
    """How many impressions came before it."""
    namesake: "OpenImpression | None" = None
    """The previous impression with the same id."""
    closes_ms: int = NEVER
    next: Impression | None = None
    is_closed: bool = False
    """It has been sent on, and stays only as history."""
    respellings: Respellings | None = None

    def position_of(self, result: str) -> int | None:
        """Where the list shows a result, even if its id has been rewritten on the way."""
        try:
            return self.impression.results.index(result)
        except ValueError:
            self.respellings = self.respellings or Respellings(self.impression.results)
            return self.respellings.position(result)

    def is_continued(self) -> bool:
        shown = self.impression
        return self.next is not None and self.next.query == shown.query and self.next.offset > shown.offset

    def is_typing(self, pause_ms: int) -> bool:
        if self.next is None or self.next.time_ms - self.impression.time_ms > pause_ms or self.clicks:
            return False
        query = self.impression.query
        later = self.next.query
        return query != later and (later.startswith(query[:-1]) or query.startswith(later))


class _Outcomes:
    """Dwell reports and conversions. Most windows have none, so a window makes this only when it needs it."""

    __slots__ = ("clicked", "conversions", "converted_ms", "indexed", "latest_clicks", "unmatched")

    def __init__(self) -> None:
        self.conversions: list[Conversion] = []
        """Each names its result as the list that showed it does."""
        self.converted_ms: dict[str, int] = {}
        """The time of each result's first conversion."""
        self.clicked: set[str] = set()
        self.unmatched: dict[_Target, list[Dwell]] = {}
        """Reports that wait for their click."""
        self.latest_clicks: dict[_Target, JoinedClick] = {}
        self.indexed = 0
        """How many of the window's clicks `latest_clicks` and `clicked` cover."""


class SessionWindow:
    """Takes events in time order. Every `closes_ms` is the first moment that no longer belongs."""

    __slots__ = (
        "_by_id",
        "_counted",
        "_counters",
        "_outcomes",
        "_with_domains",
        "clicks",
        "closed",
        "closes_ms",
        "events",
        "impressions",
        "orphans",
        "repeats",
        "rules",
    )

    def __init__(self, rules: SessionRules) -> None:
        self.rules = rules
        self.closes_ms = 0
        self.events: list[Event] = []
        self.impressions: list[OpenImpression] = []
        self.clicks: list[JoinedClick] = []
        self.orphans: tuple[tuple[str, Click], ...] = ()
        self.repeats: tuple[Event, ...] = ()
        """Events that logged an action a second time."""
        self._by_id: dict[str, OpenImpression] | None = None
        self._outcomes: _Outcomes | None = None
        self._counters: Counters | None = None
        self._counted = 0
        self._with_domains = 0
        self.closed = 0
        """All of the first so many impressions are closed."""

    def find(self, impression_id: str, result: str | None = None) -> OpenImpression | None:
        """The latest impression under this id that shows the result, or else the latest under this id."""
        latest = None
        if self._by_id is not None:
            latest = self._by_id.get(impression_id)
        else:
            for opened in reversed(self.impressions):
                if opened.impression.id == impression_id:
                    latest = opened
                    break
        if latest is None or latest.namesake is None or result is None:
            return latest
        candidate: OpenImpression | None = latest
        for _ in range(_IMPRESSIONS_SEARCHED):
            if candidate is None or result in candidate.impression.results:
                return candidate or latest
            candidate = candidate.namesake
        return latest

    def next_closing_ms(self) -> int:
        """When the window, or one of its impressions, next closes."""
        due_ms = self.closes_ms
        impressions = self.impressions
        # The latest impression closes with the window, and none closes sooner than a timeout after it was followed.
        for opened in impressions[self.closed : -1] if len(impressions) > self.closed + 1 else ():
            if opened.closes_ms < due_ms and not opened.is_closed:
                due_ms = opened.closes_ms
            if opened.next and opened.next.time_ms + self.rules.impression_timeout_ms >= due_ms:
                break
        return due_ms

    def due_impressions(self, time_ms: int) -> Iterator[OpenImpression]:
        """The open impressions that a clock at this time has passed. The caller closes them."""
        for opened in self.impressions[self.closed : -1]:
            if opened.impression.time_ms + self.rules.impression_timeout_ms > time_ms:
                break
            if opened.closes_ms <= time_ms and not opened.is_closed:
                yield opened
            self.closed += opened.is_closed and opened.number == self.closed

    def show(self, impression: Impression) -> None:
        time_ms = impression.time_ms
        impressions = self.impressions
        namesake = None
        if impressions:
            namesake = self.find(impression.id)
            if namesake and _is_resend(impression, namesake):
                # It may be a reload, which shows that the user is still there.
                self.closes_ms = time_ms + self.rules.session_timeout_ms
                self.repeats += (impression,)
                return
            if time_ms - impressions[-1].impression.time_ms < _REPEAT_MS and _is_twin(impression, impressions[-1]):
                self.repeats += (impression,)
                # Clicks may name either of its ids.
                self._by_id = self._by_id or {opened.impression.id: opened for opened in impressions}
                self._by_id[impression.id] = impressions[-1]
                return
            impressions[-1].next = impression
            impressions[-1].closes_ms = time_ms + self.rules.impression_timeout_ms
        self._move_on(time_ms, time_ms)
        impressions.append(OpenImpression(impression, [], len(impressions), namesake))
        if self._by_id is not None:
            self._by_id[impression.id] = impressions[-1]
        elif len(impressions) > _UNINDEXED_IMPRESSIONS:
            self._by_id = {opened.impression.id: opened for opened in impressions}

    def click(self, click: Click, opened: OpenImpression) -> bool:
        """Returns whether the click has joined the impression."""
        self.events.append(click)
        shown = opened.impression
        # A browser's clock can stamp a click before the impression that it was made on.
        time_ms = click.time_ms if click.time_ms > shown.time_ms else shown.time_ms
        if time_ms >= opened.closes_ms:
            self.orphans += (("impression_closed", click),)
            return False
        if (position := opened.position_of(click.result)) is None:
            self.orphans += (("result_not_shown", click),)
            return False
        if self.clicks and self.clicks[-1].position == position and self._absorb_repeat(click, shown):
            return True
        result = shown.results[position]
        if click.result == result and click.impression == shown.id:
            # The click drops its own copies of the ids, to save memory.
            click.impression = shown.id
            click.result = result
        else:
            # The event itself stays as it was sent, so that a second delivery of it is still recognised.
            click = Click(click.time_ms, shown.id, result, click.dwell_ms)
        joined = JoinedClick(click, shown, position)
        self._move_on(click.time_ms, time_ms)
        if opened.closes_ms != NEVER:
            opened.closes_ms = time_ms + self.rules.impression_timeout_ms
        opened.clicks.append(joined)
        self.clicks.append(joined)
        if self._outcomes:
            joined.reports = tuple(self._outcomes.unmatched.pop((shown.id, click.result), ()))
        return True

    def report_dwell(self, dwell: Dwell) -> None:
        """A report belongs to the latest click on its result, or waits for the first."""
        outcomes = self._note_outcome(dwell.time_ms)
        opened = self.find(dwell.impression, dwell.result)
        position = opened.position_of(dwell.result) if opened else None
        target = dwell.impression, dwell.result
        if opened and position is not None:
            target = opened.impression.id, opened.impression.results[position]
        if latest := outcomes.latest_clicks.get(target):
            latest.reports += (dwell,)
        else:
            outcomes.unmatched.setdefault(target, []).append(dwell)

    def convert(self, conversion: Conversion) -> None:
        earlier = self.events[-2] if len(self.events) > 1 else None
        is_same = type(earlier) is Conversion and replace(earlier, time_ms=conversion.time_ms) == conversion
        if earlier and is_same and conversion.time_ms - earlier.time_ms < _REPEAT_MS:
            self.repeats += (conversion,)
            return
        named = self.find(conversion.impression, conversion.result) if conversion.impression else None
        position = named.position_of(conversion.result) if named else None
        found = (named, position) if named and position is not None else self.latest_showing(conversion.result)
        if found:
            conversion = replace(conversion, result=found[0].impression.results[found[1]])
        outcomes = self._note_outcome(conversion.time_ms)
        outcomes.conversions.append(conversion)
        outcomes.converted_ms.setdefault(conversion.result, conversion.time_ms)
        if found and conversion.result not in outcomes.clicked:
            self._click_by_converting(conversion, *found)

    def latest_showing(self, result: str) -> tuple[OpenImpression, int] | None:
        """The latest of the recent impressions that shows a result, and its position there."""
        recent = self.impressions[: -_IMPRESSIONS_SEARCHED - 1 : -1]
        for opened in [opened for opened in recent if result in opened.impression.results] or recent:
            if (position := opened.position_of(result)) is not None:
                return opened, position
        return None

    def conversions(self) -> Iterator[tuple[Conversion, str]]:
        """Each conversion, and why it is an orphan. The cause is empty if one of the lists showed its result."""
        if self._outcomes and self._outcomes.conversions:
            listed = {result for opened in self.impressions for result in opened.impression.results}
            cause = "result_not_shown" if self.impressions else "no_search"
            yield from ((one, "" if one.result in listed else cause) for one in self._outcomes.conversions)

    def unmatched_dwells(self) -> list[Dwell]:
        return [dwell for dwells in self._outcomes.unmatched.values() for dwell in dwells] if self._outcomes else []

    def outcome(self) -> tuple[dict[str, ArmTotals], dict[str, str]]:
        """The `arms` and `late_conversions` of a `SessionOutcome`, once the window has closed."""
        arms: dict[str, ArmTotals] = {}
        late: dict[str, str] = {}
        values: dict[str, float] = {}
        for conversion, cause in self.conversions():
            late[conversion.result] = cause
            # Adding a result to the cart and then buying it counts once.
            values[conversion.result] = max(values.get(conversion.result, 0), conversion.value or 0)
        for opened in self.impressions:
            shown = opened.impression
            if not (late or shown.arm):
                continue
            clicks = self.final_clicks(opened)
            for click in clicks:
                if click.converted:
                    late.pop(shown.results[click.position], None)
            first = min((shown.offset + click.position + 1 for click in clicks if click.satisfied), default=0)
            if shown.arm and (first or not (opened.is_continued() or opened.is_typing(self.rules.typing_pause_ms))):
                _, pages, clicked, satisfied, ranks, *_ = arms.pop(shown.arm, ArmTotals())
                ranks += first and 1 / first
                arms[shown.arm] = ArmTotals(1, pages + 1, clicked + bool(clicks), satisfied + bool(first), ranks)
        if values:
            # A list that the user sorted is in the arm `engine`, whichever arm the user is in.
            arm = max(reversed(arms), key=lambda name: name != "engine", default="")
            arms[arm] = arms.get(arm, ArmTotals())._replace(conversions=len(values), value=sum(values.values()))
        return arms, late

    def satisfied(self, joined: JoinedClick, before_ms: int = NEVER) -> bool | None:
        """The verdict from events before a moment, or None if nothing had ended the dwell by then."""
        if self._outcomes and self._has_converted(joined.click.result, before_ms):
            return True
        dwell_ms = _dwell(joined, before_ms)
        return None if dwell_ms is None else dwell_ms >= self.rules.satisfied_dwell_ms

    def final_clicks(self, opened: OpenImpression) -> list[JudgedClick]:
        """The clicks as they stood when the impression closed. Later events may have arrived, and must not count."""
        if not opened.clicks:
            return []
        closed_ms = opened.closes_ms if opened.closes_ms < self.closes_ms else self.closes_ms
        return [self._judged(joined, closed_ms, self.rules.satisfied_dwell_ms) for joined in opened.clicks]

    def history(self, time_ms: int, count: int) -> list[PastImpression]:
        """The last of the first `count` impressions, as a search at this time finds them."""
        return [
            PastImpression(opened.impression, self._judged_by_search(opened.clicks, time_ms))
            for opened in self.impressions[max(count - HISTORY, 0) : count]
            if not opened.is_typing(self.rules.typing_pause_ms)
        ]

    def click_history(self, time_ms: int, count: int) -> list[PastImpression]:
        """The part of `history` that goals are learned from: clicked impressions, down to their lowest click."""
        history = []
        for opened in self.impressions[max(count - HISTORY, 0) : count]:
            if opened.clicks and (clicks := self._judged_by_search(opened.clicks, time_ms)):
                shown = opened.impression
                results = shown.results[: max([click.position for click in clicks]) + 1]
                history.append(PastImpression(Impression(shown.time_ms, "", shown.query, results, [], []), clicks))
        return history

    def counters(self, is_final: bool = False) -> tuple[Counters, bool]:
        """The counters of judged clicks, brought up to date in place, and whether that has added to them."""
        if self._counters is None:
            self._counters = Counters(self.impressions[0].impression.time_ms, {}, {})
        clicks = self.clicks
        counted = before = self._counted
        while counted < len(clicks):
            satisfied = self.satisfied(joined := clicks[counted])
            # Only the latest click can be unjudged. If the window closes on it, the user never came back.
            if satisfied is None and not is_final:
                break
            self._counters.add(joined.impression, joined.position, satisfied is not False)
            counted += 1
        self._counted = counted
        return self._counters, counted > before

    def with_running_click(self, counters: Counters, time_ms: int) -> Counters:
        """The table once an event at this time has ended the latest click's dwell, if that was still running."""
        if not self.clicks or self.satisfied(last := self.clicks[-1]) is not None:
            return counters
        ended = counters.copy()
        ended.add(last.impression, last.position, time_ms - last.click.time_ms >= self.rules.satisfied_dwell_ms)
        return ended

    def counters_before(self, time_ms: int) -> Counters:
        """The table as a search at this time found it. The ranker must not be trained on what came afterwards."""
        counters = Counters()
        for joined in self.clicks:
            if (since_ms := time_ms - joined.click.time_ms) > 0:
                counters.add(joined.impression, joined.position, self._judged(joined, time_ms, since_ms).satisfied)
        return counters

    def find_domains(self, domain_of: Callable[[str], str], again: bool = False) -> None:
        """Fills in the catalogue's domains of clicked results. With `again`, it asks once more for those it lacked."""
        if self._with_domains == len(self.clicks) and not again:
            return
        for joined in self.clicks if again else self.clicks[self._with_domains :]:
            domains = joined.impression.domains
            if not domains[joined.position] and (found := domain_of(joined.click.result)):
                domains[joined.position] = found
                self._count_again()
        self._with_domains = len(self.clicks)

    def _absorb_repeat(self, click: Click, shown: Impression) -> bool:
        """Whether a click at the latest one's position is that click again, with nothing between."""
        last = self.clicks[-1]
        earlier = self.events[-2]
        if last.impression is not shown or type(earlier) is not Click:
            return False
        is_last = earlier.time_ms == last.click.time_ms or bool(self.repeats and self.repeats[-1] is earlier)
        if not is_last or last.next_ms != NEVER or click.time_ms - earlier.time_ms >= _REPEAT_MS:
            return False
        self.repeats += (click,)
        if click.dwell_ms is not None:
            last.reports += (Dwell(click.time_ms, click.impression, click.result, click.dwell_ms),)
            self._count_again()
        return True

    def _note_outcome(self, time_ms: int) -> _Outcomes:
        self.closes_ms = time_ms + self.rules.session_timeout_ms
        self._count_again()
        outcomes = self._outcomes = self._outcomes or _Outcomes()
        for joined in self.clicks[outcomes.indexed :]:
            outcomes.latest_clicks[joined.click.impression, joined.click.result] = joined
            outcomes.clicked.add(joined.click.result)
        outcomes.indexed = len(self.clicks)
        return outcomes

    def _click_by_converting(self, conversion: Conversion, opened: OpenImpression, position: int) -> None:
        shown = opened.impression
        joined = JoinedClick(Click(conversion.time_ms, shown.id, conversion.result), shown, position, is_implied=True)
        self._move_on(conversion.time_ms, conversion.time_ms)
        self.clicks.append(joined)
        if conversion.time_ms < opened.closes_ms:
            opened.clicks.append(joined)

    def _has_converted(self, result: str, before_ms: int) -> bool:
        return self._outcomes is not None and self._outcomes.converted_ms.get(result, NEVER) < before_ms

    def _count_again(self) -> None:
        """An earlier click's verdict or domain may have changed."""
        self._counters = None
        self._counted = 0

    def _judged_by_search(self, clicks: list[JoinedClick], time_ms: int) -> list[JudgedClick]:
        """A search ends any dwell that is still running."""
        return [
            self._judged(one, time_ms, time_ms - one.click.time_ms) for one in clicks if one.click.time_ms < time_ms
        ]

    def _judged(self, joined: JoinedClick, before_ms: int, running_ms: int) -> JudgedClick:
        """`running_ms` stands for a dwell that nothing had ended."""
        dwell_ms = _dwell(joined, before_ms)
        dwell_ms = running_ms if dwell_ms is None else dwell_ms
        satisfied = dwell_ms >= self.rules.satisfied_dwell_ms or bool(
            self._outcomes and self.satisfied(joined, before_ms)
        )
        converted = self._outcomes is not None and self._has_converted(joined.click.result, before_ms)
        return JudgedClick(joined.position, joined.click.time_ms, satisfied, dwell_ms if dwell_ms > 0 else 0, converted)

    def _move_on(self, stamped_ms: int, time_ms: int) -> None:
        """The user has searched or clicked, which ends the previous click's dwell and keeps the window open."""
        if self.clicks and self.clicks[-1].next_ms == NEVER:
            self.clicks[-1].next_ms = stamped_ms
        if (closes_ms := time_ms + self.rules.session_timeout_ms) > self.closes_ms:
            self.closes_ms = closes_ms


def _is_resend(impression: Impression, earlier: OpenImpression) -> bool:
    """Some trackers stamp an impression again when they retry it."""
    shown = earlier.impression
    is_same = shown.query == impression.query and shown.results == impression.results
    return is_same and impression.time_ms < earlier.closes_ms


def _is_twin(impression: Impression, earlier: OpenImpression) -> bool:
    """A page that renders twice logs its list twice, each time under a new id."""
    shown = earlier.impression
    is_same = (shown.query, shown.offset, shown.filters) == (impression.query, impression.offset, impression.filters)
    return is_same and not earlier.clicks and bool(shown.results) and shown.results == impression.results


def _dwell(joined: JoinedClick, before_ms: int) -> int | None:
    dwell_ms = joined.click.dwell_ms
    for report in joined.reports:
        if report.time_ms < before_ms:
            dwell_ms = max(report.dwell_ms, dwell_ms or 0)
    return joined.next_ms - joined.click.time_ms if dwell_ms is None and joined.next_ms < before_ms else dwell_ms
