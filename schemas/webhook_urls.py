"""Where a webhook's URL leads, and whether that is under a prefix.

A client chooses the URL and the service sends to it. So a URL that two parsers might read in two
ways is refused, not repaired.
"""

import re
import unicodedata
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_AUTHORITY = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?")

# Each proxy on the way may undo one level of escapes.
_MAX_ESCAPE_LEVELS = 4


class Target(NamedTuple):
    scheme: str
    host: str
    port: int
    # The path's segments, unescaped. The last is empty if the path ends in a slash.
    path: tuple[str, ...]

    @classmethod
    def of(cls, url: str) -> Self:
        """Parses a URL, or raises a `ValueError` that does not quote it."""
        if not re.fullmatch(r"[!-~]*", url) or "\\" in url or "#" in url:
            raise ValueError("it must be ASCII, with no spaces, backslashes or `#`")
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            raise ValueError("its host or port is not valid") from None
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError("it must be an http or https URL")
        if "@" in parts.netloc:
            raise ValueError("it must not have a user name or a password")
        if port == 0 or not _AUTHORITY.fullmatch(parts.netloc):
            raise ValueError("its host or port is not valid")
        _refuse_dot_segments(parts.path)
        path = tuple(map(unquote, parts.path.removeprefix("/").split("/")))
        return cls(parts.scheme, parts.hostname, port or _DEFAULT_PORTS[parts.scheme], path)

    def is_under(self, prefix: Self) -> bool:
        """Whether a prefix covers it: `/hooks` covers itself and `/hooks/a`, but not `/hooks2`."""
        if (self.scheme, self.host, self.port) != (prefix.scheme, prefix.host, prefix.port):
            return False
        named = prefix.path if prefix.path[-1] else prefix.path[:-1]
        return len(self.path) >= len(prefix.path) and self.path[: len(named)] == named


def _refuse_dot_segments(path: str) -> None:
    """Refuses a path with a segment that some server would take for `.` or `..`."""
    for _ in range(_MAX_ESCAPE_LEVELS):
        try:
            path = unicodedata.normalize("NFKC", unquote(path, errors="strict"))
        except UnicodeDecodeError:
            raise ValueError("the escapes in its path must be UTF-8") from None
    if path != unquote(path) or re.search(r"[\x00-\x1f\x7f]|%[uU][0-9a-fA-F]{4}", path):
        raise ValueError("its path has control characters or unusual escapes")
    # Java's servers drop what follows a semicolon, and Windows drops spaces.
    if any(re.match(r" *\.[. ]*($|[;?#])", each) for each in re.split(r"[/\\]", path)):
        raise ValueError("its path must not have `.` or `..` as a segment, escaped or not")
