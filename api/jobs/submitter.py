"""From an HTTP request to an accepted job, at most once for each Idempotency-Key."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from fastapi import Request

from ...broker.status import LogStatus
from ...core.partitions.layout import Address
from ...core.scheduled import fit_timeout
from ...protocols.adapter import Adapter
from ...protocols.registry import ADAPTERS
from ...schemas.bodies.requests import GenerationRequest, JobRequest, MoveRequest
from ...schemas.errors import Refusal
from ...schemas.lanes import Lane
from ...schemas.policy import Caller
from ...schemas.validation import parse_json, validate
from ...schemas.wire import ReplyTo
from ...text.model import Model
from ..http.incoming import Bodies, request_id
from ..http.open_requests import open_request
from ..http.priority import PriorityHeader, cap, stated_priority
from ..http.turns import SMALL_BODY_BYTES, RequestThreads
from ..partitions.directory import Misplaced
from .idempotency import Idempotency
from .intake import Intake
from .lookup import Found, Jobs
from .preparer import PreparedJob, Preparer, Submission, Submitted, prepare_retry
from .results import Results


@dataclass(frozen=True)
class Submitter:
    bodies: Bodies
    priority: PriorityHeader
    threads: RequestThreads
    preparer: Preparer
    intake: Intake
    jobs: Jobs
    results: Results
    status: LogStatus
    _submitting: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def parse(
        self, request: Request, caller: Caller, adapter: Adapter[Any], data: bytes
    ) -> Submission:
        body = await self.bodies.parse(caller.tenant, data, adapter.request_type)
        body.request_id = request_id(request) or body.request_id
        return self._submission(request, caller, len(data), body, adapter)

    async def submit(
        self, request: Request, caller: Caller, adapter: Adapter[Any], key: str | None
    ) -> Submitted:
        """Submits a request to a protocol's route. `key` counts only if no client waits."""
        submission = await self.parse(
            request, caller, adapter, await self._read(request, caller, key)
        )
        body, once = submission.body, None
        if key and not submission.client_waits:
            fields = {"mode": "json", "exclude_unset": True, "exclude": {"request_id"}}
            once = await self.threads.run(
                caller.tenant,
                submission.body_bytes,
                lambda: Idempotency.of(key, body.model_dump(**fields)),
            )
        found = await self._submit(submission, once)
        open_request(request).release()
        return Submitted(found, body.request_id, bool(body.stream), body.stream_options)

    async def submit_job(self, request: Request, caller: Caller, key: str | None) -> Found:
        """Submits a request to /v1/jobs."""
        data = await self._read(request, caller, key)
        return await self._submit(*await self._parse_job(request, caller, data, key))

    async def submit_record(
        self, caller: Caller, data: bytes, key: str, reply_to: ReplyTo
    ) -> Found:
        """Submits a body like that of /v1/jobs, which came from the tenant's own topic."""
        self.bodies.require_size(len(data))
        submission, once = await self._parse_job(None, caller, data, key)
        return await self._submit(dataclasses.replace(submission, reply_to=reply_to), once)

    async def prepare_job(self, request: Request, caller: Caller) -> PreparedJob:
        """Checks and renders a request to /v1/jobs, without queueing it."""
        submission, _ = await self._parse_job(
            request, caller, await self.bodies.read(request), None
        )
        return self._schedule(await self.preparer.prepare(submission))

    async def retry(self, caller: Caller, found: Found, key: str | None) -> Found:
        async def prepare() -> PreparedJob:
            if not found.job.ended:
                raise Refusal(409, "job_not_ended", "Only a job that has ended can be retried.")
            self.status.require_connection()
            self.preparer.catalog.names_of(found.model.served_name, caller.settings)
            if found.job.spec.fingerprint.tokenizer != found.model.fingerprint.tokenizer:
                message = "The model's tokenizer has changed since the job was submitted."
                raise Refusal(409, "bad_ticket", message)
            return prepare_retry(caller, found, await self.results.ticket(found))

        return await self._once(caller, Idempotency(key, found.job.id) if key else None, prepare)

    async def move(self, request: Request, caller: Caller, found: Found) -> None:
        wanted = await self.bodies.parse(
            caller.tenant, await self.bodies.read(request), MoveRequest
        )
        priority = stated_priority(wanted)
        assert priority is not None
        await self.intake.move(caller, found, cap(priority, caller.settings))

    async def _parse_job(
        self, request: Request | None, caller: Caller, data: bytes, key: str | None
    ) -> tuple[Submission, Idempotency | None]:
        def parse() -> tuple[JobRequest, GenerationRequest, Idempotency | None]:
            job = validate(JobRequest, raw := parse_json(data))
            body = validate(ADAPTERS[job.url].request_type, job.body, "body")
            return job, body, Idempotency.of(key, raw) if key else None

        job, body, once = await self.threads.run(caller.tenant, len(data), parse)
        return self._submission(request, caller, len(data), body, ADAPTERS[job.url], job), once

    def _submission(
        self,
        request: Request | None,
        caller: Caller,
        body_bytes: int,
        body: GenerationRequest,
        adapter: Adapter[Any],
        job: JobRequest | None = None,
    ) -> Submission:
        return Submission(
            caller=caller,
            adapter=adapter,
            body=body,
            body_bytes=body_bytes,
            job=job,
            header_priority=None if request is None else self.priority.read(request),
            traceparent=None if request is None else request.headers.get("traceparent"),
        )

    async def _read(self, request: Request, caller: Caller, key: str | None) -> bytes:
        """Reads the body. A caller that is over its rate is refused before a large one is read."""
        if int(request.headers.get("content-length", 2**53)) > SMALL_BODY_BYTES and not (
            key and await self.jobs.lookup(Idempotency.id_for("job", caller.namespace, key))
        ):
            self.intake.precheck(caller)
        return await self.bodies.read(request)

    async def _submit(self, submission: Submission, once: Idempotency | None) -> Found:
        caller, job = submission.caller, submission.job

        def check(model: Model, lane: Lane) -> None:
            # A scheduled job needs no place in its lane.
            is_scheduled = job and (job.start_at or 0) > self.status.now()
            self.intake.precheck(caller, model, None if is_scheduled else lane)

        return await self._once(caller, once, lambda: self.preparer.prepare(submission, check))

    def _schedule(self, job: PreparedJob) -> PreparedJob:
        """Checks a job's `start_at`, and shortens its default timeout to fit the log's retention.

        A time that has passed is dropped, or it would take the job round the queue's limits.
        """
        if job.start_at is None:
            return job
        if job.start_at <= (now := self.status.now()):
            return dataclasses.replace(job, start_at=None)
        keep_s = self.intake.control.policy.retention_s(job.caller.tenant)
        timeout_s = fit_timeout(job.start_at, now, job.ttl_s, job.timeout_s, keep_s)
        return dataclasses.replace(job, timeout_s=timeout_s)

    async def _once(
        self,
        caller: Caller,
        once: Idempotency | None,
        prepare: Callable[[], Awaitable[PreparedJob]],
    ) -> Found:
        if once is None:
            return await self.intake.accept(self._schedule(await prepare()), None)
        job_id, found = Idempotency.id_for("job", caller.namespace, once.key), None
        async with self._submitting.setdefault(job_id, asyncio.Lock()):
            while found is None:
                place = await self.jobs.directory.find_keyed(job_id)
                if isinstance(place, Address):
                    with suppress(Misplaced):
                        job = self._schedule(await prepare())
                        found = await self.intake.accept(job, (place, once.digest))
                else:
                    found = self.jobs.found(place)
        once.require_same(found.job.spec.request_digest)
        if found.job.deleted_at:
            message = "What was made with this Idempotency-Key has been deleted."
            raise Refusal(404, "job_not_found", message, param="Idempotency-Key")
        return found
