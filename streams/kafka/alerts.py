"""Sends the drift-alerts topic to a webhook, in a consumer group of its own, apart from the stream."""

import asyncio
import logging
from contextlib import suppress
from typing import Final

import msgspec
from aiokafka.errors import CommitFailedError, IllegalStateError

from models.records import DriftAlert
from streams.errors import GoalstreamError
from streams.kafka.clients import explained, open_consumer
from streams.settings import KafkaSettings
from streams.wall import wall_ms
from streams.webhook import GIVE_UP_MS, Webhook

_ALERT: Final = msgspec.json.Decoder(DriftAlert)
_PAUSE_S: Final = 5

log: Final = logging.getLogger(__name__)


async def forward_alerts(kafka: KafkaSettings, webhook: Webhook) -> None:
    """Runs until it is cancelled. An alert's offset is committed once it has been delivered or given up."""
    topic = kafka.topic("drift-alerts")
    group = f"{kafka.group}-webhook"
    while True:
        try:
            async with open_consumer(kafka, topic, group_id=group, max_poll_interval_ms=2 * GIVE_UP_MS) as consumer:
                with explained(kafka):
                    async for record in consumer:
                        # A webhook that is set up today is not sent last week's alerts.
                        if wall_ms() - record.timestamp < GIVE_UP_MS:
                            with suppress(msgspec.DecodeError):
                                await webhook.send(_ALERT.decode(record.value or b""))
                        with suppress(CommitFailedError, IllegalStateError):
                            await consumer.commit()
        except GoalstreamError as error:
            log.error("Alerts are not reaching the webhook: %s", error)
            await asyncio.sleep(_PAUSE_S)
