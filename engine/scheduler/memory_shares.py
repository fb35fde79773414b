"""Whose KV memory a sequence may take from other flows, under `wfq`.

A flow that stays within its share takes memory from those above theirs. A sequence that is larger
than its flow's share alternates with them instead, and is protected during its time slice.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache

from ...core.queue_policy import QueuePolicy, fair_shares
from ...schemas.flows import Flow
from .blocks import BlockPool
from .sequence import Sequence
from .sizes import BLOCK_TOKENS


class MemoryShares:
    """The flows' shares during one step, in blocks, with room for each holder to grow."""

    def __init__(
        self, sequences: Collection[Sequence], pool: BlockPool, policy: QueuePolicy
    ) -> None:
        self._pool = pool
        self._policy = policy
        self._arrears = cache(policy.ledger.arrears)
        self._protected = [each for each in sequences if each.tables and each.is_protected]
        wanted: Counter[Flow] = Counter()
        for each in sequences:
            if wanted[each.flow] < pool.total:
                wanted[each.flow] += self._need(each)
        for flow in wanted:
            wanted[flow] += self._held(flow)
        unprotected = max(0, pool.total - self._size(self._protected))
        self._shares = fair_shares(wanted, unprotected, policy.rules)

    def is_within_share(self, sequence: Sequence) -> bool:
        return self._held(sequence.flow) + self._need(sequence) <= self._shares[sequence.flow]

    def is_owed(self, sequence: Sequence, holder: Sequence | None = None) -> bool:
        """Whether the sequence's flow is owed a time slice, plus the cost of evicting `holder`."""
        policy, lost = self._policy, len(holder.token_ids) if holder else 0
        cost = policy.time_slice_work(len(sequence.token_ids)) + policy.rules.work(lost, 0)
        if holder and holder.is_protected:
            cost += self._arrears(holder.flow)
        return self._arrears(sequence.flow) >= cost

    def may_protect(self, sequence: Sequence) -> bool:
        """Whether half of the memory would stay unprotected, or no other sequence is protected."""
        protected = self._size(self._protected)
        return not protected or 2 * (protected + self._need(sequence)) <= self._pool.total

    def protect(self, sequence: Sequence) -> None:
        sequence.protect()
        self._protected.append(sequence)

    def excess(self, flow: Flow) -> float:
        return self._held(flow) - self._shares[flow]

    def victims(self, taker: Sequence, holders: list[Sequence]) -> Iterator[Sequence]:
        """The holders that may lose their memory to `taker`. They come least deserving first."""
        is_within_share = self.is_within_share(taker)
        wants_time_slice = (
            not is_within_share and 2 * self._held(taker.flow) <= self._shares[taker.flow]
        )
        if wants_time_slice and not taker.is_protected:
            self._end_time_slices_for(taker)
        others = [each for each in holders if each.flow != taker.flow and not each.is_protected]
        excess = {flow: self.excess(flow) for flow in {each.flow for each in others}}
        others.sort(key=lambda each: -excess[each.flow])
        if taker.is_protected:
            yield from others
        elif is_within_share:
            # A context that was just computed is not thrown away for a job that is in no hurry.
            at_once = taker.is_chat or taker.decoding
            ripe = [e for e in others if at_once or e.generated_since_admission >= BLOCK_TOKENS]
            yield from self._in_excess(ripe, excess)
        elif wants_time_slice and self.may_protect(taker):
            yield from (each for each in others if self._must_yield(each, taker))

    def _end_time_slices_for(self, taker: Sequence) -> None:
        """Ends better-served flows' time slices, which by overlapping could keep `taker` out."""
        for each in self._protected:
            if each.flow != taker.flow and self.is_owed(taker, each):
                each.end_time_slice()
        self._protected = [each for each in self._protected if each.is_protected]

    def _in_excess(self, holders: list[Sequence], excess: dict[Flow, float]) -> Iterator[Sequence]:
        released: dict[Flow, Counter[int]] = {}
        for each in holders:
            if excess[each.flow] > 0:
                yield each
                also = released.setdefault(each.flow, Counter())
                excess[each.flow] -= self._pool.frees_in_flow(each, also) + self._pool.growth

    def _must_yield(self, holder: Sequence, taker: Sequence) -> bool:
        if self._policy.may_preempt(taker.request.standing, holder.request.standing):
            return True
        if holder.used_time_slice and self._policy.is_behind(taker.flow, holder.flow):
            return True
        # A stream of short jobs, none of which lasts a time slice, cannot keep it out for ever.
        return self.is_owed(taker, holder)

    def _held(self, flow: Flow) -> int:
        protected = self._size(each for each in self._protected if each.flow == flow)
        return max(0, self._pool.held_by(flow) - protected)

    def _need(self, sequence: Sequence) -> int:
        return self._pool.missing(sequence) + (0 if sequence.tables else self._pool.growth)

    def _size(self, sequences: Iterable[Sequence]) -> int:
        return sum(map(self._pool.size, sequences))
