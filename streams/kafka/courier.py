"""Delivers tasks' outputs, and spares a worker from reading back what it has sent to itself."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, Final

from faust.types import TP

from streams.kafka.producer import Producer
from streams.kafka.wire import Outgoing
from streams.stages.messages import Envelope

_DELIVERY_TIMEOUT_S: Final = 120
_RECORDS_KEPT: Final = 10_000


class Tray:
    """Envelopes that Kafka has acknowledged for one of our partitions, by offset.

    They are still taken in the topic's order, so a second reading of the topic repeats what came of them.
    """

    def __init__(self) -> None:
        self._envelopes: dict[int, Envelope[Any]] = {}
        self._records = 0

    def put(self, offset: int, envelope: Envelope[Any]) -> None:
        if self._records < _RECORDS_KEPT:
            self._envelopes[offset] = envelope
            self._records += 1 + len(envelope.records)

    def run_end(self, offset: int) -> int:
        """The first offset from this one on that must come from Kafka."""
        while offset in self._envelopes:
            offset += 1
        return offset

    def take_before(self, end: int) -> dict[int, Envelope[Any]]:
        taken = {offset: self._envelopes.pop(offset) for offset in list(self._envelopes) if offset < end}
        self._records -= sum(1 + len(envelope.records) for envelope in taken.values())
        return taken


class Courier:
    def __init__(self, producer: Producer, tray_of: Callable[[TP], Tray | None]) -> None:
        self._producer = producer
        self._tray_of = tray_of

    async def deliver(self, outgoing: Outgoing) -> None:
        if not outgoing.messages:
            return
        offsets = await self._producer.deliver(outgoing.messages, _DELIVERY_TIMEOUT_S)
        sent = defaultdict[tuple[str, int], list[Envelope[Any]]](list)
        for place, envelope in outgoing.envelopes:
            sent[place].append(envelope)
        for place, envelopes in sent.items():
            # A broker that had a batch already need not say where.
            if (tray := self._tray_of(TP(*place))) and all(batch.start >= 0 for batch in offsets[place]):
                for offset, envelope in zip(chain(*offsets[place]), envelopes, strict=True):
                    tray.put(offset, envelope)
