"""Puts searches together from the pieces that UBI logs them in, which share only a query id."""

from typing import Final

from msgspec import Struct

from models.events import NO_TEXT, Impression, Revision
from models.session.rules import SessionRules

_MAX_REBUILT: Final = 1000
_NO_ORDINAL: Final = 10**9


class Asked(Struct, tag=10, array_like=True, frozen=True, gc=False):
    """A query record. It names no session."""

    time_ms: int
    query: str
    hits: tuple[str, ...]
    client: str
    timed: bool = True
    """If not, `time_ms` is when it arrived."""


class Met(Struct, tag=11, array_like=True, frozen=True, gc=False):
    """An event about a search: it tells the session and, if a result was seen or clicked, that it was listed."""

    time_ms: int
    session: str
    result: str = ""
    ordinal: int = _NO_ORDINAL
    only_seen: bool = False


Piece = Asked | Met


class Search(Struct, array_like=True, gc=False):
    """What is known under one query id. Its lists depend only on which pieces it has, not on their order."""

    app: str
    id: str
    asked: list[Asked] = []
    met: list[Met] = []
    user: str = ""
    told: dict[str, list[Impression]] = {}
    """What each session was last sent."""

    def __contains__(self, piece: Piece) -> bool:
        return piece in self.asked or piece in self.met

    def add(self, piece: Piece) -> None:
        if isinstance(piece, Asked):
            self.asked.append(piece)
        else:
            self.met.append(piece)

    def last_ms(self) -> int:
        pieces: list[Piece] = [*self.met, *(asked for asked in self.asked if asked.timed or not self.met)]
        return max(piece.time_ms for piece in pieces)

    def revisions(self, rules: SessionRules, clock_ms: int) -> list[tuple[str, Revision]]:
        """For each session whose lists have changed. Until an event names its session, a list is its client's."""
        lists: dict[str, list[Impression]] = {session: [] for session in self.told}
        for asked, impression in self._impressions(rules):
            sessions = {met.session for met in self._around(impression.time_ms, rules)}
            if not sessions and (asked.timed or asked.time_ms - clock_ms < rules.late_after_ms):
                impression.provisional, sessions = True, {asked.client or self.id}
            for session in sessions:
                lists.setdefault(session, []).append(impression)
        changed = sorted(session for session, impressions in lists.items() if impressions != self.told.get(session))
        self.told = {session: impressions for session, impressions in lists.items() if impressions}
        return [(session, Revision(self.id, lists[session])) for session in changed]

    def _impressions(self, rules: SessionRules) -> list[tuple[Asked, Impression]]:
        """One for each hit list. A query's empty records, such as facet requests, add none to a filled one."""
        first_met_ms = min((met.time_ms for met in self.met), default=None)
        timed = [
            (a.time_ms if a.timed or first_met_ms is None else first_met_ms, a.query, a.hits, a) for a in self.asked
        ]
        filled, found = {query for _, query, hits, _ in timed if hits}, dict[object, tuple[Asked, Impression]]()
        for time_ms, query, hits, asked in sorted(timed, key=lambda row: (*row[:3], row[3].client)):
            key = (query, time_ms) if hits else query
            if (hits or query not in filled) and key not in found:
                until_ms = min((t for t, other, _, _ in timed if t > time_ms and other != query), default=None)
                results = list(hits) or self._rebuilt(time_ms, until_ms, rules)
                shown = Impression(time_ms, self.id, query, results, [NO_TEXT] * len(results), [""] * len(results))
                found[key] = asked, shown
        return list(found.values())

    def _rebuilt(self, time_ms: int, until_ms: int | None, rules: SessionRules) -> list[str]:
        """With no hit list, the results that were seen or clicked are the only record of what was shown."""
        events = [
            met for met in self._around(time_ms, rules) if met.result and (until_ms is None or met.time_ms < until_ms)
        ]
        # Trackers number clicks and impressions differently, so a click only places what was never reported seen.
        seen = {met.result for met in events if met.only_seen}
        placing = sorted((m.ordinal, m.time_ms, m.result) for m in events if m.only_seen or m.result not in seen)
        return list(dict.fromkeys(result for _, _, result in placing))[:_MAX_REBUILT]

    def _around(self, time_ms: int, rules: SessionRules) -> list[Met]:
        return [met for met in self.met if abs(met.time_ms - time_ms) < rules.session_timeout_ms]
