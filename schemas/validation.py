"""Checks on input, and pydantic's errors as one sentence that never quotes a field's value."""

import re
from urllib.parse import urlsplit

from pydantic import ValidationError

# pydantic puts the name of a union's branch into the path. Field names never look like these.
_NOT_A_FIELD = re.compile(r"<.*>|\[key\]")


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
