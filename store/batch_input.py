"""Reads a file of requests in the format of OpenAI's Batch API."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any, NamedTuple

import msgspec

from ..schemas.batches import full_path
from ..schemas.wire import LineError
from .text_files import UnreadableText, encoding_of, lines_of, mend_json

logger = logging.getLogger("fairlane.batches")

MAX_CUSTOM_ID = 512

# Beside its body, a line has room for this many characters.
_ENVELOPE_CHARS = 8192
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,3072}")')
_URL = re.compile(r'"url"\s*:\s*"([^"]{1,100})"')


class Row(NamedTuple):
    line: int
    custom_id: str
    url: str
    # None if it is above the limit. That fails the row alone.
    body: bytes | None


class _Line(msgspec.Struct, gc=False):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(_Line).decode


def read_rows(
    file: IO[bytes],
    urls: Collection[str],
    max_body_bytes: int,
    name: str = "a batch's input",
    first_use: Callable[[str, int], int] | None = None,
) -> Iterator[Row | LineError]:
    """`name` is what the log calls the file.

    `first_use` notes an id's line, and gives the first that had it. By default ids stay in memory.
    """
    first_use = first_use or dict[str, int]().setdefault
    try:
        if (encoding := encoding_of(file)) != "UTF-8":
            logger.info("reading %s as %s", name, encoding)
        for number, text, is_cut in lines_of(file, max_body_bytes + _ENVELOPE_CHARS):
            row = _oversized(number, text, urls) if is_cut else _row(number, text, urls)
            if isinstance(row, Row):
                if (first := first_use(row.custom_id, number)) != number:
                    message = f"Line {number} has the same `custom_id` as line {first}."
                    row = LineError("duplicate_custom_id", message, "custom_id", number)
                elif row.body and len(row.body) > max_body_bytes:
                    row = row._replace(body=None)
            yield row
    except UnreadableText as error:
        yield LineError("invalid_encoding", str(error))


def _row(number: int, text: str, urls: Collection[str]) -> Row | LineError:
    def fault(code: str, param: str | None, problem: str) -> LineError:
        return LineError(code, f"Line {number} {problem}.", param, number)

    try:
        line, custom_id = _decoded(text)
    except (msgspec.ValidationError, RecursionError):
        return fault("invalid_json_line", None, "is not a JSON object that can be read")
    except msgspec.DecodeError as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        return fault("invalid_json_line", None, f"is not one whole JSON object: {reason}")
    if not (isinstance(line.custom_id, str) and 0 < len(line.custom_id) <= MAX_CUSTOM_ID):
        problem = f"needs a `custom_id`: a string of 1 to {MAX_CUSTOM_ID} characters"
        return fault("missing_required_parameter", "custom_id", problem)
    if not (isinstance(line.method, str) and line.method.upper() == "POST"):
        return fault("invalid_method", "method", "has a `method` other than POST")
    if not isinstance(url := full_path(line.url), str) or url not in urls:
        return fault("invalid_url", "url", f"needs the `url` {' or '.join(urls)}")
    if not (body := bytes(line.body)).startswith(b"{"):
        return fault("missing_required_parameter", "body", "needs a `body` that is an object")
    return Row(number, custom_id, url, body)


def _decoded(text: str) -> tuple[_Line, Any]:
    """The line, and its id. Ids that differ only in half of a character stay apart."""
    try:
        line = _decode(text)
    except msgspec.DecodeError:
        return _decode(mend_json(text)), _decode(mend_json(text, spelt_out=True)).custom_id
    return line, line.custom_id


def _oversized(number: int, ends: str, urls: Collection[str]) -> Row | LineError:
    named = map(full_path, _URL.findall(ends))
    url = next((each for each in named if each in urls), next(iter(urls)))
    if found := _CUSTOM_ID.search(ends):
        row = _row(number, f'{{"custom_id": {found[1]}, "url": "{url}", "body": {{}}}}', urls)
        return row._replace(body=None) if isinstance(row, Row) else row
    message = (
        f"Line {number} is above the limit on a request's size, and no `custom_id` is in sight."
    )
    return LineError("line_too_long", message, None, number)
