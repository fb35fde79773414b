"""Turns a batch's rows into jobs, and their outcomes into lines of results."""

import asyncio
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

from ..api.http.auth import Caller
from ..api.http.incoming import REQUEST_TYPES, parse_json, validate
from ..api.jobs.intake import Order
from ..api.jobs.lookup import Found, ModelQueue
from ..api.jobs.preparer import Service, Submission
from ..api.jobs.replies import failure
from ..protocols.lazy_json import LazyJson, write
from ..schemas import wire
from ..schemas.batches import BatchState
from ..schemas.errors import RecordTooLarge, Refusal, invalid
from ..schemas.jobs import JobState, Status
from ..schemas.lanes import USUAL_PRIORITY, Lane
from ..schemas.policy import Tenant
from ..schemas.requests import GenerationRequest, JobRequest
from .files import StoredRow, result_line, stop_error

_AS_A_JOB = JobRequest(body={})


class BatchDesk:
    def __init__(self, service: Service, queue: ModelQueue) -> None:
        self.backlog = queue.backlog
        self._service = service
        self._queue = queue

    async def submit(self, batch: BatchState, rows: dict[int, StoredRow]) -> None:
        service, orders = self._service, list[Order | Refusal]()
        rounds = {position: batch.next_round(position) for position in rows}
        for row in rows.values():
            try:
                orders.append(await self._order(batch, row))
            except Refusal as refusal:
                if refusal.status >= 500:
                    raise
                orders.append(refusal)
            await asyncio.sleep(0)
        turns = self._turns(batch)

        async def event(position: int, order: Order | Refusal) -> wire.Event:
            name = rows[position].custom_id
            if isinstance(order, Order):
                place = wire.Row(batch.id, position, name, next(turns), rounds[position])
                try:
                    return await service.intake.ticket_for_row(order, place, batch.expires_at)
                except RecordTooLarge as error:
                    order = error.refusal()
            problem = (order.status, order.code, order.message, order.param)
            return wire.RowRefused(batch.id, position, name, *problem)

        events = await asyncio.gather(*map(event, rows, orders))
        await service.member.publish(self._queue.model.name, events)

    def succeeded(self, batch: BatchState, position: int) -> bool:
        job = self._job(batch, position)
        return job is not None and job.status is Status.COMPLETED

    async def line(self, batch: BatchState, position: int) -> LazyJson:
        job, refused = self._job(batch, position), batch.uncollected.get(position)
        outcome: dict[str, Any]
        if refused:
            refusal = Refusal(refused.status, refused.code, refused.message, param=refused.param)
            custom_id, status, body = refused.custom_id, refusal.status, refusal.body()
        elif job is None or job.spec.row is None:
            raise FileNotFoundError(f"row {position} is no longer in the job view")
        elif job.status is Status.COMPLETED:
            custom_id, (status, body) = job.spec.row.custom_id, await self._reply(job)
        elif job.status is Status.FAILED:
            refusal = failure(self._service, Found(self._queue, job))
            custom_id, status, body = job.spec.row.custom_id, refusal.status, refusal.body()
        else:
            error = stop_error(batch.stop) if batch.stop else job.error
            line = result_line(batch.id, position, job.spec.row.custom_id, error=error)
            return write(line, after=b"\n")
        outcome = {"status_code": status, "request_id": batch.job_id(position), "body": body}
        return write(result_line(batch.id, position, custom_id, response=outcome), after=b"\n")

    async def _reply(self, job: JobState) -> tuple[int, dict[str, Any]]:
        results = self._service.results
        try:
            return 200, await results.reply(await results.source(Found(self._queue, job)))
        except Refusal as refusal:
            if refusal.retry_after_s is not None:
                raise
            # Waiting brings no lost file back, and would keep the other rows' results from view.
            return refusal.status, refusal.body()

    def _job(self, batch: BatchState, position: int) -> JobState | None:
        return self._queue.view.get(batch.job_id(position))

    async def _order(self, batch: BatchState, row: StoredRow) -> Order:
        service, spec, data = self._service, batch.spec, bytes(row.body)
        if data == b"null":
            raise Refusal(413, "body_too_large", "The body is above the limit on a request's size.")

        def parse() -> GenerationRequest:
            # A reply in a file is never streamed.
            return validate(REQUEST_TYPES[spec.url], parse_json(data) | {"stream": False})

        body, name = await service.compute(spec.tenant, len(data), parse), self._queue.model.name
        body.model = body.model or name
        if service.queue_for(body.model) is not self._queue:
            raise invalid("model", f"A batch runs on one `model`, and this one's is {name}.")
        caller, priority = Caller(spec.tenant, Tenant(), ""), USUAL_PRIORITY[Lane.BATCH]
        return await service.order(
            Submission(caller, spec.url, body, len(data), priority, _AS_A_JOB)
        )

    def _turns(self, batch: BatchState) -> Iterator[float]:
        """Places in line for the batch's next rows, to alternate with its tenant's others."""
        rows, batches = self.backlog.rows, self._queue.view.batches
        others = (
            turns
            for name, turns in rows.items()
            if name != batch.id
            and name in batches
            and batches[name].spec.tenant == batch.spec.tenant
        )
        longest = max(others, key=len, default={})
        beside = sorted(longest.values())[len(rows.get(batch.id, ())) :]
        # No two alike, so that another batch's row can come between any two.
        return chain(beside, count(self._service.member.now(), 1e-5))
