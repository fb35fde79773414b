"""A fleet on a virtual clock.

Admission, the fold, the dispatcher and the engine's scheduler are the real code. Only the log and
the model are stand-ins: a fixed delay, and a formula for a step's time.
"""

import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..core.admission import Admission
from ..core.backlog import Backlog
from ..core.demand import Demand
from ..core.dispatch.dispatcher import Dispatcher
from ..core.dispatch.fleet import Fleet
from ..core.dispatch.room import Holding
from ..core.fold import expiry, fold
from ..engine.interface import Limits, Request, SequenceId
from ..engine.scheduler.scheduler import Scheduler
from ..engine.scheduler.sequence import Chunk
from ..schemas import wire
from ..schemas.errors import Refusal
from ..schemas.flows import Flow
from ..schemas.jobs import MAX_LIFE_S, JobState, Status
from ..schemas.lanes import TOP_PRIORITY, USUAL_PRIORITY, Lane
from ..schemas.sampling import Sampling
from .scenario import FlowResult, Scenario, Traffic

_FINGERPRINT = wire.Fingerprint("", "", "")
_TICK_S = 0.25

# Workers publish output this often. Real ones do so at each step for a job that is watched.
_PUBLISH_S = 2.0


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.now = scenario.starts_at
        self.results: dict[Flow, FlowResult] = defaultdict(FlowResult)
        self.live: dict[str, JobState] = {}
        self.claims = self.claims_lost = self.recomputed_tokens = 0
        self.rules = scenario.policy.share_rules(self.now, 0)
        self.backlog = Backlog(self.rules)
        self._admission = Admission(self.backlog)
        self._demand = Demand(self.backlog)
        self._rng = random.Random(scenario.seed)
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._unread: list[wire.Event] = []
        # The flow under which a job is reported, which the interactive quota does not change.
        self.flow_of: dict[str, Flow] = {}

        self.preference: dict[str, str | None] = {}
        self.workers: list[SimulatedWorker] = []
        self.busy_s = self.up_s = 0.0
        for _ in range(scenario.workers):
            self.add_worker()
        for traffic in scenario.traffic:
            self._expect(traffic)
        self._sweep()

    def run(self, seconds: float) -> None:
        until = self.now + seconds
        while self._agenda and self._agenda[0][0] <= until:
            at, _, action = heapq.heappop(self._agenda)
            self._advance(at)
            action()
        self._advance(until)

    def after(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._serial), action))

    def add_worker(self) -> None:
        hardware = self.scenario.hardware
        capacity = wire.Capacity(
            "", _FINGERPRINT, hardware.slots, hardware.kv_tokens, hardware.kv_tokens
        )
        new = SimulatedWorker(self, f"worker-{self._rng.getrandbits(48):012x}", capacity)
        new.dispatcher.set_rules(self.rules)
        for job in self.live.values():
            new.dispatcher.observe(job, None)
        for other in self.workers:
            other.dispatcher.fleet.peers[new.name] = new.dispatcher.fleet.peers[other.name] = (
                capacity
            )
        self.workers.append(new)
        self.after(self._rng.random() * _TICK_S, new.tick)

    def remove_worker(self) -> None:
        gone = self.workers.pop()
        gone.hand_back()
        for other in self.workers:
            del other.dispatcher.fleet.peers[gone.name]

    def workers_needed(self) -> int:
        running = (len(self.live) - len(self.backlog)) / self.scenario.hardware.slots
        return self._demand.workers_needed(self.now, min(running, len(self.workers)), (), ())

    def publish(self, events: list[wire.Event]) -> None:
        if events and not self._unread:
            self.after(self.scenario.hardware.log_delay_s, self._deliver)
        self._unread += events

    def submit(self, flow: Flow, prompt_tokens: int, output_tokens: int, n: int = 1) -> str | None:
        """The job's id, unless it was refused."""
        policy, serial = self.scenario.policy, next(self._serial)
        job_id = f"job-{serial}"
        try:
            reservation = self._admission.admit(job_id, *flow, prompt_tokens, policy, self.now)
        except Refusal:
            self.results[flow].jobs["refused"] += 1
            return None
        self.results[flow].jobs["accepted"] += 1
        self.flow_of[job_id] = flow
        demoted = reservation.lane is not flow.lane
        spec = wire.Accepted(
            id=job_id,
            url=wire.Route.COMPLETIONS,
            tenant=flow.tenant,
            lane=reservation.lane,
            priority=(TOP_PRIORITY if demoted else USUAL_PRIORITY)[reservation.lane],
            ttl_s=policy.ttl_s(flow.lane),
            timeout_s=MAX_LIFE_S,
            keep_s=0,
            sent_at=self.now,
            ticket_offset=serial,
            fingerprint=_FINGERPRINT,
            prompt_lengths=(prompt_tokens,),
            max_tokens=output_tokens,
            n=n,
            affinity=self._rng.getrandbits(32),
            stream=flow.lane is Lane.INTERACTIVE,
            demoted=demoted,
        )
        self.publish(
            [wire.Shed(reservation.displaces.id), spec] if reservation.displaces else [spec]
        )
        return job_id

    def _advance(self, to: float) -> None:
        self.up_s += (to - self.now) * len(self.workers)
        self.now = to

    def _expect(self, traffic: Traffic) -> None:
        delay_s = self._rng.expovariate(traffic.jobs_per_s)
        if self.now + delay_s < self.scenario.starts_at + self.scenario.duration_s:
            self.after(delay_s, partial(self._arrive, traffic))

    def _arrive(self, traffic: Traffic) -> None:
        prompt, output = (
            max(1, round(tokens * self._rng.uniform(0.5, 1.5)))
            for tokens in (traffic.prompt_tokens, traffic.output_tokens)
        )
        self.submit(Flow(traffic.lane, traffic.tenant), prompt, output)
        self._expect(traffic)

    def _sweep(self) -> None:
        self.rules = self.scenario.policy.share_rules(self.now, len(self.backlog))
        self.backlog.set_rules(self.rules)
        self._demand.rules = self.rules
        self._demand.tick(self.now, len(self.workers), ())
        self.publish([expiry(job) for job in self.live.values() if job.deadline < self.now])
        self.after(1.0, self._sweep)

    def _deliver(self) -> None:
        events, self._unread = self._unread, []
        queued: list[JobState] = []
        for event in events:
            job = fold(self.live.get(event.id), event, self.now)
            if isinstance(event, wire.Started):
                self.claims += 1
                self.claims_lost += job is None
            if job is not None:
                self._record(job, event)
                self.preference.clear()
                queued += [job] if job.status is Status.QUEUED else []
                for worker in self.workers:
                    worker.observe(job, event)
        changed = not all(isinstance(event, wire.Output) for event in events)
        for worker in self.workers if changed else ():
            if worker.start_won_claims() or worker.is_concerned(queued):
                worker.claim()

    def _record(self, job: JobState, event: wire.Event) -> None:
        self._demand.track(job)
        if job.status is Status.QUEUED:
            self.backlog.add(job)
        else:
            self.backlog.discard(job.id)
        self._demand.observe(job, event, self.now)
        self._admission.observe(job, event, self.scenario.policy)
        self.live[job.id] = job
        if job.ended:
            del self.live[job.id]
            self.results[self.flow_of.pop(job.id)].jobs[job.status] += 1


