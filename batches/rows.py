"""Turns a batch's rows into jobs, and their outcomes into lines of results."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..api.http.turns import RequestThreads
from ..api.jobs.catalog import Catalog
from ..api.jobs.lookup import Found
from ..api.jobs.preparer import PreparedJob, Preparer, Submission
from ..api.jobs.results import Results
from ..api.jobs.ticket_writer import TicketWriter
from ..api.partitions.directory import Directory
from ..api.partitions.queries import LATEST, Get
from ..api.usage.budgets import BudgetReserved, Budgets
from ..broker.control import Control
from ..broker.events import Events
from ..core.backlog import Backlog
from ..core.batches.windows import Windows
from ..core.partitions.layout import Address
from ..protocols.lazy_json import LazyJson, write
from ..protocols.output import failure_of, reasoning_tokens_in
from ..protocols.registry import ADAPTERS
from ..schemas import wire
from ..schemas.batches import BatchState
from ..schemas.bodies.requests import GenerationRequest, JobRequest
from ..schemas.errors import RecordTooLarge, Refusal, invalid
from ..schemas.jobs import MAX_KEEP_S, JobState, Status
from ..schemas.lanes import USUAL_PRIORITY, Lane
from ..schemas.policy import Caller, Tenant
from ..schemas.validation import parse_json, validate
from ..store.views import Views
from ..text.model import Model
from .files import StoredRow, result_line, stop_error

_AS_A_JOB = JobRequest(body={})


# A row outlasts its batch by this much, so that the feeder is first to end it.
_ROW_SLACK_S = 5.0


class RowResult(NamedTuple):
    line: LazyJson
    succeeded: bool = False
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class BatchRows:
    """Those of one model's batches."""

    model: Model
    views: Views
    directory: Directory
    backlog: Backlog
    events: Events
    catalog: Catalog
    control: Control
    budgets: Budgets
    threads: RequestThreads
    preparer: Preparer
    writer: TicketWriter
    results: Results

    def windows(self, batch: BatchState) -> Windows:
        """The windows of the batch and of its tenant's others, as they are now."""
        batches, now = self.views.batches().values(), self.events.status.now()
        return Windows(batch.spec.tenant, batches, self.backlog.rows, now)

    async def submit(self, batch: BatchState, rows: dict[int, StoredRow]) -> bool:
        """Publishes an `accepted` or a `row_refused` for the row at each position.

        It stops at a row that must wait for its tenant's budget, and says whether any came before.
        """
        jobs: dict[int, PreparedJob | Refusal] = {}
        rounds = {position: batch.next_round(position) for position in rows}
        with ExitStack() as reserved:
            for position, row in rows.items():
                try:
                    job = await self._prepare(batch, row)
                    claim = (
                        batch.spec.tenant,
                        batch.job_id(position, rounds[position]),
                        job.rendered,
                    )
                    reserved.enter_context(self.budgets.reserve(*claim))
                except BudgetReserved:
                    break
                except Refusal as refusal:
                    if refusal.status >= 500:
                        raise
                    job = refusal
                jobs[position] = job
                await asyncio.sleep(0)
            if jobs:
                await self._publish(batch, rows, rounds, jobs)
        return bool(jobs)

    async def _publish(
        self,
        batch: BatchState,
        rows: dict[int, StoredRow],
        rounds: dict[int, int],
        jobs: dict[int, PreparedJob | Refusal],
    ) -> None:
        turns = self.windows(batch).turns(batch)
        whole = batch.spec.part_of and batch.spec.part_of.id

        async def event(position: int, job: PreparedJob | Refusal) -> wire.Event:
            name = rows[position].custom_id
            if isinstance(job, PreparedJob):
                place = wire.Row(batch.id, position, name, next(turns), rounds[position], whole)
                try:
                    return await self._write_ticket(job, place, batch)
                except RecordTooLarge as error:
                    job = error.refusal()
            problem = (job.status, job.code, job.message, job.param)
            return wire.RowRefused(batch.id, position, name, *problem)

        events = await asyncio.gather(*map(event, jobs, jobs.values()))
        await self.events.publish(self.model.name, batch.spec.partition, events)

    async def result(self, batch: BatchState, position: int) -> RowResult:
        """Of a row that is uncollected."""
        refused = batch.uncollected.get(position)
        job = None if refused else await self._job(batch, position)
        error_body = ADAPTERS[batch.spec.url].error_body
        ignored: dict[str, list[str]] = {}
        if refused:
            refusal = Refusal(refused.status, refused.code, refused.message, param=refused.param)
            custom_id, status, body = refused.custom_id, refusal.status, error_body(refusal)
        elif job is None or job.spec.row is None:
            raise FileNotFoundError(f"row {position} is no longer in the job view")
        elif job.status is Status.COMPLETED:
            custom_id, (status, body, ignored) = job.spec.row.custom_id, await self._reply(job)
        elif job.status is Status.FAILED and job.error:
            refusal = failure_of(job.error)
            custom_id, status, body = job.spec.row.custom_id, refusal.status, error_body(refusal)
        else:
            error = stop_error(batch.stop) if batch.stop else job.error
            line = result_line(batch.id, position, job.spec.row.custom_id, error=error)
            return RowResult(write(line, after=b"\n"))
        outcome = {"status_code": status, "request_id": batch.job_id(position), "body": body}
        outcome |= {"ignored": ignored} if ignored else {}
        line = result_line(batch.id, position, custom_id, response=outcome)
        succeeded = job is not None and job.status is Status.COMPLETED
        return RowResult(write(line, after=b"\n"), succeeded, reasoning_tokens_in(body))

    async def _reply(self, job: JobState) -> tuple[int, dict[str, Any], dict[str, list[str]]]:
        """Its status, its body, and what was left out of the request."""
        results, model = self.results, self.model.variant(job.spec.lora)
        try:
            source = await results.source(Found(model, job))
            return 200, await results.reply(source), source.options.ignored
        except Refusal as refusal:
            if refusal.retry_after_s is not None:
                raise
            # Waiting brings no lost file back, and would keep the other rows' results from view.
            return refusal.status, ADAPTERS[job.spec.url].error_body(refusal), {}

    async def _job(self, batch: BatchState, position: int) -> JobState | None:
        if view := self.views.followed.get(batch.spec.partition):
            return view.get(batch.job_id(position))
        query = Get(self.model.name, (batch.spec.partition,), id=batch.job_id(position), end=LATEST)
        return next(iter((await self.directory.ask(query)).jobs), None)

    async def _prepare(self, batch: BatchState, row: StoredRow) -> PreparedJob:
        spec, data, model = batch.spec, bytes(row.body), self.model.variant(batch.spec.lora)
        name = model.served_name
        if model.fingerprint.lacks(spec.lora):
            message = f"The adapter `{name}` is not served."
            raise Refusal(404, "model_not_found", message, param="model")
        self.budgets.check(spec.tenant)
        if data == b"null":
            raise Refusal(413, "body_too_large", "The body is above the limit on a request's size.")
        adapter = ADAPTERS[spec.url]

        def parse() -> GenerationRequest:
            # A reply in a file is never streamed.
            return validate(adapter.request_type, parse_json(data) | {"stream": False})

        body = await self.threads.run(spec.tenant, len(data), parse)
        if body.model and body.model not in (spec.model_names or (name,)):
            self.catalog.resolve(body.model, self.control.policy.tenants.get(spec.tenant), adapter)
            raise invalid("model", f"A batch runs on one `model`, and this one's is {name}.")
        body.model = name
        caller = Caller(spec.tenant, Tenant(), "", spec.key, spec.generation)
        priority = USUAL_PRIORITY[Lane.BATCH]
        submission = Submission(caller, adapter, body, len(data), priority, _AS_A_JOB, model=model)
        return await self.preparer.prepare(submission)

    async def _write_ticket(
        self, job: PreparedJob, row: wire.Row, batch: BatchState
    ) -> wire.Accepted:
        """A row faces no admission."""
        job_id = batch.job_id(row.position, row.round)
        address = Address(job_id, batch.spec.partition, batch.spec.partitions)
        spec = await self.writer.write(job, Lane.BATCH, address)
        left_s = max(0.0, batch.expires_at - self.events.status.now())
        timeout_s = min(spec.timeout_s, left_s + _ROW_SLACK_S)
        # Until its outcome is collected, the job is the only copy of it.
        keep_s = max(spec.keep_s, MAX_KEEP_S / 3)
        ttl_s = job.ttl_s or timeout_s
        return replace(spec, row=row, ttl_s=ttl_s, timeout_s=timeout_s, keep_s=keep_s)
