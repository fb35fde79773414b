"""Says whether a prompt fits a model's context, and asks the service only when in doubt."""

from functools import cached_property

from ..schemas.errors import ServiceError
from .service import Service

# A tokenizer may put a space in front of a text, or spell a few characters out.
_SLACK_TOKENS = 16
# For the template of a model whose tokenizer the service lacks.
_ASSUMED_TEMPLATE_TOKENS = 256


class ContextWindow:
    """The context of the model that the service knows as `model`, for one message of a user."""

    def __init__(self, service: Service, model: str | None, size: int) -> None:
        self.size = size
        self._service, self._model = service, model
        self._has_tokenizer = True

    def fits(self, prompt: str, answer_tokens: int) -> bool:
        """Whether the prompt leaves room for an answer of this length."""
        # No token is shorter than a byte.
        most = self._template_tokens + _SLACK_TOKENS + len(prompt.encode())
        return most + answer_tokens <= self.size or self.count(prompt) + answer_tokens <= self.size

    def count(self, prompt: str) -> int:
        """The tokens of the prompt in its template. Without a tokenizer, the most possible."""
        if self._has_tokenizer:
            body = {"model": self._model, "messages": [{"role": "user", "content": prompt}]}
            try:
                return self._service.request("POST", "/tokenize", json=body)["count"]
            except ServiceError as error:
                if error.code in ("context_length_exceeded", "body_too_large"):
                    return self.size + 1
                if error.code != "no_tokenizer":
                    raise
                self._has_tokenizer = False
        return _ASSUMED_TEMPLATE_TOKENS + len(prompt.encode())

    @cached_property
    def _template_tokens(self) -> int:
        return self.count(".")
