"""What a closed window adds to the holdout's sums, and to its user's record."""

from typing import Final

from models.impressions import ArmTotals, Purchase, Visit
from models.keys import name_hash
from models.sessions.window import Window

# This bounds a user's record.
_RESULTS_A_VISIT: Final = 10


def outcome_of(window: Window, before_ms: int, has_user: bool) -> tuple[dict[str, ArmTotals], Visit | None]:
    arms = _searches_by_arm(window, before_ms)
    bought: dict[str, Purchase] = {}
    for one in window.conversions:
        if one.time_ms < before_ms:
            # Adding a result to the cart and then buying it counts once.
            value = max(one.value or 0, bought[one.result].value if one.result in bought else 0)
            order = name_hash(one.order) if one.order else 0
            bought[one.result] = Purchase(name_hash(one.result), value, name_hash(one.action), order)
    if bought:
        # A list that the user sorted is in the arm `engine`, whichever arm the user is in.
        arm = max(reversed(arms), key=lambda name: name != "engine", default="")
        value = sum(purchase.value for purchase in bought.values())
        arms[arm] = arms.get(arm, ArmTotals())._replace(conversions=len(bought), value=value)
    if not has_user:
        return arms, None
    judged = zip(window.clicks, window.judged(window.clicks, before_ms), strict=False)
    liked = list(dict.fromkeys([name_hash(click.result) for click, verdict in judged if verdict.satisfied]))
    return arms, Visit(
        liked[-_RESULTS_A_VISIT:], list(bought.values())[-_RESULTS_A_VISIT:]
    ) if liked or bought else None


def _searches_by_arm(window: Window, before_ms: int) -> dict[str, ArmTotals]:
    """A later page, or the same list again when the user comes back from a result, is the same search."""
    searches: dict[tuple[str, str, str], tuple[bool, int]] = {}
    for search in window.searches:
        if (shown := search.impression).arm:
            clicks = window.judged(search.clicks, before_ms)
            if clicks or not search.is_edited(window.rules.typing_pause_ms):
                was_clicked, rank = searches.get(name := (shown.arm, shown.query, shown.filters), (False, 0))
                ranks = [shown.offset + click.position + 1 for click in clicks if click.satisfied]
                searches[name] = was_clicked or bool(clicks), rank or min(ranks, default=0)
    arms: dict[str, ArmTotals] = {}
    for (arm, _, _), (was_clicked, rank) in searches.items():
        _, count, clicked, satisfied, reciprocal, *_ = arms.pop(arm, ArmTotals())
        arms[arm] = ArmTotals(
            1, count + 1, clicked + was_clicked, satisfied + bool(rank), reciprocal + (rank and 1 / rank)
        )
    return arms
