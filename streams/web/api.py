"""Puts the routes together."""

from collections.abc import Callable
from typing import Final, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from streams.errors import BadRecordError, GoalstreamError
from streams.operations.operator import Desk, Operator
from streams.serving.insights import Insights
from streams.serving.service import Service
from streams.settings import AlertSettings, PipelineSettings, ServerSettings
from streams.web.access import Access, RefusedError
from streams.web.admin_routes import AdminRoutes
from streams.web.event_routes import EventRoutes
from streams.web.health_routes import HealthRoutes, Lags
from streams.web.intake import Intake
from streams.web.metrics import Metrics
from streams.web.origins import origin_guard
from streams.web.pages import page_routes
from streams.web.read_routes import ReadRoutes
from streams.web.replies import as_json
from streams.webhook import Webhook

_ORDER_WAIT_S: Final = 10


class Backend(NamedTuple):
    """The embedded pipeline, or Kafka and Redis."""

    service: Service
    intake: Intake
    desk: Desk
    webhook: Webhook | None
    lags: Lags | None = None
    failure: Callable[[], str | None] = lambda: None


def application(
    backend: Backend, access: Access, settings: PipelineSettings, server: ServerSettings, alerts: AlertSettings
) -> web.Application:
    metrics, insights = Metrics(backend.webhook), Insights(backend.service)
    made = web.Application(
        middlewares=[metrics.timed, origin_guard(server.allow_origin, access.has_keys), _errors_as_json],
        handler_args={"auto_decompress": False},  # `BodyReader` decompresses, once the key has been checked.
    )
    operator = Operator(backend.desk, insights, settings.clock.future_after_ms, _ORDER_WAIT_S)
    made.add_routes(ReadRoutes(backend.service, access, metrics).routes())
    made.add_routes(EventRoutes(backend.intake, access, settings.formats).routes())
    made.add_routes(AdminRoutes(operator, access).routes())
    made.add_routes(
        HealthRoutes(insights, access, metrics, alerts.stall_after_ms, backend.lags, backend.failure).routes()
    )
    made.add_routes(page_routes())
    return made


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except BadRecordError as error:
        return _error(error, 413 if error.kind == "too_large" else 400)
    except RefusedError as error:
        return _error(error, error.status, {"WWW-Authenticate": "Bearer"} if error.status in (401, 403) else {})
    except GoalstreamError as error:
        return _error(error, 503, {"Retry-After": "1"})
    except web.HTTPClientError as error:
        return _error(f"{error.reason}: {request.method} {request.rel_url.raw_path}", error.status)


def _error(cause: object, status: int, headers: dict[str, str] | None = None) -> web.Response:
    reply = as_json({"error": str(cause)}, status)
    reply.headers.update(headers or {})
    if status == 408:
        reply.force_close()
    return reply
