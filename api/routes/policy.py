"""Shows and replaces the policy."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import FastAPI, Header, Request, Response

from ...broker.control import Edit
from ...core.control.policy_edits import Conflict
from ...core.control.policy_secrets import refuse_variables
from ...schemas.bodies.accounts import PolicyRequest
from ...schemas.errors import Refusal
from ...schemas.policy import InvalidPolicy, OwnTopics, Policy, etag_of, parse_policy, read_toml
from ...schemas.validation import parse_json
from ..http.admins import Admins
from ..openapi import takes

_IfMatch = Annotated[str | None, Header(description="The `ETag` of the policy that was edited.")]
_CHANGED = (
    "The policy has changed since it was read. Read it again, and make your edit to that. To "
    "replace it whatever it now says, leave out `If-Match` and the `etag` field."
)
_TOPICS_AGAIN = (
    "would let a tenant that was removed submit jobs again. If that is meant, send `If-Match`, or "
    "edit what `fairlane policy show` prints."
)


@dataclass(frozen=True)
class PolicyEditor:
    """Makes admins' edits of the policy, with the checks that every one of them must pass."""

    admins: Admins
    objection_to: Callable[[OwnTopics], str | None]
    on_change: Callable[[], None]

    async def edit(self, request: Request, change: Callable[[Policy], Policy]) -> Policy:
        """Puts in force what `change` makes of the policy, and returns that.

        `change` is called again whenever another edit lands first.
        """
        auth, control = self.admins.auth, self.admins.control
        made = control.policy

        def decide() -> Edit:
            nonlocal made
            # The edit that landed first may have taken this admin's key or right away.
            auth.require_admin(request)
            caller, made = auth.caller(request), change(control.policy)
            made = made.with_secrets_of(control.policy)
            if made.tenants and not made.has_admin_key:
                raise InvalidPolicy("tenants", "`tenants` has no admin key to undo this with.")
            for name, tenant in made.tenants.items():
                if tenant.topics and (objection := self.objection_to(tenant.topics)):
                    setting = f"tenants.{name}.topics"
                    raise InvalidPolicy(setting, f"`{setting}`: {objection}.")
            return Edit(made, caller.tenant, caller.key_id)

        with _as_refusal():
            await control.edit_policy(decide)
        self.on_change()
        return made


def add_policy_routes(app: FastAPI, editor: PolicyEditor) -> None:
    admins, control = editor.admins, editor.admins.control
    tags: list[Any] = ["Operating"]

    def show(response: Response) -> dict[str, Any]:
        shown = control.policy.shown()
        response.headers["ETag"] = f'"{etag_of(shown)}"'
        return shown

    @app.get("/admin/policy", tags=tags)
    async def get_policy(request: Request, response: Response) -> dict[str, Any]:
        """The policy in force, with keys as hashes and without webhook secrets."""
        await admins.read_get(request)
        return show(response)

    @app.put("/admin/policy", openapi_extra=takes(PolicyRequest, False), tags=tags)
    async def put_policy(
        request: Request,
        response: Response,
        allow_removing_keys: bool = False,
        if_match: _IfMatch = None,
    ) -> dict[str, Any]:
        """Replace the whole policy, with JSON or with the TOML of a policy file."""
        _, data = await admins.read_post(request)
        with _as_refusal():
            wanted, in_body = _parse(data, request.headers.get("content-type", ""))
        etag = if_match or in_body

        def replace(in_force: Policy) -> Policy:
            if etag and not _matches(etag, etag_of(in_force.shown())):
                raise Refusal(412, "policy_changed", _CHANGED, param="If-Match")
            if in_force.tenants and not wanted.tenants and not allow_removing_keys:
                message = "Removing all `tenants` needs ?allow_removing_keys=true."
                raise InvalidPolicy("tenants", message)
            for name, tenant in wanted.tenants.items():
                was_removed = name not in in_force.tenants and control.keys.generation(name)
                if tenant.topics and was_removed and not etag:
                    setting = f"tenants.{name}.topics"
                    raise Conflict(setting, f"`{setting}` {_TOPICS_AGAIN}")
            return wanted

        await editor.edit(request, replace)
        return show(response)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Conflict as error:
        raise Refusal(409, "policy_conflict", str(error), param=error.key) from None
    except InvalidPolicy as error:
        raise Refusal(400, "invalid_policy", str(error), param=error.key) from None


def _matches(condition: str, etag: str) -> bool:
    """A proxy that compresses replies marks a tag as weak, and people leave out its quotes."""
    return not {"*", etag}.isdisjoint(re.split(r'W/|[\s",]', condition))


def _parse(data: bytes, content_type: str) -> tuple[Policy, str | None]:
    """The policy in a body, and the `etag` that `fairlane policy show` puts beside it."""
    if not data.strip():
        raise InvalidPolicy(None, "The body is empty.")
    is_json = "json" in content_type or data.lstrip().startswith(b"{")
    refuse_variables(settings := parse_json(data) if is_json else read_toml(data))
    etag = settings.pop("etag", None) if isinstance(settings, dict) else None
    return parse_policy(settings), None if etag is None else str(etag)
