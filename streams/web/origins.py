"""Which web pages may call the API from a browser."""

import re
from collections.abc import Collection
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

EVENT_ROUTES: Final = ("/v1/events", "/ubi_queries", "/ubi_events", "/feedback")
SCRIPT: Final = "/goalstream.js"

# Any other name could be a stranger's, pointed at this machine so that their page counts as ours.
_OWN_HOST: Final = re.compile(r"(?:(?:[\w-]+\.)*localhost|[\d.]+|\[[\da-f:.]+\])(?::\d+)?", re.I)


def origin_guard(allowed: Collection[str], has_keys: bool) -> Middleware:
    """Allowed pages may send events. No page from elsewhere may do anything else."""
    origins = {origin.rstrip("/").casefold() for origin in allowed}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin, path = request.headers.get("Origin"), request.path
        host_is_safe = has_keys or _OWN_HOST.fullmatch(request.host)
        if path == SCRIPT or (origin is None and path in EVENT_ROUTES):
            return await handler(request)
        if host_is_safe and (origin is None or origin.partition("://")[2] == request.host):
            reply = await handler(request)
            reply.headers["Cross-Origin-Resource-Policy"] = "same-origin"
            reply.headers["X-Content-Type-Options"] = "nosniff"
            return reply
        if origin is None:
            return web.json_response({"error": "without --key, the Host must be localhost or an address"}, status=403)
        if path not in EVENT_ROUTES or not origins & {origin.casefold(), "*"}:
            return web.json_response({"error": "this origin may not call this route; see --allow-origin"}, status=403)
        reply = web.Response(status=204) if request.method == "OPTIONS" else await handler(request)
        asked = request.headers.get("Access-Control-Request-Headers", "Content-Type")
        reply.headers.update(
            {"Access-Control-Allow-Origin": origin, "Access-Control-Allow-Headers": asked, "Vary": "Origin"}
        )
        reply.headers.update({"Access-Control-Allow-Methods": "POST", "Access-Control-Max-Age": "7200"})
        return reply

    return guard
