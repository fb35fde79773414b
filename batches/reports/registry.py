"""Starts, finds, describes, retries and deletes reports."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from ...api.jobs.idempotency import Idempotency
from ...schemas.batches import Phase
from ...schemas.bodies.replies import Json
from ...schemas.bodies.reports import ReportRequest, RowSummary
from ...schemas.bodies.requests import BatchRequest, BatchTimes
from ...schemas.errors import BrokerUnavailable, Refusal, invalid
from ...schemas.policy import Caller
from ...store.batch_archive import FoundBatch
from ..creation import new_batch, window_of
from ..files import published_file_id
from ..listing import BatchFilter
from ..registry import Batches
from . import tasks
from .answers import Answers
from .stored import LocalTable, Recipe, ReportFiles, deleted
from .trials import CHAT, Trials
from .workspaces import WRITING, Workspace, Workspaces

# A request for a report that has just ended waits this long for its summary.
_SUMMARY_WAIT_S = 5.0
# A list passes over deleted reports for this many pages, and then gives a short one.
_PAGES_SCANNED = 10


@dataclass(frozen=True)
class ReportRegistry:
    stored: ReportFiles
    workspaces: Workspaces
    batches: Batches
    trials: Trials
    answers: Answers
    # By namespace and Idempotency-Key.
    _starting: WeakValueDictionary[tuple[str, str], asyncio.Lock] = field(
        default_factory=WeakValueDictionary
    )

    async def start(
        self, caller: Caller, request: ReportRequest, once: Idempotency | None
    ) -> FoundBatch:
        async def create(workspace: Workspace) -> FoundBatch:
            # Wrong times are refused before the table is read.
            window_of(request, self.batches.events.status.now())
            draft = await self.trials.draft(caller, request, workspace, sample_size=1)
            if not draft.prepared.sample:
                raise invalid("prompt", "The prompt's columns are empty in every row.")
            await self.trials.render(caller, draft.prepared.sample[0])
            parts = (draft.recipe, draft.table, draft.requests)
            return await self._create(caller, *parts, request, once)

        return await self._once(caller, once, create)

    async def retry(self, caller: Caller, found: FoundBatch, key: str | None) -> FoundBatch:
        """Makes a new report, which keeps this one's answers and runs its other rows."""
        batch, once = found.batch, Idempotency(key, f"report {found.batch.id}") if key else None

        async def create(workspace: Workspace) -> FoundBatch:
            if not batch.ended:
                raise Refusal(
                    409, "report_not_ended", "Only a report that has ended can be retried."
                )
            recipe, table, results, *_ = await self.answers.fetch(found, workspace)
            model = self.batches.catalog.resolve(recipe.spec.model, caller.settings, CHAT)
            if not recipe.model.still_is(self.trials.served(model)):
                message = "The model has changed, and a report must not mix two. Start a new one."
                raise Refusal(409, "model_changed", message)
            earlier, kept, left = (workspace.folder / name for name in ("earlier", "kept", "left"))
            await self.stored.fetch_requests(batch, earlier)
            paths = (table.path, results.path, earlier, kept, left)
            if not await workspace.call(WRITING, tasks.split_for_retry, recipe.spec, *paths):
                raise invalid("report_id", "Every row has its answer, so there is none to retry.")
            now, times = self.batches.events.status.now(), batch.spec
            start_at, finish_by = (
                at if at and at > now else None for at in (times.start_at, times.finish_by)
            )
            ahead = BatchTimes(start_at=start_at, finish_by=finish_by)
            return await self._create(caller, recipe, table, left, ahead, once, (batch.id, kept))

        return await self._once(caller, once, create)

    async def find(self, namespace: str, report_id: str) -> FoundBatch:
        try:
            if (found := await self.batches.find(namespace, report_id)).batch.spec.is_report:
                return found
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        raise Refusal(404, "report_not_found", "There is no such report.")

    def brief(self, found: FoundBatch, summary: RowSummary | None = None) -> Json:
        """What is known of a report without its files."""
        counted = summary and summary.model_dump()
        return self.batches.describe(found) | {"object": "report", "summary": counted}

    async def describe(self, found: FoundBatch) -> Json:
        """With its settings. A report that has ended gets its summary, or is still `finalizing`."""
        public = await self._listed(found, _SUMMARY_WAIT_S)
        if public is None:
            raise deleted()
        recipe = await self.stored.recipe(
            found.batch.spec.namespace, found.batch.spec.input_file_id
        )
        return public | {"settings": recipe.settings}

    async def page(
        self, caller: Caller, after: str | None, limit: int, wanted: BatchFilter
    ) -> Json:
        """The caller's reports, newest first, even while the file store is down."""
        data, has_more = list[Json](), True
        for _ in range(_PAGES_SCANNED):
            room = limit - len(data)
            found = await self.batches.page(caller, after, room + 1, wanted)
            for each in found[:room]:
                try:
                    data += filter(None, [await self._listed(each, 0)])
                except Refusal:
                    data.append(self.brief(each))
                after = each.batch.id
            has_more = len(found) > room
            if len(data) == limit or not has_more:
                break
        ends = {
            "first_id": data[0]["id"] if data else None,
            "last_id": after if data or has_more else None,
        }
        return {"object": "list", "data": data, **ends, "has_more": has_more}

    async def delete(self, found: FoundBatch) -> None:
        batch = found.batch
        if not await self.stored.input_file(batch):
            raise deleted()
        if not batch.ended:
            raise Refusal(409, "report_not_ended", "Cancel the report before deleting it.")
        results = (published_file_id(batch, kind) for kind in ("output", "errors"))
        # The input goes last, so that a deletion that failed halfway can be repeated.
        for id in (*filter(None, results), batch.spec.input_file_id):
            await self.stored.delete(batch.spec.namespace, id)

    async def _listed(self, found: FoundBatch, wait_s: float) -> Json | None:
        """None for a report that has been deleted."""
        if not (upload := await self.stored.input_file(found.batch)):
            return None
        kept = {"kept_until": upload.expires_at}
        if not found.batch.ended:
            return self.brief(found) | kept
        summary = await self.stored.summary(found.batch)
        if summary is None:
            counting = self.answers.count(found)
            await asyncio.wait([counting], timeout=wait_s)
            summary = counting.result() if counting.done() else None
            if isinstance(summary, Refusal) and summary.status != 429:
                raise summary.with_traceback(None)
            if not isinstance(summary, RowSummary):
                return self.brief(found) | kept | {"status": Phase.FINALIZING}
        return self.brief(found, summary) | kept

    async def _once(
        self,
        caller: Caller,
        once: Idempotency | None,
        create: Callable[[Workspace], Awaitable[FoundBatch]],
    ) -> FoundBatch:
        """A repeat waits for the first request with its key, and so reads no table again."""
        lock = asyncio.Lock()
        async with self._starting.setdefault((caller.namespace, once.key), lock) if once else lock:
            if found := await self.batches.repeated(caller, once):
                return found
            self.batches.events.status.require_connection()
            self.batches.budgets.check(caller.tenant)
            async with self.workspaces.open(caller.tenant) as workspace:
                return await create(workspace)

    async def _create(
        self,
        caller: Caller,
        recipe: Recipe,
        table: LocalTable,
        requests: Path,
        times: BatchTimes,
        once: Idempotency | None,
        retried: tuple[str, Path] | None = None,
    ) -> FoundBatch:
        """`retried` is an earlier report's id, and the file of the results kept from it."""
        batches, (retry_of, kept) = self.batches, retried or (None, None)
        upload = await self.stored.save(caller, table, recipe, requests, kept)
        given = times.model_dump(include=set(BatchTimes.model_fields), exclude_unset=True)
        request = BatchRequest(input_file_id=upload.id, endpoint=CHAT.url, **given)
        is_needed = False
        try:
            now = batches.events.status.now()
            model, spec = await new_batch(
                self.stored.files, batches.catalog, caller, upload, request, now
            )
            spec = replace(spec, is_report=True, filename=table.filename, retry_of=retry_of)
            found = await batches.create(caller, model, spec, once)
            # Another replica's request with the same key may have come first.
            is_needed = found.batch.spec.input_file_id == upload.id
            return found
        except (BrokerUnavailable, asyncio.CancelledError):
            # The batch may still land. Without a key, it is then cancelled.
            is_needed = once is not None
            raise
        finally:
            if not is_needed:
                await self.stored.discard(caller.namespace, upload.id)
