"""Reading effort: the labels and results that a user reads, up to the first result that they want."""

from collections.abc import Sequence


def reading_effort(groups: Sequence[Sequence[str]], other: Sequence[str], wanted: set[str]) -> int:
    """The user reads labels down to the group with most of what they want, and opens only that. `other` comes last."""
    folders = [*groups, other]
    counts = [len(wanted.intersection(results)) for results in folders]
    opened = counts.index(max(counts))
    return opened + 1 + flat_effort(folders[opened], wanted)


def flat_effort(results: Sequence[str], wanted: set[str]) -> int:
    return next(rank for rank, name in enumerate(results, 1) if name in wanted)
