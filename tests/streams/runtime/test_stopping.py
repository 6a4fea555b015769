import asyncio

import pytest

from streams.kafka.clients import stopped


def test_a_client_whose_stop_ends_as_cancelled_counts_as_stopped():
    steps = []

    async def stop_as_aiokafka_does_during_a_retry():
        retry = asyncio.create_task(asyncio.sleep(60))
        retry.cancel()
        await retry

    async def shut_down():
        await stopped(stop_as_aiokafka_does_during_a_retry())
        steps.append("went on")

    asyncio.run(shut_down())
    assert steps == ["went on"]


def test_any_other_failure_to_stop_is_raised():
    async def stop():
        raise OSError("broken")

    with pytest.raises(OSError, match="broken"):
        asyncio.run(stopped(stop()))
