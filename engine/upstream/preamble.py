"""Follows a job's output through its preamble, which a server generates with no constraint. Pure.

A server's grammar binds from its first token, unless the server has a reasoning parser, which then
waits for the end of a thought. So the constraint is sent only once the prompt holds a thought that
has ended, and both kinds of server then do the same.
"""

import re

from ...schemas.inference.scores import FLOOR
from ...schemas.wire import Preamble
from ...text.model import Model
from ..interface import Request
from .exchanges import StreamUpdate, score_row


class PreambleReader:
    def __init__(
        self, preamble: Preamble, model: Model, request: Request, generated: list[int]
    ) -> None:
        self._preamble = preamble
        self._model = model
        self._sampling = request.sampling
        marker = preamble.closer.strip()
        self._marker = marker.encode()
        self._after = (preamble.closer.partition(marker)[2] if marker else preamble.closer).encode()
        self._after += preamble.lead.encode()
        text = b"".join(map(model.spelling.bytes, generated))
        # The first tokens are held until they show whether the model thinks at all.
        self._held = StreamUpdate()
        self._has_opened = bool(generated or not preamble.opener.strip())
        self._tail = text[-len(self._marker) :]
        self.in_thought = self._marker not in text
        # What follows the thought's end.
        self._rest = b"" if self.in_thought else text[text.find(self._marker) + len(self._marker) :]

    @property
    def has_answer(self) -> bool:
        """Whether the output has gone beyond the preamble."""
        return not self._after.startswith(self._rest)

    def read(self, update: StreamUpdate) -> StreamUpdate:
        """The part of an update that belongs to the thought. `in_thought` says if that goes on."""
        kept = StreamUpdate() if self._has_opened else self._held
        for index, token_id in enumerate(update.token_ids):
            if token_id in self._sampling.ending_token_ids:
                return self._broken_off(kept)
            data = self._model.spelling.bytes(token_id)
            text = self._tail + data
            if not self._has_opened:
                opener, begun = self._preamble.opener.strip().encode(), text.lstrip()
                if not opener.startswith(begun[: len(opener)]):
                    return self._broken_off(kept)
                self._has_opened = begun.startswith(opener)
            _, has_ended, rest = text.partition(self._marker)
            if has_ended and not self._after.startswith(rest):
                # The token runs on into an answer that nothing has constrained.
                self.in_thought = False
                return self._with(kept, data.removesuffix(rest))
            kept.token_ids.append(token_id)
            kept.scores += update.scores[index : index + 1]
            self._tail = text[-len(self._marker) :] if self._has_opened else text
            if has_ended:
                self.in_thought, self._rest = False, rest
                return kept
        if update.finish_reason == "stop":
            return self._broken_off(kept)
        return kept if self._has_opened else StreamUpdate()

    def lead(self) -> StreamUpdate:
        """What is still to come between the thought and the answer."""
        return self._with(StreamUpdate(), self._after[len(self._rest) :])

    def _broken_off(self, kept: StreamUpdate) -> StreamUpdate:
        """Ends a thought that the model left open, or gives it an empty one."""
        self.in_thought = False
        closer = self._preamble.closer.rstrip()
        if self._has_opened:
            return self._with(kept, closer.encode())
        return self._with(StreamUpdate(), (self._preamble.opener + closer).encode())

    def _with(self, update: StreamUpdate, text: bytes) -> StreamUpdate:
        """Adds tokens that the model has no choice in, and which are therefore certain."""
        token_ids = self._tokens_for(text.decode(errors="ignore"))
        update.token_ids += token_ids
        if (width := self._sampling.logprobs) is not None:
            for token_id in token_ids:
                others = ((FLOOR, each) for each in range(width) if each != token_id)
                update.scores.append(score_row(0.0, 1, [(0.0, token_id), *others], width))
        return update

    def _tokens_for(self, text: str) -> list[int]:
        spelling, token_ids = self._model.spelling, []
        markers = sorted((each for each in spelling.added if each in text), key=len, reverse=True)
        stretches = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        for stretch in stretches:
            usual = self._model.tokenizer.encode(stretch, add_special_tokens=False).ids
            # Some tokenizers put a space before any text.
            is_exact = b"".join(map(spelling.bytes, usual)) == stretch.encode()
            token_ids += usual if is_exact else spelling.tokens_for(stretch)
        return token_ids
