"""What a worker asks of the store for several tasks at once, because a round trip costs more than a small batch."""

from collections.abc import Collection

from streams.errors import FencedError
from streams.kafka.messages import Message
from streams.runtime.task_runner import TaskRunner
from streams.state.store import Store


async def commit(store: Store, runners: Collection[TaskRunner], broadcast: bool = False) -> list[Message]:
    """Commits each task's state, offset and outbox as one. The caller must send the outboxes before going on."""
    prepared = {runner: found for runner in runners if (found := await runner.prepare_commit(broadcast))}
    try:
        store.commit(*(one for one, _ in prepared.values()))
    except FencedError as error:
        for runner in runners:
            if runner.task.lease.task in error.tasks:
                runner.note_fenced()
    return [message for runner, (_, outbox) in prepared.items() if not runner.fenced_ms for message in outbox]


async def take_output(store: Store, runners: Collection[TaskRunner]) -> list[Message]:
    """Gives the tasks' output without committing it, which is safe only if a second reading would make it again."""
    store.put(*(write for runner in runners for write in runner.task.stage.take_shared()))
    return [message for runner in runners for message in await runner.take_messages()]


def clear_outboxes(store: Store, runners: Collection[TaskRunner]) -> None:
    """The outboxes have been delivered, and the next owners need not send them."""
    store.clear_outbox(*(runner.task.lease for runner in runners if runner.has_outbox))
    for runner in runners:
        runner.has_outbox = False
