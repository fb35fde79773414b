"""Accounts for the KV cache: a fixed number of equal blocks, shared where prompts begin alike."""

import hashlib
from array import array
from collections import Counter, OrderedDict

from ...schemas.flows import Flow
from .sequence import BlockTable, Sequence
from .sizes import BLOCK_TOKENS, CacheSize, blocks_for, first_seen
from .states import StatePool


class BlockPool:
    """The KV cache's blocks, and who holds them.

    A full block is known by a hash of its tenant, its salt and every token up to its end.
    It keeps its content when its last holder lets go, until the memory is needed. A sequence has a
    table of blocks for each group of layers, and lets go of those that a group's window has passed.
    """

    def __init__(self, size: CacheSize, caching: bool = False) -> None:
        self.total = size.blocks
        self.states = StatePool(size.slots) if size.slots else None
        self.holders = 0
        # How many blocks a sequence takes when it grows.
        self.growth = len(size.windows)
        self.caching = caching
        self._windows, self._spans = size.windows, size.spans
        self._sliding = {window for window in size.windows if window}
        # A stack, so that pages are touched only when the others are in use or worth keeping.
        self._empty = list(reversed(range(size.blocks)))
        # Cached and held by nobody, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holds = [0] * size.blocks
        self._holds_by_flow: dict[Flow, Counter[int]] = {}
        self._holders_by_flow: Counter[Flow] = Counter()
        # One for each table.
        self._block_of: list[dict[bytes, int]] = [{} for _ in size.windows]
        self._key_of: dict[int, tuple[int, bytes]] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def held_by(self, flow: Flow) -> int:
        """How many blocks a flow holds, a shared one counted once, with room for each to grow."""
        return len(self._holds_by_flow.get(flow, ())) + self.growth * self._holders_by_flow[flow]

    def size(self, sequence: Sequence) -> int:
        """How many blocks a sequence holds, with room to grow."""
        return sum(table.stop - table.first + 1 for table in sequence.tables)

    def missing(self, sequence: Sequence) -> int:
        """How many more blocks a sequence needs for all its tokens, or for a whole window."""
        wanted = blocks_for(len(sequence.token_ids))
        if not sequence.tables:
            return sum(min(wanted, span) for span in self._spans)
        return sum(
            max(0, min(wanted, table.first + span) - table.stop)
            for table, span in zip(sequence.tables, self._spans, strict=True)
        )

    def grow(self, sequence: Sequence, drafts: int = 0) -> None:
        wanted = blocks_for(len(sequence.token_ids) + drafts)
        self._open(sequence, wanted)
        for table, span in zip(sequence.tables, self._spans, strict=True):
            for index in range(table.stop, min(wanted, table.first + span)):
                if self._empty:
                    block = self._empty.pop()
                else:
                    block, _ = self._idle.popitem(last=False)
                    number, key = self._key_of.pop(block)
                    del self._block_of[number][key]
                self._hold(sequence, block)
                table[index], table.stop = block, index + 1
        sequence.room = min(table.stop for table in sequence.tables) * BLOCK_TOKENS

    def reuse(self, sequence: Sequence) -> bytes | None:
        """Skips what is cached. Returns the key of the block that it would have taken next."""
        if not self.caching:
            return None
        start, end = sequence.computed // BLOCK_TOKENS, self._reach(sequence, self.states)
        if end > start:
            self._open(sequence, end)
            sequence.computed = end * BLOCK_TOKENS
            self._slide(sequence)
            for table, block_of in zip(sequence.tables, self._block_of, strict=True):
                for index in range(max(start, table.first), end):
                    self._hold(sequence, block := block_of[_key(sequence, index)])
                    self._idle.pop(block, None)
                    if index < table.stop:
                        self._let_go(sequence, table[index])
                    table[index] = block
                table.stop = max(table.stop, end)
            sequence.room = min(table.stop for table in sequence.tables) * BLOCK_TOKENS
            if self.states:
                self.states.resume(sequence, _key(sequence, end - 1))
        return _key(sequence, end) if end < sequence.skippable // BLOCK_TOKENS else None

    def cached_up_to(self, sequence: Sequence) -> int:
        """The position that it would go on from, if it ran now."""
        return max(sequence.computed, self._reach(sequence, self.states) * BLOCK_TOKENS)

    def shared_up_to(self, sequence: Sequence) -> int:
        """Where its tokens part from every earlier sequence's, whether or not a state is there."""
        return self._reach(sequence, None) * BLOCK_TOKENS

    def advance(self, sequence: Sequence, end: int, slot: int) -> None:
        """Marks a sequence as computed up to `end`, with its recurrent state, if any, in `slot`."""
        start, sequence.computed = sequence.computed, end
        if self.states:
            self.states.move(sequence, slot)
        if self.caching and start // BLOCK_TOKENS < end // BLOCK_TOKENS:
            self._publish(sequence, range(start // BLOCK_TOKENS, end // BLOCK_TOKENS))
        for window in self._sliding:
            if first_seen(start, window) < first_seen(end, window):
                self._slide(sequence)
                # A prefill takes at once what it has let go of, before another sequence can.
                if 0 < self.missing(sequence) <= self.free:
                    self.grow(sequence)

    def frees(self, sequence: Sequence, also_released: Counter[int]) -> int:
        """How many more blocks evicting a sequence would free. Adds them to `also_released`."""
        also_released.update(blocks := sequence.blocks)
        return sum(also_released[block] == self._holds[block] for block in blocks)

    def frees_in_flow(self, sequence: Sequence, also_released: Counter[int]) -> int:
        """How many fewer blocks its flow would hold without a sequence. Updates `also_released`."""
        also_released.update(blocks := sequence.blocks)
        holds = self._holds_by_flow[sequence.flow]
        return sum(also_released[block] == holds[block] for block in blocks)

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's blocks. If it runs again, it computes what is no longer cached."""
        # The end goes first, since a block is of no use without those before it.
        held = [(at, e[at]) for e in sequence.tables for at in range(e.first, e.stop)]
        for _, block in sorted(held, reverse=True):
            self._let_go(sequence, block)
        if sequence.tables:
            self.holders -= 1
            self._leave(sequence.flow)
        sequence.tables = []
        sequence.computed = sequence.room = 0
        if self.states:
            self.states.move(sequence, -1)

    def recount(self, sequence: Sequence, flow: Flow) -> None:
        """Counts its blocks in the flow that it is about to move to."""
        if sequence.tables:
            self._holds_by_flow[sequence.flow] -= Counter(blocks := sequence.blocks)
            self._leave(sequence.flow)
            self._holders_by_flow[flow] += 1
            self._holds_by_flow.setdefault(flow, Counter()).update(blocks)

    def _reach(self, sequence: Sequence, states: StatePool | None) -> int:
        """The furthest block that it could begin at: one before which all it needs is cached."""
        end = least = sequence.computed // BLOCK_TOKENS
        tables = list(zip(self._windows, self._block_of, strict=True))
        for index in range(end, sequence.skippable // BLOCK_TOKENS):
            key = _key(sequence, index)
            for window, block_of in tables:
                if key not in block_of:
                    if window is None:
                        return end
                    least = max(least, index + 1 + blocks_for(window - 1))
            if index + 1 >= least and (states is None or key in states):
                end = index + 1
        return end

    def _publish(self, sequence: Sequence, filled: range) -> None:
        for index in filled:
            key = _key(sequence, index)
            for number, table in enumerate(sequence.tables):
                if self._block_of[number].setdefault(key, table[index]) == table[index]:
                    self._key_of[table[index]] = number, key
        if self.states and not sequence.computed % BLOCK_TOKENS:
            # Within its output only the latest is of use, to the conversation's next turn.
            if filled[-1] * BLOCK_TOKENS > len(sequence.request.prompt):
                self.states.forget(_key(sequence, filled[-1] - 1))
            self.states.publish(sequence, _key(sequence, filled[-1]))

    def _slide(self, sequence: Sequence) -> None:
        """Lets go of the blocks that its next token cannot see."""
        for table, window in zip(sequence.tables, self._windows, strict=True):
            if (first := first_seen(sequence.computed, window)) > table.first:
                for block in table[table.first : min(first, table.stop)]:
                    self._let_go(sequence, block)
                table.first, table.stop = first, max(first, table.stop)

    def _open(self, sequence: Sequence, length: int) -> None:
        """Makes it a holder, with tables of at least that length."""
        if not sequence.tables:
            sequence.tables = [BlockTable() for _ in self._windows]
            self.holders += 1
            self._holders_by_flow[sequence.flow] += 1
            self._holds_by_flow.setdefault(sequence.flow, Counter())
        for table in sequence.tables:
            table.extend([0] * (length - len(table)))

    def _leave(self, flow: Flow) -> None:
        self._holders_by_flow[flow] -= 1
        if not self._holders_by_flow[flow]:
            del self._holders_by_flow[flow], self._holds_by_flow[flow]

    def _hold(self, sequence: Sequence, block: int) -> None:
        self._holds[block] += 1
        self._holds_by_flow[sequence.flow][block] += 1

    def _let_go(self, sequence: Sequence, block: int) -> None:
        in_flow = self._holds_by_flow[sequence.flow]
        in_flow[block] -= 1
        if not in_flow[block]:
            in_flow.pop(block)
        self._holds[block] -= 1
        if self._holds[block]:
            return
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._empty.append(block)


def _key(sequence: Sequence, index: int) -> bytes:
    """A block's hash, which is cryptographic so that no tenant can forge another's."""
    keys = sequence.block_keys
    if not keys:
        keys.append(sequence.request.cache_owner)
    for start in range((len(keys) - 1) * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS, BLOCK_TOKENS):
        tokens = array("I", sequence.token_ids[start : start + BLOCK_TOKENS])
        # Every image has the same placeholder tokens.
        shown = (
            e.digest for image, e in sequence.images if 0 <= image.offset - start < BLOCK_TOKENS
        )
        keys.append(hashlib.sha256(keys[-1] + tokens.tobytes() + b"".join(shown)).digest())
    return keys[index + 1]
