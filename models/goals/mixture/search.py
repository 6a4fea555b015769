"""Hill climbing over groupings.

Each round estimates the gain of every move of a result and every merge of two goals at once, and takes the best.
"""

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


def log_posterior(fit: Fit, prior: Prior) -> float:
    singles, pairs, _ = prior.sums(fit.members)
    wanted = fit.groups != UNWANTED
    grouping = prior.of_goals(singles, pairs).sum() + prior.of_unwanted(len(wanted) - wanted.sum())
    return float(fit.log_likelihood + grouping + fit.log_attractiveness_prior(fit.attractiveness) @ wanted)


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


def hill_climb(fit: Fit, prior: Prior, new_goals: bool = True) -> tuple[Fit, float]:
    """Improves the grouping until no change helps. Returns the fit and its log posterior."""
    score = log_posterior(fit, prior)
    for _ in range(_MAX_ROUNDS):
        changes = sorted([*_moves(fit, prior, new_goals), *_merges(fit, prior)], key=lambda change: -change.gain)
        # Gains are estimates, and changes interact. Try many at once, then fall back on the best alone.
        together = _compatible(changes)
        for attempt in ([together] if len(together) > 1 else []) + [[change] for change in changes[:2]]:
            changed = _apply(fit, attempt).em_step()
            if (new_score := log_posterior(changed, prior)) > score + 0.01:
                fit = changed
                score = new_score
                break
        else:
            break
    return fit, score


def _moves(fit: Fit, prior: Prior, new_goals: bool) -> list[_Change]:
    """Each result's best move: to another goal, to the unwanted, or to a goal of its own."""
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
    new_weight = np.clip((terms.clicks / (all_examinations + 1e-9) - params.unwanted) / params.wanted, 1e-3, 1)

    # First, how each move changes the likelihood.
    weighted = fit.cases * fit.weights[:-1]
    leaving = (weighted @ fit.members.T) * (1 / fit.lift - 1)
    pattern_chance = fit.pattern_chance[:, None] + leaving[0] + leaving[1]
    click_chance = fit.click_chance[:, None] - leaving[2]
    level = terms.level / terms.if_unwanted - 1
    slope = terms.slope * params.wanted / terms.if_unwanted
    joining = np.empty((3, *pattern_chance.shape, new + 1))
    joining[..., :new] = (level[..., None] + slope[..., None] * attractiveness) * weighted[:, :, None, :]
    joining[..., UNWANTED] = 0
    joining[..., new] = (level + slope) * fit.cases[..., UNWANTED, None] * new_weight
    gain = _log_likelihoods(
        fit, pattern_chance[..., None] + joining[0] + joining[1], click_chance[..., None] - joining[2]
    )

    # Then, how it changes the prior.
    singles, pairs, ties = prior.sums(fit.members)
    before = prior.of_goals(singles, pairs)
    wanted = groups != UNWANTED
    unwanted = len(groups) - wanted.sum()
    left = prior.of_goals(singles[:, groups] - prior.singles, pairs[:, groups] - 2 * ties[:, results, groups])
    left += -before[groups] - fit.log_attractiveness_prior(fit.attractiveness)
    gain += np.where(wanted, left, prior.of_unwanted(max(unwanted - 1, 0)) - prior.of_unwanted(unwanted))[:, None]
    joined = prior.of_goals(singles[:, None] + prior.singles[..., None], pairs[:, None] + 2 * ties) - before
    gain[:, 1:new] += (joined + fit.log_attractiveness_prior(attractiveness))[:, 1:]
    gain[:, UNWANTED] += prior.of_unwanted(unwanted + 1) - prior.of_unwanted(unwanted)
    gain[:, new] += prior.of_goals(prior.singles, 0 * ties[..., 0]) + fit.log_attractiveness_prior(np.ones(len(groups)))
    gain[results, groups] = -np.inf
    gain[(singles[0, groups] == 1) | (not new_goals), new] = -np.inf

    values = np.column_stack([attractiveness, new_weight])
    targets = gain.argmax(1)
    best = zip(gain[results, targets].tolist(), groups.tolist(), targets.tolist(), results.tolist(), strict=True)
    return [_Change(g, source, to, n, values[n, to]) for g, source, to, n in best if g > _MIN_ESTIMATED_GAIN]


def _merges(fit: Fit, prior: Prior) -> list[_Change]:
    first, second = _pairs(fit.members.shape[1] - 1)
    if not len(first):
        return []
    merged = fit.cases[..., first] * fit.cases[..., second] / fit.cases[..., UNWANTED, None]
    # The merged goal must account for as many clicked impressions as the two did.
    clicking = fit.terms.matrix.weight @ (1 - fit.cases[2]) * fit.weights[:-1]
    weight = (clicking[first] + clicking[second]) / (fit.terms.matrix.weight @ (1 - merged[2]))
    weighted = fit.cases * fit.weights[:-1]
    change = merged * weight - weighted[..., first] - weighted[..., second]
    click_change = weight - fit.weights[first] - fit.weights[second] - change[2]
    gain = _log_likelihoods(
        fit, fit.pattern_chance[:, None] + change[0] + change[1], fit.click_chance[:, None] + click_change
    )

    singles, pairs, ties = prior.sums(fit.members)
    before = prior.of_goals(singles, pairs)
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
    return Fit(terms, (np.cumsum(used) - 1)[groups], kept, np.where(groups == UNWANTED, 1.0, attractiveness))
