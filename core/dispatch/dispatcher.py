"""Decides which waiting jobs a worker claims. Pure: events and the time arrive as arguments."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, takewhile

from ...schemas import wire
from ...schemas.flows import Flow, ShareRules, Standing
from ...schemas.jobs import JobState
from ...schemas.lanes import LANE_ORDER, Lane
from ..backlog import Backlog
from ..deadlines import StartTimes
from ..folds.progress import Progress
from ..ledger import Ledger
from ..partitions.summaries import Taken
from ..placement import Placement, is_for_another_tokenizer
from ..queue_policy import QueuePolicy
from .caps import RunningCaps
from .fleet import Fleet
from .room import Holding, Room

# A job is handed back once there has been cause for this long.
_PATIENCE_S = 2.0


class Dispatcher:
    def __init__(self, worker_id: str, capacity: wire.Capacity) -> None:
        self._id = worker_id
        self.ledger = Ledger()
        self.backlog = Backlog(self.ledger.rules)
        self.start_times = StartTimes()
        self.fleet = Fleet(worker_id, capacity)
        self.held: dict[str, Holding] = {}
        self.paused: frozenset[Lane] = frozenset()
        # It claims from these. It may follow others, until its last job from them has ended.
        self.partitions = frozenset({0})
        self.taken_elsewhere: Mapping[str, Taken] = {}
        # Waiting jobs whose tokens mean nothing to the model that has replaced theirs.
        self.outdated: dict[str, JobState] = {}
        # Waiting jobs that this worker may not run, as the fleet now is.
        self._passed_over: dict[str, JobState] = {}
        self._unserved: set[Flow] = set()
        # Flows that wait for their tenant's `max_running`, and for another tenant to leave.
        self._capped: set[Flow] = set()
        self._crowded_out: dict[Lane, Flow] = {}
        self._beyond_cap_since: dict[str, float] = {}
        self._overbooked_since: float | None = None
        self._settled_at: float | None = None

    def set_placement(self, placement: Placement, capacity: wire.Capacity) -> None:
        if (placement, capacity) != (self.fleet.placement, self.fleet.capacity):
            self.fleet.placement, self.fleet.capacity = placement, capacity
            self._offer_again()

    def set_partitions(self, home: frozenset[int], visited: int | None) -> None:
        partitions = home if visited is None else home | {visited}
        if (home, partitions) != (self.fleet.home, self.partitions):
            self.fleet.set_home(home)
            self.partitions = partitions
            self._offer_again()

    def partitions_in_use(self) -> set[int]:
        owned = (job for job, owner in self.fleet.running.values() if owner == self._id)
        return {job.spec.partition for job in chain(owned, (h.job for h in self.held.values()))}

    @property
    def has_room(self) -> bool:
        """Whether the worker has free slots, and nothing to put into them."""
        return len(self.held) < self.fleet.capacity.slots and not self.waiting_flows()

    def set_rules(self, rules: ShareRules) -> None:
        self.ledger.rules = rules
        self.backlog.set_rules(rules)

    def observe(self, job: JobState, event: wire.Event | None) -> None:
        """Take in a change that the fold made. Other workers' work is charged from here."""
        self.start_times.observe(job)
        if job.is_scheduled:
            return
        if isinstance(event, wire.Started) and event.worker != self._id and event.attempt == 1:
            self.ledger.charge(job.spec.flow, job.spec.prompt_tokens, 0)
        holding, is_moved = self.held.get(job.id), isinstance(event, wire.Moved)
        if holding and is_moved:
            holding.standing = Standing(job.spec.flow, job.spec.priority)
        if job.owner and is_moved:
            self.fleet.recount(job)
        else:
            self.fleet.observe(job)
        if holding and (job.ended or (job.attempt >= holding.attempt and job.owner != self._id)):
            del self.held[job.id]
        if job.is_in_line:
            self.offer(job)
        else:
            self._withdraw(job.id)

    def on_output(self, progress: Progress) -> None:
        """Charges another worker's output. Its prompts were charged before any cache was known."""
        if progress.worker != self._id:
            for flow, tokens in progress.tokens.items():
                prompt_tokens = tokens.prompt - tokens.prepaid - tokens.cached
                self.ledger.charge(Flow(*flow), prompt_tokens, tokens.output)

    def offer(self, job: JobState) -> None:
        """Consider a job for claiming: one that is queued, or this worker's own to restart."""
        if job.id in self.held:
            return
        is_ours = job.spec.partition in self.partitions
        if not is_ours or self.fleet.placement.obstacle(self.fleet.capacity, job.spec):
            self._passed_over[job.id] = job
        elif is_for_another_tokenizer(self.fleet.capacity, job.spec):
            self.outdated[job.id] = job
        else:
            self.backlog.add(job)

    def let_go(self, job: JobState) -> None:
        """Stops holding a job, because the engine is done with it or the claim was lost."""
        self.held.pop(job.id, None)
        if job.is_in_line:
            self.offer(job)

    def charge(self, job_id: str, prompt_tokens: int, output_tokens: int, now: float) -> None:
        """Charges this worker's own work as it is done, before it is published."""
        if holding := self.held.get(job_id):
            self.ledger.charge(holding.standing.flow, prompt_tokens, output_tokens)
            holding.prefill_left = max(0, holding.prefill_left - prompt_tokens)
            holding.generated += output_tokens
            holding.progressed_at = now

    def charge_tokens(self, job_ids: Iterable[str], now: float) -> None:
        """Charges one output token for each id, and the ledger only once for each flow."""
        flows: list[Flow] = []
        for holding in filter(None, map(self.held.get, job_ids)):
            flows.append(holding.standing.flow)
            holding.generated += 1
            holding.progressed_at = now
        for flow, tokens in Counter(flows).items():
            self.ledger.charge(flow, 0, tokens)

    def skip(self, job_id: str, prompt_tokens: int) -> None:
        """Counts prompt tokens as done without charge, because the prefix cache held them."""
        if holding := self.held.get(job_id):
            holding.prefill_left = max(0, holding.prefill_left - prompt_tokens)

    def settle(self, now: float, unserved: set[Flow] | None = None) -> None:
        if unserved is not None:
            self._unserved = unserved
        if self._unserved:
            self._unserved &= {holding.standing.flow for holding in self.held.values()}
        elapsed_s = 0.0 if self._settled_at is None else max(0.0, now - self._settled_at)
        self._settled_at = now
        self.ledger.settle(self._unserved | self.waiting_flows(), elapsed_s)

    def waiting_flows(self) -> set[Flow]:
        """The flows with jobs to claim. A paused or capped one is left out, and banks no credit."""
        return {
            flow for flow in self.backlog.flows() if flow.lane not in self.paused
        } - self._capped

    def claim(self, now: float) -> list[Holding]:
        """The jobs to write `started` for. They count as held from now on."""
        for job in self.fleet.overdue(now):
            self.offer(job)
        self._capped, self._crowded_out = set(), {}
        if not self.backlog:
            return []
        # Work that is claimed but not yet done counts too, or one flow would win every free slot.
        policy = QueuePolicy.of(self.ledger.copy())
        for holding in self.held.values():
            _charge_ahead(policy.ledger, holding)
        room, caps = Room(self.fleet.capacity, policy, self.held.values()), self._caps()
        claims: list[Holding] = []
        while holding := self._next(policy, room, caps, now):
            job = holding.job
            self.backlog.discard(job.id)
            caps.add(job)
            if not self.fleet.leave_to_peer(job, now):
                self.held[job.id] = holding
                room.add(holding)
                claims.append(holding)
                work = policy.rules.work(holding.prefill_left, holding.expected_output)
                policy.note_claim(work, holding.standing.priority != job.spec.priority)
            _charge_ahead(policy.ledger, holding)
        self.ledger.aging_credit = policy.ledger.aging_credit
        return claims

    def surplus(self, now: float) -> list[Holding]:
        """The jobs that are better handed back to the queue, with their output so far."""
        policy = QueuePolicy.of(self.ledger)
        room = Room(self.fleet.capacity, policy, self.held.values())
        found = chain(
            self._beyond_caps(now),
            self._crowding_out(policy, room),
            self._overbooked(policy, room, now),
        )
        return list({each.job.id: each for each in found if not each.is_pinned}.values())

    def _beyond_caps(self, now: float) -> Iterator[Holding]:
        excess, before = self._caps().excess() & self.held.keys(), self._beyond_cap_since
        since = self._beyond_cap_since = {job_id: before.get(job_id, now) for job_id in excess}
        return (self.held[job_id] for job_id, at in since.items() if abs(now - at) >= _PATIENCE_S)

    def _crowding_out(self, policy: QueuePolicy, room: Room) -> Iterator[Holding]:
        """The jobs of a tenant that has used its time slice and keeps a less-served one out."""
        for lane, flow in self._crowded_out.items():
            for holding in room.best_served(lane) if room.is_crowded_out(flow) else ():
                if policy.is_behind(flow, holding.standing.flow):
                    yield holding

    def _overbooked(self, policy: QueuePolicy, room: Room, now: float) -> Iterator[Holding]:
        """The jobs that a peer has room for, while this worker holds more than it can run."""
        if not room.is_overbooked:
            self._overbooked_since = None
            return
        if self._overbooked_since is None:
            self._overbooked_since = now
        if abs(now - self._overbooked_since) < _PATIENCE_S:
            return
        spare, obstacle = self.fleet.spare_room(), self.fleet.placement.obstacle
        kept = sorted(self.held.values(), key=lambda each: self._worth_keeping(each, now))
        for holding in list(kept):
            slots, idle_s = room.slots_of(holding), abs(now - holding.progressed_at)
            rooms = (
                each
                for each in spare
                if each.slots >= min(slots, each.capacity.slots)
                and each.kv_tokens >= min(holding.kv_tokens, each.capacity.kv_tokens)
                and not obstacle(each.capacity, holding.job.spec)
            )
            if peer := next(rooms, None):
                peer.slots -= slots
                peer.kv_tokens -= holding.kv_tokens
            elif not policy.is_starving(idle_s):
                continue
            yield holding
            kept.remove(holding)
            if not Room(self.fleet.capacity, policy, kept).is_overbooked:
                return

    def _worth_keeping(self, holding: Holding, now: float) -> tuple[bool, int, int]:
        """A key that is lowest for a stalled job, then the least urgent, then the smallest."""
        is_moving = abs(now - holding.progressed_at) < _PATIENCE_S
        return is_moving, -LANE_ORDER[holding.standing.flow.lane], holding.kv_tokens

    def _caps(self) -> RunningCaps:
        claimed = (holding.job for holding in self.held.values())
        running = chain(self.fleet.under_way(), claimed)
        return RunningCaps(self.ledger.rules, running, self.taken_elsewhere)

    def _offer_again(self) -> None:
        for job in [*self.backlog, *self._passed_over.values(), *self.outdated.values()]:
            self._withdraw(job.id)
            self.offer(job)

    def _withdraw(self, job_id: str) -> None:
        self.backlog.discard(job_id)
        self._passed_over.pop(job_id, None)
        self.outdated.pop(job_id, None)

    def _next(
        self, policy: QueuePolicy, room: Room, caps: RunningCaps, now: float
    ) -> Holding | None:
        while expired := [job for job in self.backlog.heads() if job.deadline < now]:
            for job in expired:
                self.backlog.discard(job.id)
        heads = [job for job in self.backlog.heads() if job.spec.lane not in self.paused]
        self._capped = {job.spec.flow for job in heads if not caps.allow(job)}
        heads.sort(key=self.backlog.key)
        head_of = {job.spec.flow: job for job in heads if job.spec.flow not in self._capped}
        order = policy.claim_order([Standing(flow, e.spec.priority) for flow, e in head_of.items()])
        # Lanes whose room is kept for a less-served tenant that has nothing here.
        kept: set[Lane] = set()
        for place, (flow, priority) in enumerate(order):
            if flow.lane in kept or not self._may_take(head := head_of[flow]):
                continue
            # Such a flow gets in without waiting for the others to catch up with it.
            is_owed = not room.holds(flow) and (
                flow.lane is Lane.INTERACTIVE
                or policy.is_owed_time_slice(flow, head.spec.prompt_tokens)
            )
            if room.admits(holding := Holding.of(head, priority, now), place == 0, is_owed):
                # Workers that took different jobs of a capped tenant would together pass its cap.
                is_free = flow.tenant not in policy.rules.max_running
                if is_free and (near := self.fleet.pick(self._equals(head, now), now)):
                    other = Holding.of(near, priority, now)
                    if self._may_take(near) and room.admits(other, place == 0, is_owed):
                        return other
                return holding
            if policy.shares_capacity and not room.holds(flow):
                kept.add(flow.lane)
                if room.is_crowded_out(flow):
                    self._crowded_out[flow.lane] = flow
        return None

    def _equals(self, head: JobState, now: float) -> Iterator[JobState]:
        line = self.backlog.line(head.spec.flow)
        return takewhile(
            lambda j: j.spec.priority == head.spec.priority and j.deadline >= now, line
        )

    def _may_take(self, job: JobState) -> bool:
        """Whether the job would be the only suspect here, so that a crash points at one job."""
        return not (job.is_suspect and any(each.job.is_suspect for each in self.held.values()))


def _charge_ahead(ledger: Ledger, holding: Holding) -> None:
    ledger.charge(holding.standing.flow, holding.prefill_left, holding.expected_output)
