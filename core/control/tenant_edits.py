"""Edits of one tenant. Each leaves the rest of the policy exactly as it was stated."""

from collections.abc import Mapping
from typing import Any

from ...schemas.errors import Refusal, invalid
from ...schemas.policy import Policy, Tenant, parse_policy
from ...schemas.validation import validate
from .policy_secrets import refuse_variables

_Settings = Mapping[str, Any]


def add_tenant(policy: Policy, name: str, settings: _Settings) -> Policy:
    if name in policy.tenants:
        raise Refusal(409, "tenant_exists", "There is already a tenant of that name.", param="name")
    return _with_settings(policy, name, settings)


def change_tenant(policy: Policy, name: str, settings: _Settings, expected: _Settings) -> Policy:
    """Changes some of a tenant's settings, unless that would overwrite another edit of one.

    `expected` has the values that the editor read. Two edits to the same value do not conflict,
    so an edit is safe to repeat.
    """
    changed = _with_settings(policy, name, settings)
    now, wanted = (each.shown()["tenants"][name] for each in (policy, changed))
    for field, value in expected.items():
        if field not in settings:
            raise invalid("expected", f"`expected` has `{field[:64]}`, which `settings` lacks.")
        if now.get(field) not in (value, wanted.get(field)):
            message = f"Someone else has changed `{field}` since it was read. Nothing was saved."
            raise Refusal(409, "tenant_changed", message, param=f"settings.{field}")
    return changed


def remove_tenant(policy: Policy, name: str) -> Policy:
    stated = policy.as_json(only_stated=True)
    del stated["tenants"][name]
    return parse_policy(stated)


def _with_settings(policy: Policy, name: str, settings: _Settings) -> Policy:
    refuse_variables({"tenants": {name: settings}})
    stated = policy.as_json(only_stated=True)
    merged = {**stated.setdefault("tenants", {}).get(name, {}), **settings}
    # A misspelt name stays, so that it is refused even with null.
    kept = {k: v for k, v in merged.items() if v is not None or k not in Tenant.model_fields}
    tenant = validate(Tenant, kept, "settings")
    stated["tenants"][name] = tenant.model_dump(mode="json", exclude_unset=True)
    return parse_policy(stated)
