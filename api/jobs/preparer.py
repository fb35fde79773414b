"""What the routes do, without the HTTP: submit, find, wait for, cancel and retry jobs."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

import msgspec

from ...broker.client import Member
from ...broker.tickets import Tickets
from ...protocols.output import Source
from ...protocols.rendering import Rendered, may_block
from ...protocols.responses.output import history_after, job_id
from ...protocols.responses.request import ResponsesRequest
from ...protocols.settings import Caps
from ...schemas import wire
from ...schemas.errors import Refusal, invalid
from ...schemas.jobs import Status
from ...schemas.lanes import lane_of
from ...schemas.requests import GenerateRequest, GenerationRequest, JobRequest
from ...store.files import FileStore
from ...store.housekeeping import keep_house
from ...store.uploads import Uploads
from ...store.view import JobView
from ...store.view_file import Selection, age
from ...telemetry.metrics import Metrics
from ...text.model import Model
from ..http.auth import Caller
from ..http.open_requests import SMALL_BODY_BYTES
from ..http.priority import cap, choose_priority
from ..http.turns import LoopTurns, Threads
from .intake import Intake, Order
from .lookup import Found, ModelQueue
from .results import Results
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
    # Present for /v1/jobs.
    job: JobRequest | None = None
    traceparent: str | None = None

    @property
    def client_waits(self) -> bool:
        return not (self.job or (isinstance(self.body, ResponsesRequest) and self.body.background))


class Idempotency(NamedTuple):
    key: str
    # Of the request, to tell a repeat from another use of the key.
    digest: str

    @classmethod
    def of(cls, key: str, request: object) -> Self:
        encoded = msgspec.json.encode(request, order="sorted")
        return cls(key, hashlib.sha256(encoded).hexdigest()[:32])

    def require_same(self, digest: str | None) -> None:
        if digest != self.digest:
            message = "This Idempotency-Key was already used with a different request."
            raise Refusal(422, "idempotency_key_reused", message, param="Idempotency-Key")


class Service:
    def __init__(
        self, member: Member, views: list[tuple[Model, JobView]], files: FileStore, caps: Caps
    ) -> None:
        self.member = member
        self.queues: dict[str, ModelQueue] = {}
        self.sweeper = Sweeper(member, self.queues.values())
        self.intake = Intake(member, files, self.sweeper)
        self.metrics = Metrics(model.name for model, _ in views)
        for model, view in views:
            tickets = Tickets(member, model.name, files.read, reuse=True)
            on_end = self.intake.on_end
            self.queues[model.name] = ModelQueue(
                member, model, view, tickets, caps, self.metrics, on_end
            )
        # For long replies, and what is slow to read from the view.
        self._readers = Threads(4, "read")
        self.results = Results(files, self._readers)
        self.loop_turns = LoopTurns()
        self.uploads = Uploads(files)
        self.started_at = int(time.time())
        self.ready = False
        self.closing = False
        self.ignored_priority_headers = 0
        self.files = files
        # Few, since each may hold a large prompt's encoding.
        self._threads = Threads(2, "render")
        self._light_threads = Threads(8, "render-light")
        self._submitting: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self) -> None:
        self.ready = True
        self.member.fronts = {name: each.model.fingerprint for name, each in self.queues.items()}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.sweeper.run())
            await keep_house(self.files, [queue.view for queue in self.queues.values()])

    def close(self) -> None:
        """End every wait and stream."""
        self.closing = True
        for queue in self.queues.values():
            queue.wake()

    async def compute(
        self,
        tenant: str,
        body_bytes: int,
        work: Callable[[], _Result],
        may_block: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> _Result:
        """Run work whose cost grows with the request's size, without stalling other requests.

        If it has to wait for a thread, `check` is called first, and may raise.
        """
        if body_bytes <= _INLINE_BYTES and not may_block:
            return work()
        threads = self._threads if body_bytes > SMALL_BODY_BYTES else self._light_threads
        return await threads.run(tenant, work, check)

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
        return await self._place(
            submission.caller.tenant, key, lambda: self.order(submission, for_admission=True)
        )

    async def retry(self, caller: Caller, found: Found, key: str | None) -> Found:
        """A new job with the same prompt, settings and seed."""
        once = Idempotency(key, found.job.id) if key else None
        return await self._place(caller.tenant, once, lambda: self._order_again(caller, found))

    async def find(self, tenant: str | None, job_id: str) -> Found:
        """None finds any tenant's."""
        found = await self._lookup(job_id)
        if found is None:
            # Another replica may have accepted it a moment ago.
            self.member.require_connection()
            await self.member.catch_up()
            found = await self._lookup(job_id)
        if found is None or found.job.deleted_at or tenant not in (None, found.job.spec.tenant):
            raise Refusal(404, "job_not_found", "There is no such job.")
        return found

    async def find_response(self, tenant: str, response_id: str) -> tuple[Found, Source]:
        missing = Refusal(404, "response_not_found", "There is no such stored response.")
        if (name := job_id(response_id)) is None:
            raise missing
        try:
            found = await self.find(tenant, name)
        except Refusal:
            raise missing from None
        source = await self.results.source(found)
        if not (source.shape.response or {}).get("store"):
            raise missing
        return found, source

    async def wait(self, found: Found, timeout_s: float) -> None:
        """Until the job ends, the time is up, or the service closes."""
        until = time.monotonic() + timeout_s
        while not (found.job.ended or self.closing) and (left_s := until - time.monotonic()) > 0:
            await found.queue.changed(found.job, left_s)

    async def cancel(self, found: Found, why: str = "The job was cancelled on request.") -> None:
        if not found.job.ended:
            self.member.require_connection()
            await self.member.publish(found.queue.model.name, [wire.Cancelled(found.job.id, why)])

    async def delete(self, found: Found) -> None:
        self.member.require_connection()
        events = [wire.Cancelled(found.job.id, "The job was deleted."), wire.Deleted(found.job.id)]
        await self.member.publish(found.queue.model.name, [*events])

    async def page(self, selection: Selection, limit: int) -> list[Found]:
        jobs: list[Found] = []
        for queue in self.queues.values():
            await self.loop_turns.wait(tenant := selection.tenant or "")
            read = queue.view.page_later(selection, self.member.now(), limit)
            jobs += (Found(queue, job) for job in await self._readers.run(tenant, read))
        return sorted(jobs, key=lambda each: age(each.job), reverse=selection.newest_first)[:limit]

    async def _place(
        self, tenant: str, key: Idempotency | None, make_order: Callable[[], Awaitable[Order]]
    ) -> Found:
        async def accept(job_id: str) -> Found:
            order = await make_order()
            return Found(order.queue, await self.intake.accept(order, job_id, key and key.digest))

        if key is None:
            return await accept(f"job_{uuid.uuid4().hex}")
        job_id = _id_for(tenant, key.key)
        async with self._submitting.setdefault(job_id, asyncio.Lock()):
            found = await self._lookup(job_id) or await accept(job_id)
        key.require_same(found.job.spec.request_digest)
        if found.job.deleted_at:
            message = "What was made with this Idempotency-Key has been deleted."
            raise Refusal(404, "job_not_found", message, param="Idempotency-Key")
        return found

    async def knows_key(self, tenant: str, key: str | None) -> bool:
        return key is not None and await self._lookup(_id_for(tenant, key)) is not None

    async def _lookup(self, job_id: str) -> Found | None:
        for queue in self.queues.values():
            if slow := queue.view.get_later(job_id):
                saved = await self._readers.run(*slow)
                job = queue.unless_forgotten(queue.view.recent(job_id) or saved)
            else:
                job = queue.find(job_id)
            if job:
                return Found(queue, job)
        return None

    async def order(self, submission: Submission, for_admission: bool = False) -> Order:
        """Settles the priority, and checks and renders the request. Nothing is written."""
        caller, body, job = submission.caller, submission.body, submission.job
        queue, waits = self.queue_for(body.model), submission.client_waits
        priority = choose_priority(submission.header_priority, job, body, caller.settings, waits)
        response = body if isinstance(body, ResponsesRequest) else None
        history = await self._history(caller.tenant, response and response.previous_response_id)
        renderer, window_s = queue.renderer, response and response.window_s

        def check() -> None:
            if for_admission:
                self.intake.precheck(caller, queue, lane_of(priority), fully=True)

        return Order(
            caller=caller,
            queue=queue,
            url=submission.url,
            priority=priority,
            rendered=await self.compute(
                caller.tenant,
                submission.body_bytes,
                lambda: renderer.render(body, history),
                may_block(body),
                check,
            ),
            ttl_s=(job and job.ttl_s) or body.ttl_s or window_s,
            timeout_s=(job and job.timeout_s) or body.timeout_s or window_s,
            stream=bool(body.stream),
            client_waits=waits,
            traceparent=submission.traceparent,
            stated_max_tokens=_states_max_tokens(body),
            kind="job" if job else "response",
            metadata=job.metadata if job else response.metadata if response else None,
        )

    async def _history(self, tenant: str, previous: str | None) -> list[dict[str, Any]]:
        field = "previous_response_id"
        if previous is None:
            return []
        try:
            found, source = await self.find_response(tenant, previous)
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            message = f"`{field}` is not the id of a stored response."
            raise Refusal(400, "previous_response_not_found", message, param=field) from None
        if not found.job.ended:
            # The client may have had its reply from a replica that was further on.
            await self.member.catch_up()
        if found.job.status is not Status.COMPLETED:
            raise invalid(field, f"`{field}` names a response that is {found.job.status}.")
        return await self.compute(tenant, 0, lambda: history_after(source), may_block=True)

    async def _order_again(self, caller: Caller, found: Found) -> Order:
        queue, spec = found.queue, found.job.spec
        if not found.job.ended:
            raise Refusal(409, "job_not_ended", "Only a job that has ended can be retried.")
        self.member.require_connection()
        if spec.fingerprint.tokenizer != queue.model.fingerprint.tokenizer:
            message = "The model's tokenizer has changed since the job was submitted."
            raise Refusal(409, "bad_ticket", message)
        ticket = await self.results.ticket(found)
        return Order(
            caller=caller,
            queue=queue,
            url=spec.url,
            priority=cap(0 if spec.demoted else spec.priority, caller.settings),
            rendered=Rendered(
                ticket.prompts,
                ticket.sampling,
                ticket.n,
                ticket.shape,
                ticket.cache_salt,
                ticket.constraint,
                ticket.chat,
            ),
            ttl_s=spec.ttl_s,
            timeout_s=spec.timeout_s,
            stream=spec.stream,
            client_waits=False,
            metadata=spec.metadata,
            retry_of=spec.id,
            stated_max_tokens=spec.stated_max_tokens,
        )


def _id_for(tenant: str, key: str) -> str:
    return f"job_{hashlib.sha256(wire.encode([tenant, key])).hexdigest()[:32]}"


def _states_max_tokens(body: GenerationRequest) -> bool:
    params = body.sampling_params if isinstance(body, GenerateRequest) else body
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    return any(params.__dict__.get(name) for name in names)
