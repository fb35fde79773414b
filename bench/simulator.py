"""A fleet on a virtual clock.

Admission, the fold, the decisions about partitions, the dispatcher and the engine's scheduler are
the real code. Only the log and the model are stand-ins: a fixed delay, and a formula for a step.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from ..core.folds.fold import expiry, fold, fold_output
from ..core.folds.progress import Progress
from ..core.queue import JobQueue
from ..schemas import wire
from ..schemas.compact import Run
from ..schemas.errors import Refusal
from ..schemas.flows import Flow
from ..schemas.jobs import MAX_LIFE_S, JobState, Status
from ..schemas.lanes import TOP_PRIORITY, USUAL_PRIORITY, Lane
from .scenario import Scenario, Traffic
from .simulated_partitions import Partitions
from .simulated_worker import TICK_S, SimulatedWorker
from .simulated_world import World

_FINGERPRINT = wire.Fingerprint("", "", "")


class Simulation(World):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario, self._deliver)
        self.claims = self.claims_lost = 0
        self.queue = JobQueue()
        self.backlog = self.queue.backlog
        self._rng = random.Random(scenario.seed)
        self._preferred: dict[str, str | None] = {}
        self.workers: list[SimulatedWorker] = []
        self.partitions = Partitions(self, self.workers)
        # Called after each valid event, and after each valid output.
        self.listeners: list[Callable[[JobState, wire.Event], None]] = []
        self.output_listeners: list[Callable[[Progress], None]] = [self.queue.demand.on_output]
        self.up_s = 0.0
        for _ in range(scenario.workers):
            self._new_worker()
        self.partitions.beat()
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

    def add_worker(self) -> None:
        self._new_worker()
        self.partitions.regroup()

    def _new_worker(self) -> None:
        hardware = self.scenario.hardware
        capacity = wire.Capacity(
            "", _FINGERPRINT, hardware.slots, hardware.kv_tokens, hardware.kv_tokens
        )
        name = f"worker-{self._rng.getrandbits(48):012x}"
        new = SimulatedWorker(self, name, capacity, self._preferred)
        new.dispatcher.set_rules(self.rules)
        self.workers.append(new)
        self.after(self._rng.random() * TICK_S, new.tick)

    def remove_worker(self) -> None:
        gone = self.workers.pop()
        gone.hand_back()
        self.partitions.regroup()

    def workers_needed(self) -> int:
        running = len(self.queue.running) / self.scenario.hardware.slots
        return self.queue.demand.workers_needed(self.now, min(running, len(self.workers)), (), ())

    def submit(
        self,
        flow: Flow,
        prompt_tokens: int,
        output_tokens: int,
        n: int = 1,
        conversation: int | None = None,
        partition: int | None = None,
    ) -> str | None:
        """Submits a job, and returns its id unless it was refused."""
        policy, serial = self.scenario.policy, next(self._serial)
        job_id, admission = f"job-{serial}", self.queue.admission
        try:
            reservation = admission.admit(job_id, *flow, prompt_tokens, policy, self.now)
        except Refusal:
            self.results[flow].jobs["refused"] += 1
            return None
        demoted = reservation.lane is not flow.lane
        affinity = self._rng.getrandbits(32) if conversation is None else conversation
        if partition is None:
            partition = self.partitions.placer.place(flow.lane, affinity)
        spec = replace(
            self._accepted(job_id, serial, flow, prompt_tokens, output_tokens),
            lane=reservation.lane,
            priority=(TOP_PRIORITY if demoted else USUAL_PRIORITY)[reservation.lane],
            n=n,
            affinity=affinity,
            is_turn=conversation is not None,
            partition=partition,
            demoted=demoted,
        )
        self.publish(
            [wire.Shed(reservation.displaces.id), spec] if reservation.displaces else [spec]
        )
        return job_id

    def row(
        self, job_id: str, flow: Flow, prompt_tokens: int, output_tokens: int, row: wire.Row
    ) -> wire.Accepted:
        """The event of a batch's row, which faces no admission. The caller publishes it."""
        spec = self._accepted(job_id, next(self._serial), flow, prompt_tokens, output_tokens)
        return replace(spec, row=row)

    def _accepted(
        self, job_id: str, serial: int, flow: Flow, prompt_tokens: int, output_tokens: int
    ) -> wire.Accepted:
        self.results[flow].jobs["accepted"] += 1
        self.flow_of[job_id] = flow
        return wire.Accepted(
            id=job_id,
            url=wire.Route.COMPLETIONS,
            tenant=flow.tenant,
            lane=flow.lane,
            priority=USUAL_PRIORITY[flow.lane],
            ttl_s=self.scenario.policy.ttl_s(flow.lane),
            timeout_s=MAX_LIFE_S,
            keep_s=0,
            sent_at=self.now,
            ticket_offset=serial,
            fingerprint=_FINGERPRINT,
            prompt_lengths=(prompt_tokens,),
            max_tokens=output_tokens,
            stream=flow.lane is Lane.INTERACTIVE,
        )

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
        self.queue.tend(self.now, self.scenario.policy, len(self.workers), ())
        self.rules = self.queue.rules
        self.publish([expiry(job) for job in self.queue.overdue(self.now, len(self.live))])
        self.after(1.0, self._sweep)

    def _deliver(self, events: list[wire.Event]) -> None:
        queued: dict[int, list[JobState]] = defaultdict(list)
        changed: dict[SimulatedWorker, None] = {}
        followers = self.partitions.followers
        for event in events:
            known = self.live.get(event.id)
            if isinstance(event, wire.Output):
                if known:
                    progress = fold_output(event.worker, [(known, Run.of(event))], self.now)
                    for on_output in self.output_listeners:
                        on_output(progress)
                    self._preferred.clear()
                    for worker in followers[known.spec.partition]:
                        worker.dispatcher.on_output(progress)
                continue
            job = fold(known, event, self.now)
            if isinstance(event, wire.Started):
                self.claims += 1
                self.claims_lost += job is None
            if job is not None:
                self._record(job, event)
                self._preferred.clear()
                queued[job.spec.partition] += [job] if job.status is Status.QUEUED else []
                for worker in followers[job.spec.partition]:
                    worker.observe(job, event)
                for listener in self.listeners:
                    listener(job, event)
            # Of a job that has ended, it is no longer known where it was.
            about = job or known
            changed |= dict.fromkeys(followers[about.spec.partition] if about else self.workers)
        for worker in changed:
            news = [job for number in worker.dispatcher.partitions for job in queued[number]]
            if worker.start_won_claims() or worker.is_concerned(news, len(self.workers) < 2):
                worker.claim()

    def _record(self, job: JobState, event: wire.Event) -> None:
        self.queue.observe(job, event, self.scenario.policy)
        self.queue.demand.observe(job, event, self.now)
        self.live[job.id] = job
        if job.ended:
            del self.live[job.id]
            self.results[self.flow_of.pop(job.id)].jobs[job.status] += 1
