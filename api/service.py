"""What the routes do, without the HTTP: submit, find, wait for and cancel jobs."""

import asyncio
import hashlib
import logging
import time
import uuid
import zlib
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from ..broker.member import Member
from ..broker.topics import JOB_RETENTION_S
from ..render.model import Model
from ..render.prompts import Rendered, render
from ..schemas import wire
from ..schemas.errors import BrokerUnavailable, Refusal, invalid
from ..schemas.fold import MAX_LIFE_S, JobState
from ..schemas.lanes import TOP_PRIORITY, lane_of
from ..schemas.requests import GenerationRequest, JobRequest
from ..store.files import FileStore
from ..store.view import JobView
from .admission import Seat
from .auth import Caller
from .model_queue import ModelQueue
from .priority import choose_priority
from .rate_limits import RateLimits
from .sweeper import Sweeper

logger = logging.getLogger("fairlane.api")

# Smaller bodies are handled on the event loop, which is quicker than a hop to a thread and back.
_INLINE_BYTES = 4096
_AFFINITY_TOKENS = 64

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Submission:
    caller: Caller
    url: wire.Route
    body: GenerationRequest
    body_bytes: int
    header_priority: int | None
    # Present for /v1/jobs. Without it, a client is waiting for the reply.
    job: JobRequest | None = None
    idempotency_key: str | None = None
    request_digest: str | None = None


class Found(NamedTuple):
    queue: ModelQueue
    job: JobState


