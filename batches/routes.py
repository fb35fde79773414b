"""The Batch API."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Request, Response

from ..api.http.admins import Admins
from ..api.http.auth import Auth
from ..api.http.incoming import Bodies, IdempotencyKey
from ..api.http.outgoing import json_response, written
from ..api.jobs.catalog import Catalog
from ..api.jobs.idempotency import Idempotency
from ..api.openapi import takes
from ..api.store_errors import require_store
from ..protocols.adapter import PageLimit
from ..schemas.batches import BatchState
from ..schemas.bodies.replies import Json, page_of
from ..schemas.bodies.requests import BatchChange, BatchRequest
from ..schemas.errors import Refusal, invalid
from ..store.files import FileStore
from .creation import new_batch, retry_of
from .file_routes import download, download_file, find_file
from .files import BatchFiles, published_file_id
from .listing import BatchFilter
from .registry import Batches, FoundBatch
from .rows import BatchRows


def add_batch_routes(
    app: FastAPI,
    auth: Auth,
    bodies: Bodies,
    batches: Batches,
    catalog: Catalog,
    rows: Mapping[str, BatchRows],
    files: FileStore,
) -> None:
    tags: list[Any] = ["Batches"]
    public = batches.describe

    @app.post("/v1/batches", openapi_extra=takes(BatchRequest, False), tags=tags)
    async def create_batch(request: Request, key: IdempotencyKey = None) -> Response:
        """Run a file of requests in the batch lane, at a set time or by a deadline if wanted."""
        caller, data = auth.caller(request), await bodies.read(request)
        body = await bodies.parse(caller.tenant, data, BatchRequest)
        once = Idempotency.of(key, body.identity()) if key else None
        if found := await batches.repeated(caller, once):
            return json_response(public(found))
        upload = await find_file(files, caller.namespace, body.input_file_id, "input_file_id")
        if upload.purpose != "batch":
            raise invalid(
                "input_file_id", "`input_file_id` must name a file with the purpose `batch`."
            )
        now = batches.events.status.now()
        model, spec = await new_batch(files, catalog, caller, upload, body, now)
        return json_response(public(await batches.create(caller, model, spec, once)))

    @app.get("/v1/batches", tags=tags)
    async def list_batches(
        request: Request,
        wanted: Annotated[BatchFilter, Depends()],
        after: str | None = None,
        limit: PageLimit = 20,
    ) -> Response:
        """The caller's batches, newest first."""
        found = await batches.page(auth.caller(request), after, limit + 1, wanted)
        return json_response(
            page_of(list(map(public, found)), [each.batch.id for each in found], limit)
        )

    @app.get("/v1/batches/{batch_id}", tags=tags)
    async def get_batch(request: Request, batch_id: str) -> Response:
        """The batch, with the tokens used so far and an estimate of the time left."""
        return json_response(public(await batches.find(auth.namespace(request), batch_id)))

    @app.patch("/v1/batches/{batch_id}", openapi_extra=takes(BatchChange, False), tags=tags)
    async def change_batch(request: Request, batch_id: str) -> Response:
        """Set, move or remove the batch's deadline. Safe to repeat."""
        caller, data = auth.caller(request), await bodies.read(request)
        body = await bodies.parse(caller.tenant, data, BatchChange)
        found = await batches.find(caller.namespace, batch_id)
        return json_response(public(await batches.reschedule(found, body.finish_by)))

    @app.post("/v1/batches/{batch_id}/cancel", tags=tags)
    async def cancel_batch(request: Request, batch_id: str) -> Response:
        """Rows that have finished are kept. Safe to repeat."""
        found = await batches.find(auth.namespace(request), batch_id)
        return json_response(public(await batches.cancel(found)))

    @app.post("/v1/batches/{batch_id}/retry", tags=tags)
    async def retry_batch(request: Request, batch_id: str, key: IdempotencyKey = None) -> Response:
        """A new batch of only the rows that are in this one's error file."""
        caller = auth.caller(request)
        model, batch = await batches.find(caller.namespace, batch_id)
        once = Idempotency(key, batch.id) if key else None
        if found := await batches.repeated(caller, once):
            return json_response(public(found))
        if not batch.ended:
            raise Refusal(409, "batch_not_ended", "Only a batch that has ended can be retried.")
        if not (errors := published_file_id(batch, "errors")):
            raise invalid("batch_id", "The batch has no error file, so there are no rows to retry.")
        if model not in batches.views:
            raise Refusal(404, "model_not_found", "The batch's model is no longer served.")
        await find_file(files, caller.namespace, batch.spec.input_file_id, "input_file_id")
        await find_file(files, caller.namespace, errors, "error_file_id")
        spec = retry_of(batch, errors, batches.events.status.now())
        return json_response(public(await batches.create(caller, model, spec, once)))

    @app.get("/v1/batches/{batch_id}/{kind}", tags=tags)
    async def get_results(
        request: Request, batch_id: str, kind: Literal["output", "errors"]
    ) -> Response:
        """The lines of the output file or of the error file, so far."""
        namespace = auth.namespace(request)
        model, batch = found = await batches.find(namespace, batch_id)
        require_store(files)
        if not batch.ended:
            return download(results_so_far(files, rows[model], await batches.pieces(found), kind))
        if not (id := published_file_id(batch, kind)):
            return download(iter(()), 0)
        return await download_file(files, namespace, id)


def add_admin_batch_routes(app: FastAPI, admins: Admins, batches: Batches) -> None:
    def public(found: FoundBatch) -> Json:
        """Leaves out the tenant's own words. Errors may quote its file."""
        hidden = dict.fromkeys(("errors", "metadata", "input_filename"))
        return batches.describe(found) | hidden | {"tenant": found.batch.spec.tenant}

    @app.get("/admin/batches", tags=["Operating"])
    async def list_all_batches(
        request: Request, tenant: str | None = None, after: str | None = None, limit: PageLimit = 20
    ) -> Response:
        """Every tenant's batches, newest first, without their text."""
        admins.auth.require_admin(request)
        found = await batches.page_of_all(tenant, after, limit + 1)
        return json_response(
            page_of(list(map(public, found)), [each.batch.id for each in found], limit)
        )

    @app.get("/admin/batches/{batch_id}", tags=["Operating"])
    async def get_any_batch(request: Request, batch_id: str) -> Response:
        """Any tenant's batch, without its text."""
        admins.auth.require_admin(request)
        return json_response(public(await batches.find(None, batch_id)))

    @app.post("/admin/batches/{batch_id}/cancel", tags=["Operating"])
    async def cancel_any_batch(request: Request, batch_id: str) -> Response:
        """Rows that have finished are kept. Safe to repeat."""
        await admins.read_post(request)
        found = await batches.find(None, batch_id)
        await admins.audit(request, "batch.cancel", id=batch_id, tenant=found.batch.spec.tenant)
        return json_response(public(await batches.cancel(found)))


async def results_so_far(
    files: FileStore, rows: BatchRows, pieces: list[BatchState], kind: str
) -> AsyncGenerator[bytes]:
    """The lines of `output` or `errors` of a batch that has not ended, from `Batches.pieces`."""
    for batch in pieces:
        chunks = BatchFiles(files, batch).collected(batch.segments, kind)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk
        for position in batch.uncollected:
            result = await rows.result(batch, position)
            if result.succeeded == (kind == "output"):
                async for data in written(result.line):
                    yield data
