"""Who is calling."""

from typing import NamedTuple

from ...core.policy_secrets import MARK
from ...schemas.errors import Refusal
from ...schemas.policy import OPEN_TENANT, Policy, Tenant, hash_key


class Caller(NamedTuple):
    tenant: str
    settings: Tenant
    key_hash: str


_ANYONE = Caller(OPEN_TENANT, Tenant(admin=True, max_connections=2**53), "")


def identify(policy: Policy, authorization: str | None, may_be_open: bool) -> Caller:
    if not policy.tenants and may_be_open:
        return _ANYONE
    scheme, _, key = (authorization or "").strip().partition(" ")
    if scheme.lower() != "bearer":
        message = "An API key is required: send `Authorization: Bearer KEY`."
        raise Refusal(401, "invalid_api_key", message)
    key_hash = hash_key(key.strip())
    # A policy from the first release may hold the hash of `${NAME}` itself, which is no secret.
    if (name := policy.tenant_by_key_hash.get(key_hash)) is None or MARK in key:
        raise Refusal(401, "invalid_api_key", "The API key is not valid.")
    return Caller(name, policy.tenants[name], key_hash)
