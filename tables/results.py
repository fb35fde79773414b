"""Reads a batch's result lines, and counts what they say."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
# Each row's source, and its result unless the row was skipped. It can be read many times.
Outcomes = Callable[[], Iterable[tuple[Any, Json | None]]]

NO_ANSWER = "no_answer"
TOO_LONG = "context_length_exceeded"
# The problems of rows that are not sent, and would not be next time.
_LASTING = (TOO_LONG, "unsupported_file", "unreadable_file", "file_too_large", "no_text")
_OUT_OF_TOKENS = ("max_tokens", "model_context_window_exceeded")


def reply_of(result: Json) -> Json:
    return (result["response"] or {}).get("body") or {}


def problem_of(result: Json) -> Json | None:
    """Why a row has no answer, with a `code` and a `message`."""
    reply = reply_of(result)
    if problem := result["error"] or reply.get("error"):
        return problem
    if not _is_blank(reply):
        return None
    if finish_reason_of(result) == "length":
        return {"code": NO_ANSWER, "message": "The tokens ran out before the answer began."}
    return {"code": NO_ANSWER, "message": "The model's answer is empty."}


def _is_blank(reply: Json) -> bool:
    """Whether a reply of chat, Responses or Messages has nothing but thoughts and white space."""
    if messages := [each["message"] for each in reply.get("choices", ()) if "message" in each]:
        return not any(
            (each.get("content") or "").strip() or each.get("tool_calls") for each in messages
        ) and not any(each.get("logprobs") for each in reply["choices"])
    parts = reply.get("output", reply.get("content"))
    return parts is not None and all(map(_says_nothing, parts))


def _says_nothing(part: Json) -> bool:
    """Whether an item of Responses, or a block of Messages, is a thought or only white space."""
    if part["type"] == "message":
        return all(map(_says_nothing, part["content"]))
    is_text = part["type"] in ("text", "output_text")
    return not part["text"].strip() if is_text else part["type"] in ("reasoning", "thinking")


def finish_reason_of(result: Json) -> str | None:
    reply = reply_of(result)
    if reply.get("incomplete_details") or reply.get("stop_reason") in _OUT_OF_TOKENS:
        return "length"
    reasons = [each["finish_reason"] for each in reply.get("choices", ())]
    return "length" if "length" in reasons else next(iter(reasons), None)


@dataclass(slots=True)
class Summary:
    """Counts how the rows of a run fared."""

    answered: int = 0
    cut_short: int = 0
    skipped: int = 0
    # The input's rows that were too long, and the pieces that the split ones became.
    truncated: int = 0
    split: int = 0
    pieces: int = 0
    # Failed rows that might succeed if they were sent again as they are.
    worth_retrying: int = 0
    # How many rows failed with each code, and the first line and message for it.
    failures: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(
        self, place: int | str, result: Json | None, problem: Json | None, is_sampled: bool
    ) -> None:
        """Counts a row. If it `is_sampled`, another try may give it another answer."""
        if result is None:
            self.skipped += 1
            return
        if problem:
            self.fail(place, problem)
            status = (result["response"] or {}).get("status_code", 200)
            is_passing = bool(result["error"]) or status >= 500 or status in (408, 429)
            may_differ = is_passing or (status == 200 and is_sampled)
            self.worth_retrying += may_differ and problem["code"] not in _LASTING
        else:
            self.answered += 1
            self.cut_short += finish_reason_of(result) == "length"

    def fail(self, place: int | str, problem: Json) -> None:
        """Counts a failed row. Its `place` is its line, or its document's path."""
        where = f"line {place}" if isinstance(place, int) else place
        self.failures[problem["code"]] += 1
        self.examples.setdefault(problem["code"], f"{where}: {problem['message']}")
