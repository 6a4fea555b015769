"""Goal methods by name."""

from models.goals.methods.base import GoalMethod


def open_method(name: str, snapshot: bytes = b"") -> GoalMethod:
    # River takes a second to import, which commands that learn nothing should not pay.
    from models.goals.methods.river import RiverMethod

    return {"river": RiverMethod}[name](snapshot)
