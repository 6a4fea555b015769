"""Finds a good grouping: scores every move of a result and every merge of two goals at once, and takes the best."""

from functools import cache
from typing import Final, NamedTuple

import numpy as np

from models.arrays import Floats, Ints
from models.goals.mixture.click_model import MixtureModel
from models.goals.mixture.fit import MAX_CLICK_CHANCE, UNWANTED, Fit, LikelihoodTerms
from models.goals.mixture.prior import Prior

_MAX_ROUNDS: Final = 25
_WORTH_TRYING: Final = -0.1
_TINY: Final = 1e-300


class _Change(NamedTuple):
    gain: float
    source: int
    target: int
    """One past the last goal, for a new goal."""
    result: int | None
    """None if all of the source's results move."""
    value: float
    """The result's appeal in an existing goal; otherwise the target's weight."""


def log_posterior(fit: Fit, prior: Prior) -> float:
    singles, pairs, _ = prior.sums(fit.members)
    wanted = fit.groups != UNWANTED
    grouping = prior.of_goals(singles, pairs).sum() + prior.of_unwanted(len(wanted) - wanted.sum())
    return float(fit.log_likelihood + grouping + fit.log_attractiveness_prior(fit.attractiveness) @ wanted)


def start_from(evidence: LikelihoodTerms, groups: Ints) -> Fit:
    """A fit of these groups, with weights guessed from their clicks."""
    _, groups = np.unique(np.append(groups, UNWANTED), return_inverse=True)
    groups = groups[:-1]
    examinations = evidence.sample.weight @ evidence.propensity
    weights = (np.bincount(groups, evidence.clicks) + 0.5) / (np.bincount(groups, examinations) + 1)
    weights[UNWANTED] = 0.05 * weights.sum()
    return Fit(evidence, groups, np.append(weights, weights[UNWANTED] / 5), np.ones(len(groups))).improved().improved()


def resumed(evidence: LikelihoodTerms, last: MixtureModel) -> Fit:
    """A fit that starts where an earlier model ended."""
    slots = evidence.sample.slots
    groups = np.array([last.goal_of.get(slot, UNWANTED) for slot in slots])
    attractiveness = np.minimum(
        [last.attractiveness.get(slot, 1.0) for slot in slots], MAX_CLICK_CHANCE / evidence.params.wanted
    )
    return regrouped(evidence, groups, np.array(last.weights), attractiveness).improved().improved()


def climb(fit: Fit, prior: Prior, new_goals: bool = True) -> tuple[Fit, float]:
    """Improves the grouping until no change helps. Returns the fit and its log posterior."""
    score = log_posterior(fit, prior)
    for _ in range(_MAX_ROUNDS):
        changes = sorted([*_moves(fit, prior, new_goals), *_merges(fit, prior)], key=lambda change: -change.gain)
        # Gains are estimates, and changes interact. Try many at once, then fall back on the best alone.
        together = _compatible(changes)
        for attempt in ([together] if len(together) > 1 else []) + [[change] for change in changes[:2]]:
            changed = _apply(fit, attempt).improved()
            if (new_score := log_posterior(changed, prior)) > score + 0.01:
                fit, score = changed, new_score
                break
        else:
            break
    return fit, score


def _moves(fit: Fit, prior: Prior, new_goals: bool) -> list[_Change]:
    """Each result's best move: to another goal, to the unwanted, or to a goal of its own."""
    evidence, params, groups = fit.evidence, fit.evidence.params, fit.groups
    examinations, results, new = fit.examinations(), np.arange(len(groups)), fit.members.shape[1]
    everyones_looks = examinations.sum(1)
    # The appeal, or the new goal's weight, that would explain the result's clicks.
    excess = np.maximum(evidence.clicks[:, None] - params.unwanted * (everyones_looks[:, None] - examinations), 0)
    attractiveness = (excess + evidence.attractiveness_prior) / (
        examinations * params.wanted + evidence.attractiveness_prior
    )
    attractiveness = np.minimum(attractiveness, MAX_CLICK_CHANCE / params.wanted)
    new_weight = np.clip((evidence.clicks / (everyones_looks + 1e-9) - params.unwanted) / params.wanted, 1e-3, 1)

    weighted = fit.cases * fit.weights[:-1]
    leaving = (weighted @ fit.members.T) * (1 / fit.lift - 1)
    page_chance = fit.page_chance[:, None] + leaving[0] + leaving[1]
    click_chance = fit.click_chance[:, None] - leaving[2]
    level, slope = evidence.level / evidence.if_unwanted - 1, evidence.slope * params.wanted / evidence.if_unwanted
    joining = np.empty((3, *page_chance.shape, new + 1))
    joining[..., :new] = (level[..., None] + slope[..., None] * attractiveness) * weighted[:, :, None, :]
    joining[..., UNWANTED] = 0
    joining[..., new] = (level + slope) * fit.cases[..., UNWANTED, None] * new_weight
    gain = _log_likelihoods(fit, page_chance[..., None] + joining[0] + joining[1], click_chance[..., None] - joining[2])

    singles, pairs, ties = prior.sums(fit.members)
    before, wanted = prior.of_goals(singles, pairs), groups != UNWANTED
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

    values, targets = np.column_stack([attractiveness, new_weight]), gain.argmax(1)
    best = zip(gain[results, targets].tolist(), groups.tolist(), targets.tolist(), results.tolist(), strict=True)
    return [_Change(g, source, to, n, values[n, to]) for g, source, to, n in best if g > _WORTH_TRYING]


