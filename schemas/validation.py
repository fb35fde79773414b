"""Parses and checks input. An error is one sentence that never quotes a field's value."""

import codecs
import re
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from .errors import Refusal, invalid

# pydantic puts the name of a union's branch into the path. Field names never look like these.
_NOT_A_FIELD = re.compile(r"<.*>|\[key\]")

# Each `{` and `[` becomes a Python object some fifty times its size, all under the GIL.
_MAX_CONTAINERS = 200_000

_Model = TypeVar("_Model", bound=BaseModel)


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def describe(error: ValidationError, prefix: str = "") -> tuple[str | None, str]:
    """The path of the first field at fault, and what is wrong with it."""
    problem = error.errors(include_input=False, include_url=False)[0]
    path = prefix
    for part in problem["loc"]:
        if isinstance(part, int):
            path += f"[{part}]"
        elif not _NOT_A_FIELD.fullmatch(part):
            path += f".{part[:64]}" if path else part[:64]
    match problem["type"]:
        case "missing":
            return path, f"`{path}` is required."
        case "extra_forbidden":
            return path, f"`{path}` is not a known field."
        case "model_type" | "dict_type":
            reason = "input should be an object"
        case _:
            reason = problem["msg"].removeprefix("Value error, ")
            reason = reason[0].lower() + reason[1:]
    return (path, f"`{path}`: {reason}.") if path else (None, f"Invalid body: {reason}.")


def parse_json(data: bytes) -> Any:
    """Parses a JSON body. It takes a byte order mark and UTF-16, as Windows tools write them."""
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
        data = data.removeprefix(codecs.BOM_UTF8)
        if data.count(b"{") + data.count(b"[") > _MAX_CONTAINERS:
            message = f"The body has more than the limit of {_MAX_CONTAINERS} opening brackets."
            raise Refusal(413, "body_too_large", message)
        return from_json(data, allow_inf_nan=False)
    except UnicodeError:
        raise Refusal(400, "invalid_json", "The body is not valid UTF-8 or UTF-16.") from None
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {error}.") from None


def _whole(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def validate(kind: type[_Model], value: object, prefix: str = "") -> _Model:
    if isinstance(value, dict):
        # pandas writes 3 as 3.0 in a column that has gaps.
        value = {name: _whole(each) for name, each in value.items()}
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise invalid(*describe(error, prefix)) from None
