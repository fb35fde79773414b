"""Routes for probes and operators."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from ...core.policy_secrets import refuse_variables
from ...schemas.errors import Refusal
from ...schemas.jobs import DEAD_LETTER
from ...schemas.policy import InvalidPolicy, Policy, Tenant, parse_policy, read_toml
from ...schemas.replies import Job, JobList, QueueReport
from ...store.view_file import Selection
from ...telemetry import metrics
from ..http.auth import Caller
from ..http.incoming import Door, parse_json
from ..jobs.intake import require_current
from ..jobs.reports import describe_queue
from ..openapi import takes
from .jobs import IdempotencyKey, PageLimit, announce, job_list

# A replica that is further behind the log than this is better sent no requests.
_READY_LAG_S = 2.0


def add_admin_routes(app: FastAPI, door: Door) -> None:
    service = door.service
    member = service.member

    @app.get("/health", tags=["Operating"])
    async def health() -> dict[str, str]:
        """The process lives."""
        return {"status": "ok"}

    @app.get("/ready", tags=["Operating"])
    async def ready() -> dict[str, str]:
        """Jobs can be accepted. A worker need not be up."""
        door.require_ready()
        member.require_connection()
        require_current(member, _READY_LAG_S)
        for each in service.queues.values():
            each.require_disk()
        return {"status": "ready"}

    @app.get("/v1/queue", tags=["Operating"])
    async def queue(request: Request) -> QueueReport:
        """Depth, oldest wait and share for each model and lane, and the workers."""
        caller = door.caller(request)
        return QueueReport(
            now=member.now(),
            tenant=caller.tenant,
            admin=caller.settings.admin,
            broker_up=member.connected,
            policy=member.policy.queue.policy,
            capacity=member.policy.queue.capacity,
            models=[describe_queue(each, member.now()) for each in service.queues.values()],
            ignored_priority_headers=service.ignored_priority_headers,
        )

    @app.get("/metrics", response_class=PlainTextResponse, tags=["Operating"])
    async def get_metrics(request: Request) -> Response:
        """For Prometheus. Only an admin's key sees the usage of other tenants."""
        caller = door.caller(request)
        reports = [describe_queue(each, member.now()) for each in service.queues.values()]
        replica = metrics.Replica(
            member.connected,
            member.policy.queue.capacity,
            member.lag.seconds,
            not service.files.is_wrong,
            door.visits.count,
        )
        tenant = None if caller.settings.admin else caller.tenant
        return Response(
            service.metrics.exposition(reports, replica, tenant), media_type=metrics.CONTENT_TYPE
        )

    @app.get("/admin/policy", tags=["Operating"])
    async def get_policy(request: Request) -> dict[str, Any]:
        """The policy in force, with keys as hashes and without webhook secrets."""
        door.require_admin(request)
        return member.policy.shown()

    @app.put("/admin/policy", openapi_extra=takes(Policy, prioritised=False), tags=["Operating"])
    async def put_policy(request: Request, allow_removing_keys: bool = False) -> dict[str, Any]:
        """Replace the whole policy, with JSON or with the TOML of a policy file."""
        door.require_admin(request)
        data = await door.body(request)
        try:
            policy = _parse(data, request.headers.get("content-type", ""))
            policy = policy.with_secrets_of(member.policy)
            if policy.tenants and not any(t.admin and t.keys for t in policy.tenants.values()):
                raise InvalidPolicy("tenants", "`tenants` has no admin key to undo this with.")
            if member.policy.tenants and not policy.tenants and not allow_removing_keys:
                message = "Removing all `tenants` needs ?allow_removing_keys=true."
                raise InvalidPolicy("tenants", message)
        except InvalidPolicy as error:
            raise Refusal(400, "invalid_policy", str(error), param=error.key) from None
        await member.catch_up_on_control()
        await member.set_policy(policy)
        for each in service.queues.values():
            each.tend()
        return policy.shown()

    @app.get("/admin/dead-letters", response_model=JobList, tags=["Operating"])
    async def list_dead_letters(
        request: Request, after: str | None = None, limit: PageLimit = 20
    ) -> Response:
        """Every tenant's jobs that were given up for crashing workers, newest first."""
        door.require_admin(request)
        return await job_list(service, Selection(error=DEAD_LETTER), after, limit)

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
        door.require_admin(request)
        found = await service.find(None, job_id)
        if not Selection(error=DEAD_LETTER).holds(found.job):
            raise Refusal(404, "job_not_found", "That job is not a dead letter.")
        webhook = member.policy.tenants.get(found.job.spec.tenant, Tenant()).webhook
        owner = Caller(found.job.spec.tenant, Tenant(webhook=webhook), "")
        return await announce(service, await service.retry(owner, found, key), with_result=False)


def _parse(data: bytes, content_type: str) -> Policy:
    if not data.strip():
        raise InvalidPolicy(None, "The body is empty.")
    is_json = "json" in content_type or data.lstrip().startswith(b"{")
    refuse_variables(settings := parse_json(data) if is_json else read_toml(data))
    return parse_policy(settings)
