"""A text file that is attached to a message becomes part of the message's text."""

import base64
import mimetypes
import re
from urllib.parse import unquote_to_bytes

from .body import field_of

_DATA_URL = re.compile(r"data:([^,;]{0,200})([^,]{0,200}),")
_TEXTUAL = re.compile(r"text/.+|application/(.+\+|x-)?(json|jsonl|xml|yaml|toml|sql|javascript|sh)")


def media_type(file: object) -> str:
    """A file's media type, from its data URL or else its name. Empty if neither gives one."""
    data, name = (
        field_of(file, "file_data"),
        field_of(file, "filename") or field_of(file, "file_url"),
    )
    url = isinstance(data, str) and _DATA_URL.match(data)
    return ((url and url[1]) or mimetypes.guess_type(f"/{name}")[0] or "").lower()


def attached_text(file: object) -> str | None:
    """The text of an attached file, if it holds its own data and that is UTF-8."""
    data, name = field_of(file, "file_data"), field_of(file, "filename") or ""
    if not (isinstance(data, str) and isinstance(name, str)):
        return None
    url = _DATA_URL.match(data)
    if not _TEXTUAL.fullmatch(media_type(file)):
        return None
    data = data[url.end() :] if url else data
    is_base64 = not url or url[2].endswith(";base64")
    try:
        content = base64.b64decode(data, validate=True) if is_base64 else unquote_to_bytes(data)
        text = content.decode("utf-8-sig")
    except ValueError:
        return None
    return "\n".join(["<document>", *([f"Title: {name}"] if name else []), text, "</document>"])
