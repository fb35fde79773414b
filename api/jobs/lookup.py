"""Finds, lists, cancels and deletes the jobs of every model, in every partition."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import fastapi
from msgspec.structs import replace

from ...broker.status import LogStatus
from ...schemas import wire
from ...schemas.bodies.replies import Cancellations
from ...schemas.errors import Refusal, invalid
from ...schemas.jobs import JobState, Reader, Status
from ...schemas.lanes import Lane
from ...store.view_file import Selection, age
from ...text.model import Model
from ..partitions.directory import Directory, Located
from ..partitions.queries import Answer, CancelAll, ListJobs, ListUnfinished, Query

# Six digits leave so few jobs that no search for them is slow.
IdPrefix = Annotated[
    str | None,
    fastapi.Query(pattern="^job_[0-9a-f]{6,32}$", description="`job_` and six or more digits."),
]


class Found(NamedTuple):
    model: Model
    job: JobState
    # Its place in line, if a peer found it.
    position: int | None = None


@dataclass(frozen=True)
class Jobs:
    models: Mapping[str, Model]
    directory: Directory
    status: LogStatus

    def found(self, located: Located | None) -> Found | None:
        return next(iter(self._in(*located)), None) if located else None

    async def lookup(self, job_id: str) -> Found | None:
        """Looks a job up among the events that have been read."""
        return self.found(await self.directory.find(job_id))

    async def locate(self, job_id: str) -> Found | None:
        """Finds any job that is not deleted, even one that another replica has just accepted."""
        found = await self.lookup(job_id) or self.found(await self.directory.find(job_id, True))
        return None if found is None or found.job.deleted_at else found

    async def find(self, reader: Reader | None, job_id: str) -> Found:
        """Finds a job that `reader` may read, or refuses. With None, it finds any tenant's."""
        found = await self.locate(job_id)
        if found is None or (reader and not reader.may_read(found.job)):
            raise Refusal(404, "job_not_found", "There is no such job.")
        return found

    async def cursor(self, reader: Reader | None, after: str | None) -> JobState | None:
        """The job that `after` names, without its output. It need no longer be readable."""
        found = await self.locate(after) if after else None
        if after and (not found or (reader and reader.namespace != found.job.spec.namespace)):
            raise invalid("after", "`after` is not the id of a job.")
        return found and replace(found.job, choices=[], journal=[])

    async def page(self, selection: Selection, limit: int) -> list[Found]:
        jobs = await self._all(lambda model: ListJobs(model, selection=selection, limit=limit))
        return sorted(jobs, key=lambda each: age(each.job), reverse=selection.newest_first)[:limit]

    async def unfinished(
        self,
        tenant: str | None,
        lane: Lane | None,
        status: Status | None,
        after: JobState | None,
        limit: int,
    ) -> list[Found]:
        """A page of the unfinished jobs of all models, oldest first."""
        cursor = age(after) if after else (0.0, "")
        jobs = await self._all(
            lambda model: ListUnfinished(
                model, tenant=tenant, lane=lane, status=status, after=cursor, limit=limit
            )
        )
        return sorted(jobs, key=lambda each: age(each.job))[:limit]

    async def catch_up(self, found: Found) -> None:
        """Brings the job up to every event that any process had published before this call."""
        await self.directory.refresh(found.model.name, found.job)

    async def cancel(self, found: Found, why: str = "The job was cancelled on request.") -> None:
        if not found.job.ended:
            await self._change(found, wire.Cancelled(found.job.id, why))

    async def delete(self, found: Found) -> None:
        cancelled = wire.Cancelled(found.job.id, "The job was deleted.")
        await self._change(found, cancelled, wire.Deleted(found.job.id))

    async def cancel_all(
        self, models: Collection[str], tenant: str | None, lane: Lane | None
    ) -> Cancellations:
        """Cancels the unfinished jobs and batches of a tenant or lane, for an admin."""
        done = Cancellations(jobs=0, batches=0)
        for model in models:
            for answer in await self.directory.ask_all(CancelAll(model, tenant=tenant, lane=lane)):
                done.jobs += answer.job_count
                done.batches += answer.batch_count
        return done

    async def _change(self, found: Found, *events: wire.Event) -> None:
        self.status.require_connection()
        await self.directory.change(found.model.name, found.job, list(events))

    async def _all(self, query: Callable[[str], Query]) -> list[Found]:
        jobs: list[Found] = []
        for model in self.models:
            for answer in await self.directory.ask_all(query(model)):
                jobs += self._in(model, answer)
        return jobs

    def _in(self, model: str, answer: Answer) -> list[Found]:
        base, numbers = self.models[model], answer.numbers
        return [Found(base.variant(job.spec.lora), job, numbers.get(job.id)) for job in answer.jobs]
