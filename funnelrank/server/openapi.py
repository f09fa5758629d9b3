"""The OpenAPI document, and an example request, from a bundle's schema."""

from collections.abc import Mapping
from typing import Any

from funnelrank.server import limits

JSON, ARROW = "application/json", "application/vnd.apache.arrow.stream"
_TYPES: dict[str, dict[str, Any]] = {
    "integer": {"type": ["integer", "null"], "format": "int64"},
    "text": {"type": ["string", "null"]},
    "number": {"type": ["number", "null"]},
    "time": {"type": ["string", "null"], "description": "ISO 8601."},
}
_REFUSALS = {
    "400": "The request is invalid. The error names the candidate and the column, and says how to fix it.",
    "401": "The token is missing or wrong.",
    "408": "The body came too slowly.",
    "413": "The request exceeds a limit.",
    "415": "The body is compressed.",
    "503": "No bundle is loaded, or too many requests are waiting.",
}
_PAGES = {
    "/schema": "The bundle, its columns and an example request.",
    "/openapi.json": "This document.",
    "/healthz": "The server is alive.",
    "/readyz": "A bundle is loaded and ready to score.",
    "/metrics": "Prometheus metrics, summed over the workers.",
}
_OPEN = ("/healthz", "/readyz", "/metrics")


def example_request(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"context": {}, "candidates": [{name: each["example"] for name, each in schema["inputs"].items()}]}


def openapi(schema: Mapping[str, Any], bundle_id: str, has_token: bool) -> dict[str, Any]:
    paths: dict[str, Any] = {
        path: {"get": {"responses": {"200": {"description": text}}} | ({"security": []} if path in _OPEN else {})}
        for path, text in _PAGES.items()
    }
    stream: dict[str, Any] = {ARROW: {}}
    request = {JSON: {"schema": _named("Request"), "example": example_request(schema)}}
    responses = {"200": {"description": "The scores.", "content": {JSON: {"schema": _named("Answer")}} | stream}}
    responses |= {
        status: {"description": text, "content": {JSON: {"schema": _named("Error")}}}
        for status, text in _REFUSALS.items()
    }
    score = {"operationId": "score", "requestBody": {"required": True, "content": request | stream}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "funnelrank", "version": bundle_id},
        "paths": {"/score": {"post": score | {"responses": responses}}} | paths,
        "components": {"schemas": _schemas(schema), "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if has_token else [],
    }


def _schemas(schema: Mapping[str, Any]) -> dict[str, Any]:
    inputs, outputs = schema["inputs"], schema["outputs"]
    required = ", ".join(name for name, each in inputs.items() if each["required"])
    request = {
        "context": _named("Columns"),
        "candidates": {"type": "array", "items": _named("Columns"), "maxItems": limits.CANDIDATES},
        "top": {"type": "integer", "minimum": 1, "description": "Gives only this many results, the best first."},
        "by": {"type": "string", "enum": outputs, "description": "The output to sort the results by. Default: score."},
    }
    result = {"index": {"type": "integer"}} | {name: {"type": "number"} for name in outputs}
    return {
        "Columns": _object({name: _column(each) for name, each in inputs.items()}, [])
        | {"description": f"Required in the context or in every candidate: {required}. Null is a missing value."},
        "Request": _object(request, ["candidates"]) | {"additionalProperties": False},
        "Result": _object(result, list(result)),
        "Answer": _object(
            {"bundle": {"type": "string"}, "results": {"type": "array", "items": _named("Result")}},
            ["bundle", "results"],
        ),
        "Error": _object({"error": {"type": "string"}}, ["error"]),
    }


def _column(column: Mapping[str, Any]) -> dict[str, Any]:
    if not column["list"]:
        return _TYPES[column["type"]]
    length = {"minItems": column["length"], "maxItems": column["length"]} if column["length"] else {}
    return {"type": ["array", "null"], "items": _TYPES[column["type"]], **length}


def _object(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}


def _named(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}
