"""Finds out what the upstream is, what it can hold, and that it reads token ids as we do."""

import asyncio
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, cast
from urllib.parse import quote

from ...schemas.errors import FatalError
from ...text.model import Model
from ..interface import EngineSettings, Limits, Request
from .cards import find_card
from .dialects import CHAT_ONLY, Kind
from .ollama import OllamaModel, inspect_ollama, ollama_version
from .server import Json, Priorities, Server, UpstreamError
from .tokenizer_check import tokenizer_difference

logger = logging.getLogger("fairlane.upstream")

# By `owned_by` in the list of models. Fairlane speaks vLLM's dialect.
_KINDS: dict[str, Kind] = {
    "vllm": "vllm",
    "fairlane": "vllm",
    "sglang": "sglang",
    "llamacpp": "llamacpp",
}

# A PNG of one pixel, and vLLM's words for a model that takes none.
_PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_NO_IMAGES = re.compile("not a multimodal model|at most 0 image", re.IGNORECASE)

# Unless it is given a number, llama.cpp has this many slots, which then share one KV cache.
_DEFAULT_LLAMA_SLOTS = 4


@dataclass(frozen=True, slots=True)
class Upstream:
    """What the worker knows beforehand."""

    url: str
    key: str | None = field(repr=False)
    # The names by which the server might list the model.
    names: tuple[str, ...]
    model: Model
    is_chat_mode: bool = False
    # From --upstream-kind.
    kind: str | None = None


class UpstreamInfo(NamedTuple):
    kind: Kind
    model: str
    limits: Limits
    # In chat mode it may not.
    takes_tokens: bool
    ollama: OllamaModel | None = None
    # The adapter that the server lists the model as, if it does.
    lora: str | None = None

    def address(self, request: Request) -> Json:
        """The fields of a body that say which model and adapter are to answer."""
        lora = request.lora.name if request.lora else self.lora
        # SGLang takes any name as `model`, and would answer with the base.
        if lora and self.kind == "sglang":
            return {"model": self.model, "lora_path": lora}
        return {"model": lora or self.model}


async def wait_for_upstream(
    server: Server, upstream: Upstream, settings: EngineSettings
) -> UpstreamInfo:
    told = None
    while True:
        try:
            return await identify_upstream(server, upstream, settings)
        except UpstreamError as error:
            if told != (told := str(error)):
                logger.warning("waiting for the upstream at %s: %s", server.url, told)
        await asyncio.sleep(1)


async def identify_upstream(
    server: Server, upstream: Upstream, settings: EngineSettings
) -> UpstreamInfo:
    """Asks what the server is and can hold. Raises `UpstreamError` if it may yet come up."""
    try:
        card, lora = find_card(await server.ask("/v1/models"), upstream.names, upstream.model)
    except UpstreamError as error:
        if error.status in (401, 403):
            raise FatalError(f"--upstream: {error}; see --upstream-api-key") from None
        if error.status and not error.is_overload:
            raise FatalError(f"--upstream: {error} at /v1/models") from None
        raise
    owner, model = card.get("owned_by"), upstream.model
    kind = await _kind_of(server, upstream, owner)
    slots, context, prefill, shares_kv = 256, card.get("max_model_len"), 8192, False
    refuses_images, ollama = False, None
    server.priorities = Priorities.HEADER if kind == "vllm" else Priorities.NONE
    if kind == "llamacpp":
        # It computes a whole batch of prompts before anything else, so few are given at a time.
        (slots, context, refuses_images), prefill = await _inspect_llama(server, card["id"]), 256
        shares_kv = slots == _DEFAULT_LLAMA_SLOTS and not settings.max_num_seqs
    elif kind == "sglang":
        context = await _inspect_sglang(server) or context
        with suppress(UpstreamError):
            described = await server.ask("/model_info")
            refuses_images = described.get("has_image_understanding") is False
    elif kind == "ollama":
        # It does not say how many requests it runs at once, and by default that is one.
        ollama, slots = await inspect_ollama(server, card["id"]), 1
        context, refuses_images = ollama.context, "vision" not in ollama.capabilities
    elif kind == "vllm" and owner != "fairlane":
        logger.info("vLLM ignores priorities unless it runs with --scheduling-policy priority")
        refuses_images = await _vllm_refuses_images(server, card["id"])
    takes_tokens = kind not in CHAT_ONLY and await _takes_tokens(server, upstream, card["id"])
    root = card.get("root") or card["id"]
    served = card["id"] if root == card["id"] else f"{card['id']} ({root})"
    slots = settings.max_num_seqs or slots
    if not context or model.is_context_given or model.pooling:
        context = min(context or model.max_model_len, model.max_model_len)
    prefill = settings.max_num_batched_tokens or prefill
    if model.pooling:
        # Jobs that are held ahead keep the server busy, and take none of its memory.
        slots, shares_kv = settings.max_num_seqs or max(slots, 64), False
    limits = Limits(
        max_num_seqs=slots,
        max_num_batched_tokens=prefill,
        max_model_len=context,
        kv_tokens=context if shares_kv else slots * context,
        description=f"{served} on {owner if owner == 'fairlane' else kind} at {server.url}",
        is_upstream=True,
        shares_kv=shares_kv,
        refuses_images=refuses_images,
    )
    return UpstreamInfo(kind, card["id"], limits, takes_tokens, ollama, lora)


