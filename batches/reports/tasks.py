"""What the child processes do with a table.

The API imports this module to name its functions. So each imports the table code itself, which
keeps the libraries for workbooks and Parquet out of the API's own process.
"""

import io
import json
import os
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from ...schemas.batches import MAX_FILE_BYTES, MAX_ROWS
from ...schemas.bodies.reports import AnsweredRows, RowProblem, RowSummary, TablePreview
from ...schemas.errors import FatalError
from ...table_runner.spec import RunSpec
from ...tables.results import Json, Summary
from .workspaces import TooLarge

MAX_COLUMNS = 1000

_PREVIEW_ROWS = 8
_CELL_CHARS, _ANSWER_CHARS = 300, 4000
# A sample ends once its requests take this much.
_SAMPLE_BYTES = 8 * 2**20
_NOT_RUN_CODES = ("not_run", "batch_cancelled", "batch_expired")
_TOO_MANY_ROWS = f"The table has more than the limit of {MAX_ROWS:,} rows."


class Results(NamedTuple):
    """A file of a batch's result lines."""

    path: Path
    # The `code` and `message` for a row that has no line.
    missing: Json


class Sampling(NamedTuple):
    requests: int
    max_body_bytes: int


class SampledRequest(NamedTuple):
    custom_id: str
    # Of its first row, in the table.
    line: int
    # None if it is above the limit on a request's size.
    body: bytes | None


class Prepared(NamedTuple):
    """What a table's requests came to."""

    rows: int
    skipped: int
    requests: int
    sample: list[SampledRequest]


class _Line(msgspec.Struct):
    custom_id: str
    body: msgspec.Raw = msgspec.Raw()


class _BoundedFile(io.BufferedWriter):
    def write(self, data: bytes, /) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.tell() + len(data) > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES // 2**20} MB"
            raise TooLarge(f"The rows' prompts together are above the limit of {limit}.")
        return super().write(data)


def list_sheets(table: Path) -> list[str]:
    from ...tables.formats.workbooks import sheet_names

    with table.open("rb") as file:
        return sheet_names(file) if file.read(4) == b"PK\3\4" else []


def preview(
    table: Path, name: str, sheets: list[str], sheet: str | None, header_line: int | None
) -> TablePreview:
    """Reads every row, so that a fault far down shows before a prompt is written."""
    from ...tables.reading import read_table

    with table.open("rb") as file:
        found = read_table(file, table.suffix, None, sheet, header_line)
        if len(found.header) > MAX_COLUMNS:
            raise TooLarge(f"The table has more than the limit of {MAX_COLUMNS:,} columns.")
        first = [cells for _, cells in islice(found.rows, _PREVIEW_ROWS)]
        count = len(first) + sum(1 for _ in islice(found.rows, MAX_ROWS))
    if count > MAX_ROWS:
        raise TooLarge(_TOO_MANY_ROWS)
    if not count:
        raise FatalError("the table has a header and no rows")
    return TablePreview(
        filename=name,
        sheets=sheets,
        sheet=found.sheet,
        columns=[_cut(each, _CELL_CHARS) for each in found.header],
        rows=[[_cut(cell.text, _CELL_CHARS) for cell in cells] for cells in first],
        row_count=count,
        notes=found.notes,
    )


def prepare(
    spec: RunSpec, table: Path, requests: Path, sampling: Sampling, limit: int | None
) -> Prepared:
    """Writes a batch's input, and picks some of its requests, the same ones each time."""
    from ...table_runner.offline import write_requests

    with _BoundedFile(io.FileIO(requests, "w")) as file:
        found = write_requests(replace(spec, limit=limit or MAX_ROWS + 1), table, file)
    if found.rows > MAX_ROWS:
        raise TooLarge(_TOO_MANY_ROWS)
    with requests.open("rb") as file:
        picked = _sample(file, sampling)
        sample = [SampledRequest(id, found.lines[id], body) for id, body in picked]
    sample.sort(key=lambda each: each.line)
    return Prepared(found.rows, found.skipped, len(found.lines), sample)


def write(spec: RunSpec, table: Path, results: Results, output: Path) -> RowSummary:
    """Writes the table with its answers, in the format that `output` is named for."""
    from ...table_runner.offline import write_output

    spec = replace(spec, output_format=output.suffix or ".csv")
    with results.path.open("rb") as lines:
        return _public(write_output(spec, table, lines, output, results.missing))


def summarise(spec: RunSpec, table: Path, results: Results) -> RowSummary:
    return write(spec, table, results, Path(os.devnull))


def first_rows(spec: RunSpec, table: Path, results: Results, count: int) -> AnsweredRows:
    from ...tables.reading import read_table

    output, template = results.path.with_name("first-rows.jsonl"), spec.template()
    summary = write(replace(spec, limit=count), table, results, output)
    with table.open("rb") as file:
        header = read_table(file, table.suffix, template, spec.sheet, spec.header_line).header
    with output.open("rb") as file:
        rows = [json.loads(line) for line in file]
    names = list(rows[0])
    named, new = sorted(set(template.columns(header).values())), names[len(header) :]
    columns = [names[at] for at in named]
    limits = dict.fromkeys(columns, _CELL_CHARS) | dict.fromkeys(new, _ANSWER_CHARS)
    return AnsweredRows(
        columns=[_cut(each, _CELL_CHARS) for each in columns],
        new_columns=new,
        rows=[[_cut(_text(row[name]), most) for name, most in limits.items()] for row in rows],
        summary=summary,
    )


def split_for_retry(
    spec: RunSpec, table: Path, results: Path, requests: Path, kept: Path, left: Path
) -> int:
    """Writes the results that hold answers to `kept`, and the other requests to `left`.

    Returns the number of those requests.
    """
    from ...table_runner.offline import failed_ids

    with results.open("rb") as lines:
        failed = failed_ids(spec, table, lines)
    answered, count = set[str](), 0
    with kept.open("wb") as file:
        for custom_id, line in _lines(results):
            if custom_id not in failed:
                answered.add(custom_id)
                file.write(line)
    with left.open("wb") as file:
        for custom_id, line in _lines(requests):
            if custom_id not in answered:
                count += 1
                file.write(line)
    return count


def problems_of(summary: Summary) -> list[RowProblem]:
    return [
        RowProblem(code=code, rows=rows, example=summary.examples[code])
        for code, rows in summary.failures.most_common()
        if code not in _NOT_RUN_CODES
    ]


def _public(summary: Summary) -> RowSummary:
    unanswered = summary.failures.total()
    not_run = sum(summary.failures[code] for code in _NOT_RUN_CODES)
    return RowSummary(
        rows=summary.answered + unanswered + summary.skipped,
        answered=summary.answered,
        failed=unanswered - not_run,
        not_run=not_run,
        skipped=summary.skipped,
        cut_short=summary.cut_short,
        worth_retrying=summary.worth_retrying,
        problems=problems_of(summary),
    )


def _sample(file: IO[bytes], sampling: Sampling) -> Iterator[tuple[str, bytes | None]]:
    ends = [file.tell() for _ in iter(file.readline, b"")]
    starts, taken = [0, *ends][:-1], 0
    for start in random.Random(0).sample(starts, min(sampling.requests, len(starts))):
        file.seek(start)
        line = msgspec.json.decode(file.readline(), type=_Line)
        body = bytes(line.body) if len(line.body) <= sampling.max_body_bytes else None
        yield line.custom_id, body
        if (taken := taken + len(body or b"")) > _SAMPLE_BYTES:
            break


def _lines(path: Path) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as file:
        for line in file:
            yield msgspec.json.decode(line, type=_Line).custom_id, line


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
