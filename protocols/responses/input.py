"""A Responses request becomes a chat request, so that the two cannot drift apart."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...schemas.conversation import MAX_MESSAGES
from ...schemas.errors import Refusal, invalid, unsupported
from ...schemas.replies import Json
from ...schemas.requests import TextRequest
from ...schemas.sampling import Sampling
from ..chat.request import ChatRequest
from .request import (
    ChosenFunction,
    FunctionCallItem,
    InputImage,
    Item,
    MessageItem,
    ResponsesRequest,
    TextFormat,
    TextPart,
)

_OWN_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_REPEATED = {
    *("instructions", "previous_response_id", "max_output_tokens", "max_tool_calls", "user"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
}


def items_of(request: ResponsesRequest, history: Sequence[Json]) -> tuple[Json, ...]:
    """The whole input, in the form in which `input_items` lists it."""
    given = request.input
    items, taken = list(history), {item["id"] for item in history}
    for each in [MessageItem(role="user", content=given)] if isinstance(given, str) else given:
        prefix, fields = _listed(each)
        # Pages are found by id, so no two may share one.
        item_id = each.id if each.id and each.id not in taken else f"{prefix}_{uuid.uuid4().hex}"
        taken.add(item_id)
        items.append({"id": item_id, "type": each.type, "status": "completed", **fields})
    if not 0 < len(items) < MAX_MESSAGES:
        message = f"`input`, with its history, must hold from 1 to {MAX_MESSAGES - 1} items."
        raise invalid("input", message)
    return tuple(items)


def as_chat(request: ResponsesRequest, items: Sequence[Json]) -> ChatRequest:
    _check(request)
    choice = request.tool_choice
    if isinstance(choice, ChosenFunction):
        choice = {"type": "function", "function": {"name": choice.name}}
    shared = {name: getattr(request, name) for name in TextRequest.model_fields}
    own = {
        "messages": _messages(request.instructions, items),
        "max_completion_tokens": request.max_output_tokens,
        "tools": [
            {"type": "function", "function": tool.model_dump(exclude={"type"})}
            for tool in request.tools or ()
        ],
        "tool_choice": choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "logprobs": bool(request.top_logprobs)
        or "message.output_text.logprobs" in (request.include or ()),
        "top_logprobs": request.top_logprobs,
        "reasoning_effort": request.reasoning and request.reasoning.effort,
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    if wanted := _format(request):
        schema = None if wanted.schema_ is None else {"schema": wanted.schema_}
        own["response_format"] = {"type": wanted.type, "json_schema": schema}
    if request.truncation == "auto":
        own["truncate_prompt_tokens"] = request.truncate_prompt_tokens or -1
    return ChatRequest.model_validate(shared | own)


@contextmanager
def own_field_names() -> Iterator[None]:
    """A refusal from the chat path names the field as the Responses API does."""
    try:
        yield
    except Refusal as refusal:
        for theirs, ours in _OWN_NAMES.items():
            refusal.message = refusal.message.replace(f"`{theirs}`", f"`{ours}`")
        refusal.param = _OWN_NAMES.get(refusal.param or "", refusal.param)
        raise


def repeated_settings(request: ResponsesRequest, sampling: Sampling) -> Json:
    """The fields of a response object that only repeat its request."""
    wanted, choice = _format(request) or TextFormat(type="text"), request.tool_choice or "auto"
    format_ = wanted.model_dump(by_alias=True, exclude_none=True)
    if wanted.type == "json_schema":
        format_.setdefault("name", "response")
    return request.model_dump(include=_REPEATED) | {
        "background": bool(request.background),
        "store": request.store is not False,
        "metadata": request.metadata or {},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_logprobs": request.top_logprobs or 0,
        "tools": [tool.model_dump() for tool in request.tools or ()],
        "tool_choice": choice.model_dump() if isinstance(choice, ChosenFunction) else choice,
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "text": {"format": format_, "verbosity": "medium"},
        "reasoning": {"effort": request.reasoning and request.reasoning.effort, "summary": None},
        "truncation": request.truncation or "disabled",
    }


def _check(request: ResponsesRequest) -> None:
    if request.background and request.store is False:
        raise invalid("store", "A `background` response needs `store`, or it could not be read.")
    if request.window_s and (request.stream or not request.background):
        message = "A `completion_window` in hours is for `background` responses without `stream`."
        raise invalid("background_options", message)
    if (request.n or 1) > 1 or request.prompt_logprobs is not None or request.return_token_ids:
        fields = {"n": (request.n or 1) > 1, "return_token_ids": request.return_token_ids}
        field = next((name for name, is_set in fields.items() if is_set), "prompt_logprobs")
        raise unsupported(field, f"A response has no place for `{field}`; use chat completions.")
    if request.response_format:
        raise unsupported("text.format", "On this route, an output format goes in `text.format`.")


def _format(request: ResponsesRequest) -> TextFormat | None:
    return request.text.format if request.text else None


def _listed(item: Item) -> tuple[str, Json]:
    if isinstance(item, MessageItem):
        given = item.content
        given = [TextPart(type="text", text=given)] if isinstance(given, str) else given
        parts = [_listed_part(part, item.role) for part in given]
        return "msg", {"role": item.role, "content": parts}
    if isinstance(item, FunctionCallItem):
        return "fc", item.model_dump(include={"call_id", "name", "arguments"})
    return "fco", {"call_id": item.call_id, "output": "\n".join(_texts(item.output))}


def _listed_part(part: TextPart | InputImage, role: str) -> Json:
    if isinstance(part, InputImage):
        if not part.image_url or role != "user":
            raise invalid("input", "An image in `input` needs `image_url`, and the role `user`.")
        return {"type": part.type, "image_url": part.image_url, "detail": part.detail or "auto"}
    if role == "assistant":
        return {"type": "output_text", "text": part.text, "annotations": []}
    return {"type": "input_text", "text": part.text}


def _chat_part(part: Json) -> Json:
    if part["type"] != "input_image":
        return {"type": "text", "text": part["text"]}
    return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part["detail"]}}


def _texts(content: str | list[TextPart]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _messages(instructions: str | None, items: Sequence[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if any(part["type"] == "input_image" for part in item.get("content", ())):
            messages.append({"role": "user", "content": list(map(_chat_part, item["content"]))})
        elif item["type"] == "message":
            text = "\n".join(part["text"] for part in item["content"])
            if item["role"] in ("system", "developer") and instructions and len(messages) == 1:
                # Many templates take only one system message.
                messages[0]["content"] += f"\n\n{text}"
            else:
                messages.append({"role": item["role"], "content": text})
        elif item["type"] == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        else:
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            )
    return messages
