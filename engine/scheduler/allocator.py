"""Finds memory for the sequences of one step, if need be by taking it from others."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

from ...core.queue_policy import QueuePolicy
from ...schemas.flows import Flow
from .blocks import BlockPool
from .memory_shares import MemoryShares
from .sequence import Sequence


class Allocator:
    def __init__(
        self,
        sequences: Collection[Sequence],
        pool: BlockPool,
        policy: QueuePolicy,
        evict: Callable[[Sequence], None],
    ) -> None:
        self._sequences = sequences
        self._pool = pool
        self._policy = policy
        self._evict = evict
        # Flows that found no memory. What comes free is kept for them, not given to those behind.
        self._starved: set[Flow] = set()
        # The keys of the blocks that this step begins to compute.
        self._under_way: set[bytes] = set()

    def grow_all(self, sequences: list[Sequence]) -> bool:
        """Gives each sequence room for its next token, if that takes nobody's memory."""
        growing = [each for each in sequences if len(each.token_ids) > each.room]
        if fits := sum(map(self._pool.missing, growing)) <= self._pool.free:
            for each in growing:
                self._pool.grow(each)
        return fits

    def find_memory(self, sequence: Sequence, planned: Collection[Sequence]) -> bool:
        """Gets a sequence its blocks, without evicting a planned one."""
        if sequence.pending == 1 and sequence.computed < sequence.room:
            return True
        newcomer = not sequence.tables
        if newcomer and self.is_closed_to(sequence.flow):
            return False
        key = self._pool.reuse(sequence) if sequence.pending > 1 else None
        # What another sequence is about to compute is worth waiting a step for.
        if key not in self._under_way:
            if self._grow(sequence, planned, newcomer):
                if key:
                    self._under_way.add(key)
                return True
            self._starved.add(sequence.flow)
        if newcomer:
            self._pool.release(sequence)
        return False

    def is_closed_to(self, flow: Flow) -> bool:
        """Whether the flow's sequences that hold no memory can get none in this step."""
        return bool(self._starved) and (flow in self._starved or not self._shares)

    def weakest_holder(self) -> Sequence:
        """The sequence that gives up its memory when none can go on."""
        holders, shares = [each for each in self._holders if each.tables], self._shares
        if not shares:
            return holders[0]
        return min(holders, key=lambda each: (each.is_protected, -shares.excess(each.flow)))

    @cached_property
    def _shares(self) -> MemoryShares | None:
        if not self._policy.shares_capacity or len({each.flow for each in self._sequences}) < 2:
            return None
        return MemoryShares(self._sequences, self._pool, self._policy)

    def _grow(self, sequence: Sequence, planned: Collection[Sequence], newcomer: bool) -> bool:
        pool = self._pool
        missing = pool.missing(sequence)
        if not missing:
            return True
        # A newcomer leaves each holder room to grow, or it would soon be evicted again.
        spare = newcomer * pool.growth
        short = missing + spare * (pool.holders - bool(sequence.tables)) - pool.free
        is_contested = short > 0 or (newcomer and (self._starved or sequence.was_cut_short))
        shares = self._shares if is_contested else None
        is_above_share = shares is not None and not shares.is_within_share(sequence)
        if (
            shares
            and newcomer
            and self._starved
            and is_above_share
            and not shares.is_owed(sequence)
        ):
            return False

        victims: list[Sequence] = []
        released: Counter[int] = Counter()
        for other in self._victims(sequence, planned) if short > 0 else ():
            victims.append(other)
            short -= pool.frees(other, released) + spare
            if short <= 0:
                break
        if short > 0:
            return False
        protect = (
            shares is not None
            and is_above_share
            and not sequence.is_protected
            and self._needs_time_slice(sequence, victims)
            and shares.may_protect(sequence)
        )
        for victim in victims:
            self._evict(victim)
        pool.grow(sequence)
        if shares and protect:
            shares.protect(sequence)
        return True

    def _needs_time_slice(self, sequence: Sequence, victims: list[Sequence]) -> bool:
        """Whether flows within their shares would otherwise keep the sequence from advancing."""
        if any(each.flow != sequence.flow for each in victims):
            return True
        is_alone = self._pool.held_by(sequence.flow) <= self._pool.size(sequence)
        return sequence.was_cut_short and is_alone

    def _victims(self, taker: Sequence, planned: Collection[Sequence]) -> Iterator[Sequence]:
        holders = [each for each in self._holders if each.tables and each not in planned]
        if shares := self._shares:
            yield from shares.victims(taker, holders)
            holders = [each for each in holders if each.flow == taker.flow]
        standing = taker.request.standing
        yield from (e for e in holders if self._policy.may_preempt(standing, e.request.standing))

    @cached_property
    def _holders(self) -> list[Sequence]:
        """The sequences that held memory as the step began, least urgent and youngest first."""
        holders = [each for each in self._sequences if each.tables]
        holders.sort(key=lambda each: (each.request.standing.priority, each.request.arrived_at))
        return holders[::-1]