class Service:
    def __init__(
        self, member: Member, views: list[tuple[Model, JobView]], files: FileStore
    ) -> None:
        self.member = member
        self.queues = {
            model.name: ModelQueue(member, model, view, self._on_end) for model, view in views
        }
        self.sweeper = Sweeper(member, self.queues.values())
        self.started_at = int(time.time())
        self.ready = False
        self.closing = False
        self.ignored_priority_headers = 0
        self._files = files
        self._rate_limits = RateLimits()
        # Few, since each may hold a large prompt's encoding.
        self._threads = ThreadPoolExecutor(2, "render")
        self._submitting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self) -> None:
        self.ready = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.sweeper.run())
            while True:
                try:
                    await asyncio.to_thread(
                        self._files.delete_tickets, time.time() - JOB_RETENTION_S
                    )
                except OSError as error:
                    logger.warning("cannot delete old tickets from the file store: %s", error)
                await asyncio.sleep(3600)

    def close(self) -> None:
        """End every wait and stream."""
        self.closing = True
        for queue in self.queues.values():
            queue.wake()

    async def compute(self, body_bytes: int, work: Callable[[], _Result]) -> _Result:
        """Run work whose cost grows with the request's size, without stalling other requests."""
        if body_bytes <= _INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def queue_for(self, name: str | None) -> ModelQueue:
        if name is None and len(self.queues) == 1:
            return next(iter(self.queues.values()))
        if name in self.queues:
            return self.queues[name]
        served = f"Models served: {', '.join(self.queues)}."
        if name is None:
            raise invalid("model", f"`model` is required. {served}")
        message = f"The model `{name[:200]}` does not exist. {served}"
        raise Refusal(404, "model_not_found", message, param="model")

    async def submit(self, submission: Submission) -> Found:
        """Returns once the broker has acknowledged the job."""
        if submission.idempotency_key is None:
            return await self._submit(submission, f"job_{uuid.uuid4().hex}")
        identity = wire.encode([submission.caller.tenant, submission.idempotency_key])
        job_id = f"job_{hashlib.sha256(identity).hexdigest()[:32]}"
        async with self._submitting.setdefault(job_id, asyncio.Lock()):
            found = self._lookup(job_id) or await self._submit(submission, job_id)
        if found.job.spec.request_digest != submission.request_digest:
            message = "This Idempotency-Key was already used with a different request."
            raise Refusal(422, "idempotency_key_reused", message, param="Idempotency-Key")
        return found

    async def find(self, caller: Caller, job_id: str) -> Found:
        found = self._lookup(job_id)
        if found is None:
            # Another replica may have accepted it a moment ago.
            self.require_broker()
            await self.member.catch_up()
            found = self._lookup(job_id)
        if found is None or found.job.spec.tenant != caller.tenant:
            raise Refusal(404, "job_not_found", "There is no such job.")
        return found

    async def wait(self, found: Found, timeout_s: float) -> None:
        """Until the job ends, the time is up, or the service closes."""
        until = time.monotonic() + timeout_s
        while not (found.job.ended or self.closing) and (left_s := until - time.monotonic()) > 0:
            await found.queue.changed(found.job, left_s)

    async def cancel(self, found: Found) -> None:
        if not found.job.ended:
            self.require_broker()
            event = wire.Cancelled(found.job.id, "The job was cancelled on request.")
            await self.member.publish(found.queue.model.name, [event])

    def _lookup(self, job_id: str) -> Found | None:
        for queue in self.queues.values():
            if (job := queue.view.get(job_id)) and not job.forgotten(self.member.now()):
                return Found(queue, job)
        return None

    def require_broker(self) -> None:
        if not self.member.connected:
            raise BrokerUnavailable("it is not answering")

    async def _submit(self, submission: Submission, job_id: str) -> Found:
        member, caller, body = self.member, submission.caller, submission.body
        queue = self.queue_for(body.model)
        priority = choose_priority(
            submission.header_priority, submission.job, body, caller.settings
        )
        context = queue.context
        rendered = await self.compute(
            submission.body_bytes, lambda: render(queue.model, body, context)
        )
        tokens = sum(map(len, rendered.prompts))

        self.require_broker()
        self._rate_limits.check(caller, tokens, member.now())
        seat = queue.admission.admit(
            job_id, lane_of(priority), caller.tenant, tokens, member.policy, member.now()
        )
        self._rate_limits.charge(caller, tokens, job_id)
        try:
            offset = await self._write_ticket(queue, seat, job_id, rendered)
            spec = self._accepted(submission, queue, seat, job_id, priority, rendered, offset)
            shed = [wire.Shed(seat.displaces.id)] if seat.displaces else []
            await member.publish(queue.model.name, [*shed, spec])
            if found := self._lookup(job_id):
                return found
            raise BrokerUnavailable("the job reached it too late")
        except (BrokerUnavailable, Refusal, asyncio.CancelledError):
            self._rate_limits.forget(job_id)
            # With a key, a retry finds the job if the write did land. Without, nobody would.
            if submission.idempotency_key is None:
                self.sweeper.abandon(job_id, "Its client was told that it was not accepted.")
            raise
        finally:
            queue.admission.vacate(job_id)

    async def _write_ticket(
        self, queue: ModelQueue, seat: Seat, job_id: str, rendered: Rendered
    ) -> int:
        ticket = wire.Ticket(wire.VERSION, job_id, rendered.prompts, rendered.sampling, rendered.n)
        record = wire.encode(ticket)
        if len(record) > wire.MAX_RECORD_BYTES:
            try:
                name = await asyncio.to_thread(self._files.put_ticket, record)
            except OSError as error:
                logger.error("cannot write to the file store: %s", error)
                message = "The prompt could not be written to the file store."
                raise Refusal(503, "file_store_unavailable", message, retry_after_s=5) from error
            record = wire.encode(wire.TicketHeader(wire.VERSION, job_id, name))
        topic = self.member.topics.jobs(queue.model.name, seat.lane)
        return (await self.member.append(topic, record, job_id.encode())).offset

    def _accepted(
        self,
        submission: Submission,
        queue: ModelQueue,
        seat: Seat,
        job_id: str,
        priority: int,
        rendered: Rendered,
        ticket_offset: int,
    ) -> wire.Accepted:
        policy, body, job = self.member.policy, submission.body, submission.job
        demoted = seat.lane is not lane_of(priority)
        return wire.Accepted(
            id=job_id,
            url=submission.url,
            tenant=seat.tenant,
            lane=seat.lane,
            priority=TOP_PRIORITY[seat.lane] if demoted else priority,
            ttl_s=(job and job.ttl_s) or body.ttl_s or policy.ttl_s(lane_of(priority)),
            timeout_s=(job and job.timeout_s) or body.timeout_s or MAX_LIFE_S,
            keep_s=policy.queue.retention_s,
            sent_at=self.member.now(),
            ticket_offset=ticket_offset,
            fingerprint=queue.model.fingerprint,
            prompt_lengths=tuple(map(len, rendered.prompts)),
            max_tokens=rendered.sampling.max_tokens,
            n=rendered.n,
            affinity=zlib.crc32(array("I", rendered.prompts[0][:_AFFINITY_TOKENS])),
            stream=bool(body.stream),
            waiter=None if job else self.member.id,
            demoted=demoted,
            request_digest=submission.request_digest,
            metadata=job.metadata if job else None,
        )

    def _on_end(self, job: JobState) -> None:
        self.sweeper.forget(job.id)
        tenant = self.member.policy.tenants.get(job.spec.tenant)
        self._rate_limits.settle(job, self.member.now(), tenant and tenant.tokens_per_minute)
