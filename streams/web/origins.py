"""Which web pages may call the API from a browser."""

from collections.abc import Collection
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

EVENT_ROUTES: Final = ("/v1/events", "/ubi_queries", "/ubi_events", "/feedback")


def origin_guard(allowed: Collection[str]) -> Middleware:
    """Allowed pages may send events. No page from elsewhere may do anything else."""
    origins = {origin.rstrip("/").casefold() for origin in allowed}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if origin is None or origin.partition("://")[2] == request.host:
            return await handler(request)
        if request.path not in EVENT_ROUTES or not origins & {origin.casefold(), "*"}:
            return web.json_response({"error": "this origin may not call this route; see --allow-origin"}, status=403)
        reply = web.Response(status=204) if request.method == "OPTIONS" else await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "Content-Type")
        reply.headers.update(
            {"Access-Control-Allow-Origin": origin, "Access-Control-Allow-Headers": asked, "Vary": "Origin"}
        )
        reply.headers.update({"Access-Control-Allow-Methods": "POST", "Access-Control-Max-Age": "7200"})
        return reply

    return guard
