"""One worker of the simulator: the real dispatcher and scheduler, with a formula for time."""

from functools import partial
from typing import NamedTuple

from ..core.dispatch.dispatcher import Dispatcher
from ..core.dispatch.fleet import Fleet
from ..core.dispatch.room import Holding
from ..core.partitions.summaries import Elsewhere
from ..engine.interface import Limits, Request, SequenceId
from ..engine.scheduler.scheduler import Scheduler
from ..engine.scheduler.sequence import Chunk
from ..schemas import wire
from ..schemas.inference.sampling import Sampling
from ..schemas.jobs import JobState
from .simulated_world import World

TICK_S = 0.25

# Workers publish output this often. Real ones do so at each step for a job that is watched.
_PUBLISH_S = 2.0


class _AgreeingFleet(Fleet):
    """A fleet whose workers share each preference, which real ones all work out alike."""

    def __init__(self, name: str, capacity: wire.Capacity, shared: dict[str, str | None]) -> None:
        super().__init__(name, capacity)
        self._shared = shared

    def choose(self, job: JobState) -> str | None:
        if job.id not in self._shared:
            self._shared[job.id] = super().choose(job)
        return self._shared[job.id]


class _Run(NamedTuple):
    holding: Holding
    # For each choice, how many tokens it has made, and how many of them are published.
    made: list[int]
    published: list[int]


