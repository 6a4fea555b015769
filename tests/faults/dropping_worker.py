"""A worker whose first records are dropped, as Faust drops those that are in its queues when a rebalance starts."""

import asyncio

from streams.cli.main import main
from streams.runtime.faust_consumer import BatchConsumer

getmany = BatchConsumer._getmany


async def drop_once(self, *arguments, **options):
    if await getmany(self, *arguments, **options):
        BatchConsumer._getmany = getmany
        self._thread.fetched_to.clear()
        # A probe that began before the rebalance goes on during it, and the seeks come only at its end.
        await asyncio.sleep(3)
        await self.seek_to_committed()
    return {}


BatchConsumer._getmany = drop_once
main()
