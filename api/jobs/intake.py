"""Accepts a prepared job: admits it, writes its ticket, then publishes `accepted`.

A job that moves to another lane is admitted here too.
"""

import asyncio
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from ...broker.control import Control
from ...broker.events import Events
from ...broker.log import WRITE_TIMEOUT_S
from ...core.folds.moves import move_event
from ...core.partitions.layout import Address
from ...core.queue import JobQueue
from ...core.roster import HEARTBEAT_S
from ...schemas import wire
from ...schemas.errors import BrokerUnavailable, RecordTooLarge, Refusal
from ...schemas.jobs import JobState
from ...schemas.lanes import Lane, lane_of
from ...schemas.policy import Caller
from ...store.views import Views
from ...telemetry import traces
from ...telemetry.job_log import log_job
from ...telemetry.metrics import Metrics
from ...text.model import Model
from ..partitions.directory import Directory, Misplaced
from ..partitions.overview import Overview
from ..partitions.queries import CountOutput
from ..usage.budgets import Budgets
from .lookup import Found
from .preparer import PreparedJob
from .rate_limits import RateLimits
from .sweeper import Sweeper
from .ticket_writer import TicketWriter

# A replica that is this far behind the log would not see its own write in time.
_MAX_LAG_S = WRITE_TIMEOUT_S - 1

# A move is void if another replica's move of the same job lands first. It is then made again.
_MOVE_TRIES = 3

# A job that has to wait in a partition which this replica does not follow keeps its reservation
# for this long. By then a summary counts it.
_SUMMARISED_S = 1.5 * HEARTBEAT_S


