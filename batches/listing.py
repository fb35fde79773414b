"""Lists batches: those that the job views have, and the older ones in the archive."""

import heapq
import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

from fastapi import Query

from ..api.partitions.directory import Directory
from ..api.partitions.queries import ListBatches
from ..schemas.batches import BatchState
from ..schemas.times import Timestamp
from ..store.batch_archive import BatchArchive, FoundBatch
from ..store.view_file import age

# While a filter passes over batches, the views are asked for this many at a time.
_SCAN_BATCHES = 200


@dataclass(frozen=True)
class BatchFilter:
    """Which batches to list. What is None does not narrow it."""

    filename: Annotated[
        str | None, Query(max_length=255, description="Part of the input file's name, in any case.")
    ] = None
    created_after: Timestamp | None = None
    created_before: Timestamp | None = None
    is_report: bool | None = None

    @property
    def span(self) -> tuple[float, float]:
        return self.created_after or -math.inf, self.created_before or math.inf

    def holds(self, batch: BatchState) -> bool:
        (since, until), spec = self.span, batch.spec
        is_named = (self.filename or "").casefold() in (spec.filename or "").casefold()
        is_of_kind = self.is_report in (None, spec.is_report)
        return is_named and is_of_kind and since <= batch.created_at < until


def newest(found: Collection[FoundBatch], limit: int) -> list[FoundBatch]:
    return heapq.nlargest(limit, found, key=lambda each: age(each.batch))


async def recent_page(
    directory: Directory,
    tenant: str | None,
    after: BatchState | None,
    limit: int,
    wanted: BatchFilter,
) -> list[FoundBatch]:
    """A page from the job views, newest first."""
    page: list[FoundBatch] = []
    size = limit
    while True:
        found: list[FoundBatch] = []
        for model in directory.local.views:
            query = ListBatches(model, tenant=tenant, after=after, limit=size)
            for answer in await directory.ask_all(query):
                found += (FoundBatch(model, batch) for batch in answer.batches)
        found = newest(found, size)
        page += (each for each in found if wanted.holds(each.batch))
        if len(page) >= limit or len(found) < size or found[-1].batch.created_at < wanted.span[0]:
            return page[:limit]
        after, size = found[-1].batch, _SCAN_BATCHES


def with_archived(
    recent: list[FoundBatch],
    archive: BatchArchive,
    namespace: str,
    after: BatchState | None,
    limit: int,
    wanted: BatchFilter,
    now: float,
) -> list[FoundBatch]:
    """Completes a page from the job views with the batches that they have forgotten. Blocks."""
    since, until = wanted.span
    before = age(after) if after else (math.inf, "")
    if len(recent) == limit:
        since = recent[-1].batch.created_at
    known = {each.batch.id for each in recent}
    archived = archive.between(
        namespace, since, min(until, before[0]), wanted.is_report, known, now
    )
    older = (each for each in archived if age(each.batch) < before and wanted.holds(each.batch))
    return newest([*recent, *islice(older, limit)], limit)
