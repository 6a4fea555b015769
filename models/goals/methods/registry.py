"""Goal methods by name."""

from importlib import import_module

from models.goals.methods.base import Context, GoalMethod


def open_method(context: Context, state: bytes = b"") -> GoalMethod:
    # Imported on first use: River's clusterers take half a second, and a run needs only one method.
    name = context.settings.goal_method
    method: type[GoalMethod] = getattr(import_module(f"models.goals.methods.{name}"), f"{name.title()}Method")
    return method(context, state)
