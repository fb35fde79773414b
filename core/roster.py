"""Who is alive, judged from the heartbeats in the log and never from a local clock."""

import hashlib
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

from ..schemas.partitions import Following, Summary
from ..schemas.wire import Capacity, Heartbeat, Load
from .placement import Placement

HEARTBEAT_S = 1.0
LEASE_S = 10.0
MIN_LEASE_S = 4.0

# Silence is noticed up to this late, so it is judged that much sooner: a lease bounds a takeover.
_NOTICE_S = 1.5 * HEARTBEAT_S

# A longer gap between the reader's own heartbeats means that it was not listening.
_GAP_S = 2 * HEARTBEAT_S

_LATELY_S = 3 * HEARTBEAT_S
_ONLY_THE_FIRST = Following(home=(0,))

_Method = TypeVar("_Method", bound=Callable[..., Any])


def following_of(beat: Heartbeat, model: str) -> Following:
    return (beat.following or {}).get(model, _ONLY_THE_FIRST)


def _remembered(method: _Method) -> _Method:
    """Caches a method's answers until the fleet changes, since a large one is slow to search."""

    @wraps(method)
    def ask(roster: "Roster", *arguments: object) -> Any:
        if (key := (method, *arguments)) not in roster._answers:
            roster._answers[key] = method(roster, *arguments)
        return roster._answers[key]

    return cast(_Method, ask)


def _standing(beat: Heartbeat) -> tuple[object, ...]:
    roles = (beat.capacity, beat.models, beat.renders_for, beat.following)
    return (*roles, beat.leaving, beat.wrong_store)


