"""Sends a log through whatever happens to the broker, as far as it is allowed to."""

import heapq
import json
import threading
import time
import zlib
from contextlib import closing

from kafka import KafkaProducer

from models.watermarks import EndOfInput
from streams.formats.native import INPUTS
from streams.kafka.messages import CONTROL_HEADER, encode_end
from tests.events import T0, click, show

_EVENTS_A_SECOND = 200
STEADY_APP = "steady"
STEADY_GAP_MS = 8000


def steady_traffic(until_ms):
    """An app that is busy enough for each partition to tell a stall. A session is named after its start."""
    events = []
    for time_ms in range(T0, until_ms, STEADY_GAP_MS):
        seconds = (time_ms - T0) // 1000
        common = {"session": str(time_ms), "app": STEADY_APP}
        events += [show(seconds, **common), click(seconds + 3, "abc"[seconds % 3], **common)]
    return events


class Load(threading.Thread):
    def __init__(self, cluster, events):
        super().__init__(daemon=True)
        self.cluster, self.events = cluster, events
        self.allowed, self.sent, self.error = 0, 0, None
        self.now_ms = events[0]["time"]
        self.delays = []
        """Functions from an event to the event time until which its producer holds it back, or 0."""
        self.delayed = 0

    def in_order_of_sending(self):
        held = []
        for number, event in enumerate(self.events):
            self.now_ms = event["time"]
            while held and held[0][0] <= self.now_ms:
                yield heapq.heappop(held)[2]
            until_ms = max((delay(event) for delay in self.delays), default=0)
            if until_ms > self.now_ms:
                self.delayed += 1
                heapq.heappush(held, (until_ms, number, event))
            else:
                yield event
        yield from (event for _, _, event in sorted(held))

    def run(self):
        settings, partitions = self.cluster.settings, self.cluster.topology.sessions
        options = {"enable_idempotence": True, "delivery_timeout_ms": 600_000, "max_block_ms": 600_000}
        try:
            with closing(KafkaProducer(bootstrap_servers=settings.servers, **options)) as producer:
                deliveries = []
                for event in self.in_order_of_sending():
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
