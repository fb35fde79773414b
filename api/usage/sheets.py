"""Days of usage as arrays, in which a year can be summed quickly."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.folds.usage import Counts, date_of
from ...store.usage_archive import Columns

GROUPS = ("tenant", "key", "model", "lane", "day")
# A group that is not stored. Keys of one name count together, as an old key and its successor.
KEY_NAME = "key_name"
_ROWS_AT_ONCE = 2000

Row = tuple[str | int | None, ...]


class Sheet(NamedTuple):
    jobs: int
    # A row for each of `GROUPS`, which holds the numbers of names, and one for each of `Counts`.
    names: NDArray[np.int32]
    counts: NDArray[np.int64]
    next_offset: int | None


class Sheets:
    """Numbers the names in its sheets. For any thread."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[str, int]] = {group: {} for group in GROUPS}
        self._lock = threading.Lock()

    def make(self, day: int, columns: Columns) -> Sheet:
        size = len(columns.jobs)
        models = [lora or columns.model for lora in columns.lora or [""]]
        same = {"model": models, "day": [date_of(day).isoformat()]}
        names = np.empty((len(GROUPS), size), np.int32)
        with self._lock:
            for row, (group, numbers) in enumerate(self._numbers.items()):
                column = same.get(group) or getattr(columns, group)
                names[row] = [numbers.setdefault(name, len(numbers)) for name in column]
        counts = np.array([getattr(columns, name) for name in Counts._fields], np.int64)
        return Sheet(sum(columns.jobs), names, counts, columns.next_offset)

    def tokens_by_tenant(self, sheet: Sheet) -> Counter[str]:
        """Each tenant's input and output tokens."""
        _, input_tokens, _, output_tokens = sheet.counts
        totals = np.bincount(sheet.names[0], input_tokens + output_tokens).astype(np.int64)
        with self._lock:
            return Counter(dict(zip(self._numbers["tenant"], totals.tolist(), strict=False)))

    def sum(
        self,
        sheets: Sequence[Sheet],
        group_by: Sequence[str],
        tenant: str | None,
        key_names: Mapping[str, str] | None = None,
    ) -> Iterator[list[Row]]:
        """The names and counts of each group, sorted by name, in several lists.

        `key_names` maps ids to names, for the group `KEY_NAME`. Any other key goes by its id.
        """
        kept = [slice(None) if tenant is None else self._rows_of(each, tenant) for each in sheets]
        parts = list(zip(sheets, kept, strict=True))
        if not (size := sum(sheet.counts[0, rows].size for sheet, rows in parts)):
            return
        places, labels = np.zeros(size, np.int64), []
        for group in group_by:
            stored, renamed = ("key", key_names or {}) if group == KEY_NAME else (group, {})
            with self._lock:
                by_number = [renamed.get(name, name) for name in self._numbers[stored]]
            in_order, ranks = np.unique(np.array(by_number, object), return_inverse=True)
            column = np.concatenate(
                [sheet.names[GROUPS.index(stored), rows] for sheet, rows in parts]
            )
            places = places * len(in_order) + ranks[column]
            labels.append(np.array([name or None for name in in_order], object))
        groups, index = np.unique(places, return_inverse=True)
        totals = [
            np.bincount(index, np.concatenate([sheet.counts[n, rows] for sheet, rows in parts]))
            for n in range(len(Counts._fields))
        ]
        ranked = np.unravel_index(groups, list(map(len, labels))) if labels else ()
        columns = [names[ranks] for names, ranks in zip(labels, ranked, strict=True)]
        columns += [each.astype(np.int64) for each in totals]
        for start in range(0, len(groups), _ROWS_AT_ONCE):
            some = (column[start : start + _ROWS_AT_ONCE].tolist() for column in columns)
            yield list(zip(*some, strict=True))

    def _rows_of(self, sheet: Sheet, tenant: str) -> NDArray[np.bool_]:
        return sheet.names[0] == self._numbers["tenant"].get(tenant, -1)
