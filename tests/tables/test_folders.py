"""A folder of documents is a table, however they were saved and whatever else lies in it.

In `documents/`, LibreOffice wrote the Word file and `form.pdf`, and Chromium printed its PDF.
qpdf gave the form an owner's password in `restricted.pdf`, and a reader's in `locked.pdf`.
"""

import io
import os
import zipfile
from pathlib import Path

import openpyxl
import pypdfium2 as pdfium
import pytest
from PIL import Image

from fairlane.table_runner.run import Run
from fairlane.table_runner.spec import RunSpec
from fairlane.tables.formats import documents, folders
from fairlane.tables.formats.documents import UnreadableDocument, read_document
from fairlane.tables.formats.folders import list_as_output, read_folder

from ..table_runner.scripted import ScriptedService

SAMPLES = Path(__file__).parent / "documents"
TEXT = "Café costs €5.\n\n  Pay now."


def sample(name):
    return (SAMPLES / name).read_bytes()


def pdf_of(*lines):
    """A page of lines as a typesetter breaks them. PDFium rebuilds the missing index."""
    shown = " ".join(f"({line}) '" for line in lines)
    return f"""%PDF-1.4
    1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
    2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
    3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources
        <</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Times-Roman>>>>>>>> endobj
    4 0 obj <<>> stream\nBT /F 12 Tf 14 TL 50 700 Td {shown} ET\nendstream endobj
    trailer <</Root 1 0 R>>""".encode("latin-1")


def joined(*files, blank_pages=0):
    pdf, saved = pdfium.PdfDocument.new(), io.BytesIO()
    for each in files:
        pdf.import_pages(pdfium.PdfDocument(each))
    for _ in range(blank_pages):
        pdf.new_page(10, 10).close()
    pdf.save(saved)
    return saved.getvalue()


def scan():
    Image.new("L", (20, 20)).save(saved := io.BytesIO(), "PDF")
    return saved.getvalue()


def zip_bomb():
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("word/document.xml", bytes(documents.MAX_XML_BYTES + 1))
    return saved.getvalue()


def read(folder, name, data):
    (folder / name).write_bytes(data() if callable(data) else data)
    return read_document(folder / name)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_and_html_read_the_same_however_they_are_saved(tmp_path, codec):
    for end in ("\n", "\r\n", "\r"):
        saved = f"\n{TEXT}\n".replace("\n", end)
        assert read(tmp_path, "a.TXT", saved.encode(codec)).text == TEXT
        # A page that is saved again keeps the label that it had.
        for meta in ("", *(f"<meta charset={e}>" for e in ("utf-8", "utf-16", "windows-1252"))):
            page = f"{meta}<p>Café{end} costs&nbsp;&euro;5.<pre>  Pay now.{end}</pre>"
            assert read(tmp_path, "a.Htm", page.encode(codec)).text == TEXT
    odd = "Cafe\u0301 \x1b[32mcosts\x1b[0m\xa0€5. \n\t\n  Pay now."
    assert read(tmp_path, "a.log", odd.encode()).text == TEXT


def test_html_gives_what_a_browser_shows(tmp_path):
    page = """<meta charset=shift_jis><title>Tab</title><style>p {}</style><script>f("<p>")</script>
        <noscript>Enable scripts</noscript><p hidden>a<p style="color: red; DISPLAY : none">b</p>
        <p>日本 <b>is</b> 10<sup>2</sup>, <del>not</del> <s>old</s> 1<sup>st</sup><!-- c -->
        <table><tr><th>Name<th>Note<th>Sum<tr><td>A long name<td><td>5</table><ul><li>x<li>y</ul>
        <iframe>No frames</iframe><p hidden=until-found>Folded"""
    assert read(tmp_path, "a.html", page.encode("shift_jis")).text == (
        "日本 is 10^2, ~~old~~ 1st\n\nName | Note | Sum\nA long name |  | 5\n\n* x\n* y\n\nFolded"
    )
    for codec, text in (("shift_jis", "、今日は"), ("gbk", "模型很好"), ("koi8-r", "Привет")):
        assert read(tmp_path, "a.html", f"<meta charset={codec}>{text}".encode(codec)).text == text


def test_word_gives_its_tables_boxes_and_footnotes_with_changes_accepted():
    assert read_document(SAMPLES / "libreoffice.docx").text == (
        "Café lease\n\nPay within sixty days.[1]\n\nRoom | Note | Area\nFront kitchen |  | 10 m^2"
        "\n\n1. Sign\n2. Return\n\nSee the box.\n\nNo pets.\n\n1.\n   Working days."
    )


def test_a_pdf_gives_whole_words_and_what_was_typed_into_its_form(tmp_path):
    assert " ".join(read_document(SAMPLES / "chromium.pdf").text.split()) == (
        "Café lease The first office has an international staff and a well-known cook, who is "
        "very well-known. It costs five pounds. Second page."
    )
    lines = ("A well-known inter-", "national of\xaece is well-", "known for non-", "European tea.")
    assert " ".join(read(tmp_path, "a.PDF", pdf_of(*lines)).text.split()) == (
        "A well-known international office is well-known for non-European tea."
    )
    assert read_document(SAMPLES / "restricted.pdf") == ("Ada Byron", None)
    assert read_document(SAMPLES / "form.pdf") == ("Ada Byron", None)


