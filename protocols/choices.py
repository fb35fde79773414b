"""A job's output in the shapes of chat, completions and generate, whole or streamed."""

from ..schemas.jobs import Delta, JobState
from ..schemas.replies import Json
from ..schemas.requests import StreamOptions
from ..schemas.wire import Route
from .logprobs import Logprobs
from .output import Piece, Reader, Source, whole_choices
from .responses.output import whole_response


def usage(job: JobState, generated: int | None = None) -> Json:
    prompt = job.spec.prompt_tokens
    generated = sum(job.positions) if generated is None else generated
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }


def reply(source: Source) -> Json:
    """For a job that has completed."""
    if source.job.spec.url is Route.RESPONSES:
        return whole_response(source)
    style, pieces = _Style(source, streamed=False), whole_choices(source)
    choices = {"choices": list(map(style.choice, pieces)), "usage": usage(source.job)}
    return style.envelope | choices | style.of_prompt(pieces[0])


class ChunkWriter:
    """The same reply, as a stream."""

    def __init__(self, source: Source, options: StreamOptions | None) -> None:
        self._source = source
        self._options = options or StreamOptions()
        self._reader = Reader(source)
        self._style = _Style(source, streamed=True)
        self._generated = 0
        self._has_begun = False

    def chunks(self, delta: Delta) -> list[Json]:
        piece, style = self._reader.read(delta), self._style
        self._generated += delta.tokens
        choices = []
        if piece.is_first and self._source.job.spec.url is Route.CHAT:
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
            choices.append({"index": piece.choice, **opening, "finish_reason": None})
        if style.shows(piece):
            choices.append(style.choice(piece))
        chunks = list(map(self._chunk, choices))
        if chunks and not self._has_begun:
            self._has_begun = True
            chunks[0] |= style.of_prompt(piece)
        return chunks

    def closing(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [self._style.envelope | {"choices": [], "usage": usage(self._source.job)}]

    def _chunk(self, choice: Json) -> Json:
        chunk = self._style.envelope | {"choices": [choice]}
        if self._options.include_usage:
            running = self._options.continuous_usage_stats
            chunk["usage"] = usage(self._source.job, self._generated) if running else None
        return chunk


class DeltaWriter:
    """The `delta` events of a job's own stream."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._reader = Reader(source)
        self._style = _Style(source, streamed=True)

    def event(self, delta: Delta) -> Json | None:
        piece, style = self._reader.read(delta), self._style
        further = {
            "logprobs": style.logprobs(piece),
            "tool_calls": piece.tool_calls(self._source),
            "token_ids": style.has_token_ids and piece.token_ids,
        }
        event = {"index": piece.choice, "text": style.text(piece)}
        event |= {name: value for name, value in further.items() if value}
        return event if event["text"] or len(event) > 2 else None


class _Style:
    """Where the routes differ."""

    def __init__(self, source: Source, streamed: bool) -> None:
        self._source = source
        self._url = source.job.spec.url
        self._streamed = streamed
        self._logprobs = Logprobs(source)
        self.has_token_ids = source.shape.token_ids or self._url is Route.GENERATE
        self.envelope = self._envelope()

    def shows(self, piece: Piece) -> bool:
        has_prompt = piece.is_first and (piece.prompt_scores or self._source.shape.echo)
        has_tokens = piece.token_ids and (piece.scores or self.has_token_ids)
        return bool(any(piece.parts) or piece.finish_reason or has_prompt or has_tokens)

    def text(self, piece: Piece) -> str:
        return self._source.echo(piece.choice) + piece.text if piece.is_first else piece.text

    def logprobs(self, piece: Piece) -> Json | None:
        if not self._logprobs.wanted:
            return None
        if self._url is Route.COMPLETIONS:
            return self._logprobs.as_completion(piece)
        if self._url is Route.GENERATE and not self._source.shape.with_text:
            return {"content": self._logprobs.as_token_ids(piece.scores)}
        return {"content": self._logprobs.as_chat(piece.scores)}

    def choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.choice}
        if self._url is Route.CHAT:
            choice["delta" if self._streamed else "message"] = self._message(piece)
        elif self._url is Route.COMPLETIONS or self._source.shape.with_text:
            choice["text"] = self.text(piece)
        choice["logprobs"] = self.logprobs(piece)
        choice |= {"finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}
        if self.has_token_ids:
            choice["token_ids"] = piece.token_ids
        if self._url is Route.COMPLETIONS and piece.is_first:
            choice |= self._prompt_fields(piece)
        return choice

    def of_prompt(self, first: Piece) -> Json:
        """A route with only one prompt gives these once, beside its choices."""
        return {} if self._url is Route.COMPLETIONS else self._prompt_fields(first)

    def _prompt_fields(self, first: Piece) -> Json:
        fields: Json = {}
        if (scores := self._logprobs.of_prompt(first)) or not self._streamed:
            fields["prompt_logprobs"] = scores
        if self._source.shape.token_ids:
            fields["prompt_token_ids"] = self._source.prompt(first.choice)
        return fields

    def _message(self, piece: Piece) -> Json:
        text = piece.text
        calls = piece.tool_calls(self._source) if self._source.shape.tools else []
        if self._streamed:
            message: Json = {"content": text} if text or not calls else {}
        else:
            content = text or (None if calls else "")
            message = {"role": "assistant", "content": content, "refusal": None}
            for call in calls:
                del call["index"]
        return message | {"tool_calls": calls} if calls else message

    def _envelope(self) -> Json:
        source = self._source
        name, shape = source.shape.request_id or source.job.id, source.shape
        envelope: Json = {"created": int(source.job.created_at), "model": source.model.name}
        if self._url is Route.GENERATE:
            mode = "text" if shape.with_text else "tokens"
            return {"request_id": f"generate-tokens-{name}", **envelope, "output_mode": mode}
        if shape.service_tier:
            envelope["service_tier"] = source.service_tier
        if self._url is Route.CHAT:
            kind = "chat.completion.chunk" if self._streamed else "chat.completion"
            return {"id": f"chatcmpl-{name}", "object": kind, **envelope}
        return {"id": f"cmpl-{name}", "object": "text_completion", **envelope}
