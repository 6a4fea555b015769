"""Goal methods by name."""

from importlib import import_module

from models.goals.methods.base import Context, GoalMethod


def method_class(name: str) -> type[GoalMethod]:
    """Imported on first use, so that a run pays only for its own method."""
    found: type[GoalMethod] = getattr(import_module(f"models.goals.methods.{name}"), f"{name.title()}Method")
    return found


def open_method(context: Context, state: bytes = b"") -> GoalMethod:
    return method_class(context.settings.goal_method)(context, state)
