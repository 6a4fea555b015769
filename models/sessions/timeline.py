"""A session id's open events, laid out in time order and cut into windows."""

from collections import defaultdict
from collections.abc import Collection

from models.events import NO_TIME, Click, Conversion, Dwell, Event, Impression, identity
from models.keys import packed_size
from models.sessions.rules import SessionRules
from models.sessions.window import SessionWindow

_Identity = tuple[object, ...]


class Timeline:
    """Depends only on which events it holds, never on the order in which they came.

    An event in time order is placed at once. Any other makes the timeline stale until `lay_out` is called, so that
    many such events cost one sort. In a backlog one topic runs ahead of another, so a timeline can hold several
    windows, and a gap between two may yet fill.
    """

    __slots__ = (
        "_awaited",
        "_by_id",
        "_unplaced",
        "has_strays",
        "is_stale",
        "latest_ms",
        "length",
        "rules",
        "size",
        "waiting",
        "windows",
    )

    def __init__(self, rules: SessionRules, events: Collection[Event] = ()) -> None:
        self.rules = rules
        self.latest_ms = NO_TIME
        self.length = len(events)
        self.size = sum(map(packed_size, events)) if events else 0
        """Of its events in bytes, as they are stored."""
        self.is_stale = False
        self.has_strays = False
        """If this is false, every click has joined an impression."""
        self.windows: list[SessionWindow] = []
        self.waiting: list[Click] = []
        """Clicks whose impression has not come."""
        self._awaited: set[str] | None = None
        self._unplaced: dict[_Identity, Event] | None = None
        """While it is stale, all of its events."""
        self._by_id: defaultdict[str, list[Impression]] | None = None
        """While it is stale, its impressions, once they have been asked for."""
        for event in sorted(events, key=identity) if events else ():
            self._append(event)

    def events(self) -> list[Event]:
        if self._unplaced is not None:
            return list(self._unplaced.values())
        events: list[Event] = []
        for window in self.windows:
            events += window.events
        events += self.waiting
        return events

    def first_ms(self) -> int:
        """When its first window started."""
        return (self.windows[0].events[0] if self.windows else self.waiting[0]).time_ms

    def strays(self) -> list[Click]:
        """The clicks that have joined no impression."""
        return self.waiting + [click for window in self.windows for _, click in window.orphans]

    def find(self, event: Event) -> Event | None:
        """An earlier delivery of this event. Looking for one makes the timeline stale, as adding it would."""
        return self._by_identity().get(identity(event)) if event.time_ms <= self.latest_ms else None

    def add(self, event: Event) -> None:
        self.length += 1
        self.size += packed_size(event)
        if event.time_ms > self.latest_ms and self._unplaced is None:
            self._append(event)
        else:
            self._by_identity()[identity(event)] = event
            self.latest_ms = max(self.latest_ms, event.time_ms)
            if self._by_id is not None and type(event) is Impression:
                self._by_id[event.id].append(event)

    def impressions_with_id(self, impression_id: str) -> list[Impression]:
        """Asking makes the timeline stale."""
        if self._by_id is None:
            self._by_id = defaultdict(list)
            for event in self._by_identity().values():
                if type(event) is Impression:
                    self._by_id[event.id].append(event)
        return self._by_id[impression_id]

    def remove(self, impression: Impression) -> None:
        self.impressions_with_id(impression.id).remove(impression)
        del self._by_identity()[identity(impression)]
        self._uncount([impression])

    def lay_out(self) -> None:
        """Places every event again."""
        events = self._by_identity()
        self.windows = []
        self.waiting = []
        self.is_stale = False
        self._awaited = None
        self._unplaced = None
        self._by_id = None
        for name in sorted(events):
            self._append(events[name])

    def pop_window(self) -> SessionWindow:
        window = self.windows.pop(0)
        if self.windows or self.waiting:
            self._uncount(window.events)
        else:
            self.length = self.size = 0
        return window

    def pop_waiting(self) -> Click:
        click = self.waiting.pop(0)
        self._uncount([click])
        return click

    def current(self) -> SessionWindow | None:
        """The latest window with a search in it."""
        windows = self.windows
        if windows and windows[-1].impressions:
            return windows[-1]
        for window in reversed(windows):
            if window.impressions:
                return window
        return None

    def _by_identity(self) -> dict[_Identity, Event]:
        if self._unplaced is None:
            self._unplaced = {identity(event): event for event in self.events()}
            self.is_stale = True
        return self._unplaced

    def _uncount(self, events: Collection[Event]) -> None:
        self.length -= len(events)
        self.size = max(self.size - sum(map(packed_size, events)), 0)

    def _append(self, event: Event) -> None:
        self.latest_ms = time_ms = event.time_ms
        window = self.windows[-1] if self.windows and time_ms < self.windows[-1].closes_ms else None
        if type(event) is Click:
            if window and (opened := window.find(event.impression, event.result)):
                if not window.click(event, opened):
                    self.has_strays = True
            else:
                self._wait(event)
            return
        if window is None:
            window = SessionWindow(self.rules)
            self.windows.append(window)
        window.events.append(event)
        if type(event) is Impression:
            window.show(event)
            if self._awaited and event.id in self._awaited:
                self._awaited.remove(event.id)
                self._adopt_waiting(window, event)
        elif type(event) is Dwell:
            window.report_dwell(event)
        elif type(event) is Conversion:
            window.convert(event)
        else:
            window.closes_ms = time_ms + 1

    def _wait(self, click: Click) -> None:
        self.has_strays = True
        self.waiting.append(click)
        self._awaited = self._awaited or set()
        self._awaited.add(click.impression)

    def _adopt_waiting(self, window: SessionWindow, impression: Impression) -> None:
        opened = window.find(impression.id)
        oldest_ms = impression.time_ms - self.rules.session_timeout_ms
        others = []
        for click in self.waiting:
            if opened and click.impression == impression.id and click.time_ms > oldest_ms:
                window.click(click, opened)
            else:
                others.append(click)
        self.waiting = others
