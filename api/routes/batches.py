"""The Batch API. These routes write a batch's first and last wishes; the feeder does the rest."""

import asyncio
import hashlib
import io
import itertools
import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from fastapi import FastAPI, Request, Response
from msgspec.structs import replace

from ...batches.files import BatchFiles, published_file_id
from ...batches.rows import BatchDesk
from ...core.batch_fold import row_cancellations
from ...schemas import wire
from ...schemas.batches import MAX_FILE_LIFE_S, BatchState, Phase
from ...schemas.errors import BrokerUnavailable, Refusal, invalid
from ...schemas.requests import BatchRequest
from ...store.uploads import Upload
from ..http.auth import Caller
from ..http.incoming import Door, parse_json, validate
from ..http.outgoing import json_response, list_response, written
from ..jobs.lookup import ModelQueue
from ..jobs.preparer import Idempotency, Service
from ..jobs.reports import describe_batch
from ..openapi import takes
from .files import download, download_file, find_file, in_store, require_store
from .jobs import IdempotencyKey, PageLimit

# The model is looked for in this much of the file.
_SNIFF_BYTES = 1024 * 1024


class FoundBatch(NamedTuple):
    queue: ModelQueue
    batch: BatchState


def add_batch_routes(app: FastAPI, door: Door) -> None:
    service, member = door.service, door.service.member
    tags: list[Any] = ["Batches"]

    def public(found: FoundBatch) -> dict[str, Any]:
        return describe_batch(found.queue, found.batch, member.now())

    @app.post("/v1/batches", openapi_extra=takes(BatchRequest, False), tags=tags)
    async def create_batch(request: Request, key: IdempotencyKey = None) -> Response:
        """Run a file of requests in the batch lane."""
        caller, data = door.caller(request), await door.body(request)
        body = await service.compute(
            caller.tenant, len(data), lambda: validate(BatchRequest, parse_json(data))
        )
        once = Idempotency.of(key, body.model_dump()) if key else None
        if found := _repeated(service, caller, once):
            return json_response(public(found))
        upload = await find_file(service, caller.tenant, body.input_file_id, "input_file_id")
        if upload.purpose != "batch":
            raise invalid("input_file_id", "`input_file_id` names a file of results, not requests.")
        spec = wire.BatchCreated(
            id="",
            tenant=caller.tenant,
            url=body.endpoint,
            input_file_id=upload.id,
            window=body.completion_window,
            window_s=body.window_s,
            output_life_s=body.output_expires_after.seconds
            if body.output_expires_after
            else MAX_FILE_LIFE_S,
            sent_at=0,
            metadata=body.metadata,
        )
        queue = await _queue_for(service, caller.tenant, upload)
        return json_response(public(await _create(service, caller, queue, spec, once)))

    @app.get("/v1/batches", tags=tags)
    async def list_batches(
        request: Request, after: str | None = None, limit: PageLimit = 20
    ) -> Response:
        """The caller's batches, newest first."""
        tenant = door.caller(request).tenant
        try:
            cursor = (await _find(service, tenant, after)).batch if after else None
        except Refusal:
            raise invalid("after", "`after` is not the id of a batch.") from None
        found = [
            FoundBatch(queue, batch)
            for queue in service.queues.values()
            for batch in queue.view.page_batches(tenant, cursor, member.now(), limit + 1)
        ]
        found.sort(key=lambda each: (each.batch.created_at, each.batch.id), reverse=True)
        page = list(map(public, found[:limit]))
        return list_response(page, [each["id"] for each in page], len(found) > limit)

    @app.get("/v1/batches/{batch_id}", tags=tags)
    async def get_batch(request: Request, batch_id: str) -> Response:
        """The batch, with the tokens used so far and an estimate of the time left."""
        return json_response(public(await _find(service, door.caller(request).tenant, batch_id)))

    @app.post("/v1/batches/{batch_id}/cancel", tags=tags)
    async def cancel_batch(request: Request, batch_id: str) -> Response:
        """Rows that have finished are kept. Safe to repeat."""
        queue, batch = found = await _find(service, door.caller(request).tenant, batch_id)
        if batch.phase in (Phase.VALIDATING, Phase.IN_PROGRESS):
            member.require_connection()
            rows = row_cancellations(batch)
            await member.publish(queue.model.name, [wire.BatchCancelled(batch.id), *rows])
        return json_response(public(found))

    @app.post("/v1/batches/{batch_id}/retry", tags=tags)
    async def retry_batch(request: Request, batch_id: str, key: IdempotencyKey = None) -> Response:
        """A new batch of only the rows that are in this one's error file."""
        caller = door.caller(request)
        queue, batch = await _find(service, caller.tenant, batch_id)
        once = Idempotency(key, batch.id) if key else None
        if found := _repeated(service, caller, once):
            return json_response(public(found))
        if not batch.ended:
            raise Refusal(409, "batch_not_ended", "Only a batch that has ended can be retried.")
        if not (errors := published_file_id(batch, "errors")):
            raise invalid("batch_id", "The batch has no error file, so there are no rows to retry.")
        await find_file(service, caller.tenant, batch.spec.input_file_id, "input_file_id")
        await find_file(service, caller.tenant, errors, "error_file_id")
        spec = replace(batch.spec, retry_of=batch.id, only_file_id=errors)
        return json_response(public(await _create(service, caller, queue, spec, once)))

    @app.get("/v1/batches/{batch_id}/{kind}", tags=tags)
    async def get_results(
        request: Request, batch_id: str, kind: Literal["output", "errors"]
    ) -> Response:
        """The lines of the output file or of the error file, so far."""
        tenant = door.caller(request).tenant
        queue, batch = await _find(service, tenant, batch_id)
        require_store(service)
        if not batch.ended:
            return download(_so_far(service, queue, batch, kind))
        if not (id := published_file_id(batch, kind)):
            return download(iter(()), 0)
        return await download_file(service, tenant, id)


