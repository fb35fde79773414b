"""An admin's routes for every tenant's jobs. They never show a prompt or an answer."""

import logging
from typing import Any

from fastapi import FastAPI, Request, Response

from ...protocols.adapter import PageLimit
from ...schemas.bodies.replies import Cancellations, Job, JobList, page_of
from ...schemas.bodies.requests import CancelRequest
from ...schemas.errors import Refusal, invalid
from ...schemas.jobs import DEAD_LETTER, Status
from ...schemas.lanes import Lane
from ...schemas.policy import Caller, Tenant
from ...schemas.validation import parse_json, validate
from ...store.view_file import Selection
from ..http.admins import Admins
from ..http.auth import Auth
from ..http.incoming import IdempotencyKey
from ..http.outgoing import json_response
from ..jobs.catalog import Catalog
from ..jobs.describer import Describer
from ..jobs.lookup import IdPrefix, Jobs
from ..jobs.replies import Replies
from ..jobs.submitter import Submitter
from ..openapi import takes
from ..partitions.local import BY_ADMIN

logger = logging.getLogger("fairlane.api")


def add_admin_job_routes(
    app: FastAPI, auth: Auth, admins: Admins, catalog: Catalog, jobs: Jobs, describer: Describer
) -> None:
    tags: list[Any] = ["Operating"]

    @app.post("/admin/cancel", openapi_extra=takes(CancelRequest, False), tags=tags)
    async def cancel_many(request: Request) -> Cancellations:
        """Cancel all unfinished jobs and batches of a tenant, in a lane, or both."""
        admin, data = await admins.read_post(request)
        wanted = validate(CancelRequest, parse_json(data))
        models = list(catalog.models)
        if wanted.model:
            # An alias of the same name must not hide the jobs that a model still has.
            model = catalog.models.get(wanted.model) or catalog.resolve(wanted.model, None)
            if model.lora:
                whose = f"Name {model.name} to cancel its jobs and those of all its adapters."
                raise invalid("model", f"{model.lora} is an adapter, which has no queue. {whose}")
            models = [model.name]
        await admins.audit(request, "jobs.cancel", **wanted.model_dump(exclude_none=True))
        done = await jobs.cancel_all(models, wanted.tenant, wanted.lane)
        logger.warning("%s: cancel %s", admin, done)
        return done

    @app.get("/admin/jobs", response_model=JobList, tags=tags)
    async def list_all_jobs(
        request: Request,
        tenant: str | None = None,
        lane: Lane | None = None,
        status: Status | None = None,
        after: str | None = None,
        limit: PageLimit = 20,
        id_prefix: IdPrefix = None,
    ) -> Response:
        """Every tenant's unfinished jobs, oldest first.

        With `id_prefix`, or the `status` of ended jobs, any job that matches, newest first.
        """
        auth.require_admin(request)
        last = await jobs.cursor(None, after)
        if status in (None, Status.QUEUED, Status.RUNNING) and not id_prefix:
            found = await jobs.unfinished(tenant, lane, status, last, limit + 1)
        else:
            selection = Selection(tenant, lane, status, after=last, id_prefix=id_prefix)
            found = await jobs.page(selection, limit + 1)
        page = [describer.job(each).model_dump() for each in found[:limit]]
        return json_response(page_of(page, [each.job.id for each in found], limit))

    @app.post("/admin/jobs/{job_id}/cancel", tags=tags)
    async def cancel_any_job(request: Request, job_id: str) -> Job:
        """The job, without its result."""
        await admins.read_post(request)
        found = await jobs.find(None, job_id)
        await admins.audit(request, "job.cancel", id=job_id, tenant=found.job.spec.tenant)
        await jobs.cancel(found, BY_ADMIN)
        return describer.job(found)


def add_dead_letter_routes(
    app: FastAPI, admins: Admins, jobs: Jobs, submitter: Submitter, replies: Replies
) -> None:
    auth, control = admins.auth, admins.control

    @app.get("/admin/dead-letters", response_model=JobList, tags=["Operating"])
    async def list_dead_letters(
        request: Request, after: str | None = None, limit: PageLimit = 20
    ) -> Response:
        """Every tenant's jobs that were given up for crashing workers, newest first."""
        auth.require_admin(request)
        selection = Selection(error=DEAD_LETTER, after=await jobs.cursor(None, after))
        return await replies.listing(await jobs.page(selection, limit + 1), limit)

    @app.post(
        "/admin/dead-letters/{job_id}/retry",
        status_code=202,
        response_model=Job,
        tags=["Operating"],
    )
    async def retry_dead_letter(
        request: Request, job_id: str, key: IdempotencyKey = None
    ) -> Response:
        """A new job for the same tenant, whose rate limits it does not touch."""
        auth.require_admin(request)
        found = await jobs.find(None, job_id)
        if not Selection(error=DEAD_LETTER).holds(found.job):
            raise Refusal(404, "job_not_found", "That job is not a dead letter.")
        spec = found.job.spec
        webhook = control.policy.tenants.get(spec.tenant, Tenant()).webhook
        owner = Caller(spec.tenant, Tenant(webhook=webhook), "", spec.key, spec.generation)
        await admins.audit(request, "dead_letter.retry", id=job_id, tenant=owner.tenant)
        return await replies.announce(await submitter.retry(owner, found, key), with_result=False)
