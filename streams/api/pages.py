"""What anybody may fetch: the dashboard's files, the browser tracker and the API's description."""

from pathlib import Path
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler

from streams.api.access import SCRIPT
from streams.api.openapi import SCHEMAS, json_schema, openapi
from streams.api.routes import as_json

_HERE: Final = Path(__file__).parent
_POLICY: Final = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
# A browser that has the tracker goes on using it while the server is down, and so keeps its events for later.
_TRACKER_CACHING: Final = "max-age=3600, stale-while-revalidate=604800, stale-if-error=604800"


def page_routes() -> list[web.RouteDef]:
    return [
        file_route("/", _HERE / "dashboard" / "index.html"),
        *(file_route(f"/dashboard/{path.name}", path) for path in (_HERE / "dashboard").iterdir()),
        web.get(SCRIPT, _tracker),
        web.get("/openapi.json", _description),
        web.get("/schemas/{name}.json", _description),
    ]


def file_route(route: str, path: Path) -> web.RouteDef:
    headers = {"Cache-Control": "no-cache", "Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}

    async def send(_: web.Request) -> web.FileResponse:
        return web.FileResponse(path, headers=headers)

    handler: Handler = send
    return web.get(route, handler)


async def _tracker(_: web.Request) -> web.FileResponse:
    reply = web.FileResponse(
        _HERE / "goalstream.js", headers={"Cache-Control": _TRACKER_CACHING, "Vary": "Accept-Encoding"}
    )
    reply.enable_compression()
    return reply


async def _description(request: web.Request) -> web.Response:
    name = request.match_info.get("name")
    if name and name not in SCHEMAS:
        raise web.HTTPNotFound
    return as_json(json_schema(name) if name else openapi())
