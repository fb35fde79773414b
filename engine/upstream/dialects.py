"""Sampling settings and constraints, in the terms of each kind of server."""

import json
from typing import Any, Literal

from ..interface import Request
from .server import Json

# "openai" is any other server, of which only OpenAI's own chat fields can be assumed.
Kind = Literal["vllm", "sglang", "llamacpp", "ollama", "openai"]

# These keep each `cache_salt` apart. Another's count of cached tokens would tell one tenant how
# the prompts of others begin.
SALTED: tuple[Kind, ...] = ("vllm", "sglang")

_STANDARD = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("seed", "reasoning_effort"),
}
# The kinds that take only conversations, and all the fields that they apply.
CHAT_ONLY: dict[Kind, set[str]] = {
    "openai": _STANDARD | {"logit_bias"},
    "ollama": _STANDARD | {"top_k", "min_p", "repetition_penalty", "chat_template_kwargs"},
}
# A field with such a value asks for nothing, so a server that lacks the field will do.
_NEUTRAL = {
    **dict.fromkeys(("ignore_eos", "continue_final_message", "add_special_tokens"), False),
    **dict.fromkeys(("top_k", "truncate_prompt_tokens"), -1),
    **dict.fromkeys(("add_generation_prompt", "repetition_penalty"), 1),
    "min_p": 0,
}


class Unsupported(Exception):
    """The server has no way to honour the field that is named."""


def token_settings(kind: Kind, request: Request, generated: int) -> Json:
    """The settings of a request for token ids that goes on after `generated` tokens of output."""
    sampling = request.sampling
    constraint = request.constraint or (sampling.grammar and {"grammar": sampling.grammar})
    settings = _in_dialect(kind, request, _settings(kind, request, generated))
    return settings | (_constraint(kind, constraint) if constraint else {})


def chat_settings(kind: Kind, request: Request) -> Json:
    """A chat request's body, without the stop strings, which a server would apply to thoughts."""
    if (request.chat or {}).get("truncate_prompt_tokens", -1) != -1 and kind != "vllm":
        raise Unsupported("truncate_prompt_tokens")
    body = _in_dialect(kind, request, _settings(kind, request, 0) | (request.chat or {}))
    if kind in CHAT_ONLY:
        body = _only_known(body, CHAT_ONLY[kind])
    if isinstance(choice := body.get("tool_choice"), dict) and kind == "llamacpp":
        # It would take a named function for "auto".
        named = [e for e in body["tools"] if e["function"]["name"] == choice["function"]["name"]]
        body |= {"tools": named, "tool_choice": "required", "parallel_tool_calls": False}
    if not (constraint := request.constraint):
        return body
    if (schema := _schema(constraint)) is None:
        return body | _constraint(kind, constraint)
    described = {"name": "response", "schema": schema, "strict": True}
    return body | {"response_format": {"type": "json_schema", "json_schema": described}}


def _only_known(body: Json, known: set[str]) -> Json:
    """Drops neutral fields that a server lacks, and refuses others, which it would pass over."""
    if body.get("chat_template_kwargs", {}).keys() - {"enable_thinking", "thinking"}:
        raise Unsupported("chat_template_kwargs")
    neutral = _NEUTRAL | ({"top_k": 1} if body.get("temperature") == 0 else {})
    for name in sorted(body.keys() - known - {"cache_salt", "chat_template_kwargs"}):
        if body[name] != neutral.get(name):
            raise Unsupported(name)
    return {name: value for name, value in body.items() if name in known}


def _settings(kind: Kind, request: Request, generated: int) -> Json:
    sampling = request.sampling
    has_scores = kind == "vllm" and request.chat is None
    has_bad_words = sampling.bad_words or sampling.bad_token_runs
    lacking = {
        "prompt_logprobs": sampling.prompt_logprobs is not None and not has_scores,
        "logprobs": sampling.logprobs is not None and not has_scores,
        # The first release's tickets have only the words' tokens.
        "bad_words": has_bad_words and not (kind == "vllm" and sampling.bad_words),
        "allowed_token_ids": sampling.allowed_token_ids and kind != "vllm",
        "min_tokens": sampling.min_tokens and kind == "llamacpp",
    }
    if name := next((name for name, is_set in lacking.items() if is_set), None):
        raise Unsupported(name)
    seed = sampling.seed + request.draw + 1000 * generated
    # Those that always have a value are all stated, since each server has defaults of its own.
    return {
        "max_tokens": sampling.max_tokens - generated,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        # Even when greedy, llama.cpp would weigh the whole vocabulary.
        "top_k": (sampling.top_k or -1) if sampling.temperature else 1,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "ignore_eos": not sampling.eos_token_ids,
        "skip_special_tokens": None if sampling.skip_special_tokens else False,
        "cache_salt": request.cache_owner.hex(),
        "seed": seed % 2**31 if sampling.seed_is_given else None,
        "min_tokens": max(0, sampling.min_tokens - generated) or None,
        "logit_bias": {str(key): bias for key, bias in sampling.logit_bias.items()} or None,
        "stop_token_ids": sampling.stop_token_ids or None,
        "allowed_token_ids": sampling.allowed_token_ids or None,
        "bad_words": sampling.bad_words or None,
        "logprobs": sampling.logprobs,
        "return_tokens_as_token_ids": sampling.logprobs is not None or None,
    }


def _in_dialect(kind: Kind, request: Request, settings: Json) -> Json:
    if kind == "llamacpp":
        sampling = request.sampling
        settings["repeat_penalty"] = settings.pop("repetition_penalty")
        # One window serves all three penalties, and by default it holds only 64 tokens.
        if sampling.repetition_penalty != 1:
            settings["repeat_last_n"] = len(request.prompt) + sampling.max_tokens
        elif sampling.presence_penalty or sampling.frequency_penalty:
            settings["repeat_last_n"] = sampling.max_tokens
    return {name: value for name, value in settings.items() if value is not None}


def _schema(constraint: dict[str, Any]) -> Json | None:
    return {"type": "object"} if "json_object" in constraint else constraint.get("json")


def _constraint(kind: Kind, constraint: dict[str, Any]) -> Json:
    if kind == "vllm":
        return {"structured_outputs": constraint}
    if (schema := _schema(constraint)) is not None:
        return {"json_schema": schema if kind == "llamacpp" else json.dumps(schema)}
    ((form, value),) = constraint.items()
    if kind in CHAT_ONLY:
        raise Unsupported(f"structured_outputs.{form}")
    if form == "choice":
        form, value = (
            "gbnf",
            "root ::= " + " | ".join(json.dumps(e, ensure_ascii=False) for e in value),
        )
    if kind == "sglang":
        return {"regex" if form == "regex" else "ebnf": value}
    if form == "regex":
        raise Unsupported("structured_outputs.regex")
    if form == "grammar" and ("::=" not in value or "%json" in value):
        raise Unsupported(
            "a grammar in Lark; for required or strict calls, use --upstream-mode chat"
        )
    return {"grammar": value}
