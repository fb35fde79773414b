"""Opens text files as people save them."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from bs4.dammit import UnicodeDammit

_CHUNK_BYTES = 64 * 1024
# What is kept of each end of a line that is too long.
_END_CHARS = 8192
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]+")

# An escaped backslash and a whole pair are matched too, so that the search steps over them.
_ESCAPE = re.compile(
    r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)


class UnreadableText(Exception):
    pass


def open_text(file: IO[bytes], keep_line_ends: bool = False) -> io.TextIOWrapper:
    """Opens a file of UTF-8, UTF-16 or Windows-1252. Unless kept, line ends read as line feeds."""
    encoding = encoding_of(file)
    # A bad byte is reported now, and not once the caller has acted on half of the file.
    with _pieces(file, encoding) as pieces:
        for _ in pieces:
            pass
    codec = "utf-8-sig" if encoding == "UTF-8" else encoding
    return io.TextIOWrapper(file, codec, newline="" if keep_line_ends else None)


def lines_of(file: IO[bytes], max_chars: int) -> Iterator[tuple[int, str, bool]]:
    """Each line that is not blank: its number, its text, and whether that is only its two ends."""
    text, number = open_text(file), 0
    try:
        while line := text.readline(max_chars):
            number += 1
            if is_cut := len(line) == max_chars and not line.endswith("\n"):
                head, tail = line[:_END_CHARS], ""
                while not tail.endswith("\n") and (more := text.readline(max_chars)):
                    tail = (tail or line)[-_END_CHARS:] + more
                line = head + tail[-_END_CHARS:]
            # Files that were joined end to end have a byte order mark in the middle.
            if line := line.strip().removeprefix("\ufeff"):
                yield number, line, is_cut
    finally:
        if not file.closed:
            text.detach()


def mend_json(text: str, spelt_out: bool = False) -> str:
    """Puts U+FFFD for each lone surrogate escape, or with `spelt_out`, the escape's own letters.

    A program that counts in UTF-16 leaves one where it cuts a text in the middle of an emoji.
    Strict parsers refuse it, and UTF-8 cannot hold it.
    """

    def mended(escape: re.Match[str]) -> str:
        if not escape["lone"]:
            return escape[0]
        return f"\\{escape[0]}" if spelt_out else "\\ufffd"

    return _ESCAPE.sub(mended, text)


def mend_text(text: str) -> str:
    """Joins the halves of each surrogate pair, and puts U+FFFD for a half that is alone."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def encoding_of(file: IO[bytes]) -> str:
    """The file's encoding, by a name for people that Python knows too. It rewinds the file."""
    file.seek(0)
    start = file.read(4)
    if start.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise UnreadableText("The file is Parquet, compressed or a workbook, not text.")
    # Detectors that go by statistics misread short texts, and UTF-8 whose first accent comes late.
    # UTF-16 without a byte order mark is often valid UTF-8, so only one of the two is offered.
    unicode = json.detect_encoding(start[:2]).upper()
    # Latin-1 takes any bytes, which keeps the library from guessing further.
    offered = [unicode, "windows-1252", "latin-1"]
    found = UnicodeDammit(_sample(file, unicode), offered).original_encoding
    return "Windows-1252" if found == "windows-1252" else unicode


def _sample(file: IO[bytes], encoding: str) -> bytes:
    """The first stretch of text beyond ASCII. The whole file may be too large to hold."""
    with _pieces(file, encoding, "surrogateescape") as pieces:
        stretches = (_BEYOND_ASCII.search(each) for each in pieces if not each.isascii())
        first = next(stretches, None)
        return f"a{first[0] if first else ''}".encode(encoding, "surrogateescape")


@contextmanager
def _pieces(file: IO[bytes], encoding: str, errors: str = "strict") -> Iterator[Iterator[str]]:
    file.seek(0)
    try:
        yield codecs.iterdecode(iter(lambda: file.read(_CHUNK_BYTES), b""), encoding, errors)
    except UnicodeError:
        raise UnreadableText(f"The file is not all {encoding} text. Save it as UTF-8.") from None
    file.seek(0)
