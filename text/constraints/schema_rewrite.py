"""Writes a JSON schema out again without some keywords, so that it allows all that it did before.

The copy has no annotations and no draft, and its references all point into its own `$defs`. So no
reference can lose its target with a keyword.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from ...schemas.bodies.replies import Json

# llguidance refuses each of these, but ignores it if the schema's draft does not have it.
_NEVER_ENFORCED = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
# Whether these compile depends on their values, and on what stands beside them.
_DOUBTFUL = {
    *("$ref", "allOf", "oneOf", "const", "enum", "required", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "patternProperties"),
}
_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_SCHEMA_MAPS = {"properties", "patternProperties"}
_CONSTRAINING = _NEVER_ENFORCED | _DOUBTFUL | _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | {"type"}
_VALUES = {"const", "enum", "default", "examples"}

# llguidance reads every number as a float.
_MAX_EXACT = 2**53
_MAX_URI_CHARS = 300
_MAX_NODES = 50_000


class SchemaTooComplex(Exception):
    """The schema is too large or too slow to compile, for which its grammar will be refused."""


class Keyword(NamedTuple):
    """One use of a keyword in a schema."""

    name: str
    # The `id` of the schema that has it, and for people the end of a pointer to that.
    owner: int
    place: str


class SchemaRewrite:
    def __init__(self, root: Json, without: Collection[Keyword] = ()) -> None:
        self._root, self._without = root, {each[:2] for each in without}
        self._bases: dict[int, str] = {}
        self._named: dict[str, Json] = {"": root}
        self._index(root, "")
        self._references = {id(root): "#"}
        self._copied = 0
        self._pending: list[tuple[str, object, str]] = []
        # The keywords that the copy does not enforce.
        self.dropped: list[Keyword] = []
        # Those that it has, and that might not compile.
        self.doubtful: list[Keyword] = []
        # Those that llguidance might let pass in the original, and then not enforce.
        self.missed: list[Keyword] = []
        copy = self._copy(root, "#", "")
        self.schema: Json = copy if isinstance(copy, dict) else {}
        while self._pending:
            name, target, place = self._pending.pop()
            self.schema.setdefault("$defs", {})[name] = self._copy(target, place, "")

    def _copy(self, node: Any, place: str, draft: str) -> Any:
        if not isinstance(node, dict):
            return node
        self._copied += 1
        if self._copied > _MAX_NODES:
            # A schema is copied once more for each reference to one that holds it.
            raise SchemaTooComplex
        if node.get("not") in ({}, True) and node is not self._root:
            # zod's way to say that an optional value may be missing.
            self.missed.append(Keyword("not", id(node), place))
            return False
        draft = str(node.get("$schema") or draft or self._root.get("$schema"))[:_MAX_URI_CHARS]
        self.missed += (Keyword(name, id(node), place) for name in _misread(node, draft))
        copy: Json = {}
        options = None
        for name in filter(_CONSTRAINING.__contains__, node):
            if self._keeps(node, keyword := Keyword(name, id(node), place)):
                copy[name] = self._value(node, keyword, draft)
            elif name == "oneOf" and node[name] and isinstance(node[name], list):
                options = self._value(node, keyword, draft)
        return _compensate(node, copy, options)

    def _keeps(self, node: Json, keyword: Keyword) -> bool:
        name, value = keyword.name, node[keyword.name]
        if (value is None and name != "const") or (name, value) == ("uniqueItems", False):
            return False
        if name in _NEVER_ENFORCED or (name in ("const", "enum") and _is_inexact(value)):
            self.missed.append(keyword)
        elif keyword[:2] not in self._without and (
            name != "$ref" or self._target(node) is not None
        ):
            if name in _DOUBTFUL or (name, value) == ("anyOf", []):
                self.doubtful.append(keyword)
            if name == "minProperties" and _could_repeat_keys(node):
                self.missed.append(keyword)
                self.dropped.append(keyword)
            return True
        self.dropped.append(keyword)
        return False

    def _value(self, node: Json, keyword: Keyword, draft: str) -> Any:
        name, value, place = keyword.name, node[keyword.name], f"{keyword.place}/{keyword.name}"
        if name == "$ref":
            if id(target := self._target(node)) not in self._references:
                self._pending.append(
                    (number := str(len(self._references)), target, value[:_MAX_URI_CHARS])
                )
                self._references[id(target)] = f"#/$defs/{number}"
            return self._references[id(target)]
        if name in _SCHEMA_MAPS and isinstance(value, dict):
            return {key: self._copy(each, _below(place, key), draft) for key, each in value.items()}
        if name in _SCHEMA_LISTS and isinstance(value, list):
            return [self._copy(each, f"{place}/{n}", draft) for n, each in enumerate(value)]
        return self._copy(value, place, draft) if name in _ONE_SCHEMA else value

    def _index(self, node: object, base: str, are_names: bool = False) -> None:
        """Finds what a reference can name, other than by a pointer."""
        if isinstance(node, list):
            for each in node:
                self._index(each, base)
        elif isinstance(node, dict):
            if isinstance(name := node.get("$id"), str) and (uri := _joined(base, name)):
                self._named[uri.removesuffix("#")] = node
                base = urldefrag(uri).url
            if isinstance(anchor := node.get("$anchor"), str):
                self._named[f"{base}#{anchor}"] = node
            self._bases[id(node)] = base
            for key, each in node.items():
                if are_names or key not in _VALUES:
                    holds_names = key in ("$defs", "definitions", *_SCHEMA_MAPS)
                    self._index(each, base, holds_names and not are_names)

    def _target(self, node: Json) -> Json | bool | None:
        given = node["$ref"]
        uri = _joined(self._bases.get(id(node), ""), given) if isinstance(given, str) else None
        if uri is None or uri in self._named:
            return None if uri is None else self._named[uri]
        document, _, pointer = uri.partition("#")
        found = follow_pointer(self._named.get(document), pointer)
        return found if isinstance(found, dict | bool) else None


def follow_pointer(document: Any, pointer: str) -> object:
    """The part of a document that a URI's fragment points to, or None if there is none."""
    first, *steps = unquote(pointer).split("/")
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            document = document[int(key) if isinstance(document, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return None if first else document


def _joined(base: str, uri: str) -> str | None:
    if uri.startswith("#"):
        return base + uri
    with suppress(ValueError):
        return urljoin(base, uri)[:_MAX_URI_CHARS]
    return None


def _below(place: str, key: str) -> str:
    return f"{place}/{key.replace('~', '~0').replace('/', '~1')}"[-_MAX_URI_CHARS:]


def _misread(node: Json, draft: str) -> Iterator[str]:
    """The keywords that belong to a later draft than the schema seems to follow."""
    if "prefixItems" in node and (
        "additionalItems" in node or "draft-0" in draft or "2019" in draft
    ):
        yield "prefixItems"
    if "const" in node and "draft-04" in draft:
        yield "const"


def _is_inexact(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _MAX_EXACT


def _could_repeat_keys(node: Json) -> bool:
    """Whether a repeated key could satisfy `minProperties`, since a grammar only counts keys."""
    least, required = node["minProperties"], node.get("required")
    is_open = node.get("additionalProperties") is not False or "patternProperties" in node
    named = len(required) if isinstance(required, list) else 0
    return is_open and isinstance(least, int) and least - named > 1


def _compensate(node: Json, copy: Json, options: list[Any] | None) -> Json:
    """Makes up for the keywords that the copy has lost. `options` are those of a lost `oneOf`."""
    if "patternProperties" in node and "patternProperties" not in copy:
        copy["additionalProperties"] = True
    if "prefixItems" in copy:
        copy.pop("additionalItems", None)
    if options is None:
        return copy
    if "anyOf" not in copy:
        return copy | {"anyOf": options}
    return {"allOf": [copy, {"anyOf": options}]}
