"""The records in a lane's topic, which say what a job is to compute."""

from typing import Any

import msgspec

from ..inference.images import Image
from ..inference.sampling import Sampling
from ..reply_options import ReplyOptions
from .base import Wire


class Preamble(Wire, frozen=True):
    """What a model writes before the answer that a constraint binds: a thought, and then `lead`."""

    # Empty if the prompt has opened the thought.
    opener: str = ""
    # Empty if there is no thought.
    closer: str = ""
    lead: str = ""


class PoolingSettings(Wire, frozen=True):
    """The settings of a job that embeds or scores, as in the engine's `PoolingRequest`."""

    dimensions: int | None = None
    use_activation: bool | None = None
    type_ids: list[list[int]] | None = None
    unpooled: list[int] | None = None
    pairs: list[tuple[str, str]] | None = None


class Ticket(Wire, frozen=True):
    """What to generate: `n` choices for each prompt, numbered prompt by prompt.

    With `pool`, each prompt instead becomes one row of numbers, and all rows are one choice.
    """

    v: int
    id: str
    prompts: list[list[int]]
    sampling: Sampling
    n: int = 1
    options: ReplyOptions = msgspec.field(default=ReplyOptions(), name="shape")
    cache_salt: str | None = None
    # For an upstream: what `sampling.grammar` was made from, as in `structured_outputs`.
    constraint: dict[str, Any] | None = None
    # The job fails if an upstream's answer does not fit `constraint`.
    is_strict: bool = False
    # With images or in chat mode: fields for the upstream's chat route. A null is left to the
    # server. `prompts` then only estimates the prompt, for the scheduler.
    chat: dict[str, Any] | None = None
    # For an upstream: what comes before `constraint`. `sampling.grammar` covers both.
    preamble: Preamble | None = None
    pool: PoolingSettings | None = None
    images: list[Image] | None = None

    @property
    def prompt_lengths(self) -> tuple[int, ...]:
        """The prompts' lengths for `accepted`. Inputs are summed, to keep that event small."""
        lengths = tuple(map(len, self.prompts))
        return (sum(lengths),) if self.pool else lengths


class TicketHeader(Wire, frozen=True):
    """The start of a ticket. With `file`, it stands for a ticket that is in the file store."""

    v: int
    id: str
    file: str | None = None
