"""What the ranker knows of each result. Serving and learning both get it from `features`, and `app_features.py`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct

from models.arrays import Floats, Ints
from models.events import Impression, Text
from models.goals.view import SATISFIED_LOG_ODDS, GoalView
from models.impressions import PastImpression
from models.keys import name_hash, rates_name
from models.ranking.fields import PREFIX, Choice, FieldTable, Row, Strings, standardised
from models.ranking.rates import (
    CLICKS,
    SATISFIED,
    Keys,
    RateTable,
    hashes,
)
from models.records import Goal
from models.sessions.counters import Counters
from models.text.terms import terms
from models.text.vectors import dot, unit

T = TypeVar("T")
Columns: TypeAlias = dict[str, Floats]
"""Each feature's value for each result. A feature that is left out is 0 for all."""


class Feature(NamedTuple):
    group: str
    spread: float
    """The standard deviation of its weight's prior."""
    start: float = 0.0
    """Where learning starts from."""
    least: float = -math.inf
    """The lowest that its weight may be. Where several rates say the same, noise would make some of them negative."""


FEATURES: Final = {
    "engine_rank": Feature("position", 0.25, 0.8, least=0.01),
    "engine_rank_if_untried": Feature("rates", 0.02, 0.25, least=0.0),
    "displacement": Feature("position", 0.3, 0.6),
    "clickcount_url_total": Feature("clicks", 2.5),
    "clickcount_url_sat": Feature("clicks", 2.5),
    "clickcount_url_unsat": Feature("clicks", 2.5),
    "repeated_unsat": Feature("clicks", 0.2, -0.4),
    "sat_click_urls": Feature("clicks", 0.4),
    "unsat_click_urls": Feature("clicks", 0.4),
    "sat_click_count": Feature("clicks", 0.4),
    "unsat_click_count": Feature("clicks", 0.4),
    "domain_click_total": Feature("domains", 0.5),
    "domain_click_sat": Feature("domains", 0.5),
    "domain_click_unsat": Feature("domains", 0.5),
    "shown_before": Feature("exposure", 0.7),
    "passed_over": Feature("exposure", 0.7),
    "skipped_before": Feature("exposure", 0.7),
    "on_last_page": Feature("exposure", 0.7),
    "query_sat_rate": Feature("rates", 0.5, 0.3, least=0.0),
    "query_click_rate": Feature("rates", 0.3, 0.7, least=0.0),
    "app_sat_rate": Feature("rates", 0.8),
    "app_exposure": Feature("rates", 0.8),
    "session_goal": Feature("goal", 0.7, 0.5, least=0.0),
    "goal_bounces": Feature("goal", 0.7),
    "user_result": Feature("user", 0.7),
    "user_goal": Feature("user", 0.7, least=0.0),
    "similar_queries": Feature("rates", 1.0, least=0.0),
    "similar_queries_if_rare": Feature("rates", 1.0, least=0.0),
    "query_conversions": Feature("conversions", 0.7, least=0.0),
    "app_conversion_rate": Feature("conversions", 0.7, least=0.0),
    "query_in_title": Feature("title", 0.7),
    "engine_score": Feature("position", 0.3),
}
FIELD_FEATURE: Final = Feature("fields", 0.4)
"""Stands for every feature that a field gives."""

_PAGE_COUNTS: Final = ("sat_click_urls", "unsat_click_urls", "sat_click_count", "unsat_click_count")
URL_COUNTS: Final = ("clickcount_url_total", "clickcount_url_sat", "clickcount_url_unsat", "repeated_unsat")
DOMAIN_COUNTS: Final = ("domain_click_total", "domain_click_sat", "domain_click_unsat")
_EXPOSURE: Final = ("shown_before", "passed_over", "skipped_before", "on_last_page")
_MAX_REPEATS: Final = 5
_QUERY_LOG_ODDS: Final = 6.0
_MOST_WORDS: Final = 8
# A user is taken to have passed over this many results of a list, or all above their lowest click.
_RESULTS_CONSIDERED: Final = 30

# These were tuned on the first halves of the Best Buy, RankLens and Yandex logs. A prior is in clicks.
_SATISFIED_PRIOR: Final = 1.0
_CLICK_PRIOR: Final = 3.0
_GRAM_LETTERS: Final = 5
_MOST_GRAMS: Final = 32


