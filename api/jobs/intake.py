"""Turns a rendered request into a job: admit it, write its ticket, then write `accepted`."""

import asyncio
import dataclasses
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from msgspec.structs import replace

from ...broker.client import Member
from ...broker.log import WRITE_TIMEOUT_S
from ...core.admission import Reservation
from ...protocols.rendering import Rendered
from ...schemas import wire
from ...schemas.batches import row_id
from ...schemas.errors import BrokerUnavailable, RecordTooLarge, Refusal
from ...schemas.jobs import MAX_KEEP_S, MAX_LIFE_S, JobState
from ...schemas.lanes import TOP_PRIORITY, Lane, lane_of
from ...store.files import FileStore
from ...telemetry import traces
from ...telemetry.job_log import log_job
from ..http.auth import Caller
from ..store_errors import store_refusal
from .lookup import ModelQueue
from .rate_limits import RateLimits
from .sweeper import Sweeper

_AFFINITY_TOKENS = 64

# A row outlasts its batch by this much, so that the feeder is first to end it.
_ROW_SLACK_S = 5.0

# A replica that is this far behind the log would not see its own write in time.
_MAX_LAG_S = WRITE_TIMEOUT_S - 1


@dataclasses.dataclass(frozen=True, slots=True)
class Order:
    caller: Caller
    queue: ModelQueue
    url: wire.Route
    priority: int
    rendered: Rendered
    # None for the default.
    ttl_s: float | None
    timeout_s: float | None
    stream: bool
    client_waits: bool
    metadata: dict[str, str] | None
    retry_of: str | None = None
    # What a webhook would call it.
    kind: Literal["job", "response"] = "job"
    traceparent: str | None = None
    stated_max_tokens: bool = False