def _lookup(service: Service, batch_id: str) -> FoundBatch | None:
    for queue in service.queues.values():
        if (batch := queue.view.get_batch(batch_id)) and not batch.forgotten(service.member.now()):
            return FoundBatch(queue, batch)
    return None


async def _find(service: Service, tenant: str, batch_id: str) -> FoundBatch:
    if (found := _lookup(service, batch_id)) is None:
        # Another replica may have accepted it a moment ago.
        service.member.require_connection()
        await service.member.catch_up()
        found = _lookup(service, batch_id)
    if found is None or found.batch.spec.tenant != tenant:
        raise Refusal(404, "batch_not_found", "There is no such batch.")
    return found


def _id_for(caller: Caller, once: Idempotency) -> str:
    return f"batch_{hashlib.sha256(wire.encode([caller.tenant, once.key])).hexdigest()[:32]}"


def _repeated(service: Service, caller: Caller, once: Idempotency | None) -> FoundBatch | None:
    if once is None or (found := _lookup(service, _id_for(caller, once))) is None:
        return None
    once.require_same(found.batch.spec.request_digest)
    return found


async def _create(
    service: Service,
    caller: Caller,
    queue: ModelQueue,
    spec: wire.BatchCreated,
    once: Idempotency | None,
) -> FoundBatch:
    member, most = service.member, caller.settings.max_batches
    member.require_connection()
    queue.require_disk()
    if sum(each.spec.tenant == caller.tenant for each in queue.view.batches.values()) >= most:
        message = f"This tenant may have {most} batches under way."
        raise Refusal(429, "throttled", message, reason="max_batches", retry_after_s=30)
    spec = replace(
        spec,
        id=_id_for(caller, once) if once else f"batch_{uuid.uuid4().hex}",
        sent_at=member.now(),
        request_digest=once and once.digest,
        notify=caller.settings.webhook is not None,
    )
    try:
        await member.publish(queue.model.name, [spec])
    except (BrokerUnavailable, asyncio.CancelledError):
        if once is None:
            service.sweeper.abandon_batch(spec.id)
        raise
    if found := _repeated(service, caller, once) or _lookup(service, spec.id):
        return found
    raise BrokerUnavailable("the batch reached it too late")


async def _queue_for(service: Service, tenant: str, upload: Upload) -> ModelQueue:
    """That of the first model in the file that is served. Rows that name another fail alone."""

    def sniff() -> str | None:
        name = service.uploads.content(tenant, upload.id)
        start = service.files.read(name, 0, min(upload.bytes, _SNIFF_BYTES))
        text = start.decode(json.detect_encoding(start), "replace")
        for line in itertools.islice(io.StringIO(text, newline=None), 1000):
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                if (model := json.loads(line)["body"]["model"]) in service.queues:
                    return model
        return None

    if len(service.queues) == 1 or not upload.bytes:
        return next(iter(service.queues.values()))
    if model := await in_store(sniff):
        return service.queues[model]
    served = ", ".join(service.queues)
    raise invalid("input_file_id", f"No `model` in the file's first lines is one of {served}.")


async def _so_far(
    service: Service, queue: ModelQueue, batch: BatchState, kind: str
) -> AsyncGenerator[bytes]:
    desk, segments, sent = BatchDesk(service, queue), list(batch.segments), dict(batch.uncollected)
    # The feeder moves on meanwhile, so this reads from a copy.
    then = replace(batch, uncollected=sent)
    chunks = BatchFiles(service.files, then).collected(segments, kind)
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk
    for position in sent:
        if desk.succeeded(then, position) == (kind == "output"):
            async for data in written(await desk.line(then, position)):
                yield data
