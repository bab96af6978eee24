"""The OpenAPI document, derived from the operations."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from .errors import ErrorBody
from .events import EVENT_STREAM
from .operation import Operation

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_EVENTS = (
    "Each event's id is a position, and its data a JsonRecord. An event named error has an ErrorBody, and is last."
)
_LAST_EVENT_ID = {
    "name": "Last-Event-ID",
    "in": "header",
    "description": "With Accept: text/event-stream, begin after this event, whatever `from` says.",
    "schema": {"type": "string"},
}


def document(operations: Sequence[Operation]) -> Json:
    kinds = list(dict.fromkeys([ErrorBody, *(kind for it in operations for kind in (it.body, it.result) if kind)]))
    references, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    for schema in components.values():
        fields = schema.get("properties", {})
        if pairs := [[name, f"{name}_base64"] for name in fields if f"{name}_base64" in fields]:
            schema["allOf"] = [{"not": {"required": pair}} for pair in pairs]
    contents = {kind: {"application/json": {"schema": it}} for kind, it in zip(kinds, references, strict=True)}
    paths: dict[str, Json] = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation, contents)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Quorumlog", "version": version("quorumlog")},
        "paths": paths,
        "security": [{"token": []}, {}],  # a cluster with no token file asks for none
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe(operation: Operation, contents: dict[type, Json]) -> Json:
    success: Json = {"description": "Done."}
    described: Json = {
        "operationId": operation.handler.__name__,
        "summary": operation.handler.__doc__ or "",
        "parameters": _parameters(operation),
        "responses": {
            str(operation.status): success,
            "401": {"description": "The token is missing or unknown.", "content": contents[ErrorBody]},
            "403": {"description": "The token lacks the right, or a web page asked.", "content": contents[ErrorBody]},
            "default": {"description": "Failed. `outcome` says what was written.", "content": contents[ErrorBody]},
        },
    }
    if operation.body:
        described["requestBody"] = {"required": True, "content": contents[operation.body]}
    if operation.result:
        success["content"] = contents[operation.result]
    if operation.streams:
        success["content"] = success["content"] | {EVENT_STREAM: {"schema": {"description": _EVENTS}}}
        described["parameters"].append(_LAST_EVENT_ID)
    return described


def _parameters(operation: Operation) -> list[Json]:
    schema = msgspec.json.schema(operation.parameters)["$defs"][operation.parameters.__name__]
    return [
        {
            "name": name,
            "in": "path" if f"{{{name}}}" in operation.path else "query",
            "required": name in schema["required"],
            "schema": field,
        }
        for name, field in schema["properties"].items()
    ]
