"""Limits per key on requests and tokens a minute. Each replica counts for itself."""

from dataclasses import dataclass
from typing import NamedTuple

from ...core.partitions.layout import Address
from ...schemas.errors import Refusal
from ...schemas.policy import Caller, Policy


@dataclass(slots=True)
class _Bucket:
    """A minute's allowance, refilled evenly. It counts what is spent, so limits may move."""

    spent: float = 0.0
    at: float = 0.0

    def wait_s(self, amount: int, per_minute: int, now: float) -> float:
        self.spent = max(0.0, self.spent - max(0.0, now - self.at) * per_minute / 60)
        self.at = now
        # A request above the whole allowance passes when the bucket is full, and leaves a debt.
        return (self.spent + min(amount, per_minute) - per_minute) * 60 / per_minute


class _Payer(NamedTuple):
    bucket: _Bucket
    tenant: str
    model: str
    partition: int


class RateLimits:
    """The prompt is charged on admission, and the output when the job ends."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[str, str], _Bucket] = {}
        self._payers: dict[str, _Payer] = {}

    def check(self, caller: Caller, tokens: int, now: float) -> None:
        for unit, amount, limit in _limits(caller, tokens):
            if (wait_s := self._bucket(caller, unit).wait_s(amount, limit, now)) > 0:
                message = f"This key may use {limit} {unit} a minute."
                reason = f"{unit}_per_minute"
                raise Refusal(429, "throttled", message, reason=reason, retry_after_s=wait_s)

    def can_spare(self, caller: Caller, tokens: int, now: float) -> bool:
        """Like `check`, for work that can wait. It leaves half of each allowance to clients."""
        return all(
            self._bucket(caller, unit).wait_s(amount + limit // 2, limit, now) <= 0
            for unit, amount, limit in _limits(caller, tokens)
        )

    def charge(self, caller: Caller, tokens: int, job: tuple[str, Address] | None) -> None:
        """Charges a request that has passed `check`. `job` is its model and address, if any."""
        for unit, amount, _ in _limits(caller, tokens):
            bucket = self._buckets[caller.key_hash, unit]
            bucket.spent += amount
            if unit == "tokens" and job:
                model, address = job
                self._payers[address.id] = _Payer(bucket, caller.tenant, model, address.partition)

    def unsettled(self) -> dict[tuple[str, int], list[str]]:
        """The jobs whose output is yet to be charged, by model and partition."""
        jobs: dict[tuple[str, int], list[str]] = {}
        for job_id, payer in self._payers.items():
            jobs.setdefault((payer.model, payer.partition), []).append(job_id)
        return jobs

    def settle(self, job_id: str, output_tokens: int, policy: Policy, now: float) -> None:
        payer = self._payers.pop(job_id, None)
        tenant = payer and policy.tenants.get(payer.tenant)
        if payer and tenant and tenant.tokens_per_minute:
            payer.bucket.wait_s(0, tenant.tokens_per_minute, now)
            payer.bucket.spent += output_tokens

    def forget(self, job_id: str) -> None:
        self._payers.pop(job_id, None)

    def _bucket(self, caller: Caller, unit: str) -> _Bucket:
        return self._buckets.setdefault((caller.key_hash, unit), _Bucket())


def _limits(caller: Caller, tokens: int) -> list[tuple[str, int, int]]:
    limits = (
        ("requests", 1, caller.settings.requests_per_minute),
        ("tokens", tokens, caller.settings.tokens_per_minute),
    )
    return [(unit, amount, limit) for unit, amount, limit in limits if limit]
