"""Brings a report's table and its batch's results together, whether or not the batch has ended."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from ...api.store_errors import in_store, store_refusal
from ...schemas.batches import BatchState, Phase
from ...schemas.bodies.reports import AnsweredRows, RowSummary
from ...schemas.errors import Refusal
from ...store.batch_archive import FoundBatch
from ...store.uploads import Uploads
from ...table_runner.spec import RunSpec
from ..files import published_file_id
from ..registry import Batches
from ..routes import results_so_far
from ..rows import BatchRows
from . import tasks
from .stored import LocalTable, Recipe, ReportFiles, deleted
from .workspaces import WRITING, Workspace, Workspaces

_KINDS = ("output", "errors")
_NOT_YET = {"code": "not_run", "message": "This row has not run yet."}
_DELETED = {"code": "file_not_found", "message": "The file that held this row's result is deleted."}
# A count that is not stored, or has failed for good, is not made again for this long.
_REMEMBER_S = 600


class LocalReport(NamedTuple):
    """A copy of a report's files in a workspace."""

    recipe: Recipe
    table: LocalTable
    results: tasks.Results
    # Every row had run when those results were read.
    is_complete: bool = False
    # The answers were in a file that has been deleted.
    lacks_output: bool = False

    @property
    def parts(self) -> tuple[RunSpec, Path, tasks.Results]:
        """What a task needs in order to write the table."""
        return self.recipe.spec, self.table.path, self.results


@dataclass(frozen=True)
class Answers:
    stored: ReportFiles
    batches: Batches
    rows: Mapping[str, BatchRows]
    workspaces: Workspaces
    # By the report's id.
    _counting: dict[str, asyncio.Task[RowSummary | Refusal]] = field(default_factory=dict)
    # By tenant. One count at a time leaves its other workspaces to its requests.
    _count_locks: WeakValueDictionary[str, asyncio.Lock] = field(
        default_factory=WeakValueDictionary
    )

    async def fetch(self, found: FoundBatch, workspace: Workspace) -> LocalReport:
        spec, path = found.batch.spec, workspace.folder / "results.jsonl"
        if not await self.stored.input_file(found.batch):
            raise deleted()
        recipe = await self.stored.recipe(spec.namespace, spec.input_file_id)
        table = await self.stored.fetch_table(spec.namespace, spec.input_file_id, workspace.folder)
        if not found.batch.ended:
            if await self._fetch_so_far(found, path):
                return LocalReport(recipe, table, tasks.Results(path, _NOT_YET))
            found = await self.batches.find(spec.namespace, spec.id)
        batch = found.batch
        await self.stored.fetch_kept(batch, path)
        gone = await in_store(lambda: self._add_published(batch, path))
        missing = _DELETED
        if batch.errors:
            missing = {"code": batch.errors[0].code, "message": batch.errors[0].message}
        results, is_complete = tasks.Results(path, missing), batch.phase is Phase.COMPLETED
        return LocalReport(recipe, table, results, is_complete, lacks_output="output" in gone)

    async def write(self, found: FoundBatch, workspace: Workspace, output: Path) -> LocalReport:
        """Writes the table with its answers so far, in the format that `output` is named for."""
        report = await self.fetch(found, workspace)
        if report.lacks_output:
            message = "The file that held this report's answers has been deleted."
            raise Refusal(404, "file_not_found", message, param="output_file_id")
        await workspace.call(WRITING, tasks.write, *report.parts, output)
        return report

    async def first_rows(self, found: FoundBatch, count: int) -> AnsweredRows:
        async with self.workspaces.open(found.batch.spec.tenant) as workspace:
            report = await self.fetch(found, workspace)
            return await workspace.call(WRITING, tasks.first_rows, *report.parts, count)

    def count(self, found: FoundBatch) -> asyncio.Task[RowSummary | Refusal]:
        """Starts to make and store the summary of a report that has ended, unless it has begun.

        A batch's own counts will not do: a request may complete and still hold no usable answer.
        """
        id = found.batch.id
        if id not in self._counting:
            self._counting[id] = asyncio.create_task(self._count(found))
        return self._counting[id]

    async def _count(self, found: FoundBatch) -> RowSummary | Refusal:
        tenant, summary, remember_s = found.batch.spec.tenant, None, 0
        try:
            lock = self._count_locks.setdefault(tenant, asyncio.Lock())
            async with lock, self.workspaces.open(tenant) as workspace:
                report = await self.fetch(found, workspace)
                summary = await workspace.call(WRITING, tasks.summarise, *report.parts)
            await self.stored.keep_summary(found.batch, summary)
            return summary
        except Refusal as refusal:
            # A store that is full must not keep a report from ending.
            remember_s = _REMEMBER_S if summary or refusal.retry_after_s is None else 0
            return summary or refusal
        finally:
            asyncio.get_running_loop().call_later(remember_s, self._counting.pop, found.batch.id)

    async def _fetch_so_far(self, found: FoundBatch, path: Path) -> bool:
        """False if the batch has ended meanwhile, which takes its working files away."""
        await self.stored.fetch_kept(found.batch, path)
        pieces, spec = await self.batches.pieces(found), found.batch.spec
        try:
            with await asyncio.to_thread(path.open, "ab") as file:
                for kind in _KINDS:
                    chunks = results_so_far(self.stored.files, self.rows[found.model], pieces, kind)
                    async for chunk in chunks:
                        await asyncio.to_thread(file.write, chunk)
        except OSError as error:
            if (await self.batches.find(spec.namespace, spec.id)).batch.ended:
                return False
            raise store_refusal(error, "The results could not be read") from None
        return not pieces[0].ended

    def _add_published(self, batch: BatchState, path: Path) -> list[str]:
        """Appends an ended batch's files to `path`, and returns the kinds that are gone. Blocks."""
        uploads, namespace, gone = Uploads(self.stored.files), batch.spec.namespace, []
        with path.open("ab") as file:
            for kind in _KINDS:
                if (id := published_file_id(batch, kind)) and uploads.get(namespace, id):
                    file.writelines(uploads.chunks(namespace, id))
                elif id:
                    gone.append(kind)
        return gone
