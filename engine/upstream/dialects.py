"""How each kind of server is asked to go on from some tokens, and how its stream is read.

Fairlane's own tokenizer, template and stop strings stay in charge, so a reply has the same shape
whatever runs it. Only a request with images goes as messages.
"""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from ...schemas.scores import FLOOR
from ..interface import Request
from .server import Json

Kind = Literal["vllm", "sglang", "llamacpp"]
Speller = Callable[[str], list[int]]


class Unsupported(Exception):
    """The server has no way to honour the field that is named."""


@dataclass(slots=True)
class Piece:
    """What one event of a stream adds."""

    token_ids: list[int] = field(default_factory=list)
    # One for each token, if they were asked for, in the layout of schemas/scores.py.
    scores: list[bytes] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0


class Exchange:
    """One HTTP request for a sequence, after the tokens in `generated`."""

    def __init__(
        self, kind: Kind, model: str, request: Request, generated: list[int], spell: Speller
    ) -> None:
        self._request = request
        self._spell = spell
        self._count = 0
        self._in_call = False
        self.body = _settings(kind, request, len(generated)) | {"model": model, "stream": True}
        usage = {"stream_options": {"include_usage": True}}
        if request.chat is not None:
            self.path, self.read = "/v1/chat/completions", self._read_chat
            self.body |= request.chat | usage
        elif kind == "llamacpp":
            self.path, self.read = "/completion", self._read_llama
            self.body |= {"prompt": request.prompt + generated}
        else:
            self.path, self.read = "/v1/completions", self._read_completion
            self.body |= {"prompt": request.prompt + generated, "return_token_ids": True} | usage

    def _read_completion(self, event: Json) -> Piece:
        piece, choice = _opened(event)
        if (token_ids := choice.get("token_ids")) is None:
            token_ids = self._spell(choice.get("text") or "")
        piece.token_ids = token_ids
        if token_ids and (width := self._request.sampling.logprobs) is not None:
            piece.scores = _scores(choice.get("logprobs"), len(token_ids), width)
        return piece

    def _read_llama(self, event: Json) -> Piece:
        if event["stop"]:
            reason = "length" if event.get("stop_type") == "limit" else "stop"
            return Piece([], [], reason, event.get("timings", {}).get("cache_n", 0))
        count, self._count = self._count, event["tokens_predicted"]
        # It leaves out a token that ends inside a character, and gives only the text.
        is_whole = self._count - count == len(event["tokens"])
        return Piece(event["tokens"] if is_whole else self._spell(event["content"]))

    def _read_chat(self, event: Json) -> Piece:
        """Tool calls, which the server has parsed, are written out again for our own parser."""
        piece, choice = _opened(event)
        delta = choice.get("delta") or {}
        text, closer = delta.get("content") or "", "}\n</tool_call>"
        for function in (call["function"] for call in delta.get("tool_calls") or ()):
            if name := function.get("name"):
                text += closer * self._in_call
                text += f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": '
                self._in_call = True
            text += function.get("arguments") or ""
        if piece.finish_reason == "stop" and self._in_call:
            text += closer
        piece.token_ids = self._spell(text)
        return piece


def _opened(event: Json) -> tuple[Piece, Json]:
    choice = (event.get("choices") or [{}])[0]
    details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
    reasons: Json = {"length": "length", "stop": "stop", "tool_calls": "stop"}
    reason = reasons.get(choice.get("finish_reason") or "")
    return Piece([], [], reason, details.get("cached_tokens") or 0), choice


def _scores(logprobs: Json | None, tokens: int, width: int) -> list[bytes]:
    """A token that is not among the likeliest `width` is given the next rank."""
    if not logprobs or len(logprobs["token_logprobs"]) != tokens:
        raise Unsupported("logprobs")
    rows = []
    for own, top in zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        pairs = (
            (max(value, FLOOR), int(name.partition(":")[2])) for name, value in (top or {}).items()
        )
        best = sorted(pairs, reverse=True)[:width]
        values, ids = zip(*best, strict=True) if best else ((), ())
        rank = 1 + sum(value > own for value in values)
        rows.append(struct.pack(f"<fi{width}i{width}f", max(own, FLOOR), rank, *ids, *values))
    return rows


def _settings(kind: Kind, request: Request, generated: int) -> Json:
    sampling, is_chat = request.sampling, request.chat is not None
    lacking = {
        "prompt_logprobs": sampling.prompt_logprobs is not None,
        "logprobs": sampling.logprobs is not None and (kind != "vllm" or is_chat),
        "bad_words": sampling.bad_token_runs,
        "allowed_token_ids": sampling.allowed_token_ids and kind != "vllm",
        "min_tokens": sampling.min_tokens and kind == "llamacpp",
    }
    if name := next((name for name, is_set in lacking.items() if is_set), None):
        raise Unsupported(name)
    # All are stated, since each server has defaults of its own.
    settings = {
        "max_tokens": sampling.max_tokens - generated,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        # Even when greedy, llama.cpp would weigh the whole vocabulary.
        "top_k": (sampling.top_k or -1) if sampling.temperature else 1,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repeat_penalty"
        if kind == "llamacpp"
        else "repetition_penalty": sampling.repetition_penalty,
        "ignore_eos": not sampling.eos_token_ids,
        "cache_salt": request.cache_owner.hex(),
    }
    seed = sampling.seed + request.draw + 1000 * generated
    optional = {
        "seed": seed % 2**31 if sampling.seed_is_given else None,
        "min_tokens": max(0, sampling.min_tokens - generated) or None,
        "logit_bias": {str(key): bias for key, bias in sampling.logit_bias.items()} or None,
        "stop_token_ids": sampling.stop_token_ids or None,
        "allowed_token_ids": sampling.allowed_token_ids or None,
        "logprobs": sampling.logprobs,
        "return_tokens_as_token_ids": sampling.logprobs is not None or None,
    }
    settings |= {name: value for name, value in optional.items() if value is not None}
    constraint = request.constraint or (sampling.grammar and {"grammar": sampling.grammar})
    return settings | (_constraint(kind, constraint) if constraint else {})


def _constraint(kind: Kind, constraint: dict[str, Any]) -> Json:
    if kind == "vllm":
        return {"structured_outputs": constraint}
    ((form, value),) = constraint.items()
    if form in ("json", "json_object"):
        schema = value if form == "json" else {"type": "object"}
        return {"json_schema": schema if kind == "llamacpp" else json.dumps(schema)}
    if form == "regex" and kind == "sglang":
        return {"regex": value}
    if form == "choice":
        value = "root ::= " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value)
    elif form == "regex":
        raise Unsupported("structured_outputs.regex")
    elif "::=" not in value or "%json" in value:
        raise Unsupported("a grammar in Lark, as required or strict tool calls need")
    return {"grammar" if kind == "llamacpp" else "ebnf": value}
