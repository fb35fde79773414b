"""Tables into requests, and results into tables."""

import csv
import datetime
import io
import json

import openpyxl
import pytest

from fairlane.schemas.errors import FatalError
from fairlane.table_runner.inputs import TableInput
from fairlane.tables.answers import TextAnswers
from fairlane.tables.template import PromptTemplate

CLEAN = 'id,text\n007,"Café, ""so"" good\nreally"\n008,a;b\n'
ROWS = [["007", 'Café, "so" good\nreally'], ["008", "a;b"]]


def task(prompt="{text}", source=".csv", target=".csv", sheet=None, schema=None):
    return TableInput(PromptTemplate(prompt), source, target, sheet, TextAnswers(None, schema), {})


def read(data, **settings):
    requests = list(task(**settings).requests(io.BytesIO(data)))
    prompts = [json.loads(each.body)["messages"][0]["content"] for each in requests if each.body]
    return prompts, [[cell.text for cell in each.source[1]] for each in requests]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in sheet["A"]:
            cell.number_format = "000" if isinstance(cell.value, int) else cell.number_format
    book.save(file)
    return file.getvalue()


def delimited(separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["id", "text"], *ROWS])
    return text.getvalue()


SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n").replace("good\r", "good").encode(),
    "semicolons": delimited(";").encode(),
    "tabs": delimited("\t").encode("utf-16"),
    "tabs and blank rows": delimited("\t").replace("\r\n", "\r\n\r\n\t\r\n").encode(),
    "spaced": 'id, text\n007, "Café, ""so"" good\nreally"\n008, a;b'.encode(),
    "sep line": f"sep=;\n{delimited(';')}".encode(),
    "title": f"Text\nExported today; all,of it\n\n{CLEAN}".encode(),
    "blank rows": f"\n{CLEAN}\n,\n".encode(),
    "names": CLEAN.replace("id,text", " ID , Text\u00a0,").encode(),
    "workbook": workbook(
        Notes=[["hello"]], Data=[["Report"], [], ["id", "TEXT"], [7, ROWS[0][1]], ROWS[1]]
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name):
    assert read(SAVED[name]) == ([row[1] for row in ROWS], ROWS)


def test_json_lines_and_single_columns_are_tables_too():
    lines = '{"id": 7, "text": "a\u2028b"}\n\n{"text": "{id}", "more": [1]}'.encode()
    assert read(lines, source=".jsonl", prompt="{{{Text}}} {id}")[0] == ["{a\u2028b} 7", "{{id}} "]
    assert read(b'text\nHello, world; again\n"Two\nlines"')[0] == [
        "Hello, world; again",
        "Two\nlines",
    ]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"id,body\n1,a", "names the column {text}, but the columns are 'id', 'body'"),
        (b"Text,TEXT\n1,a", "could be columns 1 and 2"),
        (b"id,text\n1,a\n2,a,b", "line 3 has more cells"),
        (b'id,text\n1,a\n2,"b\n3,c', "line 3 has a misplaced quote"),
        (b"", "empty"),
        (b"PK\3\4 and no more", "not a workbook"),
        (workbook(A=[["text"], ["a"]], B=[["text"]]), "the sheets A and B"),
        (workbook(A=[["text"], ["=1+1"]]), "formula in A2"),
    ],
    ids=range(8),
)
def test_what_is_ambiguous_or_missing_is_said(data, words):
    with pytest.raises(FatalError) as caught:
        read(data)
    assert words in str(caught.value)


def answered(text, finish_reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return {"error": None, "response": {"body": {"choices": [choice]}}}


def write(path, data, results, **settings):
    ours = task(target=path.suffix, **settings)
    sources = [each.source for each in ours.requests(io.BytesIO(data))]
    return ours.write(path, lambda: zip(sources, results, strict=True))


def test_an_answer_never_becomes_a_formula(tmp_path):
    answers = ["=1+1", " @SUM(A1)", "-5", "+cmd|x", "a\x07_x0041_"]
    data = b"answer,text\n" + b"-x,007\n" * len(answers)
    write(tmp_path / "o.csv", data, list(map(answered, answers)))
    header, *rows = csv.reader((tmp_path / "o.csv").read_text().splitlines())
    assert header == ["answer", "text", "answer_2"]
    assert rows == [["-x", "007", a] for a in ("'=1+1", "' @SUM(A1)", "-5", "'+cmd|x", answers[4])]

    write(tmp_path / "o.xlsx", data, list(map(answered, answers)))
    sheet = openpyxl.load_workbook(tmp_path / "o.xlsx").active
    assert {cell.data_type for row in sheet for cell in row} == {"s"}
    assert read((tmp_path / "o.xlsx").read_bytes())[1] == [["-x", "007", a] for a in answers]


def test_a_schemas_fields_become_columns_and_cells_keep_their_type(tmp_path):
    day = datetime.datetime(2026, 1, 2)
    data = workbook(A=[["id", "text", "day"], *[[7, "a", day.date()]] * 3])
    failed = {"error": None, "response": {"body": {"error": {"code": "c", "message": "Why."}}}}
    results = [answered('{"n": 2, "tags": ["x"]}'), answered('{"n": 2, "ta'), failed]
    schema = {"properties": {"n": {}, "tags": {}}}
    summary = write(tmp_path / "o.xlsx", data, results, schema=schema)
    assert (summary.answered, summary.failures) == (1, {"cut_short": 1, "c": 1})
    sheet = openpyxl.load_workbook(tmp_path / "o.xlsx").active
    header, first, _, last = sheet.values
    assert header == ("id", "text", "day", "n", "tags", "error")
    assert (first, last[3:]) == ((7, "a", day, 2, '["x"]', None), (None, None, "Why."))
    assert sheet["A2"].number_format == "000"
    write(tmp_path / "o.jsonl", data, results, schema=schema)
    row = json.loads((tmp_path / "o.jsonl").read_text().splitlines()[0])
    assert list(row.values()) == ["007", "a", "2026-01-02", 2, ["x"], None]


def test_a_request_is_strict():
    [request] = task(schema={"type": "object"}).requests(io.BytesIO(b"text\nHi"))
    body = json.loads(request.body)
    assert body["response_format"]["json_schema"]["strict"] is True


def test_a_thought_in_an_answer_of_the_first_release_is_left_out(tmp_path):
    current = answered("<think>Tags</think> look so.")
    current["response"]["body"]["usage"] = {"completion_tokens_details": {"reasoning_tokens": 9}}
    stored = ["<think>\nHm.\n</think>\n\nA", "Hm.\n</think>\n\nB", "Write </think>."]
    write(tmp_path / "o.jsonl", b"text\na\nb\nc\nd", [*map(answered, stored), current])
    rows = map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines())
    assert [row["answer"] for row in rows] == ["A", "B", stored[2], "<think>Tags</think> look so."]
