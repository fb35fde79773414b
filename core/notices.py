"""A webhook that is owed. It arises from an ending, and a `notified` event settles it."""

import msgspec

from ..schemas.batches import BatchState
from ..schemas.jobs import JobState, Status


class Notice(msgspec.Struct, frozen=True, gc=False):
    # Of the job or batch.
    id: str
    tenant: str
    type: str
    at: float


def notice_of_job(job: JobState) -> Notice | None:
    if job.finished_at is None or job.spec.notify is None:
        return None
    ending = str(job.status)
    if job.spec.notify == "response":
        if job.status is Status.EXPIRED:
            ending = "failed"
        elif job.status is Status.COMPLETED and job.choices[0].finish_reason == "length":
            ending = "incomplete"
    return Notice(job.id, job.spec.tenant, f"{job.spec.notify}.{ending}", job.finished_at)


def notice_of_batch(batch: BatchState) -> Notice | None:
    if batch.finished_at is None or not batch.spec.notify:
        return None
    return Notice(batch.id, batch.spec.tenant, f"batch.{batch.phase}", batch.finished_at)
