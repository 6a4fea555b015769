"""What the ranker knows of each result. Serving and learning both get it from `features`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from models.arrays import Floats
from models.goals.view import SATISFIED_LOG_ODDS, UNSATISFIED_LOG_ODDS, GoalView
from models.impressions import PastImpression
from models.sessions.counters import Counters
from models.text.terms import terms
from models.text.vectors import dot, unit


class Feature(NamedTuple):
    group: str
    spread: float
    """The standard deviation of its weight's prior."""
    start: float = 0.0
    """Where learning starts from."""


FEATURES: Final = {
    "engine_rank": Feature("position", 0.25, 1.0),
    "displacement": Feature("position", 0.3, 0.6),
    "clickcount_url_total": Feature("clicks", 2.5),
    "clickcount_url_sat": Feature("clicks", 2.5),
    "clickcount_url_unsat": Feature("clicks", 2.5),
    "repeated_unsat": Feature("clicks", 0.2, -0.4),
    "sat_click_urls": Feature("clicks", 0.15),
    "unsat_click_urls": Feature("clicks", 0.15),
    "sat_click_count": Feature("clicks", 0.15),
    "unsat_click_count": Feature("clicks", 0.15),
    "domain_click_total": Feature("domains", 0.5),
    "domain_click_sat": Feature("domains", 0.5),
    "domain_click_unsat": Feature("domains", 0.5),
    "shown_before": Feature("exposure", 0.7),
    "passed_over": Feature("exposure", 0.7),
    "skipped_before": Feature("exposure", 0.7),
    "on_last_page": Feature("exposure", 0.7),
    "query_sat_rate": Feature("rates", 1.5),
    "query_click_rate": Feature("rates", 1.5),
    "app_sat_rate": Feature("rates", 0.8),
    "app_exposure": Feature("rates", 0.8),
    "session_goal": Feature("goal", 0.7),
}
COLUMN: Final = {name: column for column, name in enumerate(FEATURES)}

_MAX_REPEATS: Final = 5
_QUERY_LOG_ODDS: Final = 6.0
_PAGE_COUNTS: Final = slice(COLUMN["sat_click_urls"], COLUMN["unsat_click_count"] + 1)
_URL_COUNTS: Final = slice(COLUMN["clickcount_url_total"], COLUMN["repeated_unsat"] + 1)
_DOMAIN_COUNTS: Final = slice(COLUMN["domain_click_total"], COLUMN["domain_click_unsat"] + 1)
_EXPOSURE: Final = slice(COLUMN["shown_before"], COLUMN["on_last_page"] + 1)


@dataclass
class Situation:
    """A list that is about to be shown."""

    results: Sequence[str]
    engine_ranks: Sequence[int]
    domains: Callable[[], Sequence[str]]
    history: Sequence[PastImpression]
    counters: Counters
    query: GoalView


def features(situation: Situation) -> Floats:
    """A row for each result. `displacement` and the app's rates are left for the ranker to fill in."""
    matrix = np.zeros((len(situation.results), len(FEATURES)))
    matrix[:, COLUMN["engine_rank"]] = -np.log(situation.engine_ranks)
    row_of = {name: row for row, name in enumerate(situation.results)}
    if situation.counters.urls:
        _add_clicks(matrix, row_of, situation)
    if situation.history:
        _add_exposure(matrix, row_of, situation.history)
        _add_goal(matrix, row_of, situation)
    _add_rates(matrix, row_of, situation.query)
    return matrix


def url_features(sat: int, unsat: int) -> tuple[float, ...]:
    return *domain_features(sat, unsat), 0 if sat else min(max(unsat - 1, 0), _MAX_REPEATS)


def domain_features(sat: int, unsat: int) -> tuple[float, ...]:
    return math.log1p(sat + unsat), math.log1p(sat), math.log1p(unsat)


