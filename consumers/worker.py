"""The worker: it claims what the dispatcher picks, feeds the engine, and publishes the output."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from ..broker.control import Control
from ..broker.events import Events
from ..broker.membership import Membership
from ..broker.tickets import BadTicket, Tickets
from ..broker.waiting import wait_for_event
from ..core.dispatch.dispatcher import Dispatcher
from ..core.dispatch.room import Holding
from ..core.folds.fold import expiry
from ..core.folds.progress import Progress
from ..core.partitions.summaries import Elsewhere, taken_elsewhere
from ..engine.interface import Engine, EngineCrashed, PoolingRequest, Report, Request, SequenceId
from ..schemas import wire
from ..schemas.errors import BrokerUnavailable, FatalError
from ..schemas.flows import Standing
from ..schemas.jobs import MODEL_CHANGED, JobState
from ..schemas.lanes import Lane
from ..store.files import FileStore
from ..store.views import Views
from ..telemetry.job_log import log_job
from ..text.model import Model
from .attempt import Attempt
from .generating import TextAttempt
from .partitions import WorkerRole
from .pooling import PoolingAttempt
from .publisher import Publisher

logger = logging.getLogger("fairlane.worker")

_TICK_S = 0.25
_GRACE_TICK_S = 0.05
_RETRY_S = 0.5

_JOBS_AT_ONCE = 1000
# API replicas get this long to say that a job's `start_at` has come.
_API_GRACE_S = 1.0
_CHANGED = "The model was replaced by one with another tokenizer. Submit the request again."

_Kind = TypeVar("_Kind", bound=Attempt)


class Worker:
    def __init__(
        self,
        *,
        model: Model,
        engine: Engine,
        views: Views,
        events: Events,
        membership: Membership,
        control: Control,
        tickets: Tickets,
        files: FileStore,
    ) -> None:
        limits = engine.limits
        membership.capacity = wire.Capacity(
            model.name,
            model.fingerprint,
            limits.max_num_seqs,
            limits.kv_tokens,
            limits.max_model_len,
            limits.is_upstream,
            refuses_images=limits.refuses_images,
            precision="upstream" if limits.is_upstream else limits.precision,
        )
        self._events = events
        self._status = events.status
        self._member = membership
        self._control = control
        self._model = model
        self._views = views
        self._engine = engine
        self._dispatcher = Dispatcher(membership.id, membership.capacity)
        self.role = WorkerRole(self._dispatcher, membership, self._status)
        self._tickets = tickets
        self._publisher = Publisher(events, model.name, files, self._drop)
        # An attempt stays here until the fold shows that the job has ended or is no longer ours.
        self._attempts: dict[str, Attempt] = {}
        self._may_claim = asyncio.Event()
        self._stopping = False

    async def run(self) -> None:
        await self._status.caught_up.wait()
        # History is not held against anyone.
        self._dispatcher.ledger.settle(())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_claiming(tasks))
            tasks.create_task(self._publisher.run())
            while True:
                try:
                    async for report in self._engine.reports():
                        self._on_report(report)
                except EngineCrashed as crash:
                    await self._restart_engine(crash)

    async def hand_back(self) -> None:
        """Stops, and releases every job with its progress, for another worker to continue."""
        self._stopping = True
        for attempt in self._attempts.values():
            self._release(attempt)
        if self._status.connected:
            await self._publisher.finish()

    @property
    def is_ready(self) -> bool:
        return self._takes_jobs and self._status.connected and self._status.caught_up.is_set()

    @property
    def _takes_jobs(self) -> bool:
        return not self._stopping and self._member.capacity is not None

    async def _restart_engine(self, crash: EngineCrashed) -> None:
        logger.error("%s; restarting it, and handing back %d jobs", crash, len(self._attempts))
        capacity, self._member.capacity = self._member.capacity, None
        for attempt in self._attempts.values():
            # A suspect is blamed only if nothing else was in the step.
            self._release(
                attempt, crashed=not attempt.job.is_suspect or attempt.job.id == crash.on_trial
            )
        await self._engine.restart()
        if capacity and self._engine.limits.max_model_len < capacity.max_model_len:
            raise FatalError("the engine came back with too little memory for its context")
        self._member.capacity = capacity
        self._may_claim.set()
        logger.info("the engine is running again")

    def observe(self, job: JobState, event: wire.Event | None) -> None:
        self._dispatcher.observe(job, event)
        attempt = self._attempts.get(job.id)
        if attempt and (job.owner, job.attempt) != (self._member.id, attempt.number):
            self._drop(attempt)
        elif attempt and isinstance(event, wire.Moved):
            self._engine.move(attempt.sequence_ids, Standing(job.spec.flow, job.spec.priority))
        self._may_claim.set()

    def on_output(self, progress: Progress) -> None:
        self._dispatcher.on_output(progress)
        for job_id in progress.jobs if progress.worker == self._member.id else ():
            if (attempt := self._attempts.get(job_id)) and attempt.on_trial:
                attempt.on_trial = False
                self._may_claim.set()

    def _on_report(self, report: Report) -> None:
        now, dispatcher = self._status.now(), self._dispatcher
        for sequence_id in report.restarted:
            if attempt := self._live_attempt(sequence_id, TextAttempt):
                attempt.restart(sequence_id.choice)
        for sequence_id, tokens in report.prefilled:
            dispatcher.charge(sequence_id.job, tokens, 0, now)
        for sequence_id, tokens in report.cached:
            if attempt := self._live_attempt(sequence_id, TextAttempt):
                dispatcher.skip(sequence_id.job, tokens)
                attempt.found_cached(sequence_id.choice, tokens)
        stopped: list[SequenceId] = []
        for scored in report.scored:
            if attempt := self._live_attempt(scored.id, TextAttempt):
                attempt.score(scored)
        live = [(t, a) for t in report.tokens if (a := self._live_attempt(t.id, TextAttempt))]
        dispatcher.charge_tokens([token.id.job for token, _ in live], now)
        for token, attempt in live:
            if (is_over := attempt.take(token, now)) and not token.finish_reason:
                stopped.append(token.id)
            if is_over or token.id.job not in self._publisher.waiting:
                self._after_output(attempt, now)
        for summary in report.summaries:
            if attempt := self._live_attempt(summary.id, TextAttempt):
                dispatcher.charge(summary.id.job, 0, attempt.summarise(summary), now)
        for sequence_id, reason in report.ended:
            if attempt := self._live_attempt(sequence_id, TextAttempt):
                attempt.end(sequence_id.choice, reason)
                self._after_output(attempt, now)
        for pooled in report.pooled:
            if attempt := self._live_attempt(pooled.id, PoolingAttempt):
                attempt.take(pooled, now)
                self._after_output(attempt, now)
        for sequence_id, code, message in report.failed:
            if attempt := self._live_attempt(sequence_id, Attempt):
                attempt.fail(code, message)
                stopped += attempt.sequence_ids
                self._publisher.add(attempt)
        preemptions = self._member.load.preemptions + report.preemptions
        self._member.load = wire.Load(report.kv_usage, preemptions, len(self._attempts))
        if stopped:
            self._engine.abort(stopped)
        dispatcher.settle(now, report.unserved)
        self._publisher.end_step(now)

    def _after_output(self, attempt: Attempt, now: float) -> None:
        if attempt.finished:
            self._dispatcher.let_go(attempt.job)
            self._may_claim.set()
        if attempt.is_due(now):
            self._publisher.add(attempt)

    def _live_attempt(self, sequence_id: SequenceId, kind: type[_Kind]) -> _Kind | None:
        attempt = self._attempts.get(sequence_id.job)
        if isinstance(attempt, kind) and attempt.number == sequence_id.attempt:
            return None if attempt.closed else attempt
        return None

    async def _keep_claiming(self, tasks: asyncio.TaskGroup) -> None:
        dispatcher, checked_at = self._dispatcher, 0.0
        while not self._stopping:
            now = self._status.now()
            if abs(now - checked_at) >= _TICK_S:
                checked_at = now
                if (events := self._housekeep(now)) and self._status.connected:
                    tasks.create_task(self._try_to_publish(events))
            member, name = self._member, self._model.name
            workers = member.roster.workers_of(name, dispatcher.partitions).items()
            dispatcher.fleet.peers = {w: c for w, c in workers if w != member.id and not c.draining}
            dispatcher.fleet.homes = member.roster.homes(name)
            # To a draining worker, every lane is paused.
            is_draining = member.roster.is_told_to_drain
            dispatcher.paused = frozenset(Lane) if is_draining else self._control.paused
            self._may_claim.clear()
            if self._status.connected and self._takes_jobs and (claims := dispatcher.claim(now)):
                tasks.create_task(self._start(claims))
            self._events.pacer.fetch_quickly_until(self._has_no_room)
            tick_s = _GRACE_TICK_S if dispatcher.fleet.is_waiting else _TICK_S
            await wait_for_event(self._may_claim, tick_s)

    def _has_no_room(self) -> bool:
        """Whether no new job could start here. A chat would preempt the other lanes' jobs."""
        dispatcher = self._dispatcher
        chats = sum(each.job.spec.lane is Lane.INTERACTIVE for each in dispatcher.held.values())
        return len(dispatcher.paused) == len(Lane) or chats >= dispatcher.fleet.capacity.slots

    def _follow_policy(self, now: float) -> None:
        dispatcher, followed = self._dispatcher, self._views.followed
        summaries = self._member.roster.summaries(self._model.name)
        elsewhere = Elsewhere.of(summaries, followed, self._control.layout.count)
        waiting = sum(len(view.live) for view in followed.values()) - len(dispatcher.fleet.running)
        waiting -= len(dispatcher.start_times)
        rules = self._control.policy.share_rules(now, waiting + elsewhere.waiting)
        dispatcher.set_rules(elsewhere.scaled(rules))
        dispatcher.taken_elsewhere = taken_elsewhere(summaries, followed, rules.max_running)

    def _housekeep(self, now: float) -> list[tuple[JobState, wire.Event]]:
        """Follows the policy, and sees to orphans and timeouts. Returns the events to write."""
        member, dispatcher = self._member, self._dispatcher
        self._follow_policy(now)
        if capacity := member.offer:
            dispatcher.set_placement(member.roster.placement(self._model.name), capacity)
        dispatcher.settle(now)
        # API replicas write timeouts too, but a worker must not run on if none is up.
        events: list[tuple[JobState, wire.Event]] = [
            (attempt.job, expiry(attempt.job))
            for attempt in self._attempts.values()
            if attempt.job.finish_by < now
        ]
        starting = dispatcher.start_times.before(now - _API_GRACE_S, _JOBS_AT_ONCE)
        events += ((job, wire.Eligible(job.id)) for job in starting)
        for job, owner in dispatcher.fleet.running.values():
            if owner != member.id and member.roster.is_dead(owner):
                events.append((job, wire.Released(job.id, job.attempt, owner, crashed=True)))
            elif owner == member.id and job.id not in self._attempts:
                # A write failed and may yet land. A new attempt voids it, as does a hand-back.
                dispatcher.offer(job)
                is_ours = job.spec.partition in dispatcher.partitions
                may_restart = is_ours and job.spec.lane not in dispatcher.paused
                if not may_restart and job.id not in dispatcher.held:
                    events.append((job, wire.Released(job.id, job.attempt, owner)))
        for job in islice(dispatcher.outdated.values(), _JOBS_AT_ONCE):
            # Only its owner can fail a job.
            author = (job.id, job.attempt + 1, member.id)
            failed = wire.Failed(*author, MODEL_CHANGED, _CHANGED)
            events += ((job, wire.Started(*author)), (job, failed))
        for holding in dispatcher.surplus(now):
            if attempt := self._attempts.get(holding.job.id):
                self._release(attempt)
        if self._attempts:
            self._send_shares()
        elif member.load.kv_usage or member.load.jobs:
            # An abort frees memory, and no report follows it.
            member.load = wire.Load(0.0, member.load.preemptions)
        return events

    async def _try_to_publish(self, events: list[tuple[JobState, wire.Event]]) -> None:
        with suppress(BrokerUnavailable):
            await self._publish(events)

    async def _publish(self, events: Iterable[tuple[JobState, wire.Event]]) -> None:
        placed = ((job.spec.partition, event) for job, event in events)
        await self._events.publish_each(self._model.name, placed)

    async def _start(self, claims: list[Holding]) -> None:
        member = self._member
        outcome, *tickets = await asyncio.gather(
            self._publish((c.job, wire.Started(c.job.id, c.attempt, member.id)) for c in claims),
            *(self._tickets.fetch(self._model.name, claim.job.spec) for claim in claims),
            return_exceptions=True,
        )
        requests: list[Request | PoolingRequest] = []
        lost: list[Holding] = []
        for claim, ticket in zip(claims, tickets, strict=True):
            won = (claim.job.owner, claim.job.attempt) == (member.id, claim.attempt)
            if won and isinstance(ticket, wire.Ticket | BadTicket):
                requests += self._begin(claim, ticket)
            else:
                lost.append(claim)
        if requests:
            self._send_shares()
            self._engine.add(requests)

        raised = (each for each in (outcome, *tickets) if isinstance(each, BaseException))
        if errors := [error for error in raised if not isinstance(error, BadTicket)]:
            if not isinstance(errors[0], BrokerUnavailable | OSError):
                raise errors[0]
            logger.warning("could not start %d jobs yet: %s", len(lost), errors[0])
            await asyncio.sleep(_RETRY_S)
        for claim in lost:
            if self._dispatcher.held.get(claim.job.id) is claim:
                self._dispatcher.let_go(claim.job)
                self._may_claim.set()

    def _begin(
        self, claim: Holding, ticket: wire.Ticket | BadTicket
    ) -> Sequence[Request | PoolingRequest]:
        kind = PoolingAttempt if claim.job.spec.pool else TextAttempt
        attempt = self._attempts[claim.job.id] = kind(claim, self._member.id)
        log_job(claim.job, "started", worker=self._member.id, attempt=claim.attempt)
        requests = []
        if isinstance(ticket, BadTicket):
            logger.error("job %s failed: %s", claim.job.id, ticket, extra={"job_id": claim.job.id})
            attempt.fail("bad_ticket", str(ticket))
        else:
            requests = attempt.begin(ticket, self._model.tokenizer, self._engine.limits)
        if requests and not self._takes_jobs:
            self._release(attempt)
            return []
        if not requests:
            self._publisher.add(attempt)
        return requests

    def _send_shares(self) -> None:
        self._engine.set_shares(self._dispatcher.ledger, self._dispatcher.waiting_flows())

    def _release(self, attempt: Attempt, crashed: bool = False) -> None:
        self._engine.abort(attempt.sequence_ids)
        attempt.release(crashed)
        self._publisher.add(attempt)

    def _drop(self, attempt: Attempt) -> None:
        if self._attempts.get(attempt.job.id) is not attempt:
            return
        del self._attempts[attempt.job.id]
        attempt.trace.end(attempt.job)
        self._publisher.discard(attempt)
        if not attempt.finished:
            self._engine.abort(attempt.sequence_ids)
        holding = self._dispatcher.held.get(attempt.job.id)
        if holding and holding.attempt == attempt.number:
            self._dispatcher.let_go(attempt.job)
