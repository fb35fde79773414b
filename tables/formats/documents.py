"""Gets the text of one document: plain text, Markdown, HTML, PDF or Word.

A parser can hang, swell or crash on a damaged file, so call `read_document` in a `Sandbox`.
"""

import io
import re
import unicodedata
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...store.text_files import UnreadableText, encoding_of, mend_text, open_text
from ..table import MAX_LINE_CHARS

MAX_FILE_BYTES = 200 * 10**6
MAX_PAGES = 2000
# Of a Word file's XML, once unpacked. A megabyte takes about a second and 55 MB of memory to read.
MAX_XML_BYTES = 25 * 10**6

_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
# A soft hyphen, a byte order mark, and a terminal's colour code.
_INVISIBLE = re.compile(r"[\xad\ufeff]|\x1b\[[0-9;]*m")
# A no-break space, and a ligature such as that of "fi".
_LOOK_ALIKE = re.compile(r"[\xa0\ufb00-\ufb06]")
# PDFium joins a line that ends in a hyphen to the next, and leaves a noncharacter in its place.
_BROKEN_WORD = re.compile(r"\b(\w*)\ufffe(?=(\w*))")
_COMPOUND = re.compile(r"\b(?=(\w+-\w+))")
# A section that is hidden `until-found` is only folded away.
_NOT_SHOWN = (
    "[hidden]:not([hidden=until-found]), noscript, iframe, del, select, "
    "a[href^='#footnote-ref'], a[href^='#endnote-ref']"
)
_BETWEEN_CELLS = "\uffff"
_HIDING_STYLE = re.compile(r"(?<![\w-])display\s*:\s*none", re.IGNORECASE)


