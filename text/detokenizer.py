"""Turns generated tokens into text that will never have to be taken back."""

from tokenizers import Tokenizer, decoders

from ..schemas.inference.sampling import Sampling
from ..schemas.wire import FinishReason
from .stops import StopFinder

_UNFINISHED = "\ufffd"

# A token's text can depend on those before it, as with a leading space.
_CONTEXT_TOKENS = 4

# A run of tokens that never ends on a whole character is let go at this length.
_MAX_HELD_TOKENS = 64


class TextStream:
    """One choice's text. It depends only on the tokens, so replaying them rebuilds its state."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._skips_special = sampling.skip_special_tokens
        self._count = 0
        # Where tokens stand for bytes, those after a whole character decode the same without it.
        self._needs_context = not isinstance(tokenizer.decoder, decoders.ByteLevel)
        self._context = prompt[-_CONTEXT_TOKENS:] if self._needs_context else []
        if self._decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._undecoded: list[int] = []
        self._stops = StopFinder(sampling) if sampling.stop else None

    def push(self, token_id: int, finish_reason: FinishReason | None = None) -> str:
        """The text that this token releases. `finish_reason` is the engine's, on its last token."""
        self._count += 1
        if finish_reason != "stop" or self._sampling.include_stop_str_in_output:
            self._undecoded.append(token_id)
        if finish_reason == "stop" and token_id in self._sampling.stop_token_ids:
            self.stop_reason = token_id
        return self.flush(finish_reason)

    def flush(self, finish_reason: FinishReason | None) -> str:
        self.finish_reason = finish_reason
        text = self._new_text(final := finish_reason is not None)
        if self._stops:
            text = self._stops.push(text, final, self._count > self._sampling.min_tokens)
            if self._stops.found:
                self.finish_reason, self.stop_reason = "stop", self._stops.found
        return text

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, self._skips_special) if token_ids else ""

    def _new_text(self, final: bool) -> str:
        text = self._decode(self._context + self._undecoded)
        if text.endswith(_UNFINISHED) and not final and len(self._undecoded) < _MAX_HELD_TOKENS:
            return ""
        if self._needs_context:
            known = self._decode(self._context)
            text = text[len(known) :] if text.startswith(known) else self._decode(self._undecoded)
            self._context = self._undecoded if text else self._context
        self._undecoded = []
        return text
