"""Reads and writes Parquet files."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...schemas.errors import FatalError, first_line
from ..table import EMPTY, Cell, Column, NumberedRow, Row, Rows, Table, cell_of_typed, distinct
from .number_formats import general

_ROWS_AT_ONCE = 4096
_TYPES = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "vector": pa.list_(pa.float32()),
}
_DOES_NOT_FIT = (pa.ArrowException, OverflowError, TypeError)


def read_parquet(file: IO[bytes]) -> Table:
    try:
        source = pq.ParquetFile(file)
    except (pa.ArrowException, OSError) as error:
        raise FatalError(f"it is not Parquet that can be read ({first_line(error)})") from None

    def rows() -> Iterator[NumberedRow]:
        batches = source.iter_batches(_ROWS_AT_ONCE)
        values = (row for each in batches for row in zip(*map(_values, each.columns), strict=True))
        try:
            for line, row in enumerate(values, 1):
                yield line, list(map(cell_of_typed, row))
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise FatalError(f"its values cannot be read ({first_line(error)})") from None

    return Table(source.schema_arrow.names, rows())


def _values(column: Any) -> list[Any]:
    kind = column.type
    if kind == pa.float32():
        # Otherwise 0.1 would reach the prompt as 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_timestamp(kind):
        # Python's times end at microseconds.
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    elif pa.types.is_duration(kind):
        column = column.cast(pa.duration("us"), safe=False)
    elif pa.types.is_time64(kind):
        column = column.cast(pa.time64("us"), safe=False)
    return column.to_pylist()


def write_parquet(path: Path, columns: list[Column], rows: Rows) -> None:
    schema, pending = pa.schema(_fields(columns, rows)), iter(rows())
    with pq.ParquetWriter(path, schema) as writer:
        while chunk := list(islice(pending, _ROWS_AT_ONCE)):
            arrays = map(_array, zip(*chunk, strict=True), schema.types)
            writer.write_batch(pa.record_batch(list(arrays), schema=schema))


def extend_parquet(
    path: Path,
    source: IO[bytes],
    columns: list[Column],
    rows: Callable[[], Iterator[tuple[Row, list[Cell]]]],
    split_columns: Collection[int],
) -> None:
    """Copies the rows of `source` as they are, and adds columns. Split columns become text."""
    original = pq.ParquetFile(source)
    own, added = original.schema_arrow, _fields(columns, lambda: (new for _, new in rows()))
    for at in split_columns:
        if own.types[at] != pa.large_string():
            own = own.set(at, own.field(at).with_type(pa.string()))
    schema, pending = pa.schema([*own, *added], own.metadata), rows()
    first_line, following = 1, next(pending, None)
    with pq.ParquetWriter(path, schema) as writer:
        for batch in original.iter_batches(_ROWS_AT_ONCE):
            chunk, places = [], []
            while following and (place := int(following[0].place) - first_line) < len(batch):
                chunk.append(following)
                places.append(place)
                following = next(pending, None)
            if not chunk:
                break
            first_line += len(batch)
            copied = (batch.take(places) if split_columns else batch.slice(0, len(chunk))).columns
            for at in split_columns:
                texts = (None if r.cells[at] == EMPTY else r.cells[at].text for r, _ in chunk)
                copied[at] = pa.array(texts, own.types[at])
            new = map(_array, zip(*(new for _, new in chunk), strict=True), (f.type for f in added))
            writer.write_batch(pa.record_batch([*copied, *new], schema=schema))


def _fields(columns: list[Column], rows: Rows) -> list[Any]:
    names = distinct([each.name for each in columns])
    return list(map(pa.field, names, _settle_types(columns, rows)))


def _settle_types(columns: list[Column], rows: Rows) -> list[Any]:
    """For each column, the type that holds all of its values, or else text."""
    types = [_TYPES.get(each.kind or "", pa.null()) for each in columns]
    is_settled = False
    # Rows that fitted a narrower type are tried again: a float cannot hold every integer.
    while not is_settled:
        pending, is_first, is_settled = iter(rows()), True, True
        while chunk := list(islice(pending, _ROWS_AT_ONCE)):
            before, types = types, list(map(_widened, zip(*chunk, strict=True), types))
            is_settled &= is_first or before == types
            is_first = False
    return [kind if _can_be_stored(kind) else pa.string() for kind in types]


def _widened(cells: tuple[Cell, ...], kind: Any) -> Any:
    if kind in (pa.string(), _TYPES["vector"]):
        return kind
    try:
        schemas = [pa.schema([("", each)]) for each in (kind, _array(cells, None).type)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        return _array(cells, kind).type
    except _DOES_NOT_FIT:
        return pa.string()


def _can_be_stored(kind: Any) -> bool:
    """Whether a type suits Parquet: it is not null, and has no object without fields."""

    def is_hollow(each: Any) -> bool:
        inner = [each.field(at).type for at in range(each.num_fields)]
        return any(map(is_hollow, inner)) if inner else pa.types.is_struct(each)

    return kind != pa.null() and not is_hollow(kind)


def _array(cells: tuple[Cell, ...], kind: Any) -> Any:
    is_text = kind == pa.string()

    def value(cell: Cell) -> object:
        if cell == EMPTY:
            return None
        # Zeros in front make a number an id.
        is_id = set(cell.number_format or "") == {"0"} and cell.text[:1] == "0" and cell.text[1:]
        if cell.value is None or is_id:
            return cell.text
        if not is_text:
            return cell.value
        # What a workbook shows may be rounded.
        return general(cell.value) if cell.number_format else cell.text

    return pa.array(list(map(value, cells)), kind)
