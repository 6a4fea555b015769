"""The ranker's part of the queries stage: each query's click rates, and the features of its impressions."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Final

from models.events import NO_TEXT, Text
from models.goals.query import Arrival
from models.goals.view import GoalView
from models.impressions import ClosedImpression, RankerUse
from models.keys import name_key
from models.ranking.encoders.base import EncoderInput
from models.ranking.examples import Example, example
from models.ranking.features import Described, Listing, Situation, considered, engine_ranks, merged_fields
from models.ranking.rates import BurstLimiter, FirstImpression, QueryRates, RateTable, rates_name
from models.ranking.semantic import SemanticInputs, all_features
from models.sessions.counters import Counters
from streams.encoders.library import Encoders
from streams.settings import PipelineSettings
from streams.stages.encodings import read_prepared, wanted_encodings
from streams.stages.query_cache import QueryCache
from streams.stages.texts import TextReader
from streams.state.query_index import ListedQuery
from streams.state.schema import RATES_CODEC, RATES_PREFIX, buyer_key, pack
from streams.state.store import Reader

# A query's first clicked impression is only held in memory, because half of all queries never come again.
# One worker may own every task, so the tasks share the first of these numbers.
_IN_MEMORY: Final = 20_000
_LEAST_IN_MEMORY: Final = 1000
_NO_TEXT: Final = Text()

_Name = tuple[str, str]
"""An app, and a `rates_name`."""


class ExampleMaker:
    def __init__(
        self,
        cache: QueryCache,
        tasks: int,
        store: Reader,
        settings: PipelineSettings,
        texts: TextReader,
        goals: Callable[[str, str], GoalView | None],
        propensity: Callable[[str], list[float]],
    ) -> None:
        self._cache = cache
        self._in_memory = max(_IN_MEMORY // tasks, _LEAST_IN_MEMORY)
        self._store = store
        self._settings = settings
        self._texts = texts
        self._goals = goals
        self._propensity = propensity
        self._rates: OrderedDict[_Name, QueryRates | FirstImpression | None] = OrderedDict()
        self._changed_ms: dict[_Name, int] = {}
        self._bursts = BurstLimiter()

    @property
    def uncommitted(self) -> int:
        return len(self._changed_ms)

    def load(self, impressions: Iterable[ClosedImpression]) -> None:
        """Reads the rates of many impressions in one round trip."""
        missing = [name for name in dict.fromkeys(map(_name_of, impressions)) if name not in self._rates]
        stored = self._cache.values.fetch([RATES_PREFIX + name_key(*name) for name in missing])
        for name, raw in zip(missing, stored, strict=True):
            self._rates[name] = QueryRates(RateTable(RATES_CODEC.decode(raw)), 0) if raw else None

    def take(self, closed: ClosedImpression, arrival: Arrival) -> Example | None:
        """Counts a clicked impression, and makes its example if it has been chosen as one."""
        time_ms = arrival.time_ms
        name = _name_of(closed)
        if name not in self._rates:
            self.load([closed])
        rates = self._rates[name]
        if isinstance(rates, tuple):
            rates = self._rates[name] = QueryRates.after(*rates)
        if rates and not self._admits(closed, name, rates, arrival.paced_ms):
            return None
        made = None
        # The features come first, or the query's rates would give the answer away.
        if closed.ranker_use is RankerUse.EXAMPLE:
            made = example(closed, self.describe(closed)[1], self._propensity(closed.app), time_ms)
            if closed.user or closed.is_followed:
                made.buyer = buyer_key("session", closed.session)
                made.user = closed.user and buyer_key("user", closed.user)
        if rates:
            rates.add(closed.impression.results, closed.clicks, time_ms)
            self._rates.move_to_end(name)
            self._changed_ms[name] = max(self._changed_ms.get(name, 0), time_ms)
        else:
            self._rates[name] = closed.impression.results, closed.clicks, time_ms
        return made

    def _admits(self, closed: ClosedImpression, name: _Name, rates: QueryRates, paced_ms: int) -> bool:
        results = closed.impression.results
        clicked = [(name, results[click.position]) for click in closed.clicks]
        who = closed.session, closed.user, closed.client
        return rates.senders.admits(who, paced_ms) and self._bursts.admits(clicked, paced_ms, rates.first_ms)

    def describe(self, closed: ClosedImpression) -> tuple[Situation, Described]:
        """An impression as a request for it would have been seen, in the order shown."""
        app = closed.app
        shown = closed.impression
        self.load([closed])
        earlier = (name for past in closed.history for name in considered(past))
        items = self._texts.items(app, list({*shown.results, *earlier}))
        own = self._texts.texts(app, shown, [n for n, text in enumerate(shown.texts) if text != NO_TEXT])
        texts = [own.get(n) or items.get(name) or _NO_TEXT for n, name in enumerate(shown.results)]
        listing = Listing(
            shown.results,
            engine_ranks(shown),
            lambda: [shown.domain(n, items.get(name, _NO_TEXT).domain) for n, name in enumerate(shown.results)],
            [text.title for text in texts],
            shown.scores,
            merged_fields(shown.results, shown.fields, items),
        )
        situation = Situation(shown.query, listing, shown.filters, closed.history, closed.counters or Counters(), items)
        situation.rates = self._table(_name_of(closed))
        situation.goals = self._goals(app, shown.query) if closed.history else None
        semantics = self._semantic_inputs(closed, texts) if self._settings.ranking.encoder else None
        return situation, all_features(situation, semantics)

    def flush(self) -> None:
        for name, time_ms in self._changed_ms.items():
            if table := self._table(name):
                self.write(name_key(*name), pack(table.snapshot()), time_ms)
        self._changed_ms.clear()
        while len(self._rates) > self._in_memory:
            self._rates.popitem(last=False)

    def write(self, key: str, raw: bytes, time_ms: int) -> None:
        self._cache.values.write(RATES_PREFIX + key, raw)
        self._cache.index.put(key, ListedQuery("", 0, time_ms))

    def drop(self, matches: Callable[[_Name], bool]) -> None:
        """Drops rates from memory, and leaves the store as it is."""
        for name in list(filter(matches, self._rates)):
            del self._rates[name]
            self._changed_ms.pop(name, None)

    def _table(self, name: _Name) -> RateTable | None:
        """Learning must see only what a server can, so there is none until it is to be stored."""
        rates = self._rates[name]
        if not (isinstance(rates, QueryRates) and rates.has_come_again):
            return None
        active = self._cache.app(name[0]).active
        return rates.table(self._propensity(name[0]), self._settings.goals.goal_half_life_ms, active)

    def _semantic_inputs(self, closed: ClosedImpression, texts: list[Text]) -> SemanticInputs:
        ranking = self._settings.ranking
        shown = closed.impression
        encoders = Encoders(ranking.encoder).current(closed.app, self._store)
        results = [EncoderInput.of(name, t.title, t.snippet) for name, t in zip(shown.results, texts, strict=True)]
        ready = read_prepared(self._store, wanted_encodings(closed.app, encoders, shown.query, results), shown.time_ms)
        return SemanticInputs(encoders, results, closed.encodings or {}, ready, ranking.unseen_text == "encode")


def _name_of(closed: ClosedImpression) -> _Name:
    return closed.app, rates_name(closed.impression.query, closed.impression.filters)
