"""Builds the OpenAPI document, and an example request, from a bundle's schema."""

from collections.abc import Mapping
from typing import Any

from funnelrank.parquet.columns import MAX_LIST_LENGTH
from funnelrank.recipe.state.posting import MOST_ROWS, RESULTS
from funnelrank.server import limits
from funnelrank.server.access import Access
from funnelrank.server.bodies.receiving import ARROW, JSON

_TYPES: dict[str, dict[str, Any]] = {
    "integer": {"type": ["integer", "null"], "format": "int64"},
    "text": {"type": ["string", "null"]},
    "number": {"type": ["number", "null"]},
    "boolean": {"type": ["boolean", "integer", "null"]},
    "time": {"type": ["string", "null"], "description": "ISO 8601."},
}
_ERROR_RESPONSES = {
    "400": "The request is invalid. The error names the candidate and the column, and says how to fix it.",
    "401": "The token is missing or wrong.",
    "403": "The request needs a server that has a token.",
    "408": "The body came too slowly.",
    "413": f"The request exceeds a limit, such as {limits.BODY_BYTES:,} bytes or {limits.VALUES:,} values in all, or "
    f"{limits.ROW_BYTES:,} bytes in a candidate or the context. The error names the limit.",
    "415": "The body is compressed.",
    "503": "No bundle is loaded, too many requests are waiting, or the state's store is slow, gone or empty.",
}
_GET_ROUTES = {
    "/schema": "The bundle, its columns and an example request.",
    "/openapi.json": "This document.",
    "/healthz": "The server is alive.",
    "/readyz": "A bundle is loaded and ready to score.",
    "/metrics": "Prometheus metrics, summed over the workers.",
}
_ROUTES_WITHOUT_TOKEN = ("/healthz", "/readyz", "/metrics")
_ROUTES_WITH_BUNDLE = ("/schema", "/openapi.json", "/readyz")


def example_request(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a valid request with one candidate."""
    candidate = {name: column["example"] for name, column in schema["inputs"].items() if not column.get("from_state")}
    return {"context": {}, "candidates": [candidate]}


def openapi_document(schema: Mapping[str, Any], bundle_id: str, access: Access) -> dict[str, Any]:
    paths = {"/score": {"post": _score_operation(schema)}}
    if "posted" in schema:
        paths["/events"] = {"post": _events_operation(schema["posted"], bool(access.events_token))}
    for path, description in _GET_ROUTES.items():
        operation: dict[str, Any] = {"responses": {"200": {"description": description}}}
        if path in _ROUTES_WITHOUT_TOKEN:
            operation["security"] = []
        else:
            operation["responses"]["401"] = _error_response("401")
        if path in _ROUTES_WITH_BUNDLE:
            operation["responses"]["503"] = _error_response("503")
        paths[path] = {"get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "funnelrank", "version": bundle_id},
        "paths": paths,
        "components": {
            "schemas": _component_schemas(schema),
            "securitySchemes": {name: {"type": "http", "scheme": "bearer"} for name in ("token", "events_token")},
        },
        "security": [{"token": []}] if access.token else [],
    }


def _score_operation(schema: Mapping[str, Any]) -> dict[str, Any]:
    request_content = {JSON: {"schema": _reference("Request"), "example": example_request(schema)}, ARROW: {}}
    responses = {"200": {"description": "The scores.", "content": {JSON: {"schema": _reference("Answer")}, ARROW: {}}}}
    for status in _ERROR_RESPONSES:
        responses[status] = _error_response(status)
    return {
        "operationId": "score",
        "requestBody": {"required": True, "content": request_content},
        "responses": responses,
    }


def _events_operation(posted: Mapping[str, Any], has_token: bool) -> dict[str, Any]:
    def by_name(tables: Mapping[str, Any]) -> dict[str, Any]:
        return _object_schema({name: _rows_schema(columns) for name, columns in tables.items()}, required=[])

    keys = {"events": _rows_schema(posted["events"])} | {key: by_name(posted[key]) for key in ("outcomes", "tables")}
    body = _object_schema(keys, required=[]) | {"additionalProperties": False}
    counts = _object_schema(dict.fromkeys(RESULTS, _TYPES["integer"] | {"type": "integer"}), required=list(RESULTS))
    responses = {status: _error_response(status) for status in _ERROR_RESPONSES}
    responses["200"] = {"description": "The store has the rows.", "content": {JSON: {"schema": counts}}}
    responses["400"] |= {"description": "A row is invalid, and none was added. The error names the row and the column."}
    return {
        "operationId": "events",
        "requestBody": {"required": True, "content": {JSON: {"schema": body}}},
        "responses": responses,
        "security": [{"events_token": []}] if has_token else [],
    }


def _rows_schema(columns: Mapping[str, Any]) -> dict[str, Any]:
    properties = {name: _column_schema({"length": None} | column) for name, column in columns.items()}
    row = _object_schema(properties, required=[name for name, column in columns.items() if column["required"]])
    return {"type": "array", "items": row, "maxItems": MOST_ROWS}


def _error_response(status: str) -> dict[str, Any]:
    return {"description": _ERROR_RESPONSES[status], "content": {JSON: {"schema": _reference("Error")}}}


def _component_schemas(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the JSON Schemas that `_reference` can name."""
    inputs, outputs = schema["inputs"], schema["outputs"]
    columns = {name: _column_schema(column) for name, column in inputs.items()}
    required = ", ".join(name for name, column in inputs.items() if column["required"])
    columns_description = f"Required in the context or in every candidate: {required}. Null is a missing value."
    by_row = {"type": "array", "items": _reference("Columns"), "maxItems": limits.CANDIDATES}
    lists = {name: by_row | {"items": column} for name, column in columns.items()}
    by_column = _object_schema(lists, required=[]) | {"description": "A list of one length for each column."}
    request = {
        "context": {"anyOf": [_reference("Columns"), {"type": "null"}]},
        "candidates": {"anyOf": [by_row, by_column]},
        "top": {"type": ["integer", "null"], "minimum": 1, "description": "Gives only this many results, best first."},
        "by": {"enum": [*outputs, None], "description": "The output to sort the results by. Default: score."},
        "request_id": {"type": ["string", "integer", "null"], "description": "The answer repeats it."},
        "explain": {"type": ["boolean", "null"], "description": "Also returns the features that were used."},
    }
    if "posted" in schema:
        request["time"] = _TYPES["time"] | {"description": "The time of the request, in ISO 8601. Default: now."}
    result = {"index": {"type": "integer"}} | {name: {"type": "number"} for name in outputs}
    answer = {"bundle": {"type": "string"}, "results": {"type": "array", "items": _reference("Result")}}
    features = {"context": {"type": "object"}, "candidates": {"type": "array", "items": {"type": "object"}}}
    on_request = {"request_id": {"type": ["string", "integer"]}, "features": _object_schema(features, list(features))}
    return {
        "Columns": _object_schema(columns, required=[]) | {"description": columns_description},
        "Request": _object_schema(request, required=["candidates"]) | {"additionalProperties": False},
        "Result": _object_schema(result, required=list(result)),
        "Answer": _object_schema(answer | on_request, required=list(answer)),
        "Error": _object_schema({"error": {"type": "string"}}, required=["error"]),
    }


def _column_schema(column: Mapping[str, Any]) -> dict[str, Any]:
    if not column["list"]:
        return _TYPES[column["type"]]
    length = {"minItems": column["length"], "maxItems": column["length"]} if column["length"] else {}
    return {"type": ["array", "null"], "items": _TYPES[column["type"]], "maxItems": MAX_LIST_LENGTH, **length}


def _object_schema(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}
