"""How the cache's memory is divided into blocks and slots, and how many tokens those hold."""

from bisect import bisect_right
from typing import NamedTuple

BLOCK_TOKENS = 16

Windows = tuple[int | None, ...]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def first_seen(position: int, window: int | None) -> int:
    """The first block that the token at that position attends to."""
    return max(0, position - window + 1) // BLOCK_TOKENS if window else 0


class CacheSize(NamedTuple):
    blocks: int
    # For each of a sequence's block tables, the window of its layers.
    windows: Windows = (None,)
    # The most tokens that a step computes, for which a window's table needs room too.
    step_tokens: int = 1
    # Of recurrent state.
    slots: int = 0

    @property
    def spans(self) -> list[int]:
        """For each table, the most blocks that one sequence holds in it."""
        return [
            blocks_for(window - 1 + self.step_tokens) + 1 if window else 2**62
            for window in self.windows
        ]

    def blocks_needed(self, tokens: int) -> int:
        """How many blocks one sequence of that length takes."""
        return sum(min(blocks_for(tokens), span) for span in self.spans)

    def longest(self, wanted: int) -> int:
        """The longest context that fits, up to `wanted` tokens."""
        return bisect_right(range(1, wanted + 1), self.blocks, key=self.blocks_needed)

    def tokens(self, sequences: int, context: int) -> int:
        """How many tokens fit however `sequences` divide them, which is at least one context."""
        spans = [sequences * span for span in self._replace(step_tokens=1).spans]
        lengths = range(1, max(self.blocks, sequences * blocks_for(context)) + 1)
        fitting = bisect_right(lengths, self.blocks, key=lambda n: sum(min(n, e) for e in spans))
        return max(fitting * BLOCK_TOKENS, blocks_for(context) * BLOCK_TOKENS)


def divide_states(fitting: int, sequences: int) -> tuple[int, int]:
    """How many slots to make, of at most `fitting`, and how many of `sequences` may then run.

    Sequences that share a cached state each need a slot more to move on from it, which takes three
    slots for two. Three for each also let every step be dropped, with one each in the cache.
    """
    slots = min(fitting, 3 * sequences)
    return slots, min(sequences, 2 * slots // 3)
