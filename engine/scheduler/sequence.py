"""One choice of one job, as the engine holds it."""

from dataclasses import replace
from typing import Any

from ...core.queue_policy import time_slice_tokens
from ...schemas.flows import Standing
from ...schemas.inference.images import Image
from ...schemas.lanes import Lane
from ..interface import Request
from ..sampling.guide import Guide
from .images import Encoding

# Ranking is slow, so a step reports about this many log probabilities for one prompt at most.
_SCORES_PER_STEP = 200_000


class BlockTable(list[int]):
    """The block of every 16 positions, for one group of layers. Only [first:stop] are held."""

    first = stop = 0


class Sequence:
    def __init__(self, request: Request, guide: Guide | None = None) -> None:
        # Its row in the runner's adapters, or -1 for the base model.
        self.adapter = -1
        self.guide = guide
        self.images: list[tuple[Image, Encoding]] = []
        self.request = request
        self.flow = request.standing.flow
        # It is in the interactive lane.
        self.is_chat = self.flow.lane is Lane.INTERACTIVE
        # While its value is still on the device, the last is -1 minus its row in that step.
        self.token_ids = request.prompt + request.generated
        # How many tokens have their keys and values in its blocks.
        self.computed = 0
        # While it holds memory, one for each of the runner's `windows`, all equally long.
        self.tables: list[BlockTable] = []
        # Up to which position it can be computed with the blocks that it holds.
        self.room = 0
        self.block_keys: list[bytes] = []
        # The slot with the recurrent layers' state after those tokens, or -1.
        self.state = -1
        # The drafter's and the sampler's own notes on it.
        self.lookup: Any = None
        self.token_counts: Any = None
        # How many prompt tokens have ever been computed, and so charged for, or found cached.
        self.prefilled = len(request.prompt) if request.generated else 0
        # The number of the last step that held it.
        self.served_at = 0
        # It lost its memory before it had its time slice.
        self.was_cut_short = False
        self._admitted_at = len(self.token_ids)
        self._protected = False

    @property
    def blocks(self) -> list[int]:
        """The blocks that it holds, in all of its tables."""
        return [block for table in self.tables for block in table[table.first : table.stop]]

    @property
    def generated_since_admission(self) -> int:
        """How many tokens it has made since it was last given memory."""
        return len(self.token_ids) - self._admitted_at

    @property
    def used_time_slice(self) -> bool:
        return self.generated_since_admission >= time_slice_tokens(self._admitted_at)

    @property
    def is_protected(self) -> bool:
        return self._protected and not self.used_time_slice

    def move(self, standing: Standing) -> None:
        self.request = replace(self.request, standing=standing)
        self.flow, self.is_chat = standing.flow, standing.flow.lane is Lane.INTERACTIVE

    def protect(self) -> None:
        """Keeps other flows from taking its memory, for one time slice from now."""
        self._admitted_at, self._protected = len(self.token_ids), True

    def end_time_slice(self) -> None:
        self._protected = False

    def note_eviction(self) -> None:
        self.was_cut_short = not self.used_time_slice
        self._admitted_at, self._protected = len(self.token_ids), False

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def longest_chunk(self) -> int:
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
        # `pending` and `generated`, written out: each step asks this of every sequence.
        return len(self.request.prompt) <= self.computed == len(self.token_ids) - 1

    @property
    def skippable(self) -> int:
        """How many tokens may come from the cache: not those whose logits are wanted."""
        request = self.request
        if request.sampling.prompt_logprobs is not None and self.prefilled < len(request.prompt):
            return self.prefilled
        return len(self.token_ids) - 1

    def unencoded_image(self, start: int) -> Encoding | None:
        """The first image that must be encoded before it can be computed from that position."""
        ahead = (each for image, each in self.images if image.offset + image.length > start)
        return next((each for each in ahead if each.vectors is None), None)

    def uncharged(self, tokens: int) -> int:
        """How many of the next `tokens` are prompt tokens that were never computed before."""
        end = min(self.computed + tokens, len(self.request.prompt))
        return max(0, end - max(self.prefilled, self.computed))


class Chunk:
    """The next `tokens` tokens of a sequence, to be computed in one step."""

    # The positions whose logits score the prompt's next token. None comes up twice.
    scored_positions = range(0)

    def __init__(self, sequence: Sequence, tokens: int) -> None:
        self.sequence = sequence
        self.tokens = tokens
        self.start = sequence.computed
        self.end = self.start + tokens
        self.decodes = sequence.decoding
        self.samples = self.end == len(sequence.token_ids)
        # Guesses at the tokens that follow. They count in `tokens` and `end`.
        self.drafts: list[int] | tuple[()] = ()
        # The slot that holds the recurrent state before its first token, or -1 for zeros.
        self.source = -1
        # The slots for the states after each of its last tokens. The first may be `source` itself.
        # No other chunk of the step reads or writes them.
        self.targets: list[int] = []
        if sequence.request.sampling.prompt_logprobs is not None:
            last = len(sequence.request.prompt) - 1
            self.scored_positions = range(max(self.start, sequence.prefilled), min(self.end, last))

    @property
    def overwrites(self) -> bool:
        """Whether its step destroys the state that it begins with, and so cannot be run twice."""
        return self.source in self.targets

    def slot_after(self, accepted: int) -> int:
        """The slot with the state after that many of its drafts, or -1 if there is no state."""
        return self.targets[accepted] if self.targets else -1

    def add_drafts(self, drafts: list[int]) -> None:
        self.drafts = drafts
        self.tokens += len(drafts)
        self.end += len(drafts)
