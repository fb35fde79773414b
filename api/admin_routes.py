"""Routes for probes and operators."""

from typing import Any

from fastapi import APIRouter, Request

from ..schemas.errors import Refusal
from ..schemas.policy import InvalidPolicy, Policy, parse_policy, parse_policy_file
from ..schemas.replies import QueueReport
from .incoming import Door, parse_json
from .openapi import takes
from .reports import describe_queue


def admin_routes(door: Door) -> APIRouter:
    router, service = APIRouter(tags=["Operating"]), door.service
    member = service.member

    def require_admin(request: Request) -> None:
        if not door.caller(request).settings.admin:
            raise Refusal(403, "admin_required", "This route needs the key of an admin tenant.")

    @router.get("/health")
    async def health() -> dict[str, str]:
        """The process lives."""
        return {"status": "ok"}

    @router.get("/ready")
    async def ready() -> dict[str, str]:
        """Jobs can be accepted. A worker need not be up."""
        door.require_ready()
        service.require_broker()
        return {"status": "ready"}

    @router.get("/v1/queue")
    async def queue(request: Request) -> QueueReport:
        """Depth, oldest wait and share for each model and lane, and the workers."""
        door.caller(request)
        return QueueReport(
            policy=member.policy.queue.policy,
            capacity=member.policy.queue.capacity,
            models=[describe_queue(each, member.now()) for each in service.queues.values()],
            ignored_priority_headers=service.ignored_priority_headers,
        )

    @router.get("/admin/policy")
    async def get_policy(request: Request) -> dict[str, Any]:
        """The policy in force, with keys as hashes."""
        require_admin(request)
        return member.policy.as_json()

    @router.put("/admin/policy", openapi_extra=takes(Policy, prioritised=False))
    async def put_policy(request: Request, allow_removing_keys: bool = False) -> dict[str, Any]:
        """Replace the whole policy, with JSON or with the TOML of a policy file."""
        require_admin(request)
        data = await door.body(request)
        try:
            policy = _parse(data, request.headers.get("content-type", ""))
            if policy.tenants and not any(t.admin and t.keys for t in policy.tenants.values()):
                raise InvalidPolicy("tenants", "`tenants` has no admin key to undo this with.")
            if member.policy.tenants and not policy.tenants and not allow_removing_keys:
                message = "Removing all `tenants` needs ?allow_removing_keys=true."
                raise InvalidPolicy("tenants", message)
        except InvalidPolicy as error:
            raise Refusal(400, "invalid_policy", str(error), param=error.key) from None
        await member.set_policy(policy)
        return policy.as_json()

    return router


def _parse(data: bytes, content_type: str) -> Policy:
    if not data.strip():
        raise InvalidPolicy(None, "The body is empty.")
    if "json" in content_type or data.lstrip().startswith(b"{"):
        return parse_policy(parse_json(data))
    return parse_policy_file(data)
