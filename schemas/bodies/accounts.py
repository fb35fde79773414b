"""The bodies and replies of the routes for the policy, tenants, keys and budgets."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from ..policy import Policy
from .requests import OwnBody

KeyStatus = Literal["active", "expired", "revoked"]


def _as_expiry(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        when = datetime.fromisoformat(value.strip())
    except ValueError:
        raise ValueError("it must be Unix seconds, or a time such as 2027-06-30T18:00Z") from None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()


def _as_name(name: str) -> str:
    if not name.isprintable() or name != name.strip():
        raise ValueError("it must be printable, and neither begin nor end with a space")
    return name


class KeyRequest(OwnBody):
    tenant: str
    name: Annotated[str, Field(min_length=1, max_length=200)]
    expires_at: (
        Annotated[
            float, Field(lt=1e11), BeforeValidator(_as_expiry, json_schema_input_type=float | str)
        ]
        | None
    ) = Field(
        default=None,
        description="Unix seconds, or a time in ISO 8601, by default in UTC. A date is its start.",
    )


class PolicyRequest(Policy):
    etag: str | None = Field(default=None, description="Takes the place of `If-Match`.")


class NewTenant(OwnBody):
    name: Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_as_name)]
    settings: dict[str, Any] = Field(default={}, description="As in the policy's `tenants`.")


class TenantChange(OwnBody):
    settings: dict[str, Any] = Field(description="Only those to change. Null is the default.")
    expected: dict[str, Any] = Field(
        default={},
        description="The values that were read. The change is refused with 409 if it would "
        "overwrite another value.",
    )


class Budget(BaseModel):
    tokens_per_month: int | None
    used_tokens: int = Field(description="This month's usage, and unfinished jobs' prompts.")
    resets_at: float


class TenantReport(BaseModel):
    id: str = Field(description="A later tenant of the same name has another.")
    object: Literal["tenant"] = "tenant"
    name: str
    settings: dict[str, Any] = Field(description="As `GET /admin/policy` shows them.")
    budget: Budget
    named_keys: int = Field(description="How many are active.")
    in_file: bool = Field(description="Whether the `--config` file has it too.")


class TenantList(BaseModel):
    object: Literal["list"] = "list"
    data: list[TenantReport]
    defaults: dict[str, Any] = Field(description="The settings of a tenant that states none.")
