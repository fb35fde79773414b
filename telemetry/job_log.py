"""A log line for each step in a job's life. It holds no prompt, answer or key."""

import logging

from ..schemas.jobs import JobState

logger = logging.getLogger("fairlane.jobs")


def is_logged(job: JobState) -> bool:
    return logger.isEnabledFor(_level(job))


def log_job(job: JobState, event: str, **details: object) -> None:
    spec = job.spec
    if is_logged(job):
        fields = {"lane": spec.lane.value, "tenant": spec.tenant, **details}
        fields = {name: value for name, value in fields.items() if value is not None}
        text = " ".join(f"{name}={value!r}" for name, value in fields.items())
        logger.log(
            _level(job),
            "%s %s: %s",
            job.id,
            event,
            text,
            extra={"job_id": job.id, "event": event, **fields},
        )


def log_ending(job: JobState) -> None:
    log_job(
        job,
        job.status.value,
        code=job.error and job.error.code,
        seconds=round((job.finished_at or 0) - job.created_at, 3),
        prompt_tokens=job.prompt_tokens,
        output_tokens=job.output_tokens,
    )


def _level(job: JobState) -> int:
    # A batch has too many rows for each to get a line by default.
    return logging.DEBUG if job.spec.row else logging.INFO
