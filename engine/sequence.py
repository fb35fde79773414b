"""One choice of one job, as the engine holds it."""

from typing import NamedTuple

from ..schemas.lanes import Lane
from .interface import Request


class Sequence:
    __slots__ = ("blocks", "computed", "prefilled", "request", "token_ids", "urgent")

    def __init__(self, request: Request) -> None:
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
