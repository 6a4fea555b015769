"""Limits on what a ranking may do."""

from collections.abc import Mapping, Sequence

from models.keys import fingerprint


def held_out(app: str, session: str, share: float) -> bool:
    """The same for every request of a session. Raising the share keeps those already held out."""
    return share > 0 and fingerprint("holdout", app, session) / 2**64 < share


def limited_order(scores: Sequence[float], max_move: int, fixed: Mapping[int, int] | None = None) -> list[int]:
    """Indexes by falling score, but none further than `max_move` from its place. `fixed` maps places to indexes."""
    if not fixed:
        return _freely_limited(scores, max_move)
    taken = set(fixed.values())
    waiting = [index for index in range(len(scores)) if index not in taken]
    places = [place for place in range(len(scores)) if place not in fixed]
    order = dict(fixed)
    for step, place in enumerate(places):
        best = 0
        for ahead in range(1, len(waiting)):
            # Taking this one now puts all before it one place later.
            if waiting[ahead] - place > max_move or places[step + ahead] - waiting[ahead - 1] > max_move:
                break
            if scores[waiting[ahead]] > scores[waiting[best]]:
                best = ahead
        order[place] = waiting.pop(best)
    return [order[place] for place in range(len(scores))]


def _freely_limited(scores: Sequence[float], max_move: int) -> list[int]:
    """With no place fixed, only the first that waits can be overdue."""
    if max_move >= len(scores) - 1:
        return sorted(range(len(scores)), key=lambda index: -scores[index])
    order, waiting = [], list(range(len(scores)))
    for place in range(len(scores)):
        best = waiting[0] if place - waiting[0] >= max_move else max(waiting[: max_move + 1], key=scores.__getitem__)
        waiting.remove(best)
        order.append(best)
    return order
