"""A request becomes token ids and sampling settings. All checks against the model happen here."""

import secrets
from dataclasses import dataclass
from typing import Any, cast

from ..schemas.errors import Refusal, invalid
from ..schemas.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Message,
)
from ..schemas.sampling import Sampling
from .model import Model

_COMPLETION_MAX_TOKENS = 16

# The tokenizer needs some hundred bytes for each character, so long texts are sized up in slices.
_SLICE_CHARS = 65_536

# Fields of OpenAI's and vLLM's that would change the answer, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprobs": (False,),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


@dataclass(frozen=True, slots=True)
class Rendered:
    prompts: list[list[int]]
    sampling: Sampling
    n: int


def render(model: Model, request: GenerationRequest, context: int) -> Rendered:
    """Blocks for as long as the text takes, but lets other threads run while it tokenizes."""
    _refuse_unsupported(request)
    if isinstance(request, ChatRequest):
        field, inputs = "messages", [_chat_text(model, request)]
        add_special = bool(request.add_special_tokens)
    else:
        assert isinstance(request, CompletionRequest)
        field, inputs = "prompt", _prompt_list(request)
        add_special = request.add_special_tokens is not False
    n = request.n or 1
    if n * len(inputs) > MAX_CHOICES:
        raise invalid("n", f"`n` times the number of prompts must be at most {MAX_CHOICES}.")

    prompts: list[list[int]] = []
    for each in inputs:
        ids = _encode(model, each, add_special, field, context) if isinstance(each, str) else each
        if not ids:
            raise invalid(field, f"`{field}` is empty.")
        if len(ids) >= context:
            raise _too_long(field, str(len(ids)), context)
        _check_ids(model, field, ids)
        prompts.append(ids)
    room = context - min(map(len, prompts))
    return Rendered(prompts, _sampling(model, request, room, context), n)


def _refuse_unsupported(request: GenerationRequest) -> None:
    for field, value in (request.model_extra or {}).items():
        if field in _UNSUPPORTED and value is not None:
            # By type too, since `logprobs: 0` asks for something and `false` does not.
            harmless = ((type(each), each) for each in _UNSUPPORTED[field])
            if (type(value), value) not in harmless:
                message = f"`{field}` is not supported."
                raise Refusal(400, "unsupported_parameter", message, param=field)


def _chat_text(model: Model, request: ChatRequest) -> str:
    if model.template is None:
        raise invalid("messages", f"{model.name} has no chat template; use /v1/completions.")
    return model.template.render(
        [_message(index, message) for index, message in enumerate(request.messages)],
        request.add_generation_prompt is not False,
        request.chat_template_kwargs or {},
    )


def _message(index: int, message: Message) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        field = f"messages[{index}].content"
        raise invalid(field, f"`{field}` is required.")
    if isinstance(content, list):
        content = "\n".join(part.text for part in content)
    extra = {key: value for key, value in (message.model_extra or {}).items() if value is not None}
    role = "system" if message.role == "developer" else message.role
    return extra | {"role": role, "content": content or ""}


def _prompt_list(request: CompletionRequest) -> list[str | list[int]]:
    prompt = request.prompt
    single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if single else prompt)


def _encode(model: Model, text: str, add_special: bool, field: str, context: int) -> list[int]:
    def encode(part: str) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL.
        return model.tokenizer.encode_batch_fast([part], add_special_tokens=add_special)[0].ids

    if len(text) > 2 * _SLICE_CHARS:
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            # Each cut may add a few tokens, which must not count against the prompt.
            count += len(encode(text[start : start + _SLICE_CHARS])) - 16
            if count > context:
                estimate = count * len(text) // min(len(text), start + _SLICE_CHARS)
                raise _too_long(field, f"about {estimate}", context)
    return encode(text)


def _too_long(field: str, tokens: str, context: int) -> Refusal:
    message = (
        f"The model's context is {context} tokens, but `{field}` has {tokens} tokens, "
        "which leaves no room for an answer."
    )
    return Refusal(400, "context_length_exceeded", message, param=field)


def _check_ids(model: Model, field: str, token_ids: list[int]) -> None:
    if token_ids and max(token_ids) >= model.vocab_size:
        raise invalid(field, f"`{field}` has a token id above the last, {model.vocab_size - 1}.")


def _max_tokens(model: Model, request: GenerationRequest, room: int, context: int) -> int:
    field, asked = "max_tokens", request.max_tokens
    if isinstance(request, ChatRequest) and request.max_completion_tokens:
        field, asked = "max_completion_tokens", request.max_completion_tokens
    if asked is None:
        is_chat = isinstance(request, ChatRequest)
        asked = model.defaults.get("max_new_tokens") if is_chat else _COMPLETION_MAX_TOKENS
    elif asked > context:
        message = f"The model's context is {context} tokens, but `{field}` is {asked}."
        raise Refusal(400, "context_length_exceeded", message, param=field)
    return min(asked or room, room)


def _sampling(model: Model, request: GenerationRequest, room: int, context: int) -> Sampling:
    def setting(name: str, default: float) -> float:
        candidates = (getattr(request, name), model.defaults.get(name), default)
        return next(value for value in candidates if value is not None)

    max_tokens = _max_tokens(model, request, room, context)
    if (request.min_tokens or 0) > max_tokens:
        raise invalid("min_tokens", f"`min_tokens` is above the output limit of {max_tokens}.")
    stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
    if "" in stop:
        raise invalid("stop", "`stop` must not hold an empty string.")
    keys = request.logit_bias or {}
    if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in keys):
        raise invalid("logit_bias", "The keys of `logit_bias` must be token ids.")
    logit_bias = {int(key): bias for key, bias in keys.items()}
    _check_ids(model, "logit_bias", list(logit_bias))
    _check_ids(model, "stop_token_ids", request.stop_token_ids or [])
    return Sampling(
        max_tokens=max_tokens,
        temperature=setting("temperature", 1.0),
        top_p=setting("top_p", 1.0),
        top_k=max(0, int(setting("top_k", 0))),
        min_p=setting("min_p", 0.0),
        seed=secrets.randbits(63) if request.seed is None else request.seed,
        repetition_penalty=setting("repetition_penalty", 1.0),
        presence_penalty=setting("presence_penalty", 0.0),
        frequency_penalty=setting("frequency_penalty", 0.0),
        logit_bias=logit_bias,
        min_tokens=request.min_tokens or 0,
        eos_token_ids=() if request.ignore_eos else model.eos_token_ids,
        stop_token_ids=tuple(request.stop_token_ids or ()),
        stop=tuple(stop),
        include_stop_str_in_output=bool(request.include_stop_str_in_output),
        skip_special_tokens=request.skip_special_tokens is not False,
    )
