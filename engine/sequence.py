"""One choice of one job, as the engine holds it."""

from typing import NamedTuple

from ..schemas.lanes import Lane
from .guide import Guide
from .interface import Request

# Ranking is slow, so a step reports about this many log probabilities for one prompt at most.
_SCORES_PER_STEP = 200_000


class Sequence:
    __slots__ = ("blocks", "computed", "guide", "prefilled", "request", "token_ids", "urgent")

    def __init__(self, request: Request, guide: Guide | None = None) -> None:
        self.guide = guide
        self.request = request
        self.urgent = request.standing.flow.lane is Lane.INTERACTIVE
        self.token_ids = request.prompt + request.generated
        # How many tokens have their keys and values in `blocks`.
        self.computed = 0
        self.blocks: list[int] = []
        # How many prompt tokens have ever been computed, and so charged for.
        self.prefilled = len(request.prompt) if request.generated else 0

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def stride(self) -> int:
        """The most tokens that one step may compute."""
        width = self.request.sampling.prompt_logprobs
        if not width or self.generated:
            return self.pending
        return min(self.pending, 1 + _SCORES_PER_STEP // width)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and self.generated > 0

    def unpaid(self, tokens: int) -> int:
        """How many of the next `tokens` are prompt tokens that were never computed before."""
        return max(0, min(self.computed + tokens, len(self.request.prompt)) - self.prefilled)


class Chunk(NamedTuple):
    """The next `tokens` tokens of a sequence, to be computed in one step."""

    sequence: Sequence
    tokens: int

    @property
    def start(self) -> int:
        return self.sequence.computed

    @property
    def end(self) -> int:
        return self.sequence.computed + self.tokens

    @property
    def samples(self) -> bool:
        return self.tokens == self.sequence.pending

    @property
    def scored_positions(self) -> range:
        """The positions whose logits score the prompt's next token. None comes up twice."""
        sequence = self.sequence
        if sequence.request.sampling.prompt_logprobs is None:
            return range(0)
        last = len(sequence.request.prompt) - 1
        return range(max(self.start, sequence.prefilled), min(self.end, last))
