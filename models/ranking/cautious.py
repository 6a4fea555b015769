"""A ranking that departs from the engine's only for a result that keeps disappointing this session."""

import math
from typing import Final

from models.records import Count

# The top two swap after three unsatisfied clicks on the first. One click says too little.
_PER_DISAPPOINTMENT: Final = 0.4
_MAX_DISAPPOINTMENTS: Final = 5


def contributions(rank: int, count: Count | None) -> dict[str, float]:
    """The parts of a result's score. Domains play no part: on real logs, promoting satisfied ones does harm."""
    repeats = 0 if count is None or count.sat else min(max(count.unsat - 1, 0), _MAX_DISAPPOINTMENTS)
    return {"engine_rank": 0.0 - math.log(rank), "repeated_unsatisfied_clicks": 0.0 - _PER_DISAPPOINTMENT * repeats}
