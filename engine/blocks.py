"""Accounts for the KV cache, which is a fixed number of equal blocks."""

from .sequence import Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.total = blocks
        # A stack, so that a light load reuses a few blocks and leaves the other pages untouched.
        self._free = list(reversed(range(blocks)))
        self.holders = 0

    @property
    def free(self) -> int:
        return len(self._free)

    @staticmethod
    def missing(sequence: Sequence) -> int:
        """A sequence holds room for all its tokens, so a prefill never runs dry halfway."""
        return blocks_for(len(sequence.token_ids)) - len(sequence.blocks)

    def grow(self, sequence: Sequence) -> None:
        self.holders += not sequence.blocks
        sequence.blocks += [self._free.pop() for _ in range(self.missing(sequence))]

    def release(self, sequence: Sequence) -> None:
        """The sequence keeps its tokens, and computes them again if it runs again."""
        self.holders -= bool(sequence.blocks)
        self._free += reversed(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0
