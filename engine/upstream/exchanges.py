"""One request to the server: its path, its body, and how the events of its stream are read."""

import json
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from ...schemas.inference.scores import FLOOR
from ...schemas.inference.usage import ServerUsage
from ...text.model import Model
from ...text.replies.parts import CallArguments, CallStart, Part, Thought
from ...text.replies.relay import CallId, relayed
from ...text.stops import StopFinder
from ..interface import Request
from .dialects import SALTED, Kind, Unsupported, chat_settings, token_settings
from .server import Json, UpstreamError

_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}

# A stream that is closed at a stop string never gets to its last event, which has the counts.
_RUNNING_USAGE: dict[Kind, Json] = {
    "llamacpp": {"timings_per_token": True},
    **{
        kind: {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        for kind in ("vllm", "sglang")
    },
}

# Any other reason, such as "abort", means that the answer is not whole.
_REASONS: dict[str, Literal["stop", "length"]] = {
    "stop": "stop",
    "tool_calls": "stop",
    "content_filter": "stop",
    "length": "length",
    "repetition": "length",
}


@dataclass(slots=True)
class StreamUpdate:
    """What one event of a stream adds."""

    token_ids: list[int] = field(default_factory=list)
    # One for each token, if they were asked for, in the layout of schemas/inference/scores.py.
    scores: list[bytes] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0
    # From the chat route, which gives no tokens.
    text: str = ""


class TokenExchange:
    """A request in token ids, which leaves Fairlane's own template and stop strings in charge."""

    def __init__(self, kind: Kind, model: Model, request: Request, generated: list[int]) -> None:
        self._model = model
        self._width = request.sampling.logprobs
        self._count = 0
        self.body = token_settings(kind, request, len(generated))
        self.body |= {"prompt": request.prompt + generated}
        if kind == "llamacpp":
            self.path, self._read = "/completion", self._read_llama
            self.body |= {"stream": True}
        else:
            self.path, self._read = "/v1/completions", self._read_completion
            self.body |= _WITH_USAGE | {"return_token_ids": True}

    def read(self, event: Json) -> StreamUpdate:
        update = self._read(event)
        if not all(0 <= each < self._model.vocab_size for each in update.token_ids):
            raise UpstreamError("it gave a token that --model does not have", 500)
        return update

    def _read_completion(self, event: Json) -> StreamUpdate:
        update, choice = _opened(event)
        if (token_ids := choice.get("token_ids")) is None:
            token_ids = self._model.spelling.tokens_for(choice.get("text") or "")
        update.token_ids = token_ids
        if token_ids and self._width is not None:
            update.scores = _scores(choice.get("logprobs"), len(token_ids), self._width)
        return update

    def _read_llama(self, event: Json) -> StreamUpdate:
        if event["stop"]:
            return StreamUpdate(
                finish_reason="length" if event.get("stop_type") == "limit" else "stop"
            )
        count, self._count = self._count, event["tokens_predicted"]
        # It leaves out a token that ends inside a character, and gives only the text.
        if self._count - count == len(event["tokens"]):
            return StreamUpdate(event["tokens"])
        return StreamUpdate(self._model.spelling.tokens_for(event["content"]))


class ChatExchange:
    """A request in messages, to which the server applies its own template and parsers."""

    path = "/v1/chat/completions"

    def __init__(self, kind: Kind, request: Request) -> None:
        self.body = chat_settings(kind, request) | _WITH_USAGE
        if request.sampling.stop:
            self.body |= _RUNNING_USAGE.get(kind, {})
        self.stop_reason: str | int | None = None
        # The text of the answer so far, and each call's function and arguments.
        self.answer = ""
        self.calls: list[tuple[str, list[str]]] = []
        # The server has set the thought apart already.
        self._stops = StopFinder(replace(request.sampling, thought_format=None))
        self._is_salted = kind in SALTED
        self._request = request
        self._usage: ServerUsage | None = None
        self._events = self._thinking_events = 0
        # By the server's index: a call's number, and its id.
        self._known: dict[object, tuple[int, object]] = {}

    @property
    def usage(self) -> ServerUsage:
        """The tokens used so far. Where the server gives no count, an event counts as a token."""
        return self._usage or self._counted({})

    def read(self, event: Json) -> StreamUpdate:
        update, choice = _opened(event)
        delta, sampling = choice.get("delta") or {}, self._request.sampling
        parts: list[Part | CallId] = []
        if thought := delta.get("reasoning") or delta.get("reasoning_content"):
            parts.append(Thought(_text(thought)))
        content = _text(delta.get("content") or delta.get("refusal") or "")
        calls = delta.get("tool_calls") or ()
        self._events += bool(thought or content or calls)
        self._thinking_events += bool(thought)
        if usage := event.get("usage") or _from_timings(event):
            self._usage = self._counted(usage)
        may_stop = bool(sampling.stop) and self.usage.output_tokens > sampling.min_tokens
        if text := self._stops.push(content, bool(calls or update.finish_reason), may_stop):
            parts.append(text)
            self.answer += text
        if self._stops.found:
            update.finish_reason, self.stop_reason = "stop", self._stops.found
        else:
            parts += (part for call in calls for part in self._read_call(call))
        if update.finish_reason == "stop":
            self._require_forced_call()
            parts += self._end_call()
            stop = choice.get("stop_reason") or choice.get("matched_stop")
            if self.stop_reason is None and stop in sampling.stop_token_ids:
                self.stop_reason = stop
        update.text = relayed(parts) if self._request.is_relayed else self._in_hermes(parts, update)
        return update

    def _read_call(self, call: Json) -> Iterator[Part | CallId]:
        function, index, given_id = call.get("function") or {}, call.get("index"), call.get("id")
        number, known_id = self._known.get(index, (None, None))
        if function.get("name") and (number is None or (given_id or known_id) != known_id):
            yield from self._end_call()
            number, name = len(self.calls), _text(function["name"])
            self.calls.append((name, []))
            self._known[index] = number, given_id
            if given_id:
                yield CallId(number, _text(given_id))
            yield CallStart(number, name)
        if arguments := function.get("arguments"):
            if number is None:
                raise ValueError("arguments came before their call")
            is_parsed = isinstance(arguments, dict)
            text = json.dumps(arguments, ensure_ascii=False) if is_parsed else arguments
            yield self._arguments(number, _text(text))

    def _arguments(self, number: int, text: str) -> CallArguments:
        self.calls[number][1].append(text)
        return CallArguments(number, text)

    def _require_forced_call(self) -> None:
        """Refuses a reply that lacks a forced call, as when llama.cpp's template ignores tools."""
        sampling, choice = self._request.sampling, self.body.get("tool_choice", "auto")
        may_stop_early = sampling.stop or sampling.stop_token_ids
        if choice not in ("auto", "none") and not (self.calls or may_stop_early):
            raise Unsupported("tool_choice, and answered without a call")

    def _end_call(self) -> list[Part]:
        is_bare = self.calls and not self.calls[-1][1]
        return [self._arguments(len(self.calls) - 1, "{}")] if is_bare else []

    def _counted(self, usage: Json) -> ServerUsage:
        details = usage.get("completion_tokens_details") or {}
        thinking = details.get("reasoning_tokens") or usage.get("reasoning_tokens")
        output = _count(usage.get("completion_tokens", self._events))
        return ServerUsage(
            prompt_tokens=_count(usage.get("prompt_tokens", len(self._request.prompt))),
            output_tokens=output,
            reasoning_tokens=min(output, _count(thinking or self._thinking_events)),
            cached_tokens=_cached(usage) if self._is_salted else 0,
        )

    def _in_hermes(self, parts: list[Part | CallId], update: StreamUpdate) -> str:
        """Writes parts as Hermes text, from which a job of the first release has its calls read."""
        text, closer = "", "}\n</tool_call>"
        for part in parts:
            if isinstance(part, CallStart):
                text += closer * bool(part.number)
                text += f'<tool_call>\n{{"name": {json.dumps(part.name)}, "arguments": '
            elif isinstance(part, str | CallArguments):
                text += part if isinstance(part, str) else part.text
        return text + closer * (update.finish_reason == "stop" and bool(self.calls))


def score_row(own: float, rank: int | None, top: Iterable[tuple[float, int]], width: int) -> bytes:
    """Packs a token's log probabilities. Without `rank`, an unlisted token ranks after `top`."""
    best = sorted(((max(value, FLOOR), token_id) for value, token_id in top), reverse=True)[:width]
    values, ids = zip(*best, strict=True) if best else ((), ())
    rank = rank or 1 + sum(value > own for value in values)
    return struct.pack(f"<fi{width}i{width}f", max(own, FLOOR), rank, *ids, *values)


def prompt_rows(answer: Json, prompt: list[int], width: int) -> bytes:
    if (entries := answer["choices"][0].get("prompt_logprobs")) is None:
        raise Unsupported("prompt_logprobs")
    rows = bytearray()
    for token_id, entry in zip(prompt[1:], entries[1:], strict=True):
        own, top = entry[str(token_id)], ((e["logprob"], int(key)) for key, e in entry.items())
        rows += score_row(own["logprob"], own["rank"], top, width)
    return bytes(rows)


def _scores(logprobs: Json | None, tokens: int, width: int) -> list[bytes]:
    if not logprobs or len(logprobs["token_logprobs"]) != tokens:
        raise Unsupported("logprobs")
    rows = []
    for own, top in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        pairs = ((value, int(name.partition(":")[2])) for name, value in (top or {}).items())
        rows.append(score_row(own, None, pairs, width))
    return rows


def _opened(event: Json) -> tuple[StreamUpdate, Json]:
    choice = (event.get("choices") or [{}])[0]
    reason = _REASONS.get(choice.get("finish_reason") or "")
    return StreamUpdate([], [], reason, _cached(event.get("usage") or {})), choice


def _from_timings(event: Json) -> Json | None:
    """llama.cpp's counts so far."""
    if not (timings := event.get("timings")):
        return None
    prompt = timings["prompt_n"] + timings.get("cache_n", 0)
    return {"prompt_tokens": prompt, "completion_tokens": timings["predicted_n"]}


def _cached(usage: Json) -> int:
    return _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))


def _count(value: int | None) -> int:
    if not 0 <= (count := int(value or 0)) < 2**31:
        raise ValueError("not a count of tokens")
    return count


def _text(value: str) -> str:
    """JSON can hold half of a surrogate pair, and a record cannot."""
    return value.encode(errors="replace").decode()