@dataclass(frozen=True)
class Intake:
    queues: Mapping[str, JobQueue]
    views: Mapping[str, Views]
    events: Events
    directory: Directory
    overview: Overview
    control: Control
    writer: TicketWriter
    sweeper: Sweeper
    metrics: Metrics
    budgets: Budgets
    rate_limits: RateLimits = field(default_factory=RateLimits)
    _moving: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def precheck(
        self, caller: Caller, model: Model | None = None, lane: Lane | None = None
    ) -> None:
        """Refuses what is certain to be refused, before work is spent on it."""
        name, now = model.name if model else next(iter(self.queues)), self.events.status.now()
        with self._counted(name, lane or caller.settings.default_lane or caller.settings.max_lane):
            self.budgets.check(caller.tenant)
            self.rate_limits.check(caller, 1, now)
            if lane:
                self.queues[name].admission.check(lane, caller.tenant, self.control.policy, now)

    async def accept(self, prepared: PreparedJob, keyed: tuple[Address, str] | None) -> Found:
        """Returns once the broker has acknowledged the job.

        `keyed` has the address and the digest for an Idempotency-Key, and may lead to `Misplaced`.
        """
        model, lane = prepared.model, lane_of(prepared.priority)
        address, digest = keyed or (self.overview.place(prepared), None)
        counted = self._counted(model.name, lane)
        with counted, traces.submission(prepared.traceparent, address.id) as traceparent:
            if traceparent != prepared.traceparent:
                prepared = dataclasses.replace(prepared, traceparent=traceparent)
            with self.budgets.reserve(prepared.caller.tenant, address.id, prepared.rendered):
                found = await self._accept(prepared, address, digest)
        log_job(found.job, "accepted", request_id=prepared.rendered.options.request_id)
        return found

    async def move(self, caller: Caller, found: Found, priority: int) -> None:
        """Returns once the job has that priority, or the nearest that the lane's quota allows."""
        if found.job.spec.row:
            raise Refusal(409, "job_in_batch", "A row's lane follows from its batch's `finish_by`.")
        self.events.status.require_connection()
        async with self._moving.setdefault(found.job.id, asyncio.Lock()):
            # Another replica may have moved it a moment ago.
            await self.directory.refresh(found.model.name, found.job)
            for _ in range(_MOVE_TRIES):
                if found.job.ended or found.job.deadline < self.events.status.now():
                    raise Refusal(409, "job_ended", "A job that has ended cannot be moved.")
                with self._counted(found.model.name, lane_of(priority)):
                    if await self._move(caller, found.model.name, found.job, priority):
                        return
        message = "Other requests are moving this job."
        raise Refusal(409, "job_being_moved", message, retry_after_s=1)

    def on_end(self, job: JobState) -> None:
        self.sweeper.forget(job.id)
        self._settle(job.id, job.output_tokens)

    async def run(self) -> None:
        """Charges for the output of jobs whose ends this replica does not see."""
        while True:
            await asyncio.sleep(2 * HEARTBEAT_S)
            for (model, partition), ids in self.rate_limits.unsettled().items():
                with suppress(BrokerUnavailable):
                    if not self.directory.follows(model, partition):
                        answer = await self.directory.ask(CountOutput(model, (partition,), ids=ids))
                        for job_id, tokens in answer.numbers.items():
                            self._settle(job_id, tokens)

    def _settle(self, job_id: str, output_tokens: int) -> None:
        self.rate_limits.settle(
            job_id, output_tokens, self.control.policy, self.events.status.now()
        )

    async def _accept(self, prepared: PreparedJob, address: Address, digest: str | None) -> Found:
        caller, model, now = prepared.caller, prepared.model.name, self.events.status.now()
        admission, job_id = self.queues[model].admission, address.id
        tokens, lane = sum(map(len, prepared.rendered.prompts)), lane_of(prepared.priority)
        self.events.status.require_current(_MAX_LAG_S)
        self.views[model].require_disk()
        self.rate_limits.check(caller, tokens, now)
        admit = admission.admit_scheduled if prepared.start_at else admission.admit
        place = admit(job_id, lane, caller.tenant, tokens, self.control.policy, now)
        self.rate_limits.charge(caller, tokens, (model, address))
        held_s = 0.0
        try:
            spec = await self.writer.write(prepared, place.lane, address, digest)
            if not (answer := await self.directory.create(model, spec)).jobs:
                raise BrokerUnavailable("the job reached it too late")
            (job,) = answer.jobs
            # Another replica's job with the same Idempotency-Key may have made this one void.
            if (victim := place.displaces) and job.spec == spec:
                with suppress(BrokerUnavailable):
                    await self.events.publish(model, victim.spec.partition, [wire.Shed(victim.id)])
            position = answer.numbers.get(job_id)
            if (position or 0) > 1 or job.is_scheduled:
                held_s = _SUMMARISED_S
            return Found(prepared.model, job, position)
        except (BrokerUnavailable, Refusal, Misplaced, asyncio.CancelledError):
            self.rate_limits.forget(job_id)
            # With a key, a retry finds the job if the write did land. Without, nobody would.
            if digest is None:
                self.sweeper.abandon(
                    model, address, "Its client was told that it was not accepted."
                )
            raise
        finally:
            if held_s:
                asyncio.get_running_loop().call_later(held_s, admission.release, job_id)
            else:
                admission.release(job_id)

    async def _move(self, caller: Caller, model: str, job: JobState, priority: int) -> bool:
        """Publishes one move, and returns False if it was void."""
        if priority == job.spec.priority:
            return True
        admission, policy = self.queues[model].admission, self.control.policy
        lane, now = lane_of(priority), self.events.status.now()
        self.events.status.require_current(_MAX_LAG_S)
        self.rate_limits.check(caller, 0, now)
        if lane is not job.spec.lane:
            lane = admission.admit_move(job, lane, policy, now)
        self.rate_limits.charge(caller, 0, None)
        event = move_event(job, priority, lane, policy, now)
        try:
            await self.directory.change(model, job, [event])
        finally:
            admission.release(job.id)
        if is_moved := job.spec.priority == event.priority:
            log_job(job, "moved", priority=event.priority)
        return is_moved

    @contextmanager
    def _counted(self, model: str, lane: Lane) -> Iterator[None]:
        try:
            yield
        except (Refusal, BrokerUnavailable) as error:
            known = error.refusal() if isinstance(error, RecordTooLarge) else error
            reason = known.reason or known.code if isinstance(known, Refusal) else None
            self.metrics.refuse(model, lane, reason or "broker_unavailable")
            raise
