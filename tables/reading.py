"""Reads a file as a table, in the format that its first bytes and its suffix show."""

from importlib.util import find_spec
from typing import IO

from ..schemas.errors import FatalError
from .formats.delimited import read_delimited
from .formats.headers import HeaderSearch
from .formats.json_lines import read_json_lines
from .formats.workbooks import read_workbook
from .table import Table
from .template import PromptTemplate


def read_table(
    file: IO[bytes],
    suffix: str,
    template: PromptTemplate | None = None,
    sheet: str | None = None,
    header_line: int | None = None,
) -> Table:
    """Reads a file whose name ends in `suffix`. The columns of `template` help find its header.

    Raises `FatalError` or `UnreadableText`, now or as the rows are read.
    """
    if is_parquet(file, suffix):
        require_pyarrow()
        from .formats.parquet import read_parquet

        return read_parquet(file)
    search, start = HeaderSearch(template, header_line), _start_of(file)
    if start == b"PK\3\4":
        return read_workbook(file, search, sheet)
    if start == b"\xd0\xcf\x11\xe0":
        raise FatalError("it is an old or password-protected workbook; save it as plain .xlsx")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(file)
    return read_delimited(file, search, is_named_tsv=suffix == ".tsv")


def is_parquet(file: IO[bytes], suffix: str) -> bool:
    return suffix == ".parquet" or _start_of(file) == b"PAR1"


def require_pyarrow() -> None:
    if not find_spec("pyarrow"):
        raise FatalError("Parquet needs pyarrow; install it with `pip install pyarrow`")


def _start_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    return start
