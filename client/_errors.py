"""What the client raises."""

from ..schemas.errors import ServiceError
from ._types import JobInfo


class FairlaneError(ServiceError):
    """A request was refused, or the client gave up.

    `code` is the service's, or `unreachable`, or `bad_reply` for what is not Fairlane's.
    """

    def __init__(
        self,
        code: str,
        message: str,
        status: int | None = None,
        param: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        # The HTTP status, if there was one.
        self.status = status
        self.param = param
        self.retry_after_s = retry_after_s
        # From `submit`. The job may exist, and submitting with this key cannot make a second one.
        self.idempotency_key: str | None = None

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class JobError(FairlaneError):
    """The job failed, expired or was cancelled."""

    def __init__(self, job: JobInfo) -> None:
        error = job["error"] or {"code": job["status"], "message": "The job did not complete."}
        super().__init__(error["code"], error["message"])
        # What pickle calls the class with, as when the error leaves a process pool.
        self.args = (job,)
        self.job = job


class ResultTimeout(FairlaneError, TimeoutError):
    """The job had not ended in time. It goes on, and `result` may be called again."""
