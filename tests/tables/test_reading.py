"""No row is merged, dropped or taken for the header in silence."""

import csv
import io
import json
import random
import zipfile
from dataclasses import replace
from functools import reduce

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairlane.schemas.errors import FatalError
from fairlane.tables import table
from fairlane.tables.answers import TextAnswers
from fairlane.tables.formats import json_lines

from .test_tables import answered, read, task, workbook, write


def noted(text, source=".csv", header_line=None):
    """The prompts, and what the user is told."""
    ours = replace(task(source=source), header_line=header_line)
    bodies = [json.loads(each.body) for each in ours.requests(io.BytesIO(text.encode()))]
    return [each["messages"][0]["content"] for each in bodies], " ".join(ours.notes)


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (",format,text\n0,video,a\n1,text,b\n2,audio,c", "abc"),
        (",,text\nx,1,a\nx,text,b", "ab"),
        ("id;text\n1;a\n2;x,text,y,z\n3;c", ["a", "x,text,y,z", "c"]),
        ("text\na\ntext, and more\nb\nc", ["a", "text, and more", "b", "c"]),
        ("id,text\n1,a,\ntext,b,\n3,c,", "abc"),
    ],
)
def test_a_row_that_holds_a_columns_name_is_still_a_row(text, prompts):
    assert noted(text) == (list(prompts), "")


def test_a_workbook_with_an_unnamed_index_keeps_its_rows():
    rows = [[None, "format", "text"], [0, "video", "a"], [1, "text", "b"], [2, "audio", "c"]]
    assert read(workbook(A=rows))[0] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "top", ["Text\n", "Text,\n", "Text, June\n", "Exported;2026-06-01\n", 'A "big\n']
)
def test_rows_above_the_header_are_counted_aloud(top):
    note = "line 2 is the header; 1 row above it is left out"
    assert noted(f"{top}id;text\n1;a\n2;b") == (["a", "b"], note)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("id,format,body\n1,text,a\n2,video,b", "line 2, but the table seems to start on line 1"),
        ("who,format\nAnn,video\nBo,text\nCy,audio", "with 'who', 'format'; use those names"),
        ("format,body\ntext,a\ntext,b", "give --header-line 2"),
        ("id,text\n1,a\n2,text,c\n3,d", "line 3 has more cells"),
    ],
)
def test_a_row_of_data_is_not_taken_for_a_header_that_lacks_the_column(text, words):
    with pytest.raises(FatalError, match=words):
        noted(text)


def test_the_user_can_name_the_headers_line():
    text = "From,Ann\nAbout,text\n" + "\n" * 60 + "id,text\n1,a"
    assert noted(text, header_line=63) == (["a"], "")
    with pytest.raises(FatalError, match="no row starts on line 3"):
        noted(text, header_line=3)


@pytest.mark.parametrize(
    ("cells", "is_noted"),
    [
        (['"Never again', "Fine", 'A 27"', "Good"], True),
        (['"', '"', "Same"], True),
        (['"Superb" says the box', "Fine"], False),
        (["Fine", '"Never closed'], False),
        (['"Superb"', 'A 27" screen'], False),
    ],
)
def test_quotes_in_a_tsv_that_a_person_wrote_are_text(cells, is_noted):
    for row in ("{0}\t{1}", "{1}\t{0}", "{0}\t{1}\tx"):
        lines = [row.format(*each) for each in [("id", "text"), *enumerate(cells)]]
        prompts, note = noted("\n".join(lines), ".tsv")
        assert prompts == cells
        assert "line 2 would join" in note or not is_noted or row.startswith("{1}")


