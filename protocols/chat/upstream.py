"""A conversation that goes to the upstream as messages: with images, or in chat mode.

The server then applies its own template and parsers, and counts the tokens.
"""

import base64
import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from msgspec import structs

from ...schemas.bodies.conversation import ContentPart, ImagePart
from ...schemas.bodies.replies import Json
from ...schemas.errors import ContextExceeded, invalid, unsupported
from ...schemas.reply_options import ReplyOptions
from ...text.constraints.grammars import MAX_GRAMMAR_CHARS, constraint_of
from ...text.constraints.loose_schemas import loosen_schema
from ...text.model import Model
from ...text.prompts.control_tokens import break_control_tokens
from ...text.prompts.conversation import model_profile, wants_thinking
from ...text.prompts.history import inline_late_system_messages
from ...text.prompts.images import check_image_limits, load_image
from ...text.replies.plan import callable_functions
from ...text.tokens import TooManyTokens, encode, encode_end
from ..rendering import Rendered, Renderer
from ..tools import header_names
from .messages import Conversation
from .request import ChatRequest
from .settings import chat_settings

# What the upstream needs in order to build the prompt itself.
_PASSED_ON = {
    *("add_generation_prompt", "continue_final_message", "ignore_eos"),
    *("reasoning_effort", "add_special_tokens", "truncate_prompt_tokens"),
}
# In chat mode, those that the caller leaves out get the server's defaults for its model.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# Without a tokenizer, this much text is taken for a token.
_BYTES_PER_TOKEN = 4

_INLINE_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,")
# Of the images that `load_image` takes, by their first byte.
_FORMATS = {b"\xff": "jpeg", b"\x89": "png", b"R": "webp", b"G": "gif"}


def render_messages(
    renderer: Renderer, request: ChatRequest, conversation: Conversation
) -> Rendered:
    for name in ("logprobs", "prompt_logprobs", "return_token_ids"):
        if (value := getattr(request, name)) is not None and value is not False:
            why = "with images or --upstream-mode chat"
            raise unsupported(name, f"The upstream server cannot apply {name} {why}.")
    settings = chat_settings(renderer.model, request)
    chat = request.model_dump(include=_PASSED_ON, exclude_none=True)
    chat |= {
        "messages": _messages(renderer, conversation),
        **_tool_fields(renderer.model, request),
    }
    if request.documents:
        defuse = partial(break_control_tokens, renderer.model)
        chat["documents"] = [{k: defuse(v) for k, v in each.items()} for each in request.documents]
    chat |= {"chat_template_kwargs": _template_variables(request) or None}
    chat |= {"max_tokens": settings.max_tokens.value or settings.default_max_tokens}
    if request.continue_final_message:
        chat.setdefault("add_generation_prompt", False)
    if renderer.flags.relays_chat:
        chat |= {name: None for name in _SAMPLING if getattr(request, name) is None}
    constraint, dropped = _constraint(renderer, request)
    options = ReplyOptions(
        is_relayed=True, hides_thoughts=request.include_reasoning is False, ignored_keywords=dropped
    )
    rendered = renderer.finish(
        request, request, settings, [_estimated_prompt(renderer, chat)], options
    )
    is_strict = bool((given := constraint_of(request)) and given.is_strict)
    return structs.replace(rendered, chat=chat, constraint=constraint, is_strict=is_strict)


def _messages(renderer: Renderer, conversation: Conversation) -> list[Json]:
    """The messages for an upstream, with developer and system messages merged into one."""
    model, messages = renderer.model, []
    images = iter(_inline_images(conversation.images, renderer.flags.allowed_media_domains))

    for given in conversation.messages:
        safe = partial(break_control_tokens, model) if given.role in ("user", "tool") else str
        message = given.model_dump(exclude={"content"}, exclude_none=True, by_alias=True)
        if isinstance(name := message.get("name"), str):
            message["name"] = safe(name)
        if isinstance(given.content, list):
            message["content"] = list(_parts(given.content, images, safe))
        elif given.content is not None or not given.tool_calls:
            message["content"] = safe(given.content or "")
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            message |= {"reasoning": thought, "reasoning_content": thought}
        if given.role == "developer":
            message["role"] = "system"
        messages.append(message)
    messages = list(_with_results_as_text(messages))
    if not (model.template and model_profile(model).traits.system == "anywhere"):
        messages = inline_late_system_messages(messages)
    count = next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))
    if count > 1:
        text = "\n\n".join("\n".join(_texts(each)) for each in messages[:count])
        messages[:count] = [{"role": "system", "content": text}]
    return messages


def _parts(
    given: list[ContentPart | ImagePart], images: Iterator[Json], safe: Callable[[str], str]
) -> Iterator[Json]:
    """A message's parts, with each run of text as one.

    Many templates put nothing between two parts, so their ends could form a control token.
    """
    for are_images, run in groupby(given, lambda part: isinstance(part, ImagePart)):
        if are_images:
            yield from (next(images) for _ in run)
        else:
            text = "\n".join(part.text for part in run if isinstance(part, ContentPart))
            yield {"type": "text", "text": safe(text)}


