"""A job's output in the shapes that OpenAI's clients read."""

from typing import Any

from ..schemas.fold import Delta, JobState
from ..schemas.requests import StreamOptions
from ..schemas.wire import Route

Json = dict[str, Any]


def usage(job: JobState, generated: int | None = None) -> Json:
    prompt = job.spec.prompt_tokens
    generated = sum(job.positions) if generated is None else generated
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }


def reply(job: JobState, model: str) -> Json:
    choices = []
    for index, (choice, text) in enumerate(zip(job.choices, job.texts(), strict=True)):
        if job.spec.url is Route.CHAT:
            content = {"message": {"role": "assistant", "content": text, "refusal": None}}
        else:
            content = {"text": text}
        choices.append(_choice(index, content, choice.finish_reason, choice.stop_reason))
    return _envelope(job, model, "chat.completion") | {"choices": choices, "usage": usage(job)}


class ChunkWriter:
    """The same reply, as a stream."""

    def __init__(self, job: JobState, model: str, options: StreamOptions | None) -> None:
        self._job = job
        self._options = options or StreamOptions()
        self._envelope = _envelope(job, model, "chat.completion.chunk")
        self._begun: set[int] = set()
        self._generated = 0

    def chunks(self, delta: Delta) -> list[Json]:
        self._generated += delta.tokens
        if not (delta.text or delta.finish_reason):
            return []
        index, chunks = delta.choice, []
        content: Json = {"text": delta.text}
        if self._job.spec.url is Route.CHAT:
            content = {"delta": {"content": delta.text}}
            if index not in self._begun:
                self._begun.add(index)
                opening = {"delta": {"role": "assistant", "content": ""}}
                chunks.append(self._chunk(_choice(index, opening, None, None)))
        stop_reason = self._job.choices[index].stop_reason if delta.finish_reason else None
        return [*chunks, self._chunk(_choice(index, content, delta.finish_reason, stop_reason))]

    def closing(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": usage(self._job)}]

    def _chunk(self, choice: Json) -> Json:
        chunk = self._envelope | {"choices": [choice]}
        if self._options.include_usage:
            running = self._options.continuous_usage_stats
            chunk["usage"] = usage(self._job, self._generated) if running else None
        return chunk


def _envelope(job: JobState, model: str, chat_object: str) -> Json:
    is_chat = job.spec.url is Route.CHAT
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{job.id}",
        "object": chat_object if is_chat else "text_completion",
        "created": int(job.created_at),
        "model": model,
    }


def _choice(index: int, content: Json, finish_reason: str | None, stop_reason: object) -> Json:
    ending = {"logprobs": None, "finish_reason": finish_reason, "stop_reason": stop_reason}
    return {"index": index} | content | ending
