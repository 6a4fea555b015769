"""Errors that a user can act on. The command line prints each as one line."""

from models.records import RejectKind


class GoalstreamError(Exception):
    pass


class UnreachableError(GoalstreamError):
    """Kafka or Redis does not answer."""


class FencedError(GoalstreamError):
    """A commit was refused: another worker owns the task, or the store is not as this one left it."""

    def __init__(self, *tasks: str) -> None:
        super().__init__(f"{', '.join(tasks)} has another owner, or its stored state has changed")
        self.tasks = tasks


class BadRecordError(GoalstreamError):
    """One record or request cannot be used. The message names the field."""

    def __init__(self, reason: str, kind: RejectKind = "invalid") -> None:
        super().__init__(reason)
        self.kind = kind


class LossError(GoalstreamError):
    """Records or state are gone, and only an operator may decide to go on without them."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}. To go on without what is lost, start the workers once with --accept-loss")
