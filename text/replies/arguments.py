"""Reads one call's arguments in its family's syntax, and passes them on as a JSON object."""

from dataclasses import dataclass, field
from typing import Any

import regex

from .cursor import Cursor, Parsing, Sink, any_of, ignore, pattern
from .formats import ELEMENT_MARK, GEMMA_QUOTE, CallFormat, Tags, json_text, with_one_marker_dropped
from .schema_types import SchemaTypes, literal_value
from .tags import TagReader

_JSON_SIGNS, _IN_STRING = any_of(*'{}"<'), any_of('"', "\\")
_PYTHON_KEY = "{key}="
_GEMMA_WORD = regex.compile(r"(?<=^|[{\[,:])([^{}\[\],:]++)(:?)")
_ELEMENT = regex.compile(regex.escape(ELEMENT_MARK) + r"<(/?)([^<>]{1,128})>")
_MAX_DEPTH = 100


def argument_openings(format: CallFormat, is_lenient: bool = False) -> tuple[str, ...]:
    """What can follow a call's head."""
    match format.syntax:
        case Tags(key):
            return key, format.tail, *(with_one_marker_dropped(key) if is_lenient else ())
        case "python":
            return _PYTHON_KEY, format.tail
        case "elements":
            return (ELEMENT_MARK,)
        case _:
            return ("{",)


def read_arguments(
    cursor: Cursor, format: CallFormat, schema: SchemaTypes, sink: Sink, is_lenient: bool
) -> Parsing[object]:
    """Reads a call's arguments, and passes them to `sink` as a JSON object.

    Malformed or unfinished arguments are passed on too, and are then not valid JSON.
    """
    match format.syntax:
        case Tags():
            return TagReader(cursor, format, format.syntax, schema, is_lenient).read(sink)
        case "python":
            return _keywords(cursor, format, schema, sink)
        case "gemma":
            ends = (format.tail, format.opener) if is_lenient else (format.tail,)
            return _gemma(cursor, ends, schema, sink)
        case "elements":
            return _elements(cursor, format.tail, schema, sink)
        case _:
            return json_object(cursor, sink)


def json_object(cursor: Cursor, sink: Sink, depth: int = 0) -> Parsing[bool]:
    """Passes a JSON object on, and returns whether it was closed.

    A tag outside the strings shows that it never will be.
    """
    yield from cursor.run(ignore)
    while (sign := (yield from cursor.until(_JSON_SIGNS, sink))) not in ("", "<"):
        sink(cursor.take(1))
        if sign == '"':
            while (yield from cursor.until(_IN_STRING, sink)) == "\\":
                yield from _escape(cursor, sink)
            sink(cursor.take(1))
        elif not (depth := depth + (1 if sign == "{" else -1)):
            return True
    return False


def _escape(cursor: Cursor, sink: Sink) -> Parsing[None]:
    sink(cursor.take(1))
    yield from cursor.next_character()
    sink(cursor.take(1))


def _keywords(cursor: Cursor, format: CallFormat, schema: SchemaTypes, sink: Sink) -> Parsing[None]:
    sink("{")
    comma = ""
    while found := (yield from cursor.skip(pattern(comma + _PYTHON_KEY))):
        key, pieces = found["key"].strip(), []
        sink(f"{comma}{json_text(key)}: ")
        comma, wanted = ", ", schema.member(schema.root, key)
        is_quoted = (yield from cursor.run(ignore)) in ("'", '"')
        if is_quoted:
            is_whole = yield from _python_string(cursor, format, pieces.append)
        else:
            is_whole = yield from _python_value(cursor, pieces.append)
        text = "".join(pieces).rstrip()
        if not is_whole:
            sink(text)
            return
        if is_quoted:
            value = literal_value(text, None)
            sink(json_text(schema.quoted(wanted, value if isinstance(value, str) else text[1:-1])))
        else:
            sink(json_text(schema.value(wanted, text)))
    yield from cursor.skip(pattern(",", format.tail))
    if (yield from cursor.peek(pattern(format.tail))):
        sink("}")