class Intake:
    def __init__(self, member: Member, files: FileStore, sweeper: Sweeper) -> None:
        self._member = member
        self._files = files
        self._sweeper = sweeper
        self._rate_limits = RateLimits()

    def precheck(self, caller: Caller, queue: ModelQueue, lane: Lane, *, fully: bool) -> None:
        """Refuses what is certain to be refused, before work is spent on it.

        Unless `fully`, the queue and the lane are only guesses.
        """
        with _counted(queue, lane):
            self._rate_limits.check(caller, 1, self._member.now())
            if fully:
                queue.admission.check(lane, caller.tenant, self._member.policy, self._member.now())

    async def accept(self, order: Order, job_id: str, request_digest: str | None) -> JobState:
        """Returns once the broker has acknowledged the job. A digest means an Idempotency-Key."""
        counted = _counted(order.queue, lane_of(order.priority))
        with counted, traces.submission(order.traceparent, job_id) as traceparent:
            traced = dataclasses.replace(order, traceparent=traceparent)
            job = await self._accept(traced, job_id, request_digest)
        log_job(job, "accepted", request_id=order.rendered.shape.request_id)
        return job

    async def _accept(self, order: Order, job_id: str, request_digest: str | None) -> JobState:
        member, caller, queue = self._member, order.caller, order.queue
        tokens = sum(map(len, order.rendered.prompts))
        member.require_connection()
        require_current(member, _MAX_LAG_S)
        queue.require_disk()
        self._rate_limits.check(caller, tokens, member.now())
        reservation = queue.admission.admit(
            job_id, lane_of(order.priority), caller.tenant, tokens, member.policy, member.now()
        )
        self._rate_limits.charge(caller, tokens, job_id)
        try:
            spec = await self._write_ticket(order, reservation, job_id, request_digest)
            await member.publish(queue.model.name, [spec])
            if (job := queue.find(job_id)) is None:
                raise BrokerUnavailable("the job reached it too late")
            # Another replica's job with the same Idempotency-Key may have made this one void.
            if reservation.displaces and job.spec == spec:
                with suppress(BrokerUnavailable):
                    await member.publish(queue.model.name, [wire.Shed(reservation.displaces.id)])
            return job
        except (BrokerUnavailable, Refusal, asyncio.CancelledError):
            self._rate_limits.forget(job_id)
            # With a key, a retry finds the job if the write did land. Without, nobody would.
            if request_digest is None:
                self._sweeper.abandon(job_id, "Its client was told that it was not accepted.")
            raise
        finally:
            queue.admission.release(job_id)

    async def ticket_for_row(self, order: Order, row: wire.Row, ends_at: float) -> wire.Accepted:
        """Writes the ticket of a batch's row, which faces no admission. Returns its event."""
        reservation = Reservation(Lane.BATCH, order.caller.tenant, 0, None)
        spec = await self._write_ticket(
            order, reservation, row_id(row.batch, row.position, row.round)
        )
        timeout_s = min(spec.timeout_s, max(0.0, ends_at - self._member.now()) + _ROW_SLACK_S)
        # Until its outcome is collected, the job is the only copy of it.
        keep_s = max(spec.keep_s, MAX_KEEP_S / 3)
        ttl_s = order.ttl_s or timeout_s
        return replace(spec, row=row, ttl_s=ttl_s, timeout_s=timeout_s, keep_s=keep_s)

    def on_end(self, job: JobState) -> None:
        self._sweeper.forget(job.id)
        tenant = self._member.policy.tenants.get(job.spec.tenant)
        self._rate_limits.settle(job, self._member.now(), tenant and tenant.tokens_per_minute)

    async def _write_ticket(
        self, order: Order, reservation: Reservation, job_id: str, request_digest: str | None = None
    ) -> wire.Accepted:
        """Returns the event that makes a job of it."""
        rendered = order.rendered
        content = (rendered.prompts, rendered.sampling, rendered.n, rendered.shape)
        ticket = wire.Ticket(
            wire.VERSION, job_id, *content, rendered.cache_salt, rendered.constraint, rendered.chat
        )
        record = wire.encode(ticket)
        if in_file := len(record) > wire.MAX_RECORD_BYTES:
            try:
                name = await asyncio.to_thread(self._files.put_ticket, record)
            except OSError as error:
                raise store_refusal(error, "The prompt could not be stored") from error
            record = wire.encode(wire.TicketHeader(wire.VERSION, job_id, name))
        topic = self._member.topics.jobs(order.queue.model.name, reservation.lane)
        offset = (await self._member.append(topic, record, job_id.encode())).offset
        if rendered.is_shaped:
            order.queue.tickets.keep(topic, offset, record)
        spec = self._accepted(order, reservation, job_id, offset, request_digest)
        return replace(spec, ticket_in_file=True) if in_file else spec

    def _accepted(
        self,
        order: Order,
        reservation: Reservation,
        job_id: str,
        ticket_offset: int,
        request_digest: str | None,
    ) -> wire.Accepted:
        policy, rendered, lane = self._member.policy, order.rendered, lane_of(order.priority)
        demoted = reservation.lane is not lane
        return wire.Accepted(
            id=job_id,
            url=order.url,
            tenant=reservation.tenant,
            lane=reservation.lane,
            priority=TOP_PRIORITY[reservation.lane] if demoted else order.priority,
            ttl_s=order.ttl_s or policy.ttl_s(lane),
            timeout_s=order.timeout_s or MAX_LIFE_S,
            keep_s=policy.queue.retention_s,
            sent_at=self._member.now(),
            ticket_offset=ticket_offset,
            fingerprint=order.queue.model.fingerprint,
            prompt_lengths=tuple(map(len, rendered.prompts)),
            max_tokens=rendered.sampling.max_tokens,
            n=rendered.n,
            affinity=zlib.crc32(array("I", rendered.prompts[0][:_AFFINITY_TOKENS])),
            stream=order.stream,
            waiter=self._member.id if order.client_waits else None,
            demoted=demoted,
            request_digest=request_digest,
            metadata=order.metadata,
            retry_of=order.retry_of,
            shaped=rendered.is_shaped,
            has_images=rendered.chat is not None,
            traceparent=order.traceparent,
            stated_max_tokens=order.stated_max_tokens,
            scored=(rendered.sampling.logprobs, rendered.sampling.prompt_logprobs) != (None, None),
            notify=order.kind if order.caller.settings.webhook and not order.client_waits else None,
        )


def require_current(member: Member, max_lag_s: float) -> None:
    if (lag_s := member.lag.seconds) > max_lag_s:
        message = f"This server is {lag_s:.0f} s behind in reading the log."
        raise Refusal(503, "not_ready", message, reason="lag", retry_after_s=2)


@contextmanager
def _counted(queue: ModelQueue, lane: Lane) -> Iterator[None]:
    try:
        yield
    except (Refusal, BrokerUnavailable) as error:
        known = error.refusal() if isinstance(error, RecordTooLarge) else error
        reason = known.reason or known.code if isinstance(known, Refusal) else "broker_unavailable"
        queue.metrics.refuse(queue.model.name, lane, reason)
        raise
