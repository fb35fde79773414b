"""Says whether a prompt fits a model's context, and asks the service only when in doubt."""

from collections.abc import Mapping
from functools import cached_property

import msgspec

from ..schemas import wire
from ..schemas.errors import ServiceError
from ..tables.answers import TextAnswers
from .estimate import ask_estimate
from .inputs import digest
from .service import Service

# A tokenizer may put a space in front of a text, or spell a few characters out.
_SLACK_TOKENS = 16
# For the template of a model whose tokenizer the service lacks.
_ASSUMED_TEMPLATE_TOKENS = 256
# Each takes some 150 bytes of memory.
_MOST_COUNTS_KEPT = 100_000


class ContextWindow:
    """The context of the model that the service knows as `model`, for one prompt."""

    def __init__(
        self,
        service: Service,
        model: str | None,
        size: int,
        system: str | None = None,
        embeds: bool = False,
        earlier_counts: Mapping[str, int] | None = None,
    ) -> None:
        """`earlier_counts` are the `counts` of an earlier run on this model."""
        self.size = size
        # The tokens of the requests that were counted, by their hashes.
        self.counts: dict[str, int] = {}
        self._earlier_counts = earlier_counts or {}
        self._service, self._model = service, model
        self._system, self._embeds, self._can_count = system, embeds, True

    def fits(self, prompt: str, answer_tokens: int) -> bool:
        """Whether the prompt leaves room for an answer of this length."""
        # No token is shorter than a byte.
        most = self._template_tokens + _SLACK_TOKENS + len(prompt.encode())
        return most + answer_tokens <= self.size or self.count(prompt) + answer_tokens <= self.size

    def count(self, prompt: str) -> int:
        """The tokens of the prompt in its template. Without a tokenizer, the most possible.

        A prompt that is too large to count is taken for twice the context.
        """
        if self._can_count:
            try:
                return self._tokenized(prompt) + self._embedders_prompt_tokens
            except ServiceError as error:
                if error.code in ("context_length_exceeded", "body_too_large"):
                    return 2 * self.size
                # An upstream in chat mode applies the template itself.
                if error.code != "no_tokenizer" and "no chat template" not in error.message:
                    raise
                self._can_count = False
        return _ASSUMED_TEMPLATE_TOKENS + len(f"{self._system or ''}{prompt}".encode())

    def _tokenized(self, prompt: str) -> int:
        chat = TextAnswers(self._system).request_body(prompt, {})
        body = {"model": self._model} | ({"prompt": prompt} if self._embeds else chat)
        if (count := self._earlier_counts.get(key := digest(msgspec.json.encode(body)))) is None:
            count = self._service.request("POST", "/tokenize", json=body)["count"]
        if len(self.counts) < _MOST_COUNTS_KEPT:
            self.counts[key] = count
        return count

    @cached_property
    def _embedders_prompt_tokens(self) -> int:
        """What an embedding model puts before each text, which /tokenize leaves out."""
        if not self._embeds:
            return 0
        body = msgspec.json.encode({"model": self._model, "input": "a"})
        whole = ask_estimate(self._service, wire.Route.EMBEDDINGS, body)["prompt_tokens"]
        return whole - self._tokenized("a")

    @cached_property
    def _template_tokens(self) -> int:
        return self.count(".")
