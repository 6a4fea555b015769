"""Sends a log through whatever happens to the broker, as far as it is allowed to."""

import json
import threading
import time
import zlib
from contextlib import closing

from kafka import KafkaProducer

from models.watermarks import EndOfInput
from streams.formats.native import INPUTS
from streams.kafka.messages import CONTROL_HEADER, encode_end

_EVENTS_A_SECOND = 100


class Load(threading.Thread):
    def __init__(self, cluster, events):
        super().__init__(daemon=True)
        self.cluster, self.events = cluster, events
        self.allowed, self.sent, self.error = 0, 0, None

    def run(self):
        settings, partitions = self.cluster.settings, self.cluster.topology.sessions
        options = {"enable_idempotence": True, "delivery_timeout_ms": 600_000, "max_block_ms": 600_000}
        try:
            with closing(KafkaProducer(bootstrap_servers=settings.servers, **options)) as producer:
                deliveries = []
                for event in self.events:
                    # Past its allowance it trickles, so that no fault finds the workers idle.
                    time.sleep(
                        1 / _EVENTS_A_SECOND * (self.allowed < len(self.events)) * (1 + 9 * (self.sent >= self.allowed))
                    )
                    topic = settings.topic("impressions" if event["type"] == "impression" else "clicks")
                    partition = zlib.crc32(json.dumps(event).encode()) % partitions
                    deliveries.append(producer.send(topic, json.dumps(event).encode(), partition=partition))
                    self.sent += 1
                close, headers = encode_end(EndOfInput(1, self.events[-1]["time"])), [(CONTROL_HEADER, b"close")]
                for topic in map(settings.topic, INPUTS):
                    deliveries += [producer.send(topic, close, headers=headers, partition=n) for n in range(partitions)]
                for delivery in deliveries:
                    delivery.get()
        except Exception as error:
            self.error = error
