"""Finds out what the upstream is, and that it reads token ids as we do."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ...schemas.errors import FatalError
from ..interface import EngineSettings, Limits
from .dialects import Kind, Speller
from .server import Json, Server, UpstreamError

logger = logging.getLogger("fairlane.upstream")

SAMPLE = "The three rivers of France join near the old bridge"


@dataclass(frozen=True, slots=True)
class Upstream:
    """What the worker knows beforehand."""

    url: str
    key: str | None = field(repr=False)
    # The names by which the server might list the model.
    names: tuple[str, ...]
    max_model_len: int
    vocab_size: int
    # Of SAMPLE.
    sample_ids: list[int]
    spell: Speller


class UpstreamInfo(NamedTuple):
    kind: Kind
    model: str
    limits: Limits


async def identify_upstream(
    server: Server, upstream: Upstream, settings: EngineSettings
) -> UpstreamInfo:
    """Raises `UpstreamError` if it may yet come up."""
    try:
        card = _card(await server.ask("/v1/models"), upstream)
    except UpstreamError as error:
        if error.status in (401, 403):
            raise FatalError(f"--upstream: {error}; see --upstream-api-key") from None
        if error.status and not error.is_overload:
            raise FatalError(f"--upstream: {error} at /v1/models") from None
        raise
    owner = card.get("owned_by")
    kind: Kind = owner if owner in ("sglang", "llamacpp") else "vllm"
    slots, context, prefill = 256, card.get("max_model_len"), 8192
    if kind == "llamacpp":
        properties = await server.ask("/props")
        # It computes a whole batch of prompts before anything else, so few are given at a time.
        slots, prefill = properties["total_slots"], 256
        context = properties["default_generation_settings"]["n_ctx"]
    await _check_tokenizer(server, upstream, card["id"])
    slots = settings.max_num_seqs or slots
    context = min(context or upstream.max_model_len, upstream.max_model_len)
    prefill = settings.max_num_batched_tokens or prefill
    description = f"{owner or 'a server'} at {server.url}"
    limits = Limits(slots, prefill, context, slots * context, description, is_upstream=True)
    return UpstreamInfo(kind, card["id"], limits)


def _card(listing: Json, upstream: Upstream) -> Json:
    try:
        cards = {card["id"]: card for card in listing["data"]}
    except (KeyError, TypeError):
        raise FatalError("--upstream does not list models as an OpenAI server does") from None
    name = next((each for each in upstream.names if each in cards), None)
    if name is None and len(cards) != 1:
        served = ", ".join(cards) or "no model"
        raise FatalError(f"--upstream serves {served}; name one with --served-model-name")
    return cards[name or next(iter(cards))]


async def _check_tokenizer(server: Server, upstream: Upstream, model: str) -> None:
    body = {"model": model, "prompt": SAMPLE, "content": SAMPLE, "add_special_tokens": False}
    with suppress(UpstreamError, KeyError):
        if (await server.ask("/tokenize", body))["tokens"] == upstream.sample_ids:
            return
        raise FatalError(
            f"--upstream serves {model}, whose tokenizer is not that of --model; "
            "give that model's hub name or folder"
        )
    logger.warning("the upstream has no /tokenize, so nothing shows that --model is its model")
