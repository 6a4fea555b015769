"""How the ranker is doing, for people."""

import math

from models.ranking.ranker import RankerView
from models.ranking.semantic import feature_table
from models.ranking.settings import RankingSettings

_MIN_PAGES = 30


def ranker_report(view: RankerView, mode: str, settings: RankingSettings) -> dict[str, object]:
    table = feature_table(settings.encoder)
    arms = {
        name: {"pages": round(arm.pages), "satisfied": arm.satisfied / arm.pages, "mrr": arm.mrr_and_error()[0]}
        for name, arm in sorted(view.arms.items())
    }
    holdout = None
    if all(name in view.arms and view.arms[name].pages >= _MIN_PAGES for name in ("goalstream", "holdout")):
        (ours, our_error), (theirs, their_error) = (
            view.arms[name].mrr_and_error() for name in ("goalstream", "holdout")
        )
        holdout = _interval(ours - theirs, math.hypot(our_error, their_error))
    return {
        "mode": mode,
        "serving": view.guard.trust,
        "examples": view.examples,
        "recent_gain": _interval(*view.guard.mean_and_error()),
        "arms": arms,
        "gain_over_holdout": holdout,
        "weights": {name: view.weights.get(name, feature.start) for name, feature in table.items()} | view.weights,
    }


def verdict(low: float, high: float) -> str:
    return "a gain" if low > 0 else "harm" if high < 0 else "no evidence of a gain"


def _interval(mean: float, error: float) -> dict[str, object]:
    low, high = mean - 1.96 * error, mean + 1.96 * error
    return {"mean": mean, "low": low, "high": high, "verdict": verdict(low, high)}