class Roster:
    """The live processes, as of the reader's own latest heartbeat, read back from the log.

    So silence counts only while the reader is connected and caught up: a broker outage, or a pause
    of the reader itself, is not mistaken for everyone else's death.
    """

    def __init__(self, own_id: str) -> None:
        self._own_id = own_id
        self._last: dict[str, tuple[Heartbeat, float]] = {}
        self._now = 0.0
        self._listening_since = 0.0
        # The first and last stamp of the latest stretch in which anyone's heartbeats kept coming.
        self._unbroken = (0.0, 0.0)
        # How far the log's clock has stepped back in all. It is added to every stamp.
        self._stepped_back_s = 0.0
        self.is_told_to_drain = False
        self._answers: dict[tuple[object, ...], Any] = {}
        self._summaries: dict[str, dict[int, tuple[Summary, float]]] = {}

    def __len__(self) -> int:
        """How many processes have been heard, with those that have died lately."""
        return len(self._last)

    def hear(self, beat: Heartbeat, at: float) -> None:
        since, until = self._unbroken
        self._stepped_back_s = max(self._stepped_back_s, until - at)
        at += self._stepped_back_s
        last, heard_at = self._last.get(beat.id, (None, 0.0))
        is_as_before = last and at - heard_at < _GAP_S and _standing(last) == _standing(beat)
        if not is_as_before:
            self._answers.clear()
        if at - until > _GAP_S:
            self._forget_the_long_dead()
            since = at
        self._unbroken = (since, at)
        self._last[beat.id] = (beat, at)
        for model, summaries in (beat.summaries or {}).items():
            self._summaries.setdefault(model, {}).update((s.partition, (s, at)) for s in summaries)
        if beat.drain:
            self.is_told_to_drain = beat.drain.get(self._own_id, self.is_told_to_drain)
        if beat.id == self._own_id:
            if at - self._now > _GAP_S:
                self._listening_since = at
            self._now = at
            self._forget_the_long_dead()

    def is_dead(self, peer: str) -> bool:
        if peer not in self._last:
            return self._silence_s(0.0) > LEASE_S
        beat, heard_at = self._last[peer]
        return beat.leaving or self._silence_s(heard_at) > beat.lease_s - _NOTICE_S

    @_remembered
    def workers(self, model: str) -> dict[str, Capacity]:
        """The workers that were heard lately. One that is missing may still hold its lease."""
        return {
            peer: beat.capacity
            for peer, (beat, heard_at) in self._last.items()
            if beat.capacity
            and beat.capacity.model == model
            and not beat.leaving
            and self._now - heard_at <= _LATELY_S
        }

    @_remembered
    def workers_of(self, model: str, partitions: frozenset[int]) -> dict[str, Capacity]:
        """Those among `workers` that are responsible for any of these partitions."""
        workers = self.workers(model).items()
        return {w: each for w, each in workers if not partitions.isdisjoint(self.homes(model)[w])}

    @_remembered
    def homes(self, model: str) -> dict[str, tuple[int, ...]]:
        return {w: following_of(self._last[w][0], model).home for w in self.workers(model)}

    @_remembered
    def of_kind(self, model: str, name: str) -> dict[str, Following]:
        members = ((beat.id, following_of(beat, model)) for beat in self._alive())
        return {peer: each for peer, each in members if each.kind == name}

    def summaries(self, model: str) -> dict[int, Summary]:
        """Each partition's latest summary, which outlasts its replica until another takes over."""
        known = self._summaries.get(model, {}).items()
        return {number: each for number, (each, at) in known if self._silence_s(at) <= 2 * LEASE_S}

    def load(self, worker: str) -> Load:
        return self._last[worker][0].load

    @_remembered
    def placement(self, model: str) -> Placement:
        workers = (beat.capacity for beat in self._alive() if beat.capacity)
        taking = frozenset(each for each in workers if each.model == model and not each.draining)
        copies = [(beat.renders_for or {}).get(model) for beat in self.replicas(model)]
        return Placement(taking, frozenset(filter(None, copies)))

    @_remembered
    def replicas(self, model: str | None = None) -> list[Heartbeat]:
        """The API replicas that are ready, for one model or any."""
        return [b for b in self._alive() if (model in b.models if model else b.models)]

    @_remembered
    def followers(self, model: str, partition: int) -> list[Heartbeat]:
        """The API replicas that follow the partition."""
        return [
            beat for beat in self.replicas(model) if partition in following_of(beat, model).home
        ]

    def is_fresh(self, peer: str) -> bool:
        return peer in self._last and self._now - self._last[peer][1] <= _GAP_S

    def is_in_charge(self, model: str, partition: int, subject: str) -> bool:
        """Whether a partition's chore falls to this replica. Around a death, two may think so."""
        return self._is_chosen(self.followers(model, partition), subject)

    @_remembered
    def summarises(self, model: str, partition: int, kind: str) -> bool:
        """Whether this replica is the one of its kind that sums the partition up for the others."""
        followers = self.followers(model, partition)
        same = [beat for beat in followers if following_of(beat, model).kind == kind]
        # It waits to be heard, so that all agree on when the duty passes.
        is_heard = not same or any(beat.id == self._own_id for beat in same)
        return is_heard and self._is_chosen(same, str(partition))

    def feeds(self, model: str, partition: int, batch_id: str, lora: str | None = None) -> bool:
        """Whether this replica feeds a batch. That takes the file store, and a model in use."""
        able = [beat for beat in self.followers(model, partition) if not beat.wrong_store]
        served = {each.fingerprint.of(lora) for each in self.workers(model).values()}

        def is_served(beat: Heartbeat) -> bool:
            copy = (beat.renders_for or {}).get(model)
            if copy is None or copy.lacks(lora):
                return copy is None
            return any(not copy.mismatch(each) for each in served)

        matching = list(filter(is_served, able))
        if matching and self._own_id in self._last and not is_served(self._last[self._own_id][0]):
            return False
        return self._is_chosen(matching or able, batch_id)

    def relays_topics_of(self, tenant: str) -> bool:
        """Whether this replica reads the tenant's own topics.

        Only the replicas that serve the most models are eligible, since a record may name any.
        """
        most = max((len(beat.models) for beat in self.replicas()), default=0)
        able = [beat for beat in self.replicas() if len(beat.models) == most]
        return any(beat.id == self._own_id for beat in able) and self._is_chosen(able, tenant)

    def _is_chosen(self, others: Iterable[Heartbeat], subject: str) -> bool:
        names = {self._own_id, *(beat.id for beat in others)}
        chosen = min(names, key=lambda each: hashlib.sha256(f"{each} {subject}".encode()).digest())
        return chosen == self._own_id

    @_remembered
    def _alive(self) -> list[Heartbeat]:
        return [beat for peer, (beat, _) in self._last.items() if not self.is_dead(peer)]

    def _forget_the_long_dead(self) -> None:
        """Forgets those long silent while any other was heard, as happens in the log's past."""
        since, until = self._unbroken
        self._last = {
            peer: (last, heard_at)
            for peer, (last, heard_at) in self._last.items()
            if until - max(heard_at, since) <= 2 * last.lease_s or peer == self._own_id
        }
        self._answers.clear()

    def _silence_s(self, heard_at: float) -> float:
        return self._now - max(heard_at, self._listening_since)
