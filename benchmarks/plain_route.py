"""An aiohttp route that parses the body and makes one Redis read: PORT REDIS."""

import sys

import redis.asyncio
from aiohttp import web

store = redis.asyncio.Redis.from_url(sys.argv[2])


async def answer(request):
    await store.get((await request.json())["session"])
    return web.json_response({})


application = web.Application()
application.add_routes([web.post("/", answer)])
web.run_app(application, host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