def _python_string(cursor: Cursor, format: CallFormat, sink: Sink) -> Parsing[bool]:
    """Passes a quoted string on, and returns whether it was closed.

    Some templates escape no quotes, so a quote ends the string only before what can follow it.
    """
    sink(quote := cursor.take(1))
    after_call = (f"){format.between}{format.heads[0]}", f"){format.closer[:2]}")
    end = pattern(quote, f",{_PYTHON_KEY}", *after_call, ",)")
    while sign := (yield from cursor.until(any_of(quote, "\\"), sink)):
        if sign == "\\":
            yield from _escape(cursor, sink)
            continue
        is_end = yield from cursor.peek(end, or_cut_off=True)
        sink(cursor.take(1))
        if is_end:
            return True
    return False


def _python_value(cursor: Cursor, sink: Sink) -> Parsing[bool]:
    depth = 0
    while sign := (yield from cursor.until(any_of(*"[]{}(),'\""), sink)):
        if not depth and sign in ",)":
            return True
        sink(cursor.take(1))
        depth += (sign in "[{(") - (sign in "]})")
        if sign in "'\"":
            while (yield from cursor.until(any_of(sign, "\\"), sink)) == "\\":
                yield from _escape(cursor, sink)
            sink(cursor.take(1))
    return False


def _gemma(cursor: Cursor, ends: tuple[str, ...], schema: SchemaTypes, sink: Sink) -> Parsing[None]:
    def as_json(word: regex.Match[str]) -> str:
        text = word[1].strip()
        if word[2]:
            return json_text(text.strip('"')) + ":"
        return text and json_text(literal_value(text, text))

    pieces: list[str] = []
    while (yield from cursor.until(any_of(GEMMA_QUOTE, *ends), pieces.append)) == GEMMA_QUOTE:
        pieces.append(cursor.take(len(GEMMA_QUOTE)))
        yield from cursor.until(any_of(GEMMA_QUOTE), pieces.append)
        pieces.append(cursor.take(len(GEMMA_QUOTE)))
    written = "".join(pieces)
    stretches = enumerate(written.split(GEMMA_QUOTE))
    text = "".join(json_text(s) if n % 2 else _GEMMA_WORD.sub(as_json, s) for n, s in stretches)
    if not isinstance(arguments := literal_value(text, None), dict):
        sink(written)
        return
    for key, value in arguments.items():
        wanted = schema.member(schema.root, key)
        if isinstance(value, str):
            arguments[key] = schema.quoted(wanted, value)
        elif isinstance(value, int | float) and schema.types(wanted) == {"string"}:
            arguments[key] = json_text(value)
    sink(json_text(arguments))


@dataclass(slots=True)
class _Element:
    name: str
    schema: object
    text: str = ""
    children: list[tuple[str, Any]] = field(default_factory=list)

    def is_list(self, schema: SchemaTypes, child: str) -> bool:
        return child == "item" and "array" in schema.types(self.schema)

    def value(self, schema: SchemaTypes) -> object:
        if self.children and self.is_list(schema, self.children[0][0]):
            return [value for _, value in self.children]
        if self.children:
            return dict(self.children)
        if not self.text.strip() and "string" not in (types := schema.types(self.schema)):
            return [] if "array" in types else {} if "object" in types else None
        return schema.value(self.schema, self.text)


def _elements(cursor: Cursor, tail: str, schema: SchemaTypes, sink: Sink) -> Parsing[None]:
    pieces: list[str] = []
    is_whole = yield from cursor.until(any_of(tail), pieces.append)
    written, path = "".join(pieces), [_Element("", schema.root)]
    _, *split = _ELEMENT.split(written)
    for closes, name, text in zip(split[::3], split[1::3], split[2::3], strict=True):
        parent = path[-1]
        if not closes and len(path) < _MAX_DEPTH:
            is_item = len(path) > 1 and parent.is_list(schema, name)
            wanted = schema.item(parent.schema) if is_item else schema.member(parent.schema, name)
            path.append(_Element(name, wanted, text))
        elif closes and len(path) > 1:
            path.pop()
            path[-1].children.append((parent.name, parent.value(schema)))
        else:
            is_whole = ""
    sink(json_text(dict(path[0].children)) if is_whole and len(path) == 1 else written)
