"""JSON Schema and OpenAPI, made from the types that the code reads and writes."""

import re
from importlib.metadata import version
from typing import Any, Final

import msgspec

from models.records import DriftAlert, FeedbackSession, GoalUpdate, Reject, RerankSignal
from streams.api.routes import ROUTES, ErrorReply
from streams.formats import native

_TYPES: Final[dict[str, Any]] = {
    "events": native.EventIn,
    **{kind.output: kind for kind in (FeedbackSession, GoalUpdate, RerankSignal, DriftAlert, Reject)},
}
SCHEMAS: Final = tuple(_TYPES)


def json_schema(name: str) -> dict[str, Any]:
    (schema,), definitions = _components([_TYPES[name]], "#/$defs/{name}")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "$defs": definitions}


def openapi() -> dict[str, Any]:
    types = list(dict.fromkeys(kind for route in ROUTES for kind in (route.body, route.reply) if _is_json(kind)))
    (error, *schemas), components = _components([ErrorReply, *types], "#/components/schemas/{name}")
    contents = {kind: _content(schema) for kind, schema in zip(types, schemas, strict=True)}
    paths = {}
    for route in ROUTES:
        path = re.sub(r":[^}]*}", "}", route.path)
        parameters = [_parameter("app", "query", required=False)] if route.right and route.path != "/metrics" else []
        if route.parameter:
            parameters.append(_parameter(route.parameter, "path" if "{" in path else "query", required=True))
        parameters += [_parameter(name, "query", required=False) for name in route.optional]
        success = contents.get(route.reply) or {"content": {route.reply: {"schema": {"type": "string"}}}}
        responses = {
            "200": {"description": "Success", **success},
            "default": {"description": "An error", **_content(error)},
        }
        operation = {"summary": route.summary, "parameters": parameters, "responses": responses}
        if route.body:
            operation["requestBody"] = {"required": True, **contents[route.body]}
        paths[path] = {route.method.lower(): operation}
    info = {"title": "goalstream", "version": version("goalstream")}
    parts = {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": parts, "security": [{"key": []}, {}]}


def _components(types: list[Any], reference: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    (results, *schemas), components = msgspec.json.schema_components([native.Results, *types], ref_template=reference)
    # An impression's results are decoded apart from the rest of it.
    if "ImpressionIn" in components:
        components["ImpressionIn"]["properties"]["results"] = results
    components["ResultIn"]["anyOf"] = [{"required": ["id"]}, {"required": ["url"]}]
    for component in components.values():
        component.get("properties", {}).pop(native.ALSO, None)
    return schemas, components


def _is_json(kind: Any) -> bool:
    return kind is not None and not isinstance(kind, str)


def _parameter(name: str, where: str, required: bool) -> dict[str, Any]:
    return {"name": name, "in": where, "required": required, "schema": {"type": "string"}}


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
