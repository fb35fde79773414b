"""Writes a prepared job's ticket, and makes the `accepted` event that names it."""

import asyncio
from dataclasses import dataclass
from hashlib import sha256

from msgspec.structs import replace

from ...broker.control import Control
from ...broker.status import LogStatus
from ...broker.tickets import Tickets
from ...core.partitions.layout import Address
from ...schemas import wire
from ...schemas.inference.pooling import FLOAT_BYTES
from ...schemas.jobs import HORIZON_S, MAX_LIFE_S
from ...schemas.lanes import TOP_PRIORITY, Lane, lane_of
from ...store.files import FileStore
from ..store_errors import require_store, store_refusal
from .preparer import PreparedJob

# A record that is read again finds its job, and a result can be written, for at least this long.
_KEEP_FOR_TOPIC_S = 86400.0

# Every process reads the events, so vectors go to the file store. The exceptions are a result that
# is hardly longer than a file's name, and a search query's, which should not wait for that store.
_INLINE_BYTES = 128
_QUERY_BYTES = 16 * 1024


@dataclass(frozen=True)
class TicketWriter:
    tickets: Tickets
    files: FileStore
    control: Control
    status: LogStatus
    replica: str

    async def write(
        self, job: PreparedJob, lane: Lane, address: Address, request_digest: str | None = None
    ) -> wire.Accepted:
        """Writes the ticket. The job exists only once the returned event has been published."""
        rendered, job_id = job.rendered, address.id
        ticket = replace(rendered, id=job_id, conversation=None)
        if generation := job.caller.generation:
            # The prefix cache goes by name, and must not tell of an earlier tenant's prompts.
            salt = sha256(wire.encode([generation, rendered.cache_salt])).hexdigest()
            ticket = replace(ticket, cache_salt=salt)
        record, pool = wire.encode(ticket), _pool_shape(job, lane)
        if pool and pool.in_file:
            require_store(self.files)
        if in_file := len(record) > wire.MAX_RECORD_BYTES:
            try:
                name = await asyncio.to_thread(self.files.put_ticket, record)
            except OSError as error:
                raise store_refusal(error, "The prompt could not be stored") from error
            record = wire.encode(wire.TicketHeader(wire.VERSION, job_id, name))
        model, keep = job.model.name, rendered.needs_ticket
        offset = await self.tickets.write(model, lane, address, record, keep)

        policy, asked_for = self.control.policy, lane_of(job.priority)
        demoted, webhook = lane is not asked_for, job.caller.settings.webhook
        has_webhook = webhook and (job.webhook_url or webhook.url)
        keep_s = max(
            policy.retention_s(job.caller.tenant), _KEEP_FOR_TOPIC_S if job.reply_to else 0
        )
        return wire.Accepted(
            id=job_id,
            url=job.url,
            tenant=job.caller.tenant,
            lane=lane,
            priority=TOP_PRIORITY[lane] if demoted else job.priority,
            ttl_s=job.ttl_s or policy.ttl_s(asked_for),
            timeout_s=job.timeout_s or MAX_LIFE_S,
            keep_s=HORIZON_S if job.readers == "key_until_end" else keep_s,
            sent_at=self.status.clocks.latest(),
            ticket_offset=offset,
            fingerprint=job.model.fingerprint.of(job.model.lora),
            prompt_lengths=ticket.prompt_lengths,
            max_tokens=rendered.sampling.max_tokens,
            n=rendered.n,
            affinity=job.affinity,
            stream=job.stream,
            waiter=self.replica if job.client_waits else None,
            demoted=demoted,
            request_digest=request_digest,
            metadata=job.metadata,
            retry_of=job.retry_of,
            needs_ticket=rendered.needs_ticket,
            as_messages=rendered.chat is not None,
            traceparent=job.traceparent,
            stated_max_tokens=job.stated_max_tokens,
            ticket_in_file=in_file,
            scored=(rendered.sampling.logprobs, rendered.sampling.prompt_logprobs) != (None, None),
            notify=job.kind if has_webhook and not job.client_waits else None,
            webhook_url=job.webhook_url,
            has_lanes_ttl=job.ttl_s is None,
            pool=pool,
            needs_vision=bool(rendered.images),
            reply_to=job.reply_to,
            key=job.caller.key_id,
            is_turn=rendered.conversation is not None,
            partition=address.partition,
            partitions=address.partitions,
            generation=generation,
            stated_readers=job.readers,
            start_at=job.start_at,
        )


def _pool_shape(job: PreparedJob, lane: Lane) -> wire.PoolingShape | None:
    inputs, settings, pooling = job.rendered.prompts, job.rendered.pool, job.model.pooling
    if not (settings and pooling):
        return None
    size = len(inputs) * (settings.dimensions or pooling.dimensions) * FLOAT_BYTES
    is_query = job.client_waits and lane is Lane.INTERACTIVE
    in_file = size > (_QUERY_BYTES if is_query else _INLINE_BYTES)
    return wire.PoolingShape(max(map(len, inputs)), in_file)
