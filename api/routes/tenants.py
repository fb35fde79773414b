"""Lists tenants, and adds, changes or removes one at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from fastapi import FastAPI, Request

from ...core.control.tenant_edits import add_tenant, change_tenant, remove_tenant
from ...schemas.bodies.accounts import NewTenant, TenantChange, TenantList, TenantReport
from ...schemas.bodies.replies import Json
from ...schemas.errors import Refusal, invalid
from ...schemas.policy import Caller, Policy, Tenant
from ...schemas.validation import parse_json, validate
from ...schemas.wire import namespace_of
from ..openapi import takes
from ..usage.budgets import Budgets
from .policy import PolicyEditor

_TAGS: list[Any] = ["Operating"]
_LOCKED_OUT = "That would lock you out of `/admin`. Have an admin of another tenant do it."
_FIRST_IS_ADMIN = (
    "The first tenant turns authentication on, so it needs `admin` and a key in `keys`."
)


def add_tenant_routes(app: FastAPI, editor: PolicyEditor, budgets: Budgets) -> None:
    admins, control = editor.admins, editor.admins.control

    def id_of(name: str) -> str:
        """Not the name, which may be one that a URL cannot hold, or pass to a later tenant."""
        namespace = namespace_of(name, control.keys.generation(name))
        return f"tenant_{hashlib.sha256(namespace.encode()).hexdigest()[:16]}"

    def name_of(tenant_id: str) -> str:
        for name in control.policy.tenants:
            if id_of(name) == tenant_id:
                return name
        raise Refusal(404, "tenant_not_found", "No tenant has that id. It may have been removed.")

    def reports(policy: Policy, names: Collection[str]) -> list[TenantReport]:
        ring, now, record = control.keys, admins.status.now(), control.policy_record
        active = Counter(k.tenant for k in ring.by_id.values() if ring.status(k, now) == "active")
        in_file = ((record and record.file) or {}).get("tenants", {})
        shown = policy.shown()["tenants"]
        return [
            TenantReport(
                id=id_of(name),
                name=name,
                settings=shown[name],
                budget=budget,
                named_keys=active[name],
                in_file=name in in_file,
            )
            for name, budget in budgets.report(names, now).items()
        ]

    async def edit(request: Request, change: Callable[[Policy], Policy]) -> Policy:
        def guarded(in_force: Policy) -> Policy:
            policy = change(in_force)
            if not in_force.tenants and not policy.has_admin_key:
                raise invalid("settings", _FIRST_IS_ADMIN)
            if in_force.tenants and not stays_admin(admins.auth.caller(request), policy):
                raise Refusal(409, "would_lock_out", _LOCKED_OUT)
            return policy

        return await editor.edit(request, guarded)

    def stays_admin(caller: Caller, policy: Policy) -> bool:
        tenant = policy.tenants.get(caller.tenant, Tenant())
        is_named = caller.key_hash in control.keys.by_digest
        return tenant.admin and (is_named or caller.key_hash in tenant.keys)

    @app.get("/admin/tenants", tags=_TAGS)
    async def list_tenants(request: Request) -> TenantList:
        """Every tenant in order of name, with its settings and how much of its budget is used."""
        await admins.read_get(request)
        data = reports(control.policy, sorted(control.policy.tenants, key=str.casefold))
        return TenantList(data=data, defaults=Tenant().model_dump(mode="json", exclude_none=True))

    @app.post("/admin/tenants", openapi_extra=takes(NewTenant, False), tags=_TAGS)
    async def create_tenant(request: Request) -> TenantReport:
        """Add a tenant to the policy."""
        _, data = await admins.read_post(request)
        new = validate(NewTenant, parse_json(data))
        policy = await edit(request, lambda now: add_tenant(now, new.name, new.settings))
        return reports(policy, [new.name])[0]

    @app.patch("/admin/tenants/{tenant_id}", openapi_extra=takes(TenantChange, False), tags=_TAGS)
    async def update_tenant(request: Request, tenant_id: str) -> TenantReport:
        """Change the settings that are named, and leave the others. Safe to repeat."""
        _, data = await admins.read_post(request)
        wanted = validate(TenantChange, parse_json(data))
        await control.catch_up()
        name = name_of(tenant_id)
        policy = await edit(
            request,
            lambda now: change_tenant(now, name_of(tenant_id), wanted.settings, wanted.expected),
        )
        return reports(policy, [name])[0]

    @app.delete("/admin/tenants/{tenant_id}", tags=_TAGS)
    async def delete_tenant(request: Request, tenant_id: str) -> Json:
        """Remove the tenant. Its keys never work again, and its jobs and files become nobody's."""
        await admins.read_get(request)
        admins.status.require_connection()
        await edit(request, lambda now: remove_tenant(now, name_of(tenant_id)))
        return {"id": tenant_id, "object": "tenant", "deleted": True}
