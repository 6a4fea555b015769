"""Judges goals by a click log: learns from each query's earlier pages, and predicts its later ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Final

import numpy as np

from models.encoders.base import Encoder
from models.goals.learner import QueryName
from models.goals.mixture.sample import Pattern
from models.goals.settings import GoalSettings
from models.goals.view import GoalView
from models.grouping.assign import assign
from models.measures.cap import Cap, cap
from models.measures.likelihood import Grouped, fitted_models, log_likelihoods
from models.measures.partitions import adjusted_rand
from models.measures.training import PageWithText, learned_goals

MIN_SESSIONS: Final = 40


@dataclass(frozen=True)
class CapScores:
    cap: float
    vap: float
    risk: float


@dataclass(frozen=True)
class QueryScore:
    app: str
    query: str
    later_sessions: int
    goals: int
    gain: float
    """Log-likelihood a later session, over one goal's. 0 for a query that was not split."""
    gain_error: float
    """Its standard error."""
    grouped: CapScores
    one_goal: CapScores
    agreement: float
    """Adjusted Rand index between the goals of the two halves, over results that both put in a goal."""


def score_log(
    pages: Sequence[PageWithText], settings: GoalSettings, encoder: Encoder | None = None
) -> list[QueryScore]:
    """Scores each query that has enough clicked pages. They are cut into an earlier and a later half."""
    by_query: defaultdict[QueryName, list[PageWithText]] = defaultdict(list)
    for one in sorted(pages, key=lambda one: one.page.impression.time_ms):
        by_query[one.page.app, one.page.impression.query].append(one)
    names = sorted((name for name in by_query if len(by_query[name]) >= MIN_SESSIONS), key=lambda n: -len(by_query[n]))
    earlier = {name: by_query[name][: len(by_query[name]) // 2] for name in names}
    later = {name: by_query[name][len(earlier[name]) :] for name in names}
    first, second = (
        learned_goals([p for name in names for p in half[name]], settings, encoder) for half in (earlier, later)
    )
    gains = _gains([(first[name], earlier[name], later[name]) for name in names])
    return [
        QueryScore(
            *name,
            len(later[name]),
            len(first[name].goals),
            mean(gain),
            stdev(gain) / len(gain) ** 0.5,
            _mean_cap(
                settings.cap_gamma,
                [cap(list(assign(first[name], p.results()).values()), p.page.clicked_positions()) for p in later[name]],
            ),
            _mean_cap(
                settings.cap_gamma,
                [cap([0] * len(p.page.impression.results), p.page.clicked_positions()) for p in later[name]],
            ),
            _agreement(first[name], second[name]),
        )
        for name, gain in zip(names, gains, strict=True)
    ]


def _gains(queries: list[tuple[GoalView, list[PageWithText], list[PageWithText]]]) -> list[list[float]]:
    """Against the better of two single goals: one of the goals' results together, and one of every result."""
    split, joined, whole, tests = [], [], [], []
    for view, earlier, later in queries:
        slots: dict[str, int] = {}
        train = [_pattern(one, slots) for one in earlier]
        goal_of = {name: number for number, goal in enumerate(view.goals, 1) for name in goal.results}
        groups = {slot: goal_of.get(name, 0) for name, slot in slots.items()}
        split.append(Grouped(train, groups))
        joined.append(Grouped(train, {slot: min(goal, 1) for slot, goal in groups.items()}))
        whole.append(Grouped(train, dict.fromkeys(groups, 1)))
        tests.append([_pattern(one, slots) for one in later])
    gains = []
    for (view, _, _), test, *models in zip(queries, tests, *map(fitted_models, (split, joined, whole)), strict=True):
        ours, *rivals = (np.array(log_likelihoods(model, test)) for model in models)
        gains.append(((ours - max(rivals, key=np.sum)) * (len(view.goals) > 1)).tolist())
    return gains


def _pattern(one: PageWithText, slots: dict[str, int]) -> Pattern:
    shown = tuple(slots.setdefault(name, len(slots)) for name in one.page.impression.results)
    return shown, tuple(sorted(one.page.clicked_positions()))


def _mean_cap(gamma: float, scores: list[Cap]) -> CapScores:
    return CapScores(mean(s.cap(gamma) for s in scores), mean(s.vap for s in scores), mean(s.risk for s in scores))


def _agreement(first: GoalView, second: GoalView) -> float:
    one, other = ({name: goal.id for goal in view.goals for name in goal.results} for view in (first, second))
    both = sorted(one.keys() & other.keys())
    return adjusted_rand([one[name] for name in both], [other[name] for name in both])
