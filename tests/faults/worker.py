"""A worker that, after SIGUSR1, kills itself between a commit and the send of its outputs."""

import os
import signal

from streams.cli.main import main
from streams.kafka.producer import Producer

deliver = Producer.deliver


async def die(self, messages, timeout_s):
    if any(message.partition is None for message in messages):
        os.kill(os.getpid(), signal.SIGKILL)
    return await deliver(self, messages, timeout_s)


signal.signal(signal.SIGUSR1, lambda *_: setattr(Producer, "deliver", die))
main()
