"""Hill climbing over groupings.

Each round estimates the gain of every move of a result and every merge of two goals at once, and takes the best.
"""

from collections.abc import Iterable
from functools import cache
from typing import Final, NamedTuple

import numpy as np

from models.arrays import Floats, Ints
from models.goals.mixture.click_model import MixtureModel
from models.goals.mixture.fit import UNWANTED, Fit, LikelihoodTerms
from models.goals.mixture.prior import Prior

# This bounds the time that one refit can take.
_MAX_ROUNDS: Final = 25
# A gain is estimated before EM has adapted to the change, so a slight loss is still worth trying.
_MIN_ESTIMATED_GAIN: Final = -0.1
_TINY: Final = 1e-300


class _Change(NamedTuple):
    gain: float
    source: int
    target: int
    """The group to move to. One past the last goal means a new goal."""
    result: int | None
    """None if all of the source's results move."""
    value: float
    """The result's attractiveness if it joins an existing goal, and otherwise the target's weight."""


class Scored(NamedTuple):
    """A fit with its log posterior, and the parts of its prior from which changes are estimated."""

    fit: Fit
    score: float
    singles: Floats
    pairs: Floats
    ties: Floats
    of_goals: Floats
    of_results: Floats


def scored(fit: Fit, prior: Prior) -> Scored:
    singles, pairs, ties = prior.sums(fit.members)
    of_goals = prior.of_goals(singles, pairs)
    of_results = fit.log_attractiveness_prior(fit.attractiveness)
    wanted = fit.groups != UNWANTED
    of_unwanted = prior.of_unwanted(len(wanted) - int(np.count_nonzero(wanted)))
    score = float(fit.log_likelihood + of_goals.sum() + of_unwanted + of_results @ wanted)
    return Scored(fit, score, singles, pairs, ties, of_goals, of_results)


def start_from(terms: LikelihoodTerms, groups: Ints) -> Fit:
    """A fit of these groups, with weights guessed from their clicks."""
    _, groups = np.unique(np.append(groups, UNWANTED), return_inverse=True)
    groups = groups[:-1]
    examinations = terms.matrix.weight @ terms.propensity
    weights = (np.bincount(groups, terms.clicks) + 0.5) / (np.bincount(groups, examinations) + 1)
    weights[UNWANTED] = 0.05 * weights.sum()
    return Fit(terms, groups, np.append(weights, weights[UNWANTED] / 5), np.ones(len(groups))).em_step().em_step()


def resumed(terms: LikelihoodTerms, last: MixtureModel) -> Fit:
    """A fit that starts where an earlier model ended."""
    slots = terms.matrix.slots
    groups = np.array([last.goal_of.get(slot, UNWANTED) for slot in slots])
    attractiveness = np.minimum([last.attractiveness.get(slot, 1.0) for slot in slots], terms.max_attractiveness)
    return regrouped(terms, groups, np.array(last.weights), attractiveness).em_step().em_step()


def hill_climb(starts: Iterable[Fit], prior: Prior, new_goals: bool = True) -> Scored:
    """Improves each grouping until no change helps, and gives the best.

    A climb ends at a grouping that an earlier one has been through, since it would only go the same way.
    """
    ends = []
    passed = set[tuple[int, ...]]()
    for start in starts:
        now = scored(start, prior)
        for _ in range(_MAX_ROUNDS):
            grouping = _whatever_the_numbers(now.fit.groups)
            if grouping in passed or not (better := _improved(now, prior, new_goals)):
                break
            passed.add(grouping)
            now = better
        passed.add(grouping)
        ends.append(now)
    return max(ends, key=lambda end: end.score)


def _whatever_the_numbers(groups: Ints) -> tuple[int, ...]:
    """Names each group by its first result, so that equal groupings compare equal."""
    listed = [UNWANTED, *groups.tolist()]
    return tuple(map(listed.index, listed))


def _improved(now: Scored, prior: Prior, new_goals: bool) -> Scored | None:
    changes = sorted([*_moves(now, prior, new_goals), *_merges(now, prior)], key=lambda change: -change.gain)
    # Gains are estimates, and changes interact. Try many at once, then fall back on the best alone.
    together = _compatible(changes)
    attempts = ([together] if len(together) > 1 else []) + [[change] for change in changes[:2]]
    tried = (scored(_apply(now.fit, attempt).em_step(), prior) for attempt in attempts)
    return next((one for one in tried if one.score > now.score + 0.01), None)


