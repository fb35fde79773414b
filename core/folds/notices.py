"""A webhook or a result record that is owed.

It arises from an ending, and a `notified` event settles it.
"""

import msgspec

from ...schemas.batches import BatchState
from ...schemas.jobs import JobState
from ...schemas.wire import ReplyTo

_RESULT = ".result"


class Notice(msgspec.Struct, frozen=True, gc=False):
    # Of the job or batch.
    id: str
    tenant: str
    type: str
    at: float
    # A job's own `webhook_url`.
    url: str | None = None
    # Set for a record on the tenant's own topic, in place of a webhook.
    reply_to: ReplyTo | None = None
    # As in `accepted`.
    partition: int = 0
    generation: int = 0

    @property
    def job_id(self) -> str:
        return self.id.removesuffix(_RESULT)


def notice_of_result(job: JobState) -> Notice | None:
    """The result record that a job owes. Its id is its own, since a webhook may be owed too."""
    spec = job.spec
    if job.finished_at is None or spec.reply_to is None:
        return None
    return Notice(job.id + _RESULT, spec.tenant, "result", job.finished_at, reply_to=spec.reply_to)


def notice_of_batch(batch: BatchState) -> Notice | None:
    if batch.finished_at is None or not batch.spec.notify:
        return None
    return Notice(batch.id, batch.spec.tenant, f"batch.{batch.phase}", batch.finished_at)
