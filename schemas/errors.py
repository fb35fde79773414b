"""Errors, named for the response that they need."""

from collections.abc import Collection
from typing import Any

# The one 429 that waiting does not cure.
BUDGET_EXCEEDED = "budget_exceeded"


class FatalError(Exception):
    """The process cannot start or go on. The message is one line for the operator."""


class ServiceError(Exception):
    """A call to a Fairlane service failed. `status` is the reply's, if there was one."""

    code: str
    message: str
    status: int | None


class StartOver(Exception):
    """What this process has read can no longer be trusted. Starting afresh puts that right."""


class BrokerUnavailable(Exception):
    """The log did not answer in time. A write that raised this may still land."""


class PartitionUnavailable(BrokerUnavailable):
    """No API replica that this one can reach has read the partition."""

    def __init__(self, partition: int) -> None:
        super().__init__(f"no API replica answers for partition {partition} just now")


class RecordTooLarge(BrokerUnavailable):
    """A record is above its topic's limit, and was not written. Trying again will not help."""

    def __init__(self, topic: str, size: int, ids: Collection[str] = ()) -> None:
        super().__init__(f"a record of {size} bytes is above max.message.bytes of topic {topic}")
        # The jobs whose events these were, where each is too large even alone.
        self.ids = ids

    def refusal(self) -> "Refusal":
        return Refusal(413, "record_too_large", f"The broker cannot take it: {self}.")


class Refusal(Exception):
    """A request is answered with an error. The message never quotes a prompt or a key."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        reason: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.reason = reason
        self.retry_after_s = retry_after_s

    def body(self) -> dict[str, Any]:
        kind = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error | ({"reason": self.reason} if self.reason else {})}


class ContextExceeded(Refusal):
    """Agents trim their history when they read these words, which are OpenAI's."""

    def __init__(self, param: str, tokens: int, context: int, is_exact: bool = True) -> None:
        message = (
            f"This model's maximum context length is {context} tokens. However, your {param} "
            f"resulted in {'' if is_exact else 'about '}{tokens} tokens, which leaves no room for "
            f"an answer. Please reduce the length of the {param}."
        )
        super().__init__(400, "context_length_exceeded", message, param=param)
        self.tokens = tokens
        self.context = context


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "This server is shutting down.", retry_after_s=1)


def invalid(param: str | None, message: str) -> Refusal:
    return Refusal(400, "invalid_request", message, param=param)


def unsupported(param: str, message: str | None = None) -> Refusal:
    message = message or f"`{param}` is not supported."
    return Refusal(400, "unsupported_parameter", message, param=param)


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit into a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
