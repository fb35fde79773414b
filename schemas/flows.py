"""Flows, which are what work is shared among, and the rules for it. Standard library only."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .lanes import Lane

Discipline = Literal["wfq", "priority", "fcfs"]
DEFAULT_WEIGHTS = {Lane.INTERACTIVE: 16.0, Lane.STANDARD: 4.0, Lane.BATCH: 1.0}


class Flow(NamedTuple):
    """One tenant's work in one lane."""

    lane: Lane
    tenant: str


class Standing(NamedTuple):
    """All that decides whether one job may push another aside."""

    flow: Flow
    priority: int


@dataclass(frozen=True, slots=True)
class ShareRules:
    """The part of the policy that scheduling needs, with any overrides applied."""

    discipline: Discipline = "wfq"
    lane_weights: dict[Lane, float] = field(default_factory=DEFAULT_WEIGHTS.copy)
    tenant_weights: dict[str, float] = field(default_factory=dict)
    min_tokens_per_s: dict[str, float] = field(default_factory=dict)
    max_running: dict[str, int] = field(default_factory=dict)
    prompt_token_cost: float = 1.0
    output_token_cost: float = 2.0
    aging_s: float = 60.0
    aging_share: float = 0.1

    def work(self, prompt_tokens: int, output_tokens: int) -> float:
        return prompt_tokens * self.prompt_token_cost + output_tokens * self.output_token_cost

    def tenant_weight(self, tenant: str) -> float:
        return self.tenant_weights.get(tenant, 1.0)
