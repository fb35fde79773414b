"""Reads rows that are in memory as a table, and gives them back with new columns.

They are dicts, or a frame of pandas or Polars. Neither library is imported here: whoever has a
frame has done that.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from ..store.text_files import mend_text
from .table import EMPTY, Cell, Column, Row, Table, cell_of_typed

_FLOAT32 = ("float32", "float[pyarrow]")
_PANDAS_TYPES = {"string": "string", "integer": "Int64", "number": "Float64", "boolean": "boolean"}
_POLARS_TYPES = {"string": "String", "integer": "Int64", "number": "Float64", "boolean": "Boolean"}

# Each row of the output, with its new cells.
AnsweredRows = Sequence[tuple[Row, list[Cell]]]


class Frame(ABC):
    """The caller's rows. They are never changed."""

    def __init__(self, labels: Iterable[Any], length: int) -> None:
        self.length = length
        # pandas labels a column of several levels with a tuple.
        levels = (label if isinstance(label, tuple) else (label,) for label in labels)
        self.header = [".".join(filter(None, map(str, each))) for each in levels]

    def texts(self, at: int) -> list[str | None]:
        """One column's cells as a prompt gets them, with None for a missing value."""
        cells = map(cell_of_typed, map(_plain, self._values(at)))
        return [None if cell == EMPTY else mend_text(cell.text) for cell in cells]

    def table(self, texts: Mapping[int, Sequence[str | None]]) -> Table:
        """A table with these columns' `texts`, and its other cells empty. Its lines are indexes."""

        def cells(index: int) -> list[Cell]:
            row = [EMPTY] * len(self.header)
            for at, column in texts.items():
                row[at] = EMPTY if (text := column[index]) is None else Cell(text)
            return row

        return Table(self.header, ((index, cells(index)) for index in range(self.length)))

    @abstractmethod
    def extended(self, columns: list[Column], rows: AnsweredRows, split_columns: list[int]) -> Any:
        """The same kind of rows, with new columns, and a row for each piece of a split one."""

    @abstractmethod
    def _values(self, at: int) -> Iterable[Any]: ...


def frame_of(rows: Any) -> Frame:
    for library, kind in (("pandas", _Pandas), ("polars", _Polars)):
        if (module := sys.modules.get(library)) and isinstance(rows, module.DataFrame):
            return kind(module, rows)
    wanted = "rows must be a list of dicts, or a DataFrame of pandas or Polars"
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes | Mapping):
        raise TypeError(f"{wanted}, not a {type(rows).__name__}")
    for index, row in enumerate(rows := list(rows)):
        if not isinstance(row, Mapping):
            raise TypeError(f"{wanted}, but rows[{index}] is a {type(row).__name__}")
    return _Dicts(rows)


class _Dicts(Frame):
    def __init__(self, rows: list[Mapping[Any, Any]]) -> None:
        self._rows, self._keys = rows, list({key: None for row in rows for key in row})
        super().__init__(self._keys, len(rows))

    def extended(self, columns: list[Column], rows: AnsweredRows, split_columns: list[int]) -> Any:
        names, made = [column.name for column in columns], []
        for row, new in rows:
            made.append(dict(self._rows[int(row.place)]))
            if (at := row.split_column) is not None:
                made[-1][self._keys[at]] = row.cells[at].text
            made[-1].update(zip(names, map(_value, new), strict=True))
        return made

    def _values(self, at: int) -> Iterable[Any]:
        return (row.get(self._keys[at]) for row in self._rows)


