"""What a function's schema says about the type of each argument."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from ..constraints.schema_rewrite import follow_pointer

Schema = dict[str, Any]

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANY = ("string", "number", "boolean", "null", "array", "object")
# Schemas that one schema may be made of. Past that it counts as allowing anything.
_MAX_PARTS = 200
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_NOT_A_VALUE = object()


class SchemaTypes:
    def __init__(self, root: Schema) -> None:
        self.root = root
        # The keywords that were too involved to be followed whole.
        self.simplified: set[str] = set()
        self._known: dict[int, tuple[object, list[Schema]]] = {}
        self._parts_left = 0

    def target(self, reference: str) -> object:
        """The schema that a `$ref` names, or `True`, which allows anything, if there is none."""
        document, _, pointer = reference.partition("#")
        if document or pointer[:1] not in ("", "/"):
            self.simplified.add("$ref")
            return True
        found = follow_pointer(self.root, pointer)
        return True if found is None else found

    def branches(self, schema: object) -> list[Schema]:
        """The schema's alternatives. Each has one `type`, and refers to no other at its top."""
        if id(schema) not in self._known:
            self._parts_left = _MAX_PARTS
            found = [typed for each in self._flat(schema) for typed in _by_type(each)]
            self._known[id(schema)] = (schema, found)
        return self._known[id(schema)][1]

    def types(self, schema: object) -> set[str]:
        return {each["type"] for each in self.branches(schema)}

    def member(self, schema: object, key: str) -> object:
        objects = [each for each in self.branches(schema) if each["type"] == "object"]
        for each in objects:
            if isinstance(listed := each.get("properties"), dict) and key in listed:
                return listed[key]
        return (objects and objects[0].get("additionalProperties")) or True

    def item(self, schema: object) -> object:
        arrays = (each for each in self.branches(schema) if each["type"] == "array")
        return next(arrays, {}).get("items", True)

    def value(self, schema: object, text: str) -> object:
        """The value of unquoted text, which stays a string unless it fits another allowed type."""
        types = self.types(schema)
        if types == {"string"}:
            return text
        if "string" not in types and (digits := re.fullmatch(r"\s*[+-]?[0-9]{1,100}\s*", text)):
            return int(digits[0])
        value = literal_value(text.strip(), _NOT_A_VALUE)
        if value is _NOT_A_VALUE or isinstance(value, str):
            return text
        kind = _TYPES[type(value)]
        fits = kind in types or (kind == "integer" and "number" in types)
        return value if fits or "string" not in types else text

    def quoted(self, schema: object, text: str) -> object:
        """The value of quoted text, which is a string unless the schema allows none."""
        return text if "string" in self.types(schema) else self.value(schema, text)

    def _flat(self, schema: object) -> Iterator[Schema]:
        if not isinstance(schema, dict):
            yield from [] if schema is False else [{}]
            return
        keyword = next((k for k in ("$ref", "allOf", "anyOf", "oneOf") if k in schema), None)
        if keyword is None:
            yield schema
            return
        rest, given = {k: v for k, v in schema.items() if k != keyword}, schema[keyword]
        parts = [self.target(given)] if isinstance(given, str) else given
        self._parts_left -= len(parts) if isinstance(parts, list) else _MAX_PARTS
        if self._parts_left < 0 or not isinstance(parts, list):
            self.simplified.add(keyword)
            yield {}
        elif keyword == "allOf":
            others = {"allOf": parts[1:]} if parts[1:] else {}
            for first in self._flat(parts[0] if parts else True):
                yield from self._flat(self._merged(keyword, first, rest) | others)
        else:
            for part in (flat for each in parts for flat in self._flat(each)):
                yield from self._flat(self._merged(keyword, part, rest))

    def _merged(self, keyword: str, one: Schema, other: Schema) -> Schema:
        if any(one[key] != other[key] for key in one.keys() & other.keys() - _ANNOTATIONS):
            self.simplified.add(keyword)
        return other | one


def _by_type(schema: Schema) -> Iterator[Schema]:
    stated = schema.get("type")
    types = [each for each in (stated if isinstance(stated, list) else [stated]) if each]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    for kind in [each for each in types if each in _TYPES.values()] or _ANY:
        if not isinstance(values, list):
            yield schema | {"type": kind}
            continue
        kinds = (kind, "integer") if kind == "number" else (kind,)
        if own := [each for each in values if _TYPES[type(each)] in kinds]:
            yield schema | {"type": kind, "enum": own}


def literal_value(text: str, default: object) -> object:
    """Parses JSON, or a Python literal that JSON can hold, since templates write both."""
    if text in _PYTHON_WORDS:
        return _PYTHON_WORDS[text]
    for read in (from_json, ast.literal_eval)[: 2 if text.startswith(tuple("[{'\"")) else 1]:
        failures = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return from_json(json.dumps(read(text), allow_nan=False))
    return default