def _with_results_as_text(messages: list[Json]) -> Iterator[Json]:
    """Moves the images in tools' results, where servers take none, to a user's message."""
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        images: list[Json] = []
        for message in run:
            if are_results and isinstance(parts := message["content"], list):
                images += (part for part in parts if part["type"] != "text")
                message["content"] = "\n".join(_texts(message))
            yield message
        if images:
            yield {"role": "user", "content": images}


def _inline_images(images: dict[str, ImagePart], hosts: Collection[str]) -> list[Json]:
    """Each image as a data URL, so that the upstream has nothing to fetch.

    It would follow redirects, and some servers read files. Other fields of the part go too: they
    can name further media, or an entry in a cache that all tenants share.
    """
    fetched: list[int] = []
    parts: list[Json] = []
    for place, part in images.items():
        if not (isinstance(url := part.image.get("url"), str) and _INLINE_IMAGE.match(url)):
            check_image_limits("messages", len(fetched) + 1)
            data = load_image(f"{place}.image_url", url, hosts).data
            fetched.append(len(data))
            check_image_limits("messages", len(fetched), sum(fetched))
            url = f"data:image/{_FORMATS[data[:1]]};base64,{base64.b64encode(data).decode()}"
        detail = {"detail": part.image["detail"]} if part.image.get("detail") else {}
        parts.append({"type": "image_url", "image_url": {"url": url, **detail}})
    return parts


def _template_variables(request: ChatRequest) -> Json:
    """The caller's template variables, with the thinking switch under both of its usual names."""
    if (thinks := wants_thinking(request)) is None:
        return request.chat_template_kwargs or {}
    return {"enable_thinking": thinks, "thinking": thinks} | (request.chat_template_kwargs or {})


def _tool_fields(model: Model, request: ChatRequest) -> Json:
    callable_functions(request)  # for its refusals
    allowed = request.allowed_tool_names
    tools = [each for each in request.tools or () if not allowed or each.function.name in allowed]
    # vLLM refuses an empty list of tools, and a choice among none.
    if not tools:
        return {}
    fields = request.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True)
    described = [each.model_dump(exclude_none=True) for each in tools]
    return fields | {"tools": _with_safe_descriptions(model, described)}


def _with_safe_descriptions(model: Model, value: Any, key: str = "") -> Any:
    """Breaks the control tokens in tools' descriptions, which agents take from others' servers.

    The rest of a schema says what a call must hold, so it stays exact.
    """
    if isinstance(value, dict):
        return {name: _with_safe_descriptions(model, each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_safe_descriptions(model, each) for each in value]
    return (
        break_control_tokens(model, value)
        if key == "description" and isinstance(value, str)
        else value
    )


def _constraint(renderer: Renderer, request: ChatRequest) -> tuple[Json | None, tuple[str, ...]]:
    """The constraint for the upstream to compile, and the keywords that its schema has lost."""
    if (constraint := constraint_of(request)) is None:
        return None, ()
    field, kind, value = constraint.field, constraint.kind, constraint.value
    if len(json.dumps(value, ensure_ascii=False)) > MAX_GRAMMAR_CHARS:
        raise invalid(field, f"`{field}` is above the limit of {MAX_GRAMMAR_CHARS} characters.")
    if kind == "json" and not constraint.is_strict and renderer.model.has_tokenizer:
        value, dropped = loosen_schema(renderer.model, value)
        return {kind: value}, header_names(dropped)
    return {kind: value}, ()


def _estimated_prompt(renderer: Renderer, chat: Json) -> list[int]:
    """Token ids that stand for the prompt in the queue, which needs its length and its start."""
    tools = chat.get("tools", ()) if chat.get("tool_choice") != "none" else ()
    lines = [json.dumps(each["function"], ensure_ascii=False) for each in tools]
    for message in chat["messages"]:
        lines += (message["role"], *_texts(message))
    text, context = "\n".join(lines), renderer.context
    if not renderer.model.has_tokenizer:
        return list(text.encode()[::_BYTES_PER_TOKEN][: context - 1])
    if keep := chat.get("truncate_prompt_tokens"):
        keep = context - 1 if keep < 0 else min(keep, context - 1)
        return encode_end(renderer.model, text, False, keep)[-keep:]
    try:
        token_ids = encode(renderer.model, text, False, context)
    except TooManyTokens as error:
        raise ContextExceeded("messages", error.about, context, is_exact=False) from None
    if len(token_ids) >= context:
        raise ContextExceeded("messages", len(token_ids), context, is_exact=False)
    return token_ids


def _texts(message: Json) -> Iterator[str]:
    content = message.get("content", ())
    if isinstance(content, str):
        yield content
    else:
        yield from (part["text"] for part in content if part["type"] == "text")
    yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))