def test_other_tsv_files_without_quoting():
    assert noted('a\ttext\tb\n"x\ty\tz"', ".tsv")[0] == ["y"]
    assert noted('"Draft\nid\ttext\n1\t"a', ".tsv")[0] == ['"a']
    assert noted('text\n"Superb" it is\nb', ".tsv")[0] == ['"Superb" it is', "b"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_a_program_quoted_reads_back(quoting):
    chance = random.Random(0)
    for _ in range(200):
        rows = [["x" + "".join(chance.choices('a,"\n', k=3)) for _ in "12"] for _ in "123"]
        csv.writer(text := io.StringIO(), "excel-tab", quoting=quoting).writerows(
            [["id", "text"], *rows]
        )
        assert read(text.getvalue().encode(), source=".tsv")[1] == rows


def test_lines_that_quotes_join_are_refused_or_noted_if_they_could_be_rows():
    with pytest.raises(FatalError, match="line 2 has a misplaced quote"):
        noted('id\ttext\tnote\n1\t"a\n2\tb\tx\n3\t27"', ".tsv")
    with pytest.raises(FatalError, match="line 3 has a misplaced quote"):
        noted('id\ttext\n1\ta\n2\t"cut off\nin the middle', ".tsv")
    note = "a quote on line 2 joins several lines into one row"
    assert noted('id,text\n1,"a\n2,b\n3,27"') == (["a\n2,b\n3,27"], note)
    assert noted('text\n"a\n27"', ".tsv") == (["a\n27"], note)
    assert noted('id\ttext\n1\t"if a:\n\tb"\n2\t"c\nd"', ".tsv") == (["if a:\n\tb", "c\nd"], note)


def test_pythons_nan_is_an_empty_cell_and_the_output_is_valid_json(tmp_path):
    nan, inf = float("nan"), float("inf")
    data = json.dumps({"text": "a", "n": nan, "far": -inf, "all": [1, nan, {"x": inf}]}).encode()
    assert read(data, source=".jsonl")[1] == [["a", "", "-inf", '[1, null, {"x": null}]']]
    write(tmp_path / "o.jsonl", data, [answered("A")], source=".jsonl")
    assert (tmp_path / "o.jsonl").read_text() == (
        '{"text": "a", "n": null, "far": "-inf", "all": [1, null, {"x": null}], "answer": "A"}\n'
    )


def test_blank_lines_say_nothing_of_a_tsvs_quoting():
    assert noted('id\ttext\n1\t"a ""b"""\n\n2\tc\n\n', ".tsv") == (['a "b"', "c"], "")


@pytest.mark.parametrize(
    ("text", "words"), [('[\n{"text": "a"}\n]', "it is an array"), ('{"text": "a",}', "comma")]
)
def test_a_line_that_is_no_object_is_refused_with_the_reason(text, words):
    with pytest.raises(FatalError, match=f"line 1 is not one whole JSON object .*{words}"):
        noted(text, ".jsonl")


def test_a_line_above_the_limit_is_refused_and_not_shortened(monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_LINE_CHARS", 20_000)
    with pytest.raises(FatalError, match="line 1 is above 20000 characters"):
        read(json.dumps({"text": "a" * 30_000}).encode(), source=".jsonl")


def test_many_columns_of_one_name_are_numbered_in_linear_time(tmp_path, monkeypatch):
    calls, plain = [], table.normalized
    monkeypatch.setattr(table, "normalized", lambda name: calls.append(name) or plain(name))
    data = b"text,x_3" + b",x" * 3000 + b"\na,b" + b",c" * 3000
    write(tmp_path / "o.parquet", data, [answered("A")])
    names = pq.read_schema(tmp_path / "o.parquet").names
    assert (names[:5], names[-2:]) == (["text", "x_3", "x", "x_2", "x_4"], ["x_3001", "answer"])
    assert len(calls) < 10 * 3000


@pytest.mark.parametrize(("keyword", "count"), [("anyOf", 2), ("allOf", 2), ("properties", 1001)])
def test_references_that_double_are_walked_once(keyword, count):
    def level(n):
        ref = {"$ref": f"#/$defs/{n + 1}"}
        return {
            keyword: {"a": ref, "b": dict(ref)} if keyword == "properties" else [ref, dict(ref)]
        }

    definitions = {str(n): level(n) for n in range(60)} | {"60": {"properties": {"z": {}}}}
    schema = {"$defs": definitions, "properties": {"top": {"$ref": "#/$defs/0"}}}
    assert len(TextAnswers(None, schema).columns) == count


def edited(data, *changes, added=None):
    """A workbook with some of its XML replaced."""
    source, file = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for name, text in ({n: source.read(n) for n in source.namelist()} | (added or {})).items():
            copy.writestr(name, reduce(lambda text, pair: text.replace(*pair), changes, text))
    return file.getvalue()


def test_excels_shared_text_is_unescaped_once():
    kind = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    strings = (
        b'<sst xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><si>'
        b"<r><t>First_x005F_x0020_Name</t></r><r><t>_x000A_b</t></r></si></sst>"
    )
    data = edited(
        workbook(A=[["text"], ["a"]]),
        (b't="inlineStr"><is><t>a</t></is>', b't="s"><v>0</v>'),
        (b"</Types>", b'<Override PartName="/s.xml" ContentType="%s"/></Types>' % kind),
        added={"s.xml": strings},
    )
    assert read(data)[0] == ["First_x0020_Name\nb"]


def test_a_strict_workbook_or_too_wide_a_one_is_refused_by_name():
    usual, strict = (
        b"schemas.openxmlformats.org/officeDocument/2006",
        b"purl.oclc.org/ooxml/officeDocument",
    )
    with pytest.raises(FatalError, match="not as Strict"):
        read(edited(workbook(A=[["text"], ["a"]]), (usual, strict)))
    with pytest.raises(FatalError, match="holds 16384 columns"):
        read(b"text" + b",x" * 16_383 + b"\na", target=".xlsx")


def test_parquets_bytes_are_text_if_they_can_be():
    file = io.BytesIO()
    pq.write_table(pa.table({"text": ["Café\n".encode(), b"\xff", b"\0\1"]}), file)
    assert read(file.getvalue())[0] == ["Café\n", "/w==", "AAE="]
