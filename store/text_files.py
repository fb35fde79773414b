"""Opens text files as people save them."""

import codecs
import io
import json
import re
from typing import IO

from charset_normalizer import from_bytes

_CHUNK_BYTES = 64 * 1024


class UnreadableText(Exception):
    pass


def open_text(file: IO[bytes]) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or Windows-1252. Every line end reads as a line feed, and U+2028 is not one."""
    encoding = encoding_of(file)
    codec = "utf-8-sig" if encoding == "UTF-8" else encoding
    # A bad byte is reported now, and not once the caller has acted on half of the file.
    try:
        for _ in codecs.iterdecode(iter(lambda: file.read(_CHUNK_BYTES), b""), codec):
            pass
    except UnicodeError:
        raise UnreadableText(f"The file is not all {encoding} text. Save it as UTF-8.") from None
    file.seek(0)
    return io.TextIOWrapper(file, codec)


def encoding_of(file: IO[bytes]) -> str:
    """A name for people, which Python knows too. Leaves the file at its start."""
    file.seek(0)
    start, sample = file.read(4), _first_beyond_ascii(file)
    file.seek(0)
    if start.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise UnreadableText("The file is compressed or a workbook, not text.")
    # Most 8-bit text is valid UTF-16 too, so `from_bytes` would take "€5" for Chinese.
    if (wide := json.detect_encoding(start[:2])) != "utf-8":
        return wide.upper()
    # With no chunk to score, valid UTF-8 always wins, however unlike prose it looks.
    found = from_bytes(sample, steps=1, chunk_size=0, cp_isolation=["utf_8", "cp1252"]).best()
    return "Windows-1252" if found and found.encoding == "cp1252" else "UTF-8"


def _first_beyond_ascii(file: IO[bytes]) -> bytes:
    """The first such character, wherever it is. The whole file may be too large to hold."""
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        if not chunk.isascii():
            return next(re.finditer(rb"[\x80-\xff][\x80-\xbf]{0,3}", chunk + file.read(3)))[0]
    return b""
