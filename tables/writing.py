"""Writes a table in the format that a suffix names, and puts the finished file in its place."""

import os
import shutil
from collections.abc import Container
from contextlib import suppress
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


def put_in_place(draft: Path, path: Path) -> None:
    """Moves a finished file to `path`. It replaces another in one step, and takes its mode."""
    target = path.resolve()
    # There may be no such file, or no modes on its file system.
    with suppress(OSError):
        shutil.copymode(target, draft)
    # A device or a pipe can only be written to, and so can a file in a read-only folder.
    if (target.exists() and not target.is_file()) or not os.access(target.parent, os.W_OK):
        shutil.move(draft, target)
        return
    # From another disk, a move is a copy, which may stop halfway.
    beside = target.with_name(f".{target.name}.part")
    try:
        beside.touch(0o600)
        shutil.move(shutil.move(draft, beside), target)
    finally:
        beside.unlink(missing_ok=True)
