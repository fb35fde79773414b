"""The operator's policy: lanes, limits and tenants."""

import base64
import hashlib
import json
import re
import tomllib
from collections import Counter
from datetime import datetime, time
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from .flows import DEFAULT_WEIGHTS, Discipline, ShareRules
from .jobs import HORIZON_S, MAX_KEEP_S, MAX_LIFE_S, Reader
from .lanes import Lane
from .units import Duration, Size
from .validation import describe, is_http_url
from .webhook_urls import Target
from .wire import namespace_of

# Whose jobs they are when the policy names no tenants.
OPEN_TENANT = "default"

_DEFAULT_TTL_S = {Lane.INTERACTIVE: 60.0, Lane.STANDARD: 3600.0, Lane.BATCH: 86400.0}
_HASHED = "sha256:"
_HIDDEN = "(unchanged)"


class InvalidPolicy(Exception):
    def __init__(self, key: str | None, message: str) -> None:
        super().__init__(message)
        self.key = key


def hash_key(key: str) -> str:
    return _HASHED + hashlib.sha256(key.encode()).hexdigest()


def _as_hash(key: str) -> str:
    if key.startswith(_HASHED):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", key.removeprefix(_HASHED)):
            raise ValueError(f"`{_HASHED}` must be followed by 64 hexadecimal digits")
        return key.lower()
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key must be printable ASCII without spaces")
    return hash_key(key)