@dataclass
class Listing:
    """A list's results. What depends on nothing else is worked out once, since a busy query's list comes again."""

    results: Sequence[str]
    engine_ranks: Sequence[int]
    find_domains: Callable[[], Sequence[str]] = list
    titles: Sequence[str] = ()
    scores: Sequence[float | None] | None = None
    rows: Sequence[Row] = ()
    """As `merged_fields` gives them."""
    _results_of: dict[object, tuple[object, Any]] = field(default_factory=dict)

    @cached_property
    def row_of(self) -> dict[str, int]:
        return dict(zip(self.results, range(len(self.results)), strict=True))

    @cached_property
    def rows_by_domain(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, domain in enumerate(self.find_domains()):
            rows.setdefault(domain, []).append(row)
        return rows

    @cached_property
    def fields(self) -> FieldTable:
        return FieldTable(self.rows)

    def last(self, work: Callable[..., T], *arguments: object) -> T:
        """What `work` gives for this listing. It is worked out again only when its other arguments change."""
        held = self._results_of.get(work)
        if held is None or held[0] != arguments:
            held = self._results_of[work] = arguments, work(self, *arguments)
        result: T = held[1]
        return result


@dataclass
class Situation:
    """A list that is about to be shown."""

    query: str
    listing: Listing
    filters: str = ""
    history: Sequence[PastImpression] = ()
    counters: Counters = field(default_factory=Counters)
    catalogue: Mapping[str, Text] = field(default_factory=dict)
    """Of the results that `considered` gives for the history."""
    rates: RateTable | None = None
    """The query's."""
    goals: GoalView | None = None


class Lookups(Struct, array_like=True, gc=False):
    """What finds a list's rows in its app's table, beside its results' keys."""

    query: int = 0
    grams: list[int] = []
    """The hashes of the query's runs of letters, which similar queries share."""
    query_clicks: float = 0.0
    strings: dict[str, Strings] = {}
    goals: list[int] = []
    """Each result's, by number, or -1. It is given only for a named user, and a query with several goals."""


class Described(NamedTuple):
    """A list's features, but for those that need the app's table."""

    columns: Columns
    keys: Keys
    lookups: Lookups


def features(situation: Situation) -> Described:
    """Those that need the app's table, or the user's past, are left for the ranker to fill in."""
    listing = situation.listing
    columns, keys, lookups = listing.last(_for_any_session, situation.query, situation.filters, situation.rates)
    columns = columns.copy()
    if situation.history or situation.counters.urls:
        columns |= _clicks(listing.row_of, situation, columns["engine_rank"])
        columns |= _exposure(listing.row_of, situation.history)
        columns |= session_goal(situation, situation.history)
    if listing.rows:
        columns |= listing.fields.columns(_choices(situation))
    return Described(columns, keys, lookups)


def _for_any_session(listing: Listing, query: str, filters: str, rates: RateTable | None) -> Described:
    columns = {"engine_rank": -np.log(listing.engine_ranks)}
    keys = hashes(listing.results)
    lookups = Lookups(*_hashed_query(rates_name(query, filters)))
    if listing.scores:
        columns["engine_score"] = standardised([listing.scores])[0]
    columns["engine_rank_if_untried"] = columns["engine_rank"]
    if rates:
        counts = rates.get(keys)
        columns["engine_rank_if_untried"] = (
            columns["engine_rank"] * _CLICK_PRIOR / (_CLICK_PRIOR + rates.expected(counts, SATISFIED))
        )
        columns["query_sat_rate"] = rates.lift(counts, SATISFIED, _SATISFIED_PRIOR)
        columns["query_click_rate"] = rates.lift(counts, CLICKS, _CLICK_PRIOR)
        lookups.query_clicks = rates.total()[SATISFIED]
    if query and any(listing.titles):
        words = query.split()[:_MOST_WORDS]
        titles = list(map(str.casefold, listing.titles))
        columns["query_in_title"] = np.array([sum(map(title.__contains__, words)) / len(words) for title in titles])
    if listing.rows:
        lookups.strings = listing.fields.strings
    return Described(columns, keys, lookups)


def goal_numbers(situation: Situation) -> list[int]:
    view = situation.goals
    return situation.listing.last(_goal_numbers, view.goals)[1].tolist() if view and len(view.goals) > 1 else []


def is_of_session(name: str) -> bool:
    """Whether a feature is 0 for a session that has only just begun."""
    if feature := FEATURES.get(name):
        return feature.group in ("clicks", "domains", "exposure", "goal")
    return name.endswith(".liking" if name.startswith(PREFIX) else "sat")


def sold_out(listing: Listing, stock_field: str) -> set[int]:
    return {row for row, fields in enumerate(listing.rows) if fields.get(stock_field) == 0}


def considered(past: PastImpression) -> list[str]:
    """The results among which a user chose. There are none unless one of them satisfied."""
    lowest = max((click.position for click in past.clicks if click.satisfied), default=None)
    return [] if lowest is None else past.impression.results[: max(lowest + 1, _RESULTS_CONSIDERED)]


def engine_ranks(impression: Impression) -> list[int]:
    """A result that names no `engine_rank` is where the engine put it."""
    first = impression.offset + 1
    if told := impression.engine_ranks:
        return [rank or place for place, rank in enumerate(told, first)]
    return list(range(first, first + len(impression.results)))


def url_features(sat: int, unsat: int) -> tuple[float, ...]:
    return *domain_features(sat, unsat), 0 if sat else min(max(unsat - 1, 0), _MAX_REPEATS)


def domain_features(sat: int, unsat: int) -> tuple[float, ...]:
    return math.log1p(sat + unsat), math.log1p(sat), math.log1p(unsat)


def _named(names: Sequence[str], by_row: Mapping[int, Sequence[float]], size: int) -> Columns:
    if not by_row:
        return {}
    matrix = np.zeros((size, len(names)))
    for row, values in by_row.items():
        matrix[row] = values
    return dict(zip(names, matrix.T, strict=True))


def _clicks(row_of: dict[str, int], situation: Situation, engine_rank: Floats) -> Columns:
    urls = situation.counters.urls
    if not urls:
        return {}
    of_urls = {row_of[name]: url_features(urls[name].sat, urls[name].unsat) for name in urls.keys() & row_of.keys()}
    counts = situation.counters.domains
    rows = situation.listing.rows_by_domain if counts else {}
    of_domains = {
        row: domain_features(counts[name].sat, counts[name].unsat) for name in counts for row in rows.get(name, ())
    }
    # These are the same for every result, so they act through how far the engine's order is trusted.
    sat = [count.sat for count in urls.values()]
    unsat = [count.unsat for count in urls.values()]
    totals = zip(_PAGE_COUNTS, [sum(map(bool, sat)), sum(map(bool, unsat)), sum(sat), sum(unsat)], strict=True)
    of_page = {name: engine_rank * (0.2 * math.log1p(total)) for name, total in totals if total}
    return _named(URL_COUNTS, of_urls, len(row_of)) | of_page | _named(DOMAIN_COUNTS, of_domains, len(row_of))


def _exposure(row_of: dict[str, int], history: Sequence[PastImpression]) -> Columns:
    seen: dict[int, list[float]] = {}
    for past in history:
        clicked = {click.position for click in past.clicks}
        lowest = max(clicked, default=0)
        is_last = past is history[-1]
        for position, name in enumerate(past.impression.results):
            if name in row_of:
                counts = seen.setdefault(row_of[name], [0.0] * 4)
                counts[0] += 1
                if position not in clicked:
                    counts[1] += (position + 1) ** -0.5
                    counts[2] += position < lowest
                counts[3] = is_last
    return {name: np.log1p(column) for name, column in _named(_EXPOSURE, seen, len(row_of)).items()}


def session_goal(situation: Situation, history: Sequence[PastImpression]) -> Columns:
    """How much likelier the session makes each result's goal: by its satisfied clicks and its queries' words."""
    view = situation.goals
    if view is None or len(view.goals) < 2:
        return {}
    goal_of, goal_by_row = situation.listing.last(_goal_numbers, view.goals)
    odds = np.zeros(len(view.goals))
    bounces = np.zeros(len(view.goals) + 1)
    own_terms = terms(view.query, view.language)
    for past in history:
        for click in past.clicks:
            if (goal := goal_of.get(past.impression.results[click.position])) is not None:
                odds[goal] += SATISFIED_LOG_ODDS * click.satisfied
                bounces[goal] += not click.satisfied
        if past.impression.query != view.query:
            words = unit({term: 1.0 for term in terms(past.impression.query, view.language) if term not in own_terms})
            odds += [_QUERY_LOG_ODDS * dot(words, centre) for centre in view.centres]
    # A bounce may mean the wrong goal, or a poor result of the right one, so its sign is left to be learned.
    columns = {"goal_bounces": np.log1p(bounces)[goal_by_row]} if bounces.any() else {}
    if not odds.any():
        return columns
    shares = np.array([goal.share for goal in view.goals]) + 1e-3
    likely = shares * np.exp(odds - odds.max())
    lift = np.log((likely / likely.sum() + 0.05) / (shares + 0.05))
    return columns | {"session_goal": np.append(lift, 0)[goal_by_row]}


def _goal_numbers(listing: Listing, goals: list[Goal]) -> tuple[dict[str, int], Ints]:
    """Each known result's goal, and each row's, which is -1 if it has none."""
    goal_of = {name: number for number, goal in enumerate(goals) for name in goal.results}
    return goal_of, np.array([goal_of.get(name, -1) for name in listing.results])


@lru_cache(maxsize=1024)
def _hashed_query(name: str) -> tuple[int, list[int]]:
    padded = f" {name[:_MOST_GRAMS]} "
    starts = range(max(len(padded) - _GRAM_LETTERS + 1, 1))
    return name_hash(f"\n{name}"), sorted({name_hash(padded[start : start + _GRAM_LETTERS]) for start in starts})


def merged_fields(names: Sequence[str], own: Sequence[Row | None] | None, catalogue: Mapping[str, Text]) -> list[Row]:
    """Each result's fields, with its own over the catalogue's. The list is empty if none has any."""
    rows: list[Row] = [row or {} for row in own[: len(names)]] if own else [{}] * len(names)
    if catalogue:
        for number, item in enumerate(map(catalogue.get, names)):
            if item and item.fields:
                overrides = {name: value for name, value in rows[number].items() if value is not None}
                rows[number] = item.fields | overrides if overrides else item.fields
    return rows if any(rows) else []


def _choices(situation: Situation) -> list[Choice]:
    choices = []
    for past in situation.history:
        if rows := merged_fields(considered(past), past.impression.fields, situation.catalogue):
            choices.append(Choice(rows, sorted({click.position for click in past.clicks if click.satisfied})))
    return choices
