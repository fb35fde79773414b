"""Judges what the clients saw. It shares no code with Fairlane."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

# What each kind of client does, and the endings that it may meet.
ALLOWED = {
    "poll": {"completed"},
    "stream": {"completed"},
    "move": {"completed"},
    "scheduled": {"completed"},
    "cancel": {"completed", "cancelled"},
    "short_ttl": {"completed", "expired"},
    # On an OpenAI route, where a lost connection cancels the job.
    "wait": {"completed", "cancelled"},
}


@dataclass(slots=True)
class Story:
    """One request, as its client saw it."""

    kind: str
    body: dict[str, Any]
    # If it is scheduled: how far ahead, and the time that its client then asked for.
    delay_s: float = 0.0
    start_at: float | None = None
    # What an undisturbed run says.
    expected: str = ""
    # The job's id in each 2xx answer to its submission.
    ids: list[str] = field(default_factory=list)
    streamed: str = ""
    stream_was_whole: bool = False
    # Each sight of the job once it had ended, on any replica.
    endings: list[dict[str, Any]] = field(default_factory=list)
    # Answers that no correct server gives, such as a 404.
    surprises: list[str] = field(default_factory=list)
    # The latest attempt that any engine was given.
    last_attempt_run: int = 0


def violations(story: Story) -> Iterator[str]:
    yield from story.surprises
    if len(set(story.ids)) > 1:
        yield "one Idempotency-Key gave two jobs"
    if not story.endings:
        yield "an accepted job was lost"
        return
    job = story.endings[0]
    if any(other != job for other in story.endings):
        yield "a job had two outcomes"
    if job["status"] not in ALLOWED[story.kind]:
        yield f"a {story.kind} job ended as {job['status']}: {job['error']}"

    if job["status"] == "completed":
        text = job["result"]["choices"][0]["text"]
        if text != story.expected or job["usage"]["completion_tokens"] != story.body["max_tokens"]:
            yield "a result differs from an undisturbed run's"
        if story.stream_was_whole and story.streamed != text:
            yield "a stream differs from its result"
    if not story.expected.startswith(story.streamed):
        yield "a stream repeated or skipped text"

    if story.start_at and (job["started_at"] or story.start_at) < story.start_at:
        yield "a job was started before its start_at"
    started_late = job["started_at"] is not None and job["started_at"] > job["finished_at"]
    ran_unstarted = job["status"] == "expired" and job["attempts"]
    if started_late or ran_unstarted or story.last_attempt_run > job["attempts"]:
        yield "a job was started after it had ended"
