"""Finds, lists, cancels and deletes the jobs of every model."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...broker.events import Events
from ...schemas import wire
from ...schemas.errors import Refusal, invalid
from ...schemas.jobs import JobState
from ...schemas.lanes import Lane
from ...schemas.replies import Cancellations
from ...store.view import JobView
from ...store.view_file import Selection, age
from ...text.model import Model
from ..http.turns import LoopTurns, Threads

BY_ADMIN = "The job was cancelled by an admin."
_CANCELS_AT_ONCE = 2000


class Found(NamedTuple):
    model: Model
    job: JobState


@dataclass(frozen=True)
class Jobs:
    views: Sequence[tuple[Model, JobView]]
    events: Events
    readers: Threads
    turns: LoopTurns

    async def lookup(self, job_id: str) -> Found | None:
        """Among the events that this replica has read."""
        for model, view in self.views:
            if slow := view.get_later(job_id):
                saved = await self.readers.run(*slow)
                job = view.recent(job_id) or saved
            else:
                job = view.get(job_id)
            if job and not job.forgotten(self.events.status.now()):
                return Found(model, job)
        return None

    async def find(self, tenant: str | None, job_id: str) -> Found:
        """None finds any tenant's."""
        if (found := await self.lookup(job_id)) is None:
            # Another replica may have accepted it a moment ago.
            self.events.status.require_connection()
            await self.catch_up()
            found = await self.lookup(job_id)
        if found is None or found.job.deleted_at or tenant not in (None, found.job.spec.tenant):
            raise Refusal(404, "job_not_found", "There is no such job.")
        return found

    async def cursor(self, tenant: str | None, after: str | None) -> JobState | None:
        try:
            return (await self.find(tenant, after)).job if after else None
        except Refusal:
            raise invalid("after", "`after` is not the id of a job.") from None

    async def page(self, selection: Selection, limit: int) -> list[Found]:
        jobs: list[Found] = []
        for model, view in self.views:
            await self.turns.wait(tenant := selection.tenant or "")
            read = view.page_later(selection, self.events.status.now(), limit)
            jobs += (Found(model, job) for job in await self.readers.run(tenant, read))
        return sorted(jobs, key=lambda each: age(each.job), reverse=selection.newest_first)[:limit]

    def unfinished(self, tenant: str | None, lane: Lane | None) -> Iterator[Found]:
        for model, view in self.views:
            for job in view.live.values():
                if tenant in (None, job.spec.tenant) and lane in (None, job.spec.lane):
                    yield Found(model, job)

    async def catch_up(self) -> None:
        await self.events.catch_up()

    async def cancel(self, found: Found, why: str = "The job was cancelled on request.") -> None:
        if not found.job.ended:
            self.events.status.require_connection()
            await self.events.publish(found.model.name, [wire.Cancelled(found.job.id, why)])

    async def delete(self, found: Found) -> None:
        self.events.status.require_connection()
        events = [wire.Cancelled(found.job.id, "The job was deleted."), wire.Deleted(found.job.id)]
        await self.events.publish(found.model.name, [*events])

    async def cancel_all(
        self, models: Collection[str], tenant: str | None, lane: Lane | None
    ) -> Cancellations:
        """For an admin."""
        done = Cancellations(jobs=0, batches=0)
        await self.catch_up()
        for model, view in (each for each in self.views if each[0].name in models):
            # Batches first, or they would feed more rows.
            batches: list[wire.Event] = [
                wire.BatchCancelled(batch.id)
                for batch in view.batches.values()
                if batch.is_open
                and tenant in (None, batch.spec.tenant)
                and lane in (None, Lane.BATCH)
            ]
            if batches:
                await self.events.publish(model.name, batches)
            ids = [job.id for owner, job in self.unfinished(tenant, lane) if owner is model]
            for start in range(0, len(ids), _CANCELS_AT_ONCE):
                some = ids[start : start + _CANCELS_AT_ONCE]
                await self.events.publish(model.name, [wire.Cancelled(n, BY_ADMIN) for n in some])
            done.jobs += len(ids)
            done.batches += len(batches)
        return done