async def _kind_of(server: Server, upstream: Upstream, owner: object) -> Kind:
    """The server's kind. Refuses one that takes only conversations, if it would get token ids."""
    kind = cast(Kind | None, upstream.kind) or _KINDS.get(str(owner))
    kind = kind or ("ollama" if await ollama_version(server) else "openai")
    if kind in CHAT_ONLY and (upstream.model.pooling or not upstream.is_chat_mode):
        what, remedy = "Ollama, which takes no token ids", "give --upstream-mode chat"
        if upstream.model.pooling:
            remedy = "serve this model with the built-in engine, vLLM, SGLang or llama.cpp"
        if kind == "openai":
            what = f"a server that is not known to take token ids (its owned_by is {owner!r})"
            remedy += ", or name the server behind a proxy with --upstream-kind"
        raise FatalError(f"--upstream is {what}; {remedy}")
    return kind


async def _inspect_llama(server: Server, model: str) -> tuple[int, int, bool]:
    """llama.cpp's slots, their context, and whether the model takes only text.

    A router says so only of a model that is named.
    """
    properties = await server.ask(f"/props?model={quote(model, safe='')}")
    try:
        context = properties["default_generation_settings"]["n_ctx"]
        is_blind = properties.get("modalities", {}).get("vision") is False
        return properties["total_slots"], context, is_blind
    except (KeyError, TypeError):
        raise FatalError(f"--upstream does not give the slots of {model} at /props") from None


async def _inspect_sglang(server: Server) -> int | None:
    """SGLang's context, which its KV cache and speculation can make less than the model's."""
    info: Json = {}
    for path in ("/server_info", "/get_server_info"):
        try:
            info = info or await server.ask(path)
        except UpstreamError as error:
            if not error.status or error.is_overload:
                raise
    if not info.get("enable_priority_scheduling"):
        logger.warning("SGLang gets no priorities, since it lacks --enable-priority-scheduling")
    elif info.get("schedule_low_priority_values_first"):
        server.priorities = Priorities.LOWEST_FIRST
    else:
        server.priorities = Priorities.HIGHEST_FIRST
    longest_prompt = info.get("max_req_input_len")
    return longest_prompt and longest_prompt + 1


async def _vllm_refuses_images(server: Server, model: str) -> bool:
    """Whether vLLM's model takes no images, which it says only when asked to tokenize one."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_PIXEL}"}}
    try:
        await server.ask(
            "/tokenize", {"model": model, "messages": [{"role": "user", "content": [image]}]}
        )
    except UpstreamError as error:
        return bool(_NO_IMAGES.search(error.said))
    return False


async def _takes_tokens(server: Server, upstream: Upstream, name: str) -> bool:
    if not upstream.model.has_tokenizer:
        return False
    if (difference := await tokenizer_difference(server, upstream.model, name)) is None:
        return True
    problem = f"--upstream serves {name}, whose tokenizer is not that of --model (on {difference})"
    if not upstream.is_chat_mode:
        raise FatalError(f"{problem}; give that model's hub name or folder")
    logger.warning("%s, so only conversations will run", problem)
    return False