def _moves(now: Scored, prior: Prior, new_goals: bool) -> list[_Change]:
    """Each result's best move: to another goal, to the unwanted, or to a goal of its own."""
    fit, _, singles, pairs, ties, before, of_results = now
    terms = fit.terms
    params = fit.terms.params
    groups = fit.groups
    examinations = fit.examinations()
    results = np.arange(len(groups))
    new = fit.members.shape[1]
    all_examinations = examinations.sum(1)
    # These are the attractiveness, and the weight of a new goal, that would explain each result's clicks.
    excess = np.maximum(terms.clicks[:, None] - params.unwanted * (all_examinations[:, None] - examinations), 0)
    attractiveness = terms.attractiveness(excess, examinations)
    new_weight = ((terms.clicks / (all_examinations + 1e-9) - params.unwanted) / params.wanted).clip(1e-3, 1)

    # First, how each move changes the likelihood.
    leaving = (fit.weighted @ fit.members.T) * (1 / fit.lift - 1)
    pattern_chance = fit.pattern_chance[:, None] + leaving[0] + leaving[1]
    click_chance = fit.click_chance[:, None] - leaving[2]
    level = terms.lift_level - 1
    slope = terms.lift_slope
    joining = np.empty((3, *pattern_chance.shape, new + 1))
    joining[..., :new] = (level[..., None] + slope[..., None] * attractiveness) * fit.weighted[:, :, None, :]
    joining[..., UNWANTED] = 0
    joining[..., new] = (level + slope) * fit.cases[..., UNWANTED, None] * new_weight
    gain = _log_likelihoods(
        fit, pattern_chance[..., None] + joining[0] + joining[1], click_chance[..., None] - joining[2]
    )

    # Then, how it changes the prior.
    wanted = groups != UNWANTED
    unwanted = len(groups) - int(np.count_nonzero(wanted))
    left = prior.of_goals(singles[:, groups] - prior.singles, pairs[:, groups] - 2 * ties[:, results, groups])
    left -= before[groups] + of_results
    gain += np.where(wanted, left, prior.of_unwanted(max(unwanted - 1, 0)) - prior.of_unwanted(unwanted))[:, None]
    joined = prior.of_goals(singles[:, None] + prior.singles[..., None], pairs[:, None] + 2 * ties) - before
    gain[:, 1:new] += (joined + fit.log_attractiveness_prior(attractiveness))[:, 1:]
    gain[:, UNWANTED] += prior.of_unwanted(unwanted + 1) - prior.of_unwanted(unwanted)
    gain[:, new] += prior.of_each_alone - terms.fitting_penalty
    gain[results, groups] = -np.inf
    gain[(singles[0, groups] == 1) | (not new_goals), new] = -np.inf

    values = np.column_stack([attractiveness, new_weight])
    targets = gain.argmax(1)
    best = zip(gain[results, targets].tolist(), groups.tolist(), targets.tolist(), results.tolist(), strict=True)
    return [_Change(g, source, to, n, values[n, to]) for g, source, to, n in best if g > _MIN_ESTIMATED_GAIN]


def _merges(now: Scored, prior: Prior) -> list[_Change]:
    fit, _, singles, pairs, ties, before, _ = now
    first, second = _pairs(fit.members.shape[1] - 1)
    if not len(first):
        return []
    merged = fit.cases[..., first] * fit.cases[..., second] / fit.cases[..., UNWANTED, None]
    # The merged goal must account for as many clicked impressions as the two did.
    clicking = fit.terms.matrix.weight @ (1 - fit.cases[2]) * fit.weights[:-1]
    weight = (clicking[first] + clicking[second]) / (fit.terms.matrix.weight @ (1 - merged[2]))
    change = merged * weight - fit.weighted[..., first] - fit.weighted[..., second]
    click_change = weight - fit.weights[first] - fit.weights[second] - change[2]
    gain = _log_likelihoods(
        fit, fit.pattern_chance[:, None] + change[0] + change[1], fit.click_chance[:, None] + click_change
    )

    across = (fit.members.T @ ties)[:, first, second]
    gain += prior.of_goals(singles[:, first] + singles[:, second], pairs[:, first] + pairs[:, second] + 2 * across)
    gain -= before[first] + before[second]
    return [_Change(gain[n], second[n], first[n], None, weight[n]) for n in np.flatnonzero(gain > _MIN_ESTIMATED_GAIN)]


@cache
def _pairs(goals: int) -> tuple[Ints, Ints]:
    first, second = np.triu_indices(goals, 1)
    return first + 1, second + 1


def _log_likelihoods(fit: Fit, pattern_chance: Floats, click_chance: Floats) -> Floats:
    """The gain in log-likelihood over the fit, for each alternative on the arrays' later axes."""
    logs = np.log(np.maximum(pattern_chance, _TINY) / np.maximum(click_chance, 1e-9))
    total = fit.terms.matrix.weight @ logs.reshape(len(logs), -1)
    return np.asarray(total.reshape(logs.shape[1:]) - fit.log_likelihood)


def _compatible(changes: list[_Change]) -> list[_Change]:
    """Changes that hardly affect each other: no goal both gains and loses, and a merged goal does nothing else."""
    chosen = []
    gaining = set[int]()
    losing = set[int]()
    for change in changes:
        gains = {change.target} - {UNWANTED}
        loses = {change.source} - {UNWANTED}
        if change.result is None:
            gains = loses = gains | loses
        if change.gain > 0 and not (gains & losing or loses & gaining):
            chosen.append(change)
            gaining |= gains
            losing |= loses
    return chosen


def _apply(fit: Fit, changes: list[_Change]) -> Fit:
    groups = fit.groups.copy()
    attractiveness = fit.attractiveness.copy()
    weights = fit.weights[:-1].tolist()
    new = len(weights)
    for change in changes:
        if change.result is None:
            groups[fit.groups == change.source] = change.target
            weights[change.source] = 0.0
            weights[change.target] = change.value
        elif change.target == new:
            groups[change.result] = len(weights)
            attractiveness[change.result] = 1.0
            weights.append(change.value)
        else:
            groups[change.result] = change.target
            attractiveness[change.result] = change.value
    return regrouped(fit.terms, groups, np.array([*weights, fit.weights[-1]]), attractiveness)


def regrouped(terms: LikelihoodTerms, groups: Ints, weights: Floats, attractiveness: Floats) -> Fit:
    """A fit without the goals that have no results left. Their users now want nothing."""
    used = np.bincount(groups, minlength=len(weights)) > 0
    used[[UNWANTED, -1]] = True
    kept = weights[used]
    kept[UNWANTED] += weights[~used].sum()
    return Fit(terms, (used.cumsum() - 1)[groups], kept, np.where(groups == UNWANTED, 1.0, attractiveness))
