"""JSON Schema and OpenAPI, made from the types that the code reads and writes."""

from importlib.metadata import version
from typing import Any, Final

import msgspec

from models.records import DriftAlert, FeedbackSession, GoalUpdate, Reject, RerankSignal
from streams.formats import native
from streams.serving.group import GroupReply
from streams.serving.history import HistoryReply
from streams.serving.inspection import Inspection
from streams.serving.overview import BadlyServedReply, Overview, QueryDetail
from streams.serving.requests import GroupRequest, RerankRequest
from streams.serving.rerank import RerankReply
from streams.web.admin_routes import ForgetRequest, FreezeRequest, GoalRequest, ResetRequest
from streams.web.replies import ErrorReply, EventsReply, FeedbackReply, OrderReply

_TYPES: Final[dict[str, Any]] = {
    "events": native.EventIn,
    **{kind.output: kind for kind in (FeedbackSession, GoalUpdate, RerankSignal, DriftAlert, Reject)},
}
SCHEMAS: Final = tuple(_TYPES)

_Object = dict[str, Any]
_ROUTES: Final[list[tuple[str, str, str, Any, Any]]] = [
    ("post", "/v1/events", "Send events", native.EventIn | list[native.EventIn], EventsReply),
    ("post", "/ubi_queries", "Send UBI query records", list[_Object], EventsReply),
    ("post", "/ubi_events", "Send UBI events", list[_Object], EventsReply),
    ("post", "/feedback", "Send Metarank events", _Object | list[_Object], FeedbackReply),
    ("post", "/v1/rerank", "Reorder a list for a session", RerankRequest, RerankReply),
    ("post", "/v1/group", "Group a list", GroupRequest, GroupReply),
    ("get", "/v1/goals", "A query's goals", None, GoalUpdate),
    ("get", "/v1/history", "A query's shares and satisfaction over time", None, HistoryReply),
    ("get", "/v1/sessions/{id}", "A session's counters and boosts", None, RerankSignal),
    ("get", "/v1/ranker", "How re-ranking is doing", None, _Object),
    ("get", "/v1/badly-served", "Large goals that are unsatisfied, or shown far down", None, BadlyServedReply),
    ("get", "/v1/apps", "The apps that this key may read", None, _Object),
    ("get", "/v1/overview", "An app's traffic, top queries and alerts", None, Overview),
    ("get", "/v1/query", "A query's goals in full", None, QueryDetail),
    ("get", "/v1/inspect", "A session's timeline, and why its results move", None, Inspection),
    ("post", "/v1/admin/forget", "Erase a user, a session or a query", ForgetRequest, OrderReply),
    ("post", "/v1/admin/freeze", "Stop or resume learning", FreezeRequest, OrderReply),
    ("post", "/v1/admin/reset", "Learn a query afresh", ResetRequest, OrderReply),
    ("post", "/v1/admin/goal", "Rename or hide a goal", GoalRequest, OrderReply),
    ("get", "/healthz", "Health, the clock and counts", None, _Object),
]


def json_schema(name: str) -> dict[str, Any]:
    (schema,), definitions = _components([_TYPES[name]], "#/$defs/{name}")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "$defs": definitions}


def openapi() -> dict[str, Any]:
    types = [ErrorReply, *(kind for *_, body, reply in _ROUTES for kind in (body, reply))]
    (error, *schemas), components = _components(types, "#/components/schemas/{name}")
    paths = {}
    for (method, path, summary, body, _), request, reply in zip(_ROUTES, schemas[::2], schemas[1::2], strict=True):
        parameters = [_parameter("app", "query", False)]
        parameters += {
            "/v1/goals": [_parameter("query", "query", True)],
            "/v1/history": [_parameter("query", "query", True)],
            "/v1/query": [_parameter("query", "query", True)],
            "/v1/inspect": [_parameter("session", "query", True)],
            "/v1/sessions/{id}": [_parameter("id", "path", True)],
        }.get(path, [])
        responses = {
            "200": {"description": "Success", **_content(reply)},
            "default": {"description": "An error", **_content(error)},
        }
        takes = {"requestBody": {"required": True, **_content(request)}} if body else {}
        paths[path] = {method: {"summary": summary, "parameters": parameters, **takes, "responses": responses}}
    info = {"title": "goalstream", "version": version("goalstream")}
    parts = {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": parts, "security": [{"key": []}, {}]}


def _components(types: list[Any], reference: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    (results, *schemas), components = msgspec.json.schema_components([native.Results, *types], ref_template=reference)
    # An impression's results are decoded apart from the rest of it.
    if "ImpressionIn" in components:
        components["ImpressionIn"]["properties"]["results"] = results
    components["ResultIn"]["anyOf"] = [{"required": ["id"]}, {"required": ["url"]}]
    return schemas, components


def _parameter(name: str, where: str, required: bool) -> dict[str, Any]:
    return {"name": name, "in": where, "required": required, "schema": {"type": "string"}}


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
