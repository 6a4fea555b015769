"""The five Faust agents, in the order that events pass through them. Start reading here.

    impressions, clicks, items -> route -> (join) -> sessions -> queries -> ranker

Each agent reads one stage's topics, and each partition of those is a task with state of its own. One Faust event is
all that a fetch gave the stage: a batch for each partition. `runner.process` hands a batch to the stage's `process`
method, in `streams/stages`. What differs between the agents is when they commit and when they send.

The first three run in the live process, which searches wait for. The last two run in the learning process.
"""

from collections.abc import AsyncIterable, Callable
from contextlib import AbstractAsyncContextManager

import faust

from streams.formats.native import INPUTS
from streams.runtime import round_trips
from streams.runtime.task_runner import Batch, Send, TaskRunner
from streams.settings import KafkaSettings
from streams.state.store import Store

Fetches = AsyncIterable[list[Batch]]
Turn = Callable[[list[Batch]], AbstractAsyncContextManager[list[tuple[TaskRunner, Batch]]]]
"""Locks the tasks that the batches are for, and pairs each batch that is next in its partition with its runner."""


def add_live_agents(app: faust.App, kafka: KafkaSettings, turn: Turn, store: Store, send: Send) -> None:
    @app.agent(app.topic(*map(kafka.topic, INPUTS)), name="route")
    async def route(fetches: Fetches) -> None:
        """Validates each record, and re-keys it by session. See `stages/route.py`.

        Its output can be made again from its input, so it sends at once, and the punctuator commits it later.
        """
        async for batches in fetches:
            async with turn(batches) as work:
                for runner, batch in work:
                    await runner.process(batch)
                await send(await round_trips.take_output(store, [runner for runner, _ in work]))

    @app.agent(app.topic(kafka.stage_topic("join")), name="join")
    async def join(fetches: Fetches) -> None:
        """Finds the session of a UBI query, which names none. Other formats skip it. See `stages/join.py`."""
        async for batches in fetches:
            async with turn(batches) as work:
                await _commit_then_send(work, store, send)

    @app.agent(app.topic(kafka.stage_topic("sessions")), name="sessions")
    async def sessions(fetches: Fetches) -> None:
        """Joins clicks to impressions, counts them, and closes feedback sessions. See `stages/sessions.py`.

        Unless it is behind, it commits every batch, because the commit puts a click where `/v1/rerank` reads it.
        """
        async for batches in fetches:
            async with turn(batches) as work:
                await _commit_then_send(work, store, send)


def add_learning_agents(app: faust.App, kafka: KafkaSettings, turn: Turn, store: Store, send: Send) -> None:
    @app.agent(app.topic(kafka.stage_topic("queries")), name="queries")
    async def queries(fetches: Fetches) -> None:
        """Learns each query's goals from closed impressions, and watches them drift. See `stages/queries.py`."""
        async for batches in fetches:
            async with turn(batches) as work:
                await _commit_then_send(work, store, send)

    @app.agent(app.topic(kafka.stage_topic("ranker")), name="ranker")
    async def ranker(fetches: Fetches) -> None:
        """Learns each app's ranking weights from a sample of those impressions. See `stages/ranker.py`."""
        async for batches in fetches:
            async with turn(batches) as work:
                await _commit_then_send(work, store, send)


async def _commit_then_send(work: list[tuple[TaskRunner, Batch]], store: Store, send: Send) -> None:
    """The tasks that are due commit in one request to Redis. Then their outboxes go in one request to Kafka."""
    for runner, batch in work:
        await runner.process(batch)
    await send(await round_trips.commit(store, [runner for runner, _ in work if runner.commit_is_due]))
