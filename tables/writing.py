"""Writes a table in the format that a suffix names."""

from collections.abc import Container
from pathlib import Path

from .formats.delimited import write_delimited
from .formats.json_lines import write_json_lines
from .formats.workbooks import write_workbook
from .reading import require_pyarrow
from .table import Column, Rows


def write_table(
    path: Path, suffix: str, columns: list[Column], rows: Rows, as_typed: Container[int] = ()
) -> None:
    """The columns at `as_typed` came from CSV or TSV, and go back to those as they are."""
    header = [column.name for column in columns]
    if suffix == ".parquet":
        require_pyarrow()
        from .formats.parquet import write_parquet

        write_parquet(path, columns, rows)
    elif suffix == ".xlsx":
        write_workbook(path, header, rows())
    elif suffix == ".jsonl":
        write_json_lines(path, header, rows())
    else:
        write_delimited(path, "\t" if suffix == ".tsv" else ",", header, rows(), as_typed)
