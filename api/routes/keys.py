"""Named API keys, and the audit log."""

import secrets
from operator import attrgetter
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response

from ...broker.control import Control
from ...protocols.adapter import PageLimit
from ...schemas import wire
from ...schemas.bodies.accounts import KeyRequest, KeyStatus
from ...schemas.bodies.replies import Json, page_of
from ...schemas.errors import Refusal, invalid
from ...schemas.policy import hash_key
from ...schemas.validation import parse_json, validate
from ..http.admins import Admins
from ..http.outgoing import json_response
from ..openapi import takes

_TAGS: list[Any] = ["Operating"]
_Search = Annotated[str, Query(description="Part of a key's name or id, in either case.")]
_Limit = Annotated[int | None, Query(ge=1, description="By default, all.")]
_age_order = attrgetter("created_at", "id")


def add_key_routes(app: FastAPI, admins: Admins, control: Control) -> None:
    def public(key: wire.KeyRecord) -> Json:
        return {
            "id": key.id,
            "object": "key",
            "tenant": key.tenant,
            "name": key.name,
            "status": control.keys.status(key, admins.status.now()),
            "created_at": key.created_at,
            "expires_at": key.expires_at,
            "revoked_at": control.keys.revoked_at(key),
        }

    @app.post("/admin/keys", openapi_extra=takes(KeyRequest, False), tags=_TAGS)
    async def create_key(request: Request) -> Json:
        """Make a key. Only this answer has it, since the service keeps only its digest."""
        _, data = await admins.read_post(request)
        wanted, now = validate(KeyRequest, parse_json(data)), admins.status.now()
        await control.catch_up()
        if wanted.tenant not in control.policy.tenants:
            raise invalid("tenant", "The policy has no such tenant. Add it there first.")
        if (expires_at := wanted.expires_at) is not None and expires_at <= now:
            raise invalid("expires_at", "`expires_at` is in the past.")
        secret = f"sk-fl-{secrets.token_hex(24)}"
        key = wire.KeyRecord(
            v=wire.VERSION,
            id=f"key_{secrets.token_hex(8)}",
            digest=hash_key(secret),
            tenant=wanted.tenant,
            name=wanted.name,
            created_at=now,
            expires_at=expires_at,
            generation=control.keys.generation(wanted.tenant),
        )
        await admins.audit(request, "key.create", id=key.id, tenant=key.tenant, name=key.name)
        await control.add_key(key)
        return public(key) | {"key": secret}

    @app.get("/admin/keys", tags=_TAGS)
    async def list_keys(
        request: Request,
        tenant: str | None = None,
        status: KeyStatus | None = None,
        search: _Search = "",
        after: str | None = None,
        limit: _Limit = None,
    ) -> Response:
        """Named keys, newest first. For the next page, pass `last_id` as `after`."""
        await admins.read_get(request)
        ring, now, part = control.keys, admins.status.now(), search.strip().casefold()
        keys = [
            key
            for key in ring.by_id.values()
            if tenant in (None, key.tenant)
            and (part in key.name.casefold() or part in key.id)
            and (status is None or status == ring.status(key, now))
        ]
        whole = {"total": len(keys), "caller_id": admins.auth.caller(request).key_id}
        if after:
            if after not in ring.by_id:
                raise invalid("after", "`after` is not the id of a key.")
            keys = [key for key in keys if _age_order(key) < _age_order(ring.by_id[after])]
        keys.sort(key=_age_order, reverse=True)
        page = list(map(public, keys[:limit]))
        return json_response(page_of(page, [key.id for key in keys], len(page)) | whole)

    @app.delete("/admin/keys/{key_id}", tags=_TAGS)
    async def revoke_key(request: Request, key_id: str) -> Json:
        """Revoke a key for good. Safe to repeat."""
        await admins.read_get(request)
        admins.status.require_connection()
        if (key := control.keys.by_id.get(key_id)) is None:
            raise Refusal(404, "key_not_found", "There is no key with that id.")
        if control.keys.revoked_at(key) is None:
            await admins.audit(request, "key.revoke", id=key.id, tenant=key.tenant, name=key.name)
            await control.revoke(key.id)
        return public(key)


def add_audit_routes(app: FastAPI, admins: Admins, control: Control) -> None:
    @app.get("/admin/audit", tags=_TAGS)
    async def list_actions(
        request: Request, after: str | None = None, limit: PageLimit = 20
    ) -> Json:
        """What admins have done, newest first."""
        await admins.read_get(request)
        ids = control.audit_log()
        if after and after not in control.actions:
            raise invalid("after", "`after` is not the id of an entry.")
        ids = ids[ids.index(after) + 1 if after else 0 :][: limit + 1]
        entries = [
            {
                "id": id,
                "at": (entry := control.actions[id]).at,
                "tenant": entry.tenant,
                "key": entry.key,
                "action": entry.action,
                "details": entry.details,
            }
            for id in ids
        ]
        return page_of(entries, ids, limit)
