"""What the routes do, without the HTTP: submit, find, wait for, cancel and retry jobs."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from ..broker.member import Member
from ..broker.tickets import BadTicket, Tickets
from ..render.model import Model
from ..render.prompts import Rendered, render
from ..schemas import wire
from ..schemas.errors import Refusal, invalid
from ..schemas.fold import JobState
from ..schemas.requests import GenerationRequest, JobRequest
from ..store.files import FileStore
from ..store.view import JobView
from ..store.view_file import Selection, age
from .auth import Caller
from .housekeeping import keep_house
from .intake import Intake, Order
from .model_queue import ModelQueue
from .priority import cap, choose_priority
from .sweeper import Sweeper

# Smaller bodies are handled on the event loop, which is quicker than a hop to a thread and back.
_INLINE_BYTES = 4096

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


class Idempotency(NamedTuple):
    key: str
    # Of the request, to tell a repeat from another use of the key.
    digest: str


class Found(NamedTuple):
    queue: ModelQueue
    job: JobState


class Service:
    def __init__(
        self, member: Member, views: list[tuple[Model, JobView]], files: FileStore
    ) -> None:
        self.member = member
        self.queues: dict[str, ModelQueue] = {}
        self.sweeper = Sweeper(member, self.queues.values())
        self._intake = Intake(member, files, self.sweeper)
        for model, view in views:
            self.queues[model.name] = ModelQueue(member, model, view, self._intake.on_end)
        self.started_at = int(time.time())
        self.ready = False
        self.closing = False
        self.ignored_priority_headers = 0
        self._files = files
        # Few, since each may hold a large prompt's encoding.
        self._threads = ThreadPoolExecutor(2, "render")
        self._submitting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self) -> None:
        self.ready = True
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.sweeper.run())
            await keep_house(self._files, [queue.view for queue in self.queues.values()])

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

    async def submit(self, submission: Submission, key: Idempotency | None = None) -> Found:
        """Returns once the broker has acknowledged the job."""
        return await self._place(submission.caller.tenant, key, lambda: self._order(submission))

    async def retry(self, caller: Caller, found: Found, key: str | None) -> Found:
        """A new job with the same prompt, settings and seed."""
        once = Idempotency(key, found.job.id) if key else None
        return await self._place(caller.tenant, once, lambda: self._order_again(caller, found))

    async def find(self, tenant: str | None, job_id: str) -> Found:
        """None finds any tenant's."""
        found = self._lookup(job_id)
        if found is None:
            # Another replica may have accepted it a moment ago.
            self.member.require_connection()
            await self.member.catch_up()
            found = self._lookup(job_id)
        if found is None or tenant not in (None, found.job.spec.tenant):
            raise Refusal(404, "job_not_found", "There is no such job.")
        return found

    async def wait(self, found: Found, timeout_s: float) -> None:
        """Until the job ends, the time is up, or the service closes."""
        until = time.monotonic() + timeout_s
        while not (found.job.ended or self.closing) and (left_s := until - time.monotonic()) > 0:
            await found.queue.changed(found.job, left_s)

    async def cancel(self, found: Found) -> None:
        if not found.job.ended:
            self.member.require_connection()
            event = wire.Cancelled(found.job.id, "The job was cancelled on request.")
            await self.member.publish(found.queue.model.name, [event])

    def page(self, selection: Selection, limit: int) -> list[Found]:
        now = self.member.now()
        jobs = [
            Found(queue, job)
            for queue in self.queues.values()
            for job in queue.view.page(selection, now, limit)
        ]
        return sorted(jobs, key=lambda each: age(each.job), reverse=selection.newest_first)[:limit]

    async def _place(
        self, tenant: str, key: Idempotency | None, make_order: Callable[[], Awaitable[Order]]
    ) -> Found:
        async def accept(job_id: str) -> Found:
            order = await make_order()
            return Found(order.queue, await self._intake.accept(order, job_id, key and key.digest))

        if key is None:
            return await accept(f"job_{uuid.uuid4().hex}")
        job_id = f"job_{hashlib.sha256(wire.encode([tenant, key.key])).hexdigest()[:32]}"
        async with self._submitting.setdefault(job_id, asyncio.Lock()):
            found = self._lookup(job_id) or await accept(job_id)
        if found.job.spec.request_digest != key.digest:
            message = "This Idempotency-Key was already used with a different request."
            raise Refusal(422, "idempotency_key_reused", message, param="Idempotency-Key")
        return found

    def _lookup(self, job_id: str) -> Found | None:
        for queue in self.queues.values():
            if job := queue.find(job_id):
                return Found(queue, job)
        return None

    async def _order(self, submission: Submission) -> Order:
        caller, body, job = submission.caller, submission.body, submission.job
        queue = self.queue_for(body.model)
        priority = choose_priority(submission.header_priority, job, body, caller.settings)
        context = queue.context
        return Order(
            caller=caller,
            queue=queue,
            url=submission.url,
            priority=priority,
            rendered=await self.compute(
                submission.body_bytes, lambda: render(queue.model, body, context)
            ),
            ttl_s=(job and job.ttl_s) or body.ttl_s,
            timeout_s=(job and job.timeout_s) or body.timeout_s,
            stream=bool(body.stream),
            client_waits=job is None,
            metadata=job.metadata if job else None,
        )

    async def _order_again(self, caller: Caller, found: Found) -> Order:
        queue, spec = found.queue, found.job.spec
        if not found.job.ended:
            raise Refusal(409, "job_not_ended", "Only a job that has ended can be retried.")
        self.member.require_connection()
        try:
            if spec.fingerprint.tokenizer != queue.model.fingerprint.tokenizer:
                raise BadTicket("The model's tokenizer has changed since the job was submitted.")
            ticket = await Tickets(self.member, queue.model.name, self._files.read).fetch(spec)
        except BadTicket as problem:
            raise Refusal(409, "bad_ticket", str(problem)) from None
        except OSError:
            message = "The prompt could not be read from the file store."
            raise Refusal(503, "file_store_unavailable", message, retry_after_s=5) from None
        return Order(
            caller=caller,
            queue=queue,
            url=spec.url,
            priority=cap(0 if spec.demoted else spec.priority, caller.settings),
            rendered=Rendered(ticket.prompts, ticket.sampling, ticket.n),
            ttl_s=spec.ttl_s,
            timeout_s=spec.timeout_s,
            stream=spec.stream,
            client_waits=False,
            metadata=spec.metadata,
            retry_of=spec.id,
        )