class UnreadableDocument(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.problem = {"code": code, "message": message}


class Document(NamedTuple):
    text: str
    # What may make the text wrong or partial.
    remark: str | None = None


def read_document(path: Path) -> Document:
    """The text of a regular file, the same however it was saved."""
    if not (read := _READERS.get(path.suffix.lower())):
        advice = "Save it as .docx, PDF, HTML, Markdown or .txt."
        raise UnreadableDocument("unsupported_file", f"This kind of file is not read. {advice}")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise _too_large(f"{MAX_FILE_BYTES // 10**6} MB")
    text, remark = read(path.read_bytes()) if size else Document("")
    if len(text) > MAX_LINE_CHARS:
        raise _too_large(f"{MAX_LINE_CHARS:,} characters")
    if not (text := _normalized(text)):
        raise UnreadableDocument("no_text", "The file has no text.")
    return Document(text, remark)


def _normalized(text: str) -> str:
    """The text without the differences that a reader does not see."""
    text = _INVISIBLE.sub("", mend_text(text))
    text = _LOOK_ALIKE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    lines = map(str.rstrip, re.split(r"\r\n?|\n", unicodedata.normalize("NFC", text)))
    return "\n".join(lines).strip("\n")


def _read_text(data: bytes) -> Document:
    try:
        encoding = encoding_of(io.BytesIO(data))
        text = open_text(io.BytesIO(data)).read()
    except UnreadableText as error:
        raise _unreadable(str(error)) from None
    _require_text(text)
    return Document(text, "read as Windows-1252" if encoding == "Windows-1252" else None)


def _read_html(data: bytes) -> Document:
    page = _parsed(data)
    if _is_mislabelled(data, str(page.encoding)):
        # If the whole of it is not in the other encoding either, the label stands.
        with suppress(UnreadableDocument):
            markup, remark = _read_text(data)
            return Document(_visible_text(_parsed(markup)), remark)
    if not str(page.encoding).startswith("UTF-16"):
        _require_text(data.decode("latin-1"))
    return Document(_visible_text(page))


def _is_mislabelled(data: bytes, label: str) -> bool:
    """Whether a page was saved again, to or from Unicode, and still names its earlier encoding."""
    try:
        saved_as = encoding_of(io.BytesIO(data))
    except UnreadableText:
        return False
    is_plain = saved_as == "UTF-8" and data.isascii()
    return not is_plain and saved_as.startswith("UTF") != label.startswith("UTF")


def _parsed(markup: bytes | str) -> Any:
    import turbohtml

    return turbohtml.parse(markup, positions=False, scripting=True)


def _visible_text(page: Any) -> str:
    """The text that a browser shows, with ` | ` between a table's cells."""
    import turbohtml

    styled = (
        each
        for each in page.select("body [style]")
        if _HIDING_STYLE.search(each.attr("style") or "")
    )
    for each in (*page.select(_NOT_SHOWN), *styled):
        each.extract()
    # Otherwise ten squared would read as 102.
    for each in page.select("sup"):
        if each.text[:1].isdigit() or each.text[:1] in ("-", "\N{MINUS SIGN}"):
            each.insert(0, turbohtml.Text("^"))
    for each in page.select("s, strike"):
        each.insert(0, turbohtml.Text("~~"))
        each.append(turbohtml.Text("~~"))
    text = page.to_text(turbohtml.PlainText(table_cell_separator=_BETWEEN_CELLS))
    lines = map(_unpadded, text.split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


def _unpadded(line: str) -> str:
    """Drops the spaces that line up a table's columns, which would only cost tokens."""
    cells = line.split(_BETWEEN_CELLS)
    return (" | ".join(map(str.strip, cells)) if len(cells) > 1 else line).rstrip()


def _read_word(data: bytes) -> Document:
    """The body, with text boxes and footnotes, as if its tracked changes were accepted."""
    import mammoth

    if data.startswith(_OLD_OFFICE):
        raise _unreadable("The file has a password, or is an old .doc. Save it as plain .docx.")
    try:
        with zipfile.ZipFile(file := io.BytesIO(data)) as archive:
            # `zipfile` unpacks no more than the size that is stated.
            size = sum(
                e.file_size for e in archive.filelist if e.filename.endswith(("xml", "rels"))
            )
        if size > MAX_XML_BYTES:
            raise _too_large(f"{MAX_XML_BYTES // 10**6} MB of XML, once it is unpacked")
        options = {"convert_image": lambda _: [], "include_embedded_style_map": False}
        return Document(_visible_text(_parsed(mammoth.convert_to_html(file, **options).value)))
    except (UnreadableDocument, MemoryError):
        raise
    except Exception:  # a damaged archive fails in many ways
        raise _unreadable("The file is damaged, or is not a Word document.") from None


def _read_pdf(data: bytes) -> Document:
    import pypdfium2 as pdfium
    from pypdfium2.raw import FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY

    texts, has_pictures_alone = list[str](), False
    try:
        with closing(pdfium.PdfDocument(data)) as pdf:
            pdf.init_forms()
            if len(pdf) > MAX_PAGES:
                raise _too_large(f"{MAX_PAGES:,} pages")
            for number in range(len(pdf)):
                if pdf.formenv:
                    # This makes what was typed into a form a part of the page.
                    with closing(pdf[number]) as page:
                        page.flatten()
                with closing(pdf[number]) as page:
                    texts.append(text := page.get_textpage().get_text_range().strip())
                    has_pictures_alone |= not text and any(page.get_objects())
    except pdfium.PdfiumError as error:
        if error.err_code in (FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY):
            raise _unreadable("The PDF needs a password. Save a copy without one.") from None
        raise _unreadable("The file is damaged, or is not a PDF.") from None
    if has_pictures_alone and not any(texts):
        raise UnreadableDocument("no_text", "The PDF has only pictures, as a scan does. Run OCR.")
    text = "\n".join(filter(None, texts))
    remark = "some pages have only pictures, which are not read"
    return Document(_with_whole_words(text), remark if has_pictures_alone else None)


def _with_whole_words(text: str) -> str:
    """Drops the hyphen of a word that was broken at a line's end, unless it seems to belong."""
    compounds = set(_COMPOUND.findall(text.lower()))

    def joined(word: re.Match[str]) -> str:
        first, rest = word.groups()
        # Not so in "COVID-19" or "non-European".
        ends = first[-1:] + rest[:1]
        is_one_word = ends.isalpha() and (ends.islower() or ends.isupper())
        return first if is_one_word and f"{first}-{rest}".lower() not in compounds else f"{first}-"

    return _BROKEN_WORD.sub(joined, text)


def _require_text(text: str) -> None:
    if "\0" in text or text.startswith(("%PDF-", "{\\rtf")):
        raise _unreadable("The file is not the kind of text that its name says.")


def _unreadable(message: str) -> UnreadableDocument:
    return UnreadableDocument("unreadable_file", message)


def _too_large(limit: str) -> UnreadableDocument:
    return UnreadableDocument("file_too_large", f"The file is above the limit of {limit}.")


_READERS: dict[str, Callable[[bytes], Document]] = {
    **dict.fromkeys((".txt", ".text", ".log", ".md", ".markdown", ".rst"), _read_text),
    **dict.fromkeys((".html", ".htm"), _read_html),
    ".pdf": _read_pdf,
    ".docx": _read_word,
}
