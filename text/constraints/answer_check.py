"""Checks a finished answer against its schema, choice or regex.

An upstream's grammar skips what it does not support, without a word. The check runs in a process
of its own, since a caller's pattern or schema can take exponential time.
"""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NoReturn

from ..sandbox import Sandbox, Stopped
from .grammar_check import CPU_S, MEMORY_BYTES

# Those that jsonschema checks whichever other packages are installed.
_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")
# The others that the built-in engine enforces. Its grammars decide on them.
_GRAMMAR_FORMATS = ("date-time", "time", "duration", "hostname", "uri")


class AnswerCheck:
    def __init__(self) -> None:
        self._sandbox = Sandbox(CPU_S, MEMORY_BYTES)
        self.close = self._sandbox.close

    def problem(self, constraint: dict[str, Any], answer: str) -> str:
        """What is wrong with the answer, or nothing. Blocks.

        `constraint` is as in `structured_outputs`. A grammar is not checked: a server that cannot
        compile one refuses it. Space around the answer is allowed, as a thought leaves some.
        """
        ((kind, value),) = constraint.items()
        if kind == "grammar":
            return ""
        if kind == "choice":
            return "" if answer in value or answer.strip() in value else "is none of the choices"
        if kind != "regex":
            value = json.dumps(value if kind == "json" else {"type": "object"})
        try:
            return self._sandbox.call(_problem, kind, value, answer)
        except Stopped:
            return f"could not be checked within {CPU_S} s"


def _problem(kind: str, source: str, answer: str) -> str:
    try:
        return (
            _against_regex(source, answer) if kind == "regex" else _against_schema(source, answer)
        )
    except Exception as error:  # a caller's schema can make the validator fail in any way
        return f"could not be checked ({type(error).__name__})"


def _against_regex(pattern: str, answer: str) -> str:
    import regex

    fits = any(regex.fullmatch(pattern, each) for each in (answer, answer.strip()))
    return "" if fits else "does not match the regex"


def _against_schema(schema: str, answer: str) -> str:
    try:
        value = _parsed(answer)
    except ValueError:
        return "is not JSON"
    error = next(_validator(schema)(value), None)
    return f"breaks the schema's `{error.validator}` at `{error.json_path[:200]}`" if error else ""


@lru_cache(256)
def _validator(source: str) -> Callable[[Any], Iterator[Any]]:
    import jsonschema
    import regex
    from referencing import Registry

    def pattern(_: Any, wanted: str, value: object, __: Any) -> Iterator[Any]:
        """Checks `pattern` with the `regex` package, since `re` lacks classes like `\\p{L}`."""
        if isinstance(value, str) and not regex.search(wanted, value):
            yield jsonschema.ValidationError("")

    schema = _parsed(source)
    # Few schemas name their draft, and the older ones write tuples and exclusive bounds otherwise.
    drafts = (
        jsonschema.Draft202012Validator,
        jsonschema.Draft7Validator,
        jsonschema.Draft4Validator,
    )
    draft = next((e for e in drafts if e(e.META_SCHEMA).is_valid(schema)), drafts[0])
    kind = jsonschema.validators.extend(draft, {"pattern": pattern})  # pyright: ignore
    checker = jsonschema.FormatChecker(_FORMATS)
    for name in _GRAMMAR_FORMATS:
        checker.checks(name)(partial(_has_format, name))
    # With an empty registry, a `$ref` is never fetched.
    return kind(schema, registry=Registry(), format_checker=checker).iter_errors


def _has_format(name: str, value: object) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    if not isinstance(value, str):
        return True
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "format": name})
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


def _parsed(text: str) -> Any:
    """Parses JSON with exact numbers, so that 0.07 is a multiple of 0.01 and 2.0 is an integer."""

    def number(digits: str) -> int | Decimal:
        value = Decimal(digits)
        return int(value) if value == value.to_integral_value() else value

    def refuse(_: str) -> NoReturn:
        raise ValueError

    return json.loads(text, parse_float=number, parse_constant=refuse)
