"""Compares the upstream's tokenizer with that of --model, since the two exchange token ids."""

import logging

from ...text.model import Model
from .server import Server, UpstreamError

logger = logging.getLogger("fairlane.upstream")

_PLAIN_SAMPLES = {
    "English": "The three rivers of France join near the old bridge",
    "code and numbers": "def add(rows):\n\tif rows[0] >= 1234567.89:\n        return {'sum': -42}",
}
_OTHER_SCRIPTS = "Größe façade año, широкая река, 河上的桥 かわ 다리, نهر कि नदी 🐈"
_MOST_MARKERS = 100


async def tokenizer_difference(server: Server, model: Model, name: str) -> str | None:
    """What the two tokenizers disagree on, if anything. `name` is the server's for the model."""

    async def both(text: str) -> tuple[list[int], list[int]]:
        body = {"model": name, "prompt": text, "content": text, "add_special_tokens": False}
        theirs = (await server.ask("/tokenize", body))["tokens"]
        return model.tokenizer.encode(text, add_special_tokens=False).ids, theirs

    # Servers differ in what an encoder's normaliser does to accents and unknown characters.
    samples = _PLAIN_SAMPLES | ({} if model.pooling else {"other scripts": _OTHER_SCRIPTS})
    markers = _markers(model)
    try:
        for subject, text in samples.items():
            ours, theirs = await both(text)
            if _spelled(model, ours) != _spelled(model, theirs):
                return subject
        ours, theirs = await both("".join(markers.values()) or "a")
    except (UpstreamError, KeyError):
        logger.warning("the upstream has no /tokenize, so nothing shows that --model is its model")
        return None
    expected, found = ([n for n in ids if n in markers] for ids in (ours, theirs))
    wrong = (n for at, n in enumerate(expected) if found[at : at + 1] != [n])
    return next((f"the token {markers[n]}" for n in wrong), None)


def _spelled(model: Model, token_ids: list[int]) -> list[bytes] | None:
    """The words that token ids spell. Servers may split a text otherwise, which does no harm."""
    if not all(isinstance(n, int) and 0 <= n < model.vocab_size for n in token_ids):
        return None
    return b"".join(map(model.spelling.bytes, token_ids)).split()


def _markers(model: Model) -> dict[int, str]:
    """The added tokens that matter most: those that end an answer, and those of the template."""
    template, special = model.template.source if model.template else "", model.spelling.special
    added = {n: e for e, n in model.spelling.added.items() if e.strip() and n < model.vocab_size}
    used = [n for n in sorted(added) if n in model.eos_token_ids or added[n] in template]
    chosen = list(dict.fromkeys(used + sorted(special & added.keys())))
    return {n: added[n] for n in chosen[:_MOST_MARKERS]}
