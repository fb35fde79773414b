"""Holds tenants to `tokens_per_month`, by the fold and the archive that all replicas share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import NamedTuple

from ...broker.control import Control
from ...protocols.rendering import Rendered
from ...schemas import wire
from ...schemas.bodies.accounts import Budget
from ...schemas.errors import BUDGET_EXCEEDED, Refusal
from ...schemas.jobs import JobState
from .book import UsageBook


class BudgetReserved(Refusal):
    """What is left of a budget may all go to unfinished jobs. Some may be left once they end."""

    def __init__(self) -> None:
        message = (
            "The rest of this tenant's tokens for the month is reserved for its unfinished jobs, "
            "each up to its `max_tokens`."
        )
        super().__init__(429, "throttled", message, reason="tokens_per_month", retry_after_s=2)


class _Claim(NamedTuple):
    """The most that one job can use."""

    tenant: str
    prompt_tokens: int
    output_tokens: int


class Budgets:
    """A job has a claim on its tenant's budget from its admission until its usage is counted."""

    def __init__(self, book: UsageBook, control: Control) -> None:
        self._book = book
        self._control = control
        # By job id: of jobs that this replica is writing, and of those that the fold has.
        self._being_accepted: dict[str, _Claim] = {}
        self._unfinished: dict[str, _Claim] = {}
        self._prompt_tokens: Counter[str] = Counter()
        self._output_tokens: Counter[str] = Counter()

    def observe(self, job: JobState, event: wire.Event | None) -> None:
        if job.ended:
            self._drop(self._unfinished, job.id)
        elif event is None or isinstance(event, wire.Accepted):
            spec = job.spec
            output_tokens = 0 if spec.pool else spec.choices * spec.max_tokens
            self._drop(self._being_accepted, job.id)
            self._add(
                self._unfinished, job.id, _Claim(spec.tenant, spec.prompt_tokens, output_tokens)
            )

    def check(self, tenant: str) -> int | None:
        """Returns what is left beside waiting prompts, or None. Refuses if the budget is spent."""
        if not (budget := self._budget(tenant)):
            return None
        used = self._used([tenant])[tenant]
        if used >= budget:
            message = (
                f"This tenant has used {used} of its {budget} tokens a month. "
                "The count starts again on the 1st, at 00:00 UTC."
            )
            raise Refusal(429, BUDGET_EXCEEDED, message, reason="tokens_per_month")
        return budget - used

    def report(self, tenants: Iterable[str], now: float) -> dict[str, Budget]:
        """Each tenant's budget, and the count that `check` holds against it."""
        today = datetime.fromtimestamp(now, UTC)
        resets = datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
        return {
            tenant: Budget(
                tokens_per_month=self._budget(tenant),
                used_tokens=used,
                resets_at=resets.timestamp(),
            )
            for tenant, used in self._used(tenants).items()
        }

    @contextmanager
    def reserve(self, tenant: str, job_id: str, rendered: Rendered) -> Iterator[None]:
        """Claims a job's tokens while it is written. Refuses as `check`, or `BudgetReserved`."""
        # A repeat of an Idempotency-Key is the same job, and has its claim already.
        if job_id not in self._being_accepted and job_id not in self._unfinished:
            if (left := self.check(tenant)) is not None and self._output_tokens[tenant] >= left:
                raise BudgetReserved
            choices = 0 if rendered.pool else len(rendered.prompts) * rendered.n
            tokens = sum(map(len, rendered.prompts)), choices * rendered.sampling.max_tokens
            self._add(self._being_accepted, job_id, _Claim(tenant, *tokens))
        try:
            yield
        finally:
            self._drop(self._being_accepted, job_id)

    def _budget(self, tenant: str) -> int | None:
        settings = self._control.policy.tenants.get(tenant)
        return settings.tokens_per_month if settings else None

    def _used(self, tenants: Iterable[str]) -> dict[str, int]:
        ended = self._book.tokens_this_month(tenants)
        return {tenant: tokens + self._prompt_tokens[tenant] for tenant, tokens in ended.items()}

    def _add(self, claims: dict[str, _Claim], job_id: str, claim: _Claim) -> None:
        self._drop(claims, job_id)
        claims[job_id] = claim
        self._prompt_tokens[claim.tenant] += claim.prompt_tokens
        self._output_tokens[claim.tenant] += claim.output_tokens

    def _drop(self, claims: dict[str, _Claim], job_id: str) -> None:
        if claim := claims.pop(job_id, None):
            self._prompt_tokens[claim.tenant] -= claim.prompt_tokens
            self._output_tokens[claim.tenant] -= claim.output_tokens