_Weight = Annotated[float, Field(strict=True, ge=0.001, le=1e6)]
_Fraction = Annotated[float, Field(strict=True, ge=0, le=1)]
_Count = Annotated[int, Field(strict=True, ge=1, le=2**53)]
_Rate = Annotated[float, Field(strict=True, gt=0)]
_Span = Annotated[float, Field(strict=True, gt=0, le=MAX_LIFE_S), Duration]
_Retention = Annotated[float, Field(strict=True, ge=HORIZON_S, le=MAX_KEEP_S), Duration]
_ModelName = Annotated[str, Field(min_length=1, max_length=1000)]
_Flag = Annotated[bool, Field(strict=True)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Queue(_Section):
    policy: Discipline = "wfq"
    capacity: _Count = 10_000
    max_queued_tokens: _Count = 100_000_000
    max_batch_rows: _Count = 10_000
    max_scheduled: _Count = 10_000
    interactive_quota: _Fraction = 0.6
    throttle_at: _Fraction = 0.7
    refuse_at: _Fraction = 0.9
    reserve: _Fraction = 0.01
    aging_s: _Span = 60.0
    aging_share: Annotated[_Fraction, Field(lt=1)] = 0.1
    prompt_token_cost: _Weight = 1.0
    output_token_cost: _Weight = 2.0
    retention_s: _Retention = 86400.0
    strict_priority_header: _Flag = False
    timezone: str = "UTC"

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("it must be an IANA name such as Europe/Paris") from None
        return name

    @model_validator(mode="after")
    def _stages_in_order(self) -> Self:
        if self.throttle_at > self.refuse_at:
            raise ValueError("throttle_at must not be above refuse_at")
        return self


class LaneSettings(_Section):
    weight: _Weight | None = None
    ttl_s: _Span | None = None


class Override(_Section):
    """Lane weights that apply while all of the stated conditions hold."""

    weights: dict[Lane, _Weight]
    start: time | None = None
    end: time | None = None
    # Waiting jobs as a fraction of capacity.
    min_load: _Fraction | None = None

    @field_validator("start", "end", mode="before")
    @classmethod
    def _time_of_day(cls, value: object) -> object:
        # pydantic would read 22 as 22 seconds past midnight.
        plain = isinstance(value, str) and re.fullmatch(r"\d\d:\d\d(:\d\d)?", value)
        if not (plain or value is None or isinstance(value, time)):
            raise ValueError('it must be a time of day such as "22:00"')
        return value

    @model_validator(mode="after")
    def _has_condition(self) -> Self:
        if (self.start is None) != (self.end is None):
            raise ValueError("start and end go together")
        if self.start is None and self.min_load is None:
            raise ValueError("give start and end, or min_load, or both")
        return self

    def applies(self, time_of_day: time, load: float) -> bool:
        if self.min_load is not None and load < self.min_load:
            return False
        if self.start is None or self.end is None:
            return True
        if self.start < self.end:
            return self.start <= time_of_day < self.end
        return time_of_day >= self.start or time_of_day < self.end


def _as_prefix(url: str) -> str:
    if "?" in url:
        raise ValueError("a prefix must not have a query")
    Target.of(url)
    return url


class Webhook(_Section):
    url: str | None = None
    # Under which a job may name a `webhook_url` of its own.
    allowed_prefixes: tuple[Annotated[str, AfterValidator(_as_prefix)], ...] = ()
    # Unlike a key it cannot be hashed, since every replica signs with it.
    secret: Annotated[str, Field(pattern=r"^[!-~]{8,256}$", repr=False)]

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None and not is_http_url(url):
            raise ValueError("it must be an http or https URL")
        return url

    @field_validator("secret")
    @classmethod
    def _decodes(cls, secret: str) -> str:
        try:
            _signing_key(secret)
        except ValueError:
            raise ValueError("what follows `whsec_` must be base64") from None
        return secret

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if self.url is None and not self.allowed_prefixes:
            raise ValueError("give url, or allowed_prefixes, or both")
        return self

    @property
    def key(self) -> bytes:
        return _signing_key(self.secret)

    def objection(self, url: str) -> str | None:
        """Why a job may not name this URL. It never quotes the URL, which may hold a token."""
        try:
            target = Target.of(url)
        except ValueError as error:
            return str(error)
        if any(target.is_under(Target.of(prefix)) for prefix in self.allowed_prefixes):
            return None
        return "it is not under one of this tenant's `webhook.allowed_prefixes`"


def _signing_key(secret: str) -> bytes:
    encoded = secret.removeprefix("whsec_")
    return secret.encode() if encoded == secret else base64.b64decode(encoded, validate=True)


def _as_topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError("a topic's name is up to 249 letters, digits, dots, dashes or underscores")
    return name


class OwnTopics(_Section):
    requests: Annotated[str, AfterValidator(_as_topic)]
    results: Annotated[str, AfterValidator(_as_topic)]


class Tenant(_Section):
    # Hashed as they are read, so that no key ever leaves the process.
    keys: tuple[Annotated[str, AfterValidator(_as_hash)], ...] = ()
    weight: _Weight = 1.0
    default_lane: Lane | None = None
    max_lane: Lane = Lane.INTERACTIVE
    admin: _Flag = False
    # Served names and aliases. None allows all.
    models: tuple[_ModelName, ...] | None = None
    max_queued: _Count | None = None
    max_scheduled: _Count | None = None
    max_running: _Count | None = None
    max_connections: _Count = 10_000
    requests_per_minute: _Count | None = None
    tokens_per_minute: _Count | None = None
    tokens_per_month: _Count | None = None
    retention_s: _Retention | None = None
    min_tokens_per_s: _Rate | None = None
    max_batches: _Count = 100
    max_stored_bytes: Annotated[_Count, Size] = 20 * 1024**3
    webhook: Webhook | None = None
    topics: OwnTopics | None = None


class Policy(_Section):
    queue: Queue = Queue()
    lanes: dict[Lane, LaneSettings] = {}
    overrides: tuple[Override, ...] = ()
    aliases: dict[_ModelName, _ModelName] = {}
    tenants: dict[Annotated[str, Field(min_length=1, max_length=64)], Tenant] = {}

    @field_validator("aliases")
    @classmethod
    def _aliases_name_models(cls, aliases: dict[str, str]) -> dict[str, str]:
        for alias, target in aliases.items():
            if aliases.get(target, target) != target:
                raise ValueError(f"{alias} points to another alias; name the served model")
        return aliases

    @field_validator("tenants")
    @classmethod
    def _keys_are_unique(cls, tenants: dict[str, Tenant]) -> dict[str, Tenant]:
        owners: dict[str, str] = {}
        for name, tenant in tenants.items():
            for key in tenant.keys:
                if owners.setdefault(key, name) != name:
                    raise ValueError(f"{owners[key]} and {name} have a key in common")
        return tenants

    @field_validator("tenants")
    @classmethod
    def _requests_topics_have_one_use(cls, tenants: dict[str, Tenant]) -> dict[str, Tenant]:
        """Otherwise a record would run twice, or a result would come back as a request."""
        pairs = [tenant.topics for tenant in tenants.values() if tenant.topics]
        uses = Counter(name for each in pairs for name in (each.requests, each.results))
        if twice := next((each.requests for each in pairs if uses[each.requests] > 1), None):
            raise ValueError(f"{twice} holds a tenant's requests, so it can have no other use")
        return tenants

    @cached_property
    def tenant_by_key_hash(self) -> dict[str, str]:
        return {key: name for name, tenant in self.tenants.items() for key in tenant.keys}

    @property
    def has_admin_key(self) -> bool:
        return any(tenant.admin and tenant.keys for tenant in self.tenants.values())

    def retention_s(self, tenant: str) -> float:
        settings = self.tenants.get(tenant)
        return (settings and settings.retention_s) or self.queue.retention_s

    def max_scheduled(self, tenant: str) -> int | None:
        """How many of a tenant's jobs with a `start_at` may wait. An open service has no limit."""
        if (settings := self.tenants.get(tenant)) is None:
            return None
        # These jobs hold their places for days, so by default no tenant can take them all.
        return settings.max_scheduled or settings.max_queued or -(-self.queue.max_scheduled // 2)

    def ttl_s(self, lane: Lane) -> float:
        return self.lanes.get(lane, LaneSettings()).ttl_s or _DEFAULT_TTL_S[lane]

    def share_rules(self, now: float, waiting_jobs: int) -> ShareRules:
        """The rules in force at a Unix time and a queue depth. Later overrides win."""
        weights = DEFAULT_WEIGHTS | {
            lane: settings.weight for lane, settings in self.lanes.items() if settings.weight
        }
        time_of_day = datetime.fromtimestamp(now, ZoneInfo(self.queue.timezone)).time()
        for override in self.overrides:
            if override.applies(time_of_day, waiting_jobs / self.queue.capacity):
                weights |= override.weights
        tenants = self.tenants.items()
        return ShareRules(
            discipline=self.queue.policy,
            lane_weights=weights,
            tenant_weights={name: tenant.weight for name, tenant in tenants},
            min_tokens_per_s={n: t.min_tokens_per_s for n, t in tenants if t.min_tokens_per_s},
            max_running={name: each.max_running for name, each in tenants if each.max_running},
            prompt_token_cost=self.queue.prompt_token_cost,
            output_token_cost=self.queue.output_token_cost,
            aging_s=self.queue.aging_s,
            aging_share=self.queue.aging_share,
        )

    def as_json(self, *, only_stated: bool = False) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True, exclude_unset=only_stated)

    def shown(self) -> dict[str, Any]:
        """For an admin to read, edit and send back."""
        settings = self.as_json()
        for tenant in settings["tenants"].values():
            if "webhook" in tenant:
                tenant["webhook"]["secret"] = _HIDDEN
        return settings

    def with_secrets_of(self, current: "Policy") -> "Policy":
        """Puts back the secrets that `shown` hid."""
        settings = self.as_json(only_stated=True)
        for name, tenant in self.tenants.items():
            if tenant.webhook and tenant.webhook.secret == _HIDDEN:
                if not (known := current.tenants.get(name, Tenant()).webhook):
                    key = f"tenants.{name}.webhook.secret"
                    raise InvalidPolicy(key, f"`{key}` has no earlier value to keep.")
                settings["tenants"][name]["webhook"]["secret"] = known.secret
        return parse_policy(settings)


def etag_of(shown: dict[str, Any]) -> str:
    """The entity tag of a policy as `Policy.shown` gives it, without HTTP's quotes."""
    return hashlib.sha256(json.dumps(shown, sort_keys=True).encode()).hexdigest()[:24]


def parse_policy(settings: object) -> Policy:
    try:
        return Policy.model_validate(settings)
    except ValidationError as error:
        raise InvalidPolicy(*describe(error)) from None


def read_toml(data: bytes) -> dict[str, Any]:
    """Read TOML as editors save it: with or without a byte order mark, in any line ending."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InvalidPolicy(None, f"Line {line} is not UTF-8; save the file as UTF-8.") from None
    try:
        return tomllib.loads(re.sub(r"\r+\n?", "\n", text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidPolicy(None, f"It is not valid TOML: {error}.") from None


class Caller(NamedTuple):
    """Who sent a request."""

    tenant: str
    settings: Tenant
    key_hash: str
    # What usage and the audit log call its key.
    key_id: str | None = None
    # How many earlier tenants have had its tenant's name.
    generation: int = 0

    @property
    def namespace(self) -> str:
        return namespace_of(self.tenant, self.generation)

    @property
    def reader(self) -> Reader:
        return Reader(self.namespace, self.key_id)