@pytest.mark.parametrize(
    ("name", "data", "code", "words"),
    [
        ("empty.pdf", b"", "no_text", "no text"),
        ("blank.txt", b" \r\n", "no_text", "no text"),
        ("app.html", b"<script>draw()</script>", "no_text", "no text"),
        ("scan.pdf", scan, "no_text", "OCR"),
        ("locked.pdf", sample("locked.pdf"), "unreadable_file", "password"),
        ("cut.pdf", sample("chromium.pdf")[:300], "unreadable_file", "damaged"),
        ("cut.docx", sample("libreoffice.docx")[:3000], "unreadable_file", "damaged"),
        ("locked.docx", b"\xd0\xcf\x11\xe0\xa1\xb1", "unreadable_file", "password"),
        ("old.doc", b"\xd0\xcf\x11\xe0\xa1\xb1", "unsupported_file", "Save it as .docx"),
        ("picture.txt", b"GIF89a\1\0\1\0", "unreadable_file", "kind of text"),
        ("print.html", sample("form.pdf"), "unreadable_file", "kind of text"),
        ("mixed.txt", "é ".encode() + b"\xe9", "unreadable_file", "not all UTF-8"),
        ("bomb.docx", zip_bomb, "file_too_large", "25 MB of XML"),
        ("long.pdf", lambda: joined(blank_pages=2001), "file_too_large", "2,000 pages"),
        ("long.txt", lambda: b"a" * (2**24 + 1), "file_too_large", "16,777,216 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-5:] else "",
)
def test_a_file_without_text_to_give_says_why(tmp_path, name, data, code, words):
    with pytest.raises(UnreadableDocument) as error:
        read(tmp_path, name, data)
    assert error.value.problem["code"] == code and words in error.value.problem["message"]


def test_a_run_has_a_row_for_each_file_and_leaves_out_what_is_not_the_users(tmp_path):
    wanted = {"a/z.txt": "deep", "a.md": "top", "cafe\u0301.txt": "mac", "caf\udce9.txt": "old"}
    wanted["long.txt"] = "word 🙂\f" * 9000 + "end"
    left_out = (".hidden.txt", ".git/a.txt", "~$memo.docx", "Thumbs.db", "__MACOSX/a.txt")
    left_out += ("trial.csv", "trial.csv.fairlane/log.txt", "digest.md")
    for name, text in (wanted | dict.fromkeys(left_out, "no")).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link.txt").symlink_to("a.md")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "self.txt").symlink_to("self.txt")
    (tmp_path / "part scan.pdf").write_bytes(joined(pdf_of("cover"), scan()))
    (tmp_path / "windows.txt").write_bytes(b"na\xefve")
    os.mkfifo(tmp_path / "pipe.txt")
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(documents.MAX_FILE_BYTES + 1)

    output, service = tmp_path / "out.xlsx", ScriptedService(lambda text: text[-5:], 10**6)
    table = read_folder(tmp_path, [output, tmp_path / "digest.md"])
    spec = RunSpec(prompt="{text}", output_format=".xlsx")
    with Run(spec, table, tmp_path / "out.xlsx.fairlane") as run:
        run.answer(service, lambda _: None)
        summary = run.write(output)
    header, *rows = openpyxl.load_workbook(output).active.values
    assert header == ("path", "text", "answer", "error")
    assert [(path, answer or error) for path, _, answer, error in rows] == [
        ("a/loop", "It is a link to a folder, which is not followed."),
        ("a/z.txt", "deep"),
        ("a.md", "top"),
        ("caf\\xe9.txt", "old"),
        ("café.txt", "mac"),
        ("huge.log", "The file is above the limit of 200 MB."),
        ("link.txt", "top"),
        ("long.txt", "🙂_x000C_end"),
        ("part scan.pdf", "cover"),
        ("pipe.txt", "It is a pipe, a socket or a device, not a file."),
        ("self.txt", "The file cannot be opened: Too many levels of symbolic links."),
        ("windows.txt", "naïve"),
    ]
    # The model got all of the long text, and the workbook says that it has only the start.
    assert wanted["long.txt"] in service.prompts
    shown = rows[7][1]
    assert shown.endswith(" [cut from 63,003 characters]") and len(shown.encode("utf-16")) < 2**16
    assert summary.examples["file_too_large"].startswith("huge.log: ")
    assert summary.worth_retrying == 0
    assert run.notes[:2] == [
        "part scan.pdf: some pages have only pictures, which are not read",
        "windows.txt: read as Windows-1252",
    ]


def test_a_file_that_takes_too_long_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "CPU_S", 0.1)
    (tmp_path / "a.html").write_text("<sup>1</sup>" * 10**6)
    (tmp_path / "b.txt").write_text("fine")
    table = read_folder(tmp_path)
    assert [cells[1].text for _, cells in table.rows] == ["", "fine"]
    assert table.problems[1]["message"] == "Reading the file takes more than 0.1 s of CPU time."


def test_a_parsers_own_error_fails_only_its_file(tmp_path, monkeypatch):
    def call(_, function, path):
        return function(path) if path.suffix == ".txt" else int("a surprise")

    monkeypatch.setattr(folders.Sandbox, "call", call)
    for name in ("a.pdf", "b.txt"):
        (tmp_path / name).write_text("fine")
    table = read_folder(tmp_path)
    assert [cells[1].text for _, cells in table.rows] == ["", "fine"]
    assert "a surprise" in table.problems[1]["message"]


def test_an_earlier_output_is_no_document_of_the_folder_that_it_was_made_from(tmp_path):
    (tmp_path / "digests").mkdir()
    for name in ("a.md", "digests/monday.md"):
        (tmp_path / name).write_text("text")
    list_as_output(tmp_path, tmp_path / "digests/monday.md")
    list_as_output(tmp_path / "digests", tmp_path / "a.md")
    seen = []
    table = read_folder(tmp_path, show=lambda *counts: seen.append(counts))
    assert ([cells[0].text for _, cells in table.rows], seen) == (["a.md"], [(0, 1)])
    assert table.notes[0].startswith("monday.md: left out as an earlier output")
    assert [cells[0].text for _, cells in read_folder(tmp_path / "digests").rows] == ["monday.md"]
