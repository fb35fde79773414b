"""Tokenizes text of any length at a bounded cost, and serves /tokenize and /detokenize."""

from typing import Any

from ..protocols.unsupported import refuse_unsupported
from ..schemas.errors import Refusal, invalid
from ..schemas.requests import DetokenizeRequest, TokenizeRequest
from .conversation import chat_text
from .model import Model

# The tokenizer needs some hundred bytes for each character, so long texts are sized up in slices.
_SLICE_CHARS = 65_536

# A cut in the text changes at most this many tokens beside it.
_TOKENS_AT_A_CUT = 16

# The token routes go this far beyond a short context, so that they can say how far over a text is.
_MAX_TOKENS = 131_072


class TooLong(Exception):
    def __init__(self, about: int) -> None:
        self.about = about


def encode(model: Model, text: str, add_special: bool, limit: int) -> list[int]:
    """Raises `TooLong` early for a text far above `limit`. Lets other threads run meanwhile."""
    if len(text) > 2 * _SLICE_CHARS:
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(_ids(model, text[start : start + _SLICE_CHARS], False)) - _TOKENS_AT_A_CUT
            if count > limit:
                raise TooLong(count * len(text) // min(len(text), start + _SLICE_CHARS))
    return _ids(model, text, add_special)


def encode_end(model: Model, text: str, add_special: bool, count: int) -> list[int]:
    """At least the last `count` tokens, without tokenizing much that comes before them."""
    length = _SLICE_CHARS
    while True:
        ids = _ids(model, text[-length:], add_special)
        if length >= len(text):
            return ids
        if len(ids) >= count + _TOKENS_AT_A_CUT:
            return ids[-count:]
        length *= 2


def check_ids(model: Model, field: str, token_ids: list[int]) -> None:
    if token_ids and max(token_ids) >= model.vocab_size:
        raise invalid(field, f"`{field}` has a token id above the last, {model.vocab_size - 1}.")


def tokenize(model: Model, request: TokenizeRequest, context: int) -> dict[str, Any]:
    refuse_unsupported(request)
    if request.messages is not None and request.prompt is None:
        field, add_special = "messages", bool(request.add_special_tokens)
        text = chat_text(model, request.messages, request, request.tools)
    elif request.prompt is not None and request.messages is None:
        field, text, add_special = "prompt", request.prompt, request.add_special_tokens is not False
    else:
        raise invalid("prompt", "Give either `prompt` or `messages`.")
    try:
        ids = encode(model, text, add_special, max(context, _MAX_TOKENS))
    except TooLong as error:
        raise _over_limit(field, f"about {error.about}", context) from None
    names = list(map(model.tokenizer.id_to_token, ids)) if request.return_token_strs else None
    return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}


def detokenize(model: Model, request: DetokenizeRequest, context: int) -> dict[str, Any]:
    if len(request.tokens) > max(context, _MAX_TOKENS):
        raise _over_limit("tokens", str(len(request.tokens)), context)
    check_ids(model, "tokens", request.tokens)
    return {"prompt": decode(model, request.tokens)}


def decode(model: Model, token_ids: list[int]) -> str:
    return model.tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]


def _ids(model: Model, text: str, add_special: bool) -> list[int]:
    # Unlike `encode`, the batch form releases the GIL.
    return model.tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids


def _over_limit(field: str, tokens: str, context: int) -> Refusal:
    message = f"`{field}` has {tokens} tokens, and this route takes {max(context, _MAX_TOKENS)}."
    return Refusal(400, "context_length_exceeded", message, param=field)
