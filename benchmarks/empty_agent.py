"""A Faust agent that does nothing: KAFKA GROUP EVENTS TOPIC... Prints its CPU seconds from first event to last."""

import asyncio
import os
import sys
import tempfile
import time

from streams.runtime.faust_consumer import new_app
from streams.settings import KafkaSettings


async def main(kafka, group, events, *topics):
    app = new_app(KafkaSettings(kafka, group), group, 10_000, tempfile.mkdtemp(dir="."))
    # A worker's queue is short because each of its events is a whole fetch.
    app.conf.stream_buffer_maxsize = 4096

    @app.agent(app.topic(*topics, value_type=bytes))
    async def nothing(stream):
        left, started = int(events), None
        async for _ in stream:
            started = started or time.process_time()
            if not (left := left - 1):
                print(time.process_time() - started, flush=True)
                os._exit(0)

    await app.start()
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
