"""Opens text files as people save them."""

import codecs
import io
import re
from typing import IO

_CHUNK_BYTES = 1024 * 1024

# How `surrogateescape` marks a byte that is not UTF-8, and what is UTF-8 beyond ASCII.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")


class UnreadableText(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def open_text(file: IO[bytes]) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or Windows-1252. Every line end reads as a line feed, and U+2028 is not one."""
    start = file.read(4)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise UnreadableText("The file is compressed or a workbook, not text.")
    elif b"\0" in start[:2]:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    else:
        encoding = _eight_bit(file)
    if encoding != "utf-8-sig":
        _check(file, encoding)
    file.seek(0)
    return io.TextIOWrapper(file, encoding)


def _eight_bit(file: IO[bytes]) -> str:
    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    lines, first_bad_line, has_utf8, chunk = 1, None, False, b"..."
    while chunk:
        text = decoder.decode(chunk := file.read(_CHUNK_BYTES), final=not chunk)
        if not text.isascii():
            has_utf8 = has_utf8 or bool(_BEYOND_ASCII.search(text))
            if not first_bad_line and (bad := _NOT_UTF8.search(text)):
                first_bad_line = lines + text.count("\n", 0, bad.start())
        lines += text.count("\n")
    if first_bad_line and has_utf8:
        message = f"Line {first_bad_line} is not UTF-8, though other text in the file is."
        raise UnreadableText(f"{message} Save it all as UTF-8.", first_bad_line)
    return "cp1252" if first_bad_line else "utf-8-sig"


def _check(file: IO[bytes], encoding: str) -> None:
    file.seek(0)
    try:
        for _ in codecs.iterdecode(iter(lambda: file.read(_CHUNK_BYTES), b""), encoding):
            pass
    except UnicodeError:
        message = "The file is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8."
        raise UnreadableText(message) from None
