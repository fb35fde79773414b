"""Describes the request bodies, which the routes read themselves in order to bound their cost."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from .examples import EXAMPLES, PATH_EXAMPLES, Example
from .http.priority import HEADER

_REFERENCE = "#/components/schemas/{model}"
# Every body that a route takes, by name.
_bodies: dict[str, type[BaseModel]] = {}


def takes(body: type[BaseModel], prioritised: bool = True) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads this body. `examples.py` has its example."""
    _bodies[body.__name__] = body
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    header = {
        "name": HEADER,
        "in": "header",
        "description": "0 or less is interactive, 1 to 9 standard, 10 or more batch.",
        "schema": {"type": "integer", "format": "int32"},
    }
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "parameters": [header] if prioritised else [],
    }


def complete_document(app: FastAPI) -> None:
    """Adds the bodies, their examples and the ways to send a key, once all routes are in place.

    FastAPI goes on serving the document that is edited here.
    """
    document = app.openapi()
    _, schemas = models_json_schema(
        [(each, "validation") for each in _bodies.values()], ref_template=_REFERENCE
    )
    components = document["components"]
    components["schemas"] |= schemas["$defs"]
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    document["security"] = [{}, {"key": []}, {"x-api-key": []}]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if example := EXAMPLES.get(f"{method.upper()} {path}"):
                media = operation["requestBody"]["content"]["application/json"]
                media["examples"] = {"example": _described(example)}
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "path" and parameter["name"] in PATH_EXAMPLES:
                    parameter["example"] = PATH_EXAMPLES[parameter["name"]]


def _described(example: Example) -> dict[str, Any]:
    needs = f"Needs {example.needs}." if example.needs else "Works on the default service."
    return {
        "summary": "Example",
        "description": f"{needs} {example.note}".strip(),
        "value": example.body,
    }
