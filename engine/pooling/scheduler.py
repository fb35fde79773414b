"""Decides which inputs one step computes. Does no tensor work.

An input is computed whole, and leaves nothing behind, so there is no memory to share out. A step is
filled input by input, for whichever line the policy ranks first. While a step runs, it can be
paused between two layers for a step of interactive jobs that are due before it. Only a job that
is no longer than a step does that, since a longer one loses little by waiting for the step's end.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.ledger import Ledger
from ...core.queue_policy import QueuePolicy, Schedulable, next_lines
from ...schemas.flows import Flow, Standing
from ...schemas.lanes import Lane
from ..interface import Failure, Limits, Pooled, PoolingRequest, Report, SequenceId
from ..scheduler.pacer import StepLimit

# The most steps that are under way at once, all but one of them paused.
_MAX_DEPTH = 3


class PoolingJob(Schedulable):
    def __init__(self, request: PoolingRequest) -> None:
        self.request = request
        self.done = 0
        self.tokens_left = sum(map(len, request.inputs))


class InputRange(NamedTuple):
    """A job's inputs from `start` up to `end`, to be computed in one step."""

    job: PoolingJob
    start: int
    end: int
    tokens: int

    @property
    def inputs(self) -> list[list[int]]:
        return self.job.request.inputs[self.start : self.end]


class PoolingScheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.sequences: dict[SequenceId, PoolingJob] = {}
        self.ledger = Ledger()
        self.queued: set[Flow] = set()
        self._under_way: list[list[InputRange]] = []
        self._step_limit = StepLimit(limits.max_num_batched_tokens)
        self._suspects: list[PoolingJob] = []
        self._was_trial = False

    @property
    def on_trial(self) -> str | None:
        """The job that the next step holds alone. Its steps alternate with everyone else's."""
        if self._under_way:
            return self._under_way[0][0].job.request.id.job if self._was_trial else None
        is_due = not self._was_trial or len(self._suspects) == len(self.sequences)
        return self._suspects[0].request.id.job if self._suspects and is_due else None

    def add(self, request: PoolingRequest) -> None:
        job = self.sequences[request.id] = PoolingJob(request)
        if request.on_trial:
            self._suspects.append(job)

    def abort(self, sequence_id: SequenceId) -> None:
        if (job := self.sequences.pop(sequence_id, None)) and job.request.on_trial:
            self._suspects.remove(job)

    def move(self, sequence_id: SequenceId, standing: Standing) -> None:
        if job := self.sequences.get(sequence_id):
            job.request = replace(job.request, standing=standing)

    def is_cause_to_interrupt(self, request: PoolingRequest, elapsed_s: float) -> bool:
        return request.standing.flow.lane is Lane.INTERACTIVE

    def begin(self) -> list[InputRange]:
        """Plan a step, which is under way until `end`. If it is empty, there is no step.

        While another is under way, only jobs that may overtake that one are taken.
        """
        if self._under_way:
            jobs = self._overtakers()
        else:
            self._was_trial = self.on_trial is not None
            others = (job for job in self.sequences.values() if not job.request.on_trial)
            jobs = self._suspects[:1] if self._was_trial else others
        if parts := self._fill(jobs, self._policy_ahead()):
            self._under_way.append(parts)
        return parts

    @property
    def is_under_way(self) -> bool:
        return bool(self._under_way)

    @property
    def is_contested(self) -> bool:
        """Whether the newest step should pause for another."""
        return bool(self._under_way and self._overtakers())

    @property
    def is_wanted(self) -> bool:
        """Whether any job of the newest step has not been aborted."""
        return any(self._holds(part.job) for part in self._under_way[-1])

    @property
    def unserved(self) -> set[Flow]:
        return {job.flow for job in self.sequences.values()}

    def end(self, results: list[bytes | Failure], seconds: float) -> Report:
        """Take in the newest step's result for each of its parts."""
        report = Report([], [], set())
        for part, result in zip(self._under_way.pop(), results, strict=True):
            job, sequence_id = part.job, part.job.request.id
            if not self._holds(job):
                continue
            if isinstance(result, Failure):
                report.failed.append(result)
                self.abort(sequence_id)
                continue
            job.done, job.tokens_left = part.end, job.tokens_left - part.tokens
            is_last = part.end == len(job.request.inputs)
            self.ledger.charge(job.flow, part.tokens, 0)
            report.prefilled.append((sequence_id, part.tokens))
            rows = part.end - part.start
            report.pooled.append(Pooled(sequence_id, part.start, rows, result, is_last))
            if is_last:
                self.abort(sequence_id)
        self._step_limit.note_success()
        report.unserved = self.unserved
        self.ledger.settle(report.unserved | self.queued, seconds)
        return report

    def shrink(self) -> int:
        """Drop the newest step, which did not fit in memory. Returns the new size of a step."""
        tokens = sum(part.tokens for part in self._under_way.pop())
        return self._step_limit.note_out_of_memory(max(2, tokens))

    def _holds(self, job: PoolingJob) -> bool:
        return self.sequences.get(job.request.id) is job

    def _policy_ahead(self) -> QueuePolicy:
        """The policy, on the ledger as it will be once the steps under way have ended."""
        ledger = self.ledger.copy()
        for step in self._under_way:
            for part in step:
                ledger.charge(part.job.flow, part.tokens, 0)
        return QueuePolicy.of(ledger)

    def _overtakers(self) -> list[PoolingJob]:
        """The queries that rank before the newest step's jobs, or rank equal and are shorter."""
        newest, step_tokens = self._under_way[-1], self._step_limit.tokens
        if (
            len(self._under_way) >= _MAX_DEPTH
            or self._was_trial
            or not QueuePolicy.of(self.ledger).favours_interactive
            or all(part.job.is_chat and part.job.tokens_left <= step_tokens for part in newest)
        ):
            return []
        busy = {part.job for step in self._under_way for part in step}
        longest = max(step_tokens, sum(part.tokens for part in newest))
        waiting = (job for job in self.sequences.values() if job.is_chat and job not in busy)
        queries = [e for e in waiting if e.tokens_left <= longest and not e.request.on_trial]
        if not queries:
            return []
        policy = self._policy_ahead()

        def place(job: PoolingJob) -> tuple[Any, ...]:
            standing = job.request.standing
            return policy.rank(standing), standing.priority, job.tokens_left

        bar = max(place(part.job) for part in newest)
        return [job for job in queries if place(job) < bar]

    def _fill(self, jobs: Iterable[PoolingJob], policy: QueuePolicy) -> list[InputRange]:
        """Hands out the step's tokens in the policy's order, charging its ledger on the way."""
        parts: dict[PoolingJob, InputRange] = {}
        room, ends_query = self._step_limit.tokens, False
        for line in next_lines(policy.lines(jobs), lambda e: policy.rank(e[0].request.standing)):
            job = line[0]
            _, start, end, tokens = parts.get(job) or InputRange(job, job.done, job.done, 0)
            inputs = job.request.inputs
            size = len(inputs[end]) if inputs else 0
            # A query shares its step only with other queries that end in it.
            ends_here = job.is_chat and job.tokens_left - tokens <= room
            if parts and (size > room or (ends_query and not ends_here)):
                break
            parts[job] = InputRange(job, start, end + 1, tokens + size)
            room -= size
            policy.ledger.charge(job.flow, size, 0)
            if end + 1 >= len(inputs):
                ends_query |= job.is_chat and policy.favours_interactive
                line.popleft()
        return list(parts.values())