class _Pandas(Frame):
    def __init__(self, pandas: Any, frame: Any) -> None:
        super().__init__(frame.columns, len(frame))
        self._pandas, self._frame = pandas, frame

    def extended(self, columns: list[Column], rows: AnsweredRows, split_columns: list[int]) -> Any:
        made = self._frame.take([row.place for row, _ in rows]).copy()
        for at in split_columns:
            dtype = made.dtypes.iloc[at]
            dtype = dtype if self._pandas.api.types.is_string_dtype(dtype) else "string"
            pieces = self._pandas.array([_value(row.cells[at]) for row, _ in rows], dtype)
            made.isetitem(at, self._pandas.Series(pieces, made.index, dtype))
        for at, column in enumerate(columns):
            lower_levels = ("",) * (made.columns.nlevels - 1)
            label = (column.name, *lower_levels) if lower_levels else column.name
            made[label] = self._array([_value(new[at]) for _, new in rows], column.kind)
        return made

    def _array(self, values: list[Any], kind: str | None) -> Any:
        if not any(isinstance(each, list | dict) for each in values):
            with suppress(TypeError, ValueError, OverflowError):
                return self._pandas.array(values, _PANDAS_TYPES.get(kind or ""))
        return np.fromiter(values, object, len(values))

    def _values(self, at: int) -> Iterable[Any]:
        column = self._frame.iloc[:, at]
        return _as_stored(column.tolist(), column.dtype)


class _Polars(Frame):
    def __init__(self, polars: Any, frame: Any) -> None:
        super().__init__(frame.columns, len(frame))
        self._polars, self._frame = polars, frame

    def extended(self, columns: list[Column], rows: AnsweredRows, split_columns: list[int]) -> Any:
        places = self._polars.Series([row.place for row, _ in rows], dtype=self._polars.Int64)
        pieces = (
            self._series(Column(self.header[at], "string"), [row.cells[at] for row, _ in rows])
            for at in split_columns
        )
        added = (self._series(e, [new[at] for _, new in rows]) for at, e in enumerate(columns))
        return self._frame[places].with_columns(*pieces, *added)

    def _series(self, column: Column, cells: list[Cell]) -> Any:
        """The cells in the type that holds them all. Objects may differ in shape, so stay JSON."""
        polars, values = self._polars, list(map(_value, cells))
        if column.kind == "vector":
            return polars.Series(column.name, values, polars.List(polars.Float32))
        dtype = getattr(polars, _POLARS_TYPES.get(column.kind or "", ""), None)
        if not any(map(_has_an_object, values)):
            with suppress(TypeError, OverflowError, polars.exceptions.PolarsError):
                return polars.Series(column.name, values, dtype, strict=dtype is not None)
        texts = [None if cell == EMPTY else cell.text for cell in cells]
        return polars.Series(column.name, texts, polars.String)

    def _values(self, at: int) -> Iterable[Any]:
        column = self._frame.to_series(at)
        return _as_stored(column.to_list(), column.dtype)


def _value(cell: Cell) -> Any:
    return cell.text if cell.value is None and cell != EMPTY else cell.value


def _has_an_object(value: Any) -> bool:
    return any(map(_has_an_object, value)) if isinstance(value, list) else isinstance(value, dict)


def _as_stored(values: list[Any], dtype: object) -> Iterable[Any]:
    """Otherwise 0.1 in 32 bits would reach the prompt as 0.10000000149."""
    if str(dtype).lower() not in _FLOAT32:
        return values
    return (np.float32(each) if isinstance(each, float) else each for each in values)


def _plain(value: Any) -> Any:
    """The value in Python's own types, with None for each library's mark of a missing one."""
    match value:
        case str() | None:
            return value
        case np.floating():
            return float(str(value))
        case np.datetime64() | np.timedelta64():
            # In nanoseconds, it would become a whole number.
            is_fine = np.datetime_data(value.dtype)[0] == "ns"
            return (value.astype(f"{value.dtype.char}8[us]") if is_fine else value).item()
        case np.generic():
            return value.item()
        case np.ndarray() if value.ndim == 0:
            return _plain(value[()])
        case list() | tuple() | np.ndarray():
            return list(map(_plain, value))
        case set() | frozenset():
            # A set's own order differs from run to run, and so would the prompt.
            return sorted(map(_plain, value), key=str)
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case Decimal() if not value.is_finite():
            return None if value.is_nan() else float(value)
    return None if type(value).__name__ in ("NAType", "NaTType") else value