class _AgreeingFleet(Fleet):
    """All workers reach the same preference, so here only the first works it out."""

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
    def __init__(self, simulation: Simulation, name: str, capacity: wire.Capacity) -> None:
        hardware = self._hardware = simulation.scenario.hardware
        limits = Limits(
            hardware.slots, hardware.max_step_tokens, hardware.kv_tokens, hardware.kv_tokens
        )
        self.name = name
        self.dispatcher = Dispatcher(name, capacity)
        self.dispatcher.fleet = _AgreeingFleet(name, capacity, simulation.preference)
        self.scheduler = Scheduler(limits, hardware.step_s + hardware.token_s)
        self._is_up = True
        self._world = simulation
        self._claimed: list[Holding] = []
        self._running: dict[str, _Run] = {}
        self._published_at = simulation.now
        self.step: list[Chunk] = []
        self._aborted: list[SequenceId] = []

    def observe(self, job: JobState, event: wire.Event) -> None:
        self.dispatcher.observe(job, event)
        if job.id in self._running and job.owner != self.name:
            self._stop(job.id)

    def hand_back(self) -> None:
        self._is_up, self.step = False, []
        events = [event for job_id in self._running for event in self._output(job_id)]
        held = self.dispatcher.held.items()
        self._world.publish([*events, *(wire.Released(n, h.attempt, self.name) for n, h in held)])

    def tick(self) -> None:
        if not self._is_up:
            return
        world, dispatcher = self._world, self.dispatcher
        dispatcher.set_rules(world.rules)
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
        world.after(_TICK_S, self.tick)

    def claim(self) -> None:
        claims = self.dispatcher.claim(self._world.now)
        self._claimed += claims
        self._world.publish([wire.Started(each.job.id, each.attempt, self.name) for each in claims])

    def is_concerned(self, queued: list[JobState]) -> bool:
        """A real worker looks after every event. Leaving the rest to a tick keeps runs quick."""
        wanted = set(map(self.dispatcher.fleet.preferred, queued))
        has_room = len(self.dispatcher.held) < self._hardware.slots
        return self.name in wanted or (
            None in wanted and (has_room or len(self._world.workers) < 2)
        )

    def start_won_claims(self) -> bool:
        """Returns whether there were any claims to settle."""
        claimed, self._claimed = self._claimed, []
        requests: list[Request] = []
        urgent = False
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
                urgent |= self.scheduler.is_cause_to_interrupt(request)
                requests.append(request)
        if claimed:
            drops_step = urgent and self.scheduler.may_interrupt(self.step)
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
        self._aborted += (SequenceId(job_id, holding.attempt, n) for n in range(len(made)))

    def _output(self, job_id: str) -> list[wire.Event]:
        holding, made, published = self._running[job_id]
        author, most = (job_id, holding.attempt, self.name), holding.job.spec.max_tokens
        events: list[wire.Event] = [
            wire.Output(
                *author, n, start, [0] * (end - start), "", "length" if end == most else None
            )
            for n, (start, end) in enumerate(zip(published, made, strict=True))
            if end > start
        ]
        published[:] = made
        return events

    def _begin_step(self) -> None:
        while self._aborted:
            self.scheduler.abort(self._aborted.pop())
        self.step = self.scheduler.plan()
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
