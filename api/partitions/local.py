"""Answers queries from the partitions that this replica follows."""

import heapq
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ...broker.events import Events
from ...core.queue import JobQueue
from ...schemas import wire
from ...schemas.errors import PartitionUnavailable
from ...schemas.jobs import JobState
from ...schemas.lanes import Lane
from ...store.view import JobView
from ...store.view_file import age
from ...store.views import Views
from ..http.turns import LoopTurns, Threads
from .queries import (
    LATEST,
    Answer,
    CancelAll,
    CountBatches,
    CountOutput,
    Get,
    ListBatches,
    ListJobs,
    ListUnfinished,
    Query,
)

BY_ADMIN = "The job was cancelled by an admin."
_CANCELS_AT_ONCE = 2000


@dataclass(frozen=True)
class Local:
    views: Mapping[str, Views]
    queues: Mapping[str, JobQueue]
    events: Events
    readers: Threads
    turns: LoopTurns

    async def answer(self, query: Query) -> Answer:
        try:
            return await self._answer(query)
        except sqlite3.OperationalError:
            # A partition that was given up meanwhile has lost its file.
            self._views(query)
            raise

    async def answer_peer(self, query: Query) -> Answer:
        """Answers a query, and adds the jobs' places in line, which a peer cannot work out."""
        answer = await self.answer(query)
        position = self.queues[query.model].position
        answer.numbers |= {job.id: place for job in answer.jobs if (place := position(job))}
        return answer

    async def _answer(self, query: Query) -> Answer:
        match query:
            case Get():
                return await self._get(query)
            case ListJobs():
                return Answer(await self._list(query))
            case ListUnfinished():
                wanted = (
                    job
                    for job in self._unfinished(query)
                    if query.status in (None, job.status) and age(job) > query.after
                )
                return Answer(heapq.nsmallest(query.limit, wanted, key=age))
            case ListBatches():
                page = (query.tenant, query.after, self.events.status.now(), query.limit)
                batches = (each for view in self._views(query) for each in view.page_batches(*page))
                return Answer(batches=heapq.nlargest(query.limit, batches, key=age))
            case CountBatches():
                specs = (each.spec for view in self._views(query) for each in view.batches.values())
                return Answer(
                    batch_count=sum(s.tenant == query.tenant and not s.part_of for s in specs)
                )
            case CountOutput():
                (view,) = self._views(query)
                jobs = (view.get(id) for id in query.ids if id not in view.live)
                return Answer(numbers={job.id: job.output_tokens for job in jobs if job})
            case CancelAll():
                return await self._cancel_all(query)

    def _views(self, query: Query) -> list[JobView]:
        if (views := self.views.get(query.model)) is None:
            raise PartitionUnavailable(query.partitions[0])
        return [views[number] for number in query.partitions]

    async def _get(self, query: Get) -> Answer:
        if query.end == LATEST:
            await self.events.catch_up(query.model, query.partitions)
        elif query.end:
            await self.events.read_up_to(query.model, query.partitions[0], query.end)
        (view,) = self._views(query)
        answer, now = Answer(resized_to=view.state.partitions), self.events.status.now()
        if query.id.startswith("batch_"):
            batch = view.get_batch(query.id)
            answer.batches += [batch] if batch and not batch.forgotten(now) else []
            return answer
        if slow := view.get_later(query.id):
            saved = await self.readers.run(*slow)
            job = view.recent(query.id) or saved
        else:
            job = view.get(query.id)
        if job and not job.forgotten(now):
            answer.jobs.append(job)
            if query.end > 0:
                # A client has just submitted or changed it, and awaits its first token.
                self.events.pacer.fetch_quickly_until(lambda: job.began_at or job.ended)
        return answer

    async def _list(self, query: ListJobs) -> list[JobState]:
        selection, jobs = query.selection, list[JobState]()
        for number in query.partitions:
            await self.turns.wait(tenant := selection.tenant or "")
            view = self.views[query.model][number]
            read = view.page_later(selection, self.events.status.now(), query.limit)
            jobs += await self.readers.run(tenant, read)
            jobs = sorted(jobs, key=age, reverse=selection.newest_first)[: query.limit]
        return jobs

    def _unfinished(self, query: ListUnfinished | CancelAll) -> list[JobState]:
        return [
            job
            for view in self._views(query)
            for job in view.live.values()
            if query.tenant in (None, job.spec.tenant) and query.lane in (None, job.spec.lane)
        ]

    async def _cancel_all(self, query: CancelAll) -> Answer:
        await self.events.catch_up(query.model, query.partitions)
        # Batches first, or they would feed more rows.
        batches = [
            batch.spec
            for view in self._views(query)
            for batch in view.batches.values()
            if batch.is_open
            and query.tenant in (None, batch.spec.tenant)
            and query.lane in (None, Lane.BATCH)
        ]
        stops = ((each.partition, wire.BatchCancelled(each.id)) for each in batches)
        await self.events.publish_each(query.model, stops)
        # A row that a deadline has moved still belongs to the batch lane's work.
        own = (job.spec for job in self._unfinished(replace(query, lane=None)))
        jobs = [each for each in own if query.lane in (None, Lane.BATCH if each.row else each.lane)]
        for start in range(0, len(jobs), _CANCELS_AT_ONCE):
            some = jobs[start : start + _CANCELS_AT_ONCE]
            stops = ((each.partition, wire.Cancelled(each.id, BY_ADMIN)) for each in some)
            await self.events.publish_each(query.model, stops)
        return Answer(job_count=len(jobs), batch_count=sum(not each.part_of for each in batches))
