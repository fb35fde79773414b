"""Holds the sequences and their memory from step to step. Does no tensor work."""

from collections.abc import Callable, Collection

from ..schemas.share import Flow, Ledger
from .blocks import BLOCK_TOKENS, BlockPool
from .guide import Guide
from .interface import Limits, Report, Request, SequenceId, Token
from .pacer import Pacer
from .planner import Budget, plan_step
from .sequence import Chunk, Sequence

# After running out of memory, steps grow again by an eighth for each run of this many good ones.
_REGROW_AFTER_STEPS = 1000


class Scheduler:
    """A sequence that loses its slot keeps its memory; one that loses its memory, its tokens."""

    def __init__(
        self, limits: Limits, solo_step_s: float, guides: Callable[[Request], Guide] | None = None
    ) -> None:
        self._guides = guides
        self.limits = limits
        self.sequences: dict[SequenceId, Sequence] = {}
        self.pool = BlockPool(limits.kv_tokens // BLOCK_TOKENS)
        self.ledger = Ledger()
        self.queued: set[Flow] = set()
        self.evictions = 0
        self._pacer = Pacer(solo_step_s)
        self._admitting = True
        self._on_trial: list[Sequence] = []
        self._step_tokens = limits.max_num_batched_tokens
        self._good_steps = 0

    @property
    def on_trial(self) -> str | None:
        """The job that the next step holds alone."""
        return self._on_trial[0].request.id.job if self._on_trial else None

    def add(self, request: Request) -> None:
        guide = self._guides(request) if self._guides and request.sampling.grammar else None
        sequence = Sequence(request, guide)
        assert 0 < len(sequence.token_ids) < self.limits.max_model_len
        self.sequences[request.id] = sequence
        if request.on_trial:
            self._on_trial.append(sequence)

    def abort(self, sequence_id: SequenceId) -> None:
        if sequence := self.sequences.pop(sequence_id, None):
            self.pool.release(sequence)
            if sequence in self._on_trial:
                self._on_trial.remove(sequence)

    def plan(self) -> list[Chunk]:
        """The next step. It need not be run: only `record` moves sequences on."""
        budget = Budget(self.limits.max_num_seqs, self._step_tokens, self._pacer.tokens)
        present = self._on_trial or self.sequences.values()
        runnable = [each for each in present if each.guide is None or each.guide.ready]
        while runnable:
            self._admitting = True
            if chunks := plan_step(runnable, self.ledger, budget, self._find_memory):
                return chunks
            # Every holder needs one more block and none may take another's. The last gives way.
            self._evict(self._holders_last_first()[0])
        return []

    def shrink(self, chunks: list[Chunk]) -> int:
        """This step did not fit in memory. Returns the new size, which is 0 if none can."""
        self._step_tokens, self._good_steps = sum(chunk.tokens for chunk in chunks) // 2, 0
        return self._step_tokens

    def may_interrupt(self, chunks: list[Chunk]) -> bool:
        """Whether this step should be dropped if an urgent request arrives while it runs."""
        urgent = any(chunk.sequence.urgent for chunk in chunks)
        return not urgent and self.ledger.rules.discipline != "fcfs"

    def record(self, chunks: list[Chunk], sampled: list[int], seconds: float) -> Report:
        """Take in a step's result: one token for each chunk that samples, in order."""
        urgent = [chunk.sequence for chunk in chunks if chunk.sequence.urgent]
        if urgent and all(sequence.decoding for sequence in urgent):
            self._pacer.observe(sum(chunk.tokens for chunk in chunks), seconds)

        self._good_steps += 1
        if not self._good_steps % _REGROW_AFTER_STEPS:
            grown = self._step_tokens + 1 + self._step_tokens // 8
            self._step_tokens = min(grown, self.limits.max_num_batched_tokens)

        satisfied = {chunk.sequence for chunk in chunks if chunk.samples}
        if satisfied:
            self._on_trial.clear()
        unserved = {
            each.request.standing.flow for each in self.sequences.values() if each not in satisfied
        }
        report = Report([], [], unserved)
        new_tokens = iter(sampled)
        for sequence, tokens in chunks:
            if unpaid := sequence.unpaid(tokens):
                sequence.prefilled += unpaid
                report.prefilled.append((sequence.request.id, unpaid))
            sequence.computed += tokens
            self.ledger.charge(sequence.request.standing.flow, unpaid, sequence in satisfied)
            if sequence not in satisfied:
                continue
            token_id = next(new_tokens)
            if sequence.guide and sequence.guide.problem:
                self.abort(sequence.request.id)
                report.stuck.append((sequence.request.id, sequence.guide.problem))
            else:
                report.tokens.append(self._append(sequence, token_id))
        self.ledger.settle(unserved | self.queued, seconds)
        return report

    def _append(self, sequence: Sequence, token_id: int) -> Token:
        sequence.token_ids.append(token_id)
        request = sequence.request
        if token_id in request.sampling.ending_token_ids:
            reason = "stop"
        elif (
            sequence.generated >= request.sampling.max_tokens
            or len(sequence.token_ids) >= self.limits.max_model_len
        ):
            reason = "length"
        else:
            if sequence.guide:
                sequence.guide.advance(token_id)
            return Token(request.id, token_id, None)
        self.abort(request.id)
        return Token(request.id, token_id, reason)

    def _find_memory(self, sequence: Sequence, planned: Collection[Sequence]) -> bool:
        pool = self.pool
        missing = pool.missing(sequence)
        if not missing:
            return True
        newcomer = not sequence.blocks
        if newcomer and not self._admitting:
            return False
        # A newcomer leaves each holder a block to grow into, or it would soon be evicted again.
        spare = int(newcomer)
        short = missing + spare * pool.holders - pool.free
        victims: list[Sequence] = []
        for other in self._holders_last_first() if short > 0 else ():
            if other not in planned and self.ledger.outranks(
                sequence.request.standing, other.request.standing
            ):
                victims.append(other)
                short -= len(other.blocks) + spare
                if short <= 0:
                    break
        if short > 0:
            # Memory that comes free is kept for this one, not given to those behind it.
            self._admitting = False
            return False
        for victim in victims:
            self._evict(victim)
        pool.grow(sequence)
        return True

    def _holders_last_first(self) -> list[Sequence]:
        holders = [each for each in self.sequences.values() if each.blocks]
        holders.sort(key=lambda each: (each.request.standing.priority, each.request.arrived_at))
        return holders[::-1]

    def _evict(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        self.evictions += 1