def click_score(weights: Sequence[float], sat: int, unsat: int, of_domain: bool) -> float:
    """What this session's clicks on a URL or a domain add to a result's score."""
    if of_domain:
        return float(np.dot(weights[_DOMAIN_COUNTS], domain_features(sat, unsat)))
    return float(np.dot(weights[_URL_COUNTS], url_features(sat, unsat)))


def log_lift(clicks: float, examinations: float, usual_rate: float, prior: float = 1.0) -> float:
    """Clicks over those expected from where a result was shown, smoothed towards 1."""
    return math.log((clicks + prior) / (examinations * usual_rate + prior))


def _add_clicks(matrix: Floats, row_of: dict[str, int], situation: Situation) -> None:
    urls = situation.counters.urls
    domains = situation.counters.domains
    for name in urls.keys() & row_of.keys():
        matrix[row_of[name], _URL_COUNTS] = url_features(urls[name].sat, urls[name].unsat)
    for row, domain in enumerate(situation.domains() if domains else ()):
        if domain in domains:
            matrix[row, _DOMAIN_COUNTS] = domain_features(domains[domain].sat, domains[domain].unsat)
    # These are the same for every result, so they act through how far the engine's order is trusted.
    sat = [count.sat for count in urls.values()]
    unsat = [count.unsat for count in urls.values()]
    of_page = np.log1p([sum(map(bool, sat)), sum(map(bool, unsat)), sum(sat), sum(unsat)])
    matrix[:, _PAGE_COUNTS] = matrix[:, [COLUMN["engine_rank"]]] * (0.2 * of_page)


def _add_exposure(matrix: Floats, row_of: dict[str, int], history: Sequence[PastImpression]) -> None:
    seen: dict[int, list[float]] = {}
    for past in history:
        clicked = {click.position for click in past.clicks}
        lowest = max(clicked, default=0)
        for position, name in enumerate(past.impression.results):
            if name in row_of:
                counts = seen.setdefault(row_of[name], [0.0] * 4)
                counts[0] += 1
                if position not in clicked:
                    counts[1] += (position + 1) ** -0.5
                    counts[2] += position < lowest
                counts[3] = past is history[-1]
    if seen:
        matrix[list(seen), _EXPOSURE] = np.log1p(list(seen.values()))


def _add_rates(matrix: Floats, row_of: dict[str, int], query: GoalView) -> None:
    usage = query.usage
    known = [(row_of[name], number) for number, name in enumerate(usage.results) if name in row_of]
    if known:
        examinations, rows = sum(usage.examinations) + 1, [row for row, _ in known]
        for name, clicks in (("query_sat_rate", usage.satisfied), ("query_click_rate", usage.clicks)):
            usual = (sum(clicks) + 0.1) / examinations
            matrix[rows, COLUMN[name]] = [
                log_lift(clicks[number], usage.examinations[number], usual) for _, number in known
            ]


def _add_goal(matrix: Floats, row_of: dict[str, int], situation: Situation) -> None:
    """How much likelier the session makes each result's goal: by its clicks, and by its other queries' words."""
    view = situation.query
    if len(view.goals) < 2:
        return
    goal_of = {name: number for number, goal in enumerate(view.goals) for name in goal.results}
    odds, own_terms = np.zeros(len(view.goals)), terms(view.query)
    for past in situation.history:
        for click in past.clicks:
            if (goal := goal_of.get(past.impression.results[click.position])) is not None:
                odds[goal] += SATISFIED_LOG_ODDS if click.satisfied else UNSATISFIED_LOG_ODDS
        if words := unit({term: 1.0 for term in terms(past.impression.query) if term not in own_terms}):
            odds += [_QUERY_LOG_ODDS * dot(words, centre) for centre in view.centres]
    if odds.any():
        shares = np.array([goal.share for goal in view.goals]) + 1e-3
        likely = shares * np.exp(odds - odds.max())
        lift = np.log((likely / likely.sum() + 0.05) / (shares + 0.05))
        for name in goal_of.keys() & row_of.keys():
            matrix[row_of[name], COLUMN["session_goal"]] = lift[goal_of[name]]
