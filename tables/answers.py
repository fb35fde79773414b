"""What a row's result adds to the table: text, a schema's fields, or a vector."""

import base64
import json
import re
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from pydantic_core import from_json

from ..schemas import wire
from .results import NO_ANSWER
from .table import EMPTY, Cell, Column, cell_of

Json = dict[str, Any]

# The first release left a thought in the answer. The prompt may have opened it, or a limit cut it.
_FIRST_RELEASES_THOUGHT = re.compile(
    r"\A(\s*<think>.*?(</think>|\Z)|.*?\n</think>\n)\s*", re.DOTALL
)
_CUT_SHORT = "The answer was cut short, so it is not valid JSON."
_MAX_NESTED_COLUMNS = 1000
_MAX_SCHEMAS_WALKED = 100_000


class UnusableReply(Exception):
    """A reply that must not pass for an answer."""

    def __init__(self, code: str, message: str) -> None:
        self.problem = {"code": code, "message": message}


@dataclass(frozen=True)
class TextAnswers:
    """Asks for a chat reply to each prompt, and makes columns of its text or its JSON."""

    system: str | None = None
    schema: Json | None = None
    url = wire.Route.CHAT

    @cached_property
    def columns(self) -> list[Column]:
        if not self._fields:
            return [Column("answer", _kind(self.schema) if self.schema is not None else "string")]
        return [Column(".".join(path), kind) for path, kind in self._fields]

    def request_body(self, prompt: str, settings: Json) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {"messages": [*system, {"role": "user", "content": prompt}], **settings}
        if self.schema is not None:
            wanted = {"name": "answer", "schema": self.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return body

    def cells(self, reply: Json) -> list[Cell]:
        choice = reply["choices"][0]
        text = choice["message"]["content"]
        if "completion_tokens_details" not in (reply.get("usage") or {}):
            text = _FIRST_RELEASES_THOUGHT.sub("", text, 1)
        if not text:
            raise UnusableReply(NO_ANSWER, "The model's answer holds only a thought.")
        if self.schema is None:
            return [Cell(text)]
        # What is left of a number may still be valid JSON.
        if choice["finish_reason"] == "length" and not text.rstrip().endswith(("}", "]", '"')):
            raise UnusableReply("cut_short", _CUT_SHORT)
        try:
            value = from_json(text, allow_inf_nan=False)
        except ValueError:
            raise UnusableReply("cut_short", _CUT_SHORT) from None
        if self._fields and isinstance(value, dict):
            return [cell_of(reduce(_member, path, value)) for path, _ in self._fields]
        return [cell_of(value), *[EMPTY] * (len(self.columns) - 1)]

    @cached_property
    def _fields(self) -> list[tuple[tuple[str, ...], str | None]]:
        """The path and type of each field of the schema. The nested ones come last."""
        root = self.schema or {}
        if not isinstance(fields := root.get("properties"), dict):
            return []
        top = [((name,), _kind(schema)) for name, schema in fields.items()]
        return [*top, *_nested(root, fields).items()]


@dataclass(frozen=True)
class VectorAnswers:
    """Asks for the embedding of each prompt, and makes one column of it."""

    # Writing out the digits is most of the work, and Parquet needs none.
    needs_text: bool = True
    url = wire.Route.EMBEDDINGS
    columns = (Column("answer", "vector"),)

    def request_body(self, prompt: str, settings: Json) -> Json:
        return {"input": prompt, **settings, "encoding_format": "base64"}

    def cells(self, reply: Json) -> list[Cell]:
        vector = np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")
        if not self.needs_text:
            return [Cell("[]", vector)]
        # numpy gives the fewest digits that read back as the same 32-bit number.
        values = list(map(float, vector.astype(str)))
        return [Cell(json.dumps(values), values)]


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _kind(schema: Any) -> str | None:
    kind = _member(schema, "type")
    return kind if isinstance(kind, str) else None


def _nested(root: Json, fields: Json) -> dict[tuple[str, ...], str | None]:
    """The fields of the objects below a schema's own, at any depth. A cycle is followed once."""
    found: dict[tuple[str, ...], str | None] = {}
    # Many routes may lead to one schema, and each need be walked only once for a column.
    seen: set[tuple[int, tuple[str, ...]]] = set()
    pending = [
        (field, (name,), frozenset(["#"]), False) for name, field in reversed(fields.items())
    ]
    while pending and len(found) < _MAX_NESTED_COLUMNS and len(seen) < _MAX_SCHEMAS_WALKED:
        schema, path, followed, is_field = pending.pop()
        if is_field:
            found[path] = _kind(schema)
        if not isinstance(schema, dict) or (id(schema), path) in seen:
            continue
        seen.add((id(schema), path))
        below = []
        if isinstance(ref := schema.get("$ref"), str) and ref not in followed:
            names = (each.replace("~1", "/").replace("~0", "~") for each in ref.split("/")[1:])
            below.append((reduce(_member, names, root), path, followed | {ref}, False))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(branches := schema.get(keyword), list):
                below += ((each, path, followed, False) for each in branches)
        if isinstance(members := schema.get("properties"), dict):
            below += ((each, (*path, name), followed, True) for name, each in members.items())
        pending += reversed(below)
    return found