class SimulatedWorker:
    def __init__(
        self, world: World, name: str, capacity: wire.Capacity, preferred: dict[str, str | None]
    ) -> None:
        hardware = self._hardware = world.scenario.hardware
        limits = Limits(
            hardware.slots, hardware.max_step_tokens, hardware.kv_tokens, hardware.kv_tokens
        )
        self.name = name
        self.dispatcher = Dispatcher(name, capacity)
        self.dispatcher.fleet = _AgreeingFleet(name, capacity, preferred)
        self.scheduler = Scheduler(limits, hardware.step_s + hardware.token_s)
        self.elsewhere = Elsewhere()
        self._is_up = True
        self._world = world
        self._claimed: list[Holding] = []
        self._running: dict[str, _Run] = {}
        self._published_at = self._step_began = world.now
        self.step: list[Chunk] = []

    def observe(self, job: JobState, event: wire.Event | None) -> None:
        self.dispatcher.observe(job, event)
        if job.id in self._running and job.owner != self.name:
            self._stop(job.id)
        elif job.id in self._running and isinstance(event, wire.Moved):
            holding = self._running[job.id].holding
            for choice in range(job.spec.choices):
                self.scheduler.move(SequenceId(job.id, holding.attempt, choice), holding.standing)

    def hand_back(self) -> None:
        self._is_up, self.step = False, []
        events = [event for job_id in self._running for event in self._output(job_id)]
        held = self.dispatcher.held.items()
        self._world.publish([*events, *(wire.Released(n, h.attempt, self.name) for n, h in held)])

    def tick(self) -> None:
        if not self._is_up:
            return
        world, dispatcher = self._world, self.dispatcher
        dispatcher.set_rules(self.elsewhere.scaled(world.rules))
        dispatcher.settle(world.now)
        for holding in dispatcher.surplus(world.now):
            if (job_id := holding.job.id) in self._running:
                world.publish(
                    [*self._output(job_id), wire.Released(job_id, holding.attempt, self.name)]
                )
                self._stop(job_id)
        if world.now - self._published_at >= _PUBLISH_S:
            self._published_at = world.now
            world.publish([event for job_id in self._running for event in self._output(job_id)])
        self._share_ledger()
        self.claim()
        world.after(TICK_S, self.tick)

    def claim(self) -> None:
        claims = self.dispatcher.claim(self._world.now)
        self._claimed += claims
        self._world.publish([wire.Started(each.job.id, each.attempt, self.name) for each in claims])

    def is_concerned(self, queued: list[JobState], is_alone: bool) -> bool:
        """Whether to try a claim at once. Leaving other jobs to a tick keeps runs quick."""
        wanted = set(map(self.dispatcher.fleet.preferred, queued))
        has_room = len(self.dispatcher.held) < self._hardware.slots
        return self.name in wanted or (None in wanted and (has_room or is_alone))

    def start_won_claims(self) -> bool:
        """Starts the jobs whose claims it won. Returns whether it had made any claims."""
        claimed, self._claimed = self._claimed, []
        requests: list[Request] = []
        for holding in claimed:
            job, spec = holding.job, holding.job.spec
            if (job.owner, job.attempt) != (self.name, holding.attempt):
                if self.dispatcher.held.get(job.id) is holding:
                    self.dispatcher.let_go(job)
                continue
            self._running[job.id] = _Run(holding, job.positions, job.positions)
            for index, choice in enumerate(job.choices):
                if choice.finish_reason:
                    continue
                request = Request(
                    id=SequenceId(job.id, job.attempt, index),
                    prompt=[0] * spec.prompt_tokens,
                    sampling=Sampling(spec.max_tokens),
                    standing=holding.standing,
                    arrived_at=job.created_at,
                    watched=spec.stream,
                    generated=list(choice.token_ids),
                )
                requests.append(request)
        if claimed:
            elapsed_s = self._world.now - self._step_began
            has_cause = any(self.scheduler.is_cause_to_interrupt(e, elapsed_s) for e in requests)
            drops_step = has_cause and self.scheduler.may_interrupt(self.step)
            for request in requests:
                self.scheduler.add(request)
            self._share_ledger()
            if not self.step or drops_step:
                self._begin_step()
        return bool(claimed)

    def _share_ledger(self) -> None:
        self.scheduler.ledger = self.dispatcher.ledger.copy()
        self.scheduler.queued = self.dispatcher.waiting_flows()

    def _stop(self, job_id: str) -> None:
        holding, made, _ = self._running.pop(job_id)
        for choice in range(len(made)):
            self.scheduler.abort(SequenceId(job_id, holding.attempt, choice))

    def _output(self, job_id: str) -> list[wire.Event]:
        holding, made, published = self._running[job_id]
        author, most = (job_id, holding.attempt, self.name), holding.job.spec.max_tokens
        events: list[wire.Event] = [
            wire.Output(*author, n, start, [0] * (end - start), "", "stop" if end == most else None)
            for n, (start, end) in enumerate(zip(published, made, strict=True))
            if end > start
        ]
        published[:] = made
        return events

    def _begin_step(self) -> None:
        self.step, self._step_began = self.scheduler.plan(), self._world.now
        if self.step:
            tokens = sum(chunk.tokens for chunk in self.step)
            seconds = self._hardware.step_s + tokens * self._hardware.token_s
            self._world.after(seconds, partial(self._end_step, self.step, seconds))

    def _end_step(self, chunks: list[Chunk], seconds: float) -> None:
        if chunks is not self.step:
            return
        world, dispatcher = self._world, self.dispatcher
        world.busy_s += seconds
        report = self.scheduler.record(chunks, [0] * len(chunks), seconds)
        prefill = sum(chunk.tokens for chunk in chunks if not chunk.decodes)
        world.recomputed_tokens += prefill - sum(tokens for _, tokens in report.prefilled)
        for sequence_id, tokens in report.prefilled:
            self._charge(sequence_id, tokens, 0)
        freed = False
        for token in report.tokens:
            if holding := self._charge(token.id, 0, 1):
                job, made = holding.job, self._running[token.id.job].made
                made[token.id.choice] += 1
                if holding.generated == 1:
                    world.results[world.flow_of[job.id]].first_token_s.append(
                        world.now - job.created_at
                    )
                if token.finish_reason and min(made) == job.spec.max_tokens:
                    done = wire.Completed(job.id, holding.attempt, self.name, made)
                    world.publish([*self._output(job.id), done])
                    del self._running[job.id]
                    dispatcher.let_go(job)
                    freed = True
        dispatcher.settle(world.now, report.unserved)
        if freed:
            self.claim()
        self._begin_step()

    def _charge(self, sequence_id: SequenceId, prompt: int, output: int) -> Holding | None:
        run = self._running.get(sequence_id.job)
        if run is None or (holding := run.holding).attempt != sequence_id.attempt:
            return None
        world = self._world
        self.dispatcher.charge(sequence_id.job, prompt, output, world.now)
        world.results[world.flow_of[sequence_id.job]].work += world.rules.work(prompt, output)
        return holding
