"""Starts and stops the relays of the tenants whose topics fall to this API replica."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from ...broker.backends.kafka_access import KafkaAccess
from ...broker.backends.kafka_own_topics import RequestReader, ResultWriter
from ...broker.control import Control
from ...broker.events import Events
from ...broker.topics import Topics
from ...core.roster import Roster
from ...schemas import wire
from ...schemas.jobs import JobState
from ...schemas.policy import OwnTopics
from ...store.view import JobView
from ...store.views import Views
from ..jobs.lookup import Jobs
from ..jobs.replies import Replies
from ..jobs.submitter import Submitter
from .requests import RequestRelay
from .results import Owed, ResultRelay

logger = logging.getLogger("fairlane.topics")

# The rest wait in the tenant's topic, where they cost nothing and their TTL has not begun.
MIN_WINDOW = 1000

_TICK_S = 0.5
# Long enough to hear the other replicas, and to fold what they have just done.
_SETTLE_S = 1.5


@dataclass(frozen=True)
class Relays:
    # None on the embedded log.
    access: KafkaAccess | None
    names: Topics
    views: Mapping[str, Views]
    events: Events
    control: Control
    roster: Roster
    submitter: Submitter
    jobs: Jobs
    replies: Replies
    _unfinished: dict[str, set[str]] = field(default_factory=dict)
    _writing: dict[str, ResultRelay] = field(default_factory=dict)

    def objection(self, topics: OwnTopics) -> str | None:
        if self.access is None:
            return "a tenant's topics need --kafka"
        taken = next(filter(self.names.holds, (topics.requests, topics.results)), None)
        return taken and f"{taken} is one of the service's own topics"

    def observe(self, job: JobState, _: wire.Event | None = None) -> None:
        if job.spec.reply_to:
            ids = self._unfinished.setdefault(job.spec.tenant, set())
            # A job that waits for its `start_at` must not hold up the records behind it.
            (ids.discard if job.ended or job.is_scheduled else ids.add)(job.id)
            if job.ended and (relay := self._writing.get(job.spec.tenant)):
                relay.more.set()

    async def run(self) -> None:
        await asyncio.sleep(_SETTLE_S)
        running: dict[object, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                wanted = self._wanted()
                for key in running.keys() - wanted.keys():
                    running.pop(key).cancel()
                for key in wanted.keys() - running.keys():
                    running[key] = tasks.create_task(wanted[key]())
                await asyncio.sleep(_TICK_S)

    def _wanted(self) -> dict[object, Callable[[], Coroutine[Any, Any, None]]]:
        tenants = self.control.policy.tenants
        topics = {name: each.topics for name, each in tenants.items() if each.topics}
        wanted: dict[object, Callable[[], Coroutine[Any, Any, None]]] = {}
        # Jobs that were accepted get their results even if the policy no longer names the topics.
        notices = (each for views in self.views.values() for each in views.notices())
        for tenant in topics.keys() | {each.tenant for each in notices if each.reply_to}:
            if any(self._ours(tenant)):
                wanted[tenant] = partial(self._write, tenant)
            if tenant in topics and self.roster.relays_topics_of(tenant):
                wanted[tenant, topics[tenant]] = partial(self._read, tenant, topics[tenant])
            if relay := self._writing.get(tenant):
                relay.more.set()
        return wanted

    async def _read(self, tenant: str, topics: OwnTopics) -> None:
        if (objection := self.objection(topics)) or self.access is None:
            return logger.error("the topics of tenant %s are not used: %s", tenant, objection)
        logger.info("reading %s for tenant %s", topics.requests, tenant)
        room = partial(self._room, tenant)
        relay = RequestRelay(tenant, topics, self.submitter, self.control, room)
        reader = RequestReader(self.access, self.names.tenant_group(tenant), topics.requests)
        return await relay.run(reader, ResultWriter(self.access))

    async def _write(self, tenant: str) -> None:
        if self.access:
            relay = ResultRelay(partial(self._owed, tenant), self.jobs, self.replies, self.events)
            self._writing[tenant] = relay
            await relay.run(ResultWriter(self.access))

    def _owed(self, tenant: str) -> list[Owed]:
        """They go to the topic that the policy names now, so a wrong name can be put right."""
        settings = self.control.policy.tenants.get(tenant)
        topics = settings and settings.topics
        named = topics.results if topics and not self.objection(topics) else None
        generation = self.control.keys.generation(tenant)
        return [
            Owed(
                model=model,
                reply_to=replace(each.reply_to, topic=named or each.reply_to.topic),
                notice=each,
                is_wanted=each.generation == generation,
            )
            for model, view in self._ours(tenant)
            for each in view.notices.values()
            if each.reply_to and each.tenant == tenant
        ]

    def _ours(self, tenant: str) -> Iterator[tuple[str, JobView]]:
        """The partitions whose results this replica writes for the tenant, each with its model."""
        for model, views in self.views.items():
            for partition, view in views.followed.items():
                if self.roster.is_in_charge(model, partition, tenant):
                    yield model, view

    def _room(self, tenant: str) -> int:
        slots = sum(w.slots for model in self.views for w in self.roster.workers(model).values())
        notices = (each for views in self.views.values() for each in views.notices())
        unsent = sum(each.tenant == tenant for each in notices if each.reply_to)
        # Its jobs are spread evenly, so those in the followed partitions stand for all.
        followed = min(len(views.followed) for views in self.views.values())
        under_way = unsent + len(self._unfinished.get(tenant, ()))
        return max(MIN_WINDOW, 2 * slots) - under_way * self.control.layout.count // max(
            1, followed
        )