def _merges(fit: Fit, prior: Prior) -> list[_Change]:
    first, second = _pairs(fit.members.shape[1] - 1)
    if not len(first):
        return []
    merged = fit.cases[..., first] * fit.cases[..., second] / fit.cases[..., UNWANTED, None]
    # The merged goal must account for as many clicked pages as the two did.
    clicking = fit.evidence.sample.weight @ (1 - fit.cases[2]) * fit.weights[:-1]
    weight = (clicking[first] + clicking[second]) / (fit.evidence.sample.weight @ (1 - merged[2]))
    weighted = fit.cases * fit.weights[:-1]
    change = merged * weight - weighted[..., first] - weighted[..., second]
    click_change = weight - fit.weights[first] - fit.weights[second] - change[2]
    gain = _log_likelihoods(
        fit, fit.page_chance[:, None] + change[0] + change[1], fit.click_chance[:, None] + click_change
    )

    singles, pairs, ties = prior.sums(fit.members)
    before, across = prior.of_goals(singles, pairs), (fit.members.T @ ties)[:, first, second]
    gain += prior.of_goals(singles[:, first] + singles[:, second], pairs[:, first] + pairs[:, second] + 2 * across)
    gain -= before[first] + before[second]
    return [_Change(gain[n], second[n], first[n], None, weight[n]) for n in np.flatnonzero(gain > _WORTH_TRYING)]


@cache
def _pairs(goals: int) -> tuple[Ints, Ints]:
    first, second = np.triu_indices(goals, 1)
    return first + 1, second + 1


def _log_likelihoods(fit: Fit, page_chance: Floats, click_chance: Floats) -> Floats:
    """The gain over the fit, for each alternative on the later axes."""
    logs = np.log(np.maximum(page_chance, _TINY) / np.maximum(click_chance, 1e-9))
    total = fit.evidence.sample.weight @ logs.reshape(len(logs), -1)
    return np.asarray(total.reshape(logs.shape[1:]) - fit.log_likelihood)


def _compatible(changes: list[_Change]) -> list[_Change]:
    """Changes that hardly affect each other: no goal both gains and loses, and a merged goal does nothing else."""
    chosen, gaining, losing = [], set[int](), set[int]()
    for change in changes:
        gains, loses = {change.target} - {UNWANTED}, {change.source} - {UNWANTED}
        if change.result is None:
            gains = loses = gains | loses
        if change.gain > 0 and not (gains & losing or loses & gaining):
            chosen.append(change)
            gaining |= gains
            losing |= loses
    return chosen


def _apply(fit: Fit, changes: list[_Change]) -> Fit:
    groups, attractiveness, weights = fit.groups.copy(), fit.attractiveness.copy(), fit.weights[:-1].tolist()
    new = len(weights)
    for change in changes:
        if change.result is None:
            groups[fit.groups == change.source] = change.target
            weights[change.source], weights[change.target] = 0.0, change.value
        elif change.target == new:
            groups[change.result], attractiveness[change.result] = len(weights), 1.0
            weights.append(change.value)
        else:
            groups[change.result], attractiveness[change.result] = change.target, change.value
    return regrouped(fit.evidence, groups, np.array([*weights, fit.weights[-1]]), attractiveness)


def regrouped(evidence: LikelihoodTerms, groups: Ints, weights: Floats, attractiveness: Floats) -> Fit:
    """A fit without the goals that have no results left. Their users now want nothing."""
    used = np.bincount(groups, minlength=len(weights)) > 0
    used[[UNWANTED, -1]] = True
    kept = weights[used]
    kept[UNWANTED] += weights[~used].sum()
    return Fit(evidence, (np.cumsum(used) - 1)[groups], kept, np.where(groups == UNWANTED, 1.0, attractiveness))
