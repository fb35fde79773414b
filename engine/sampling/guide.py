"""Holds a sequence to its grammar. Any worker can rebuild the state from the tokens."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ...schemas.errors import first_line
from ..interface import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from ...text.grammar_compiler import Compiler

_CACHED_GRAMMARS = 32

# The compiler recurses. This is far more than the API's check has, so what passed there fits here.
_STACK_BYTES = 256 * 1024 * 1024


class Guide:
    def __init__(self, matcher: "Future[LLMatcher]") -> None:
        self._matcher = matcher
        # Set once no token can follow. Never quotes the grammar or the output.
        self.problem: str | None = None

    @property
    def ready(self) -> bool:
        return self._matcher.done()

    def allowed(self) -> bytes | None:
        """A byte for each token, zero if it is ruled out, and last one for ending here."""
        if error := self._matcher.exception():
            self.problem = f"the worker cannot apply grammars ({first_line(error)})"
            return None
        matcher = self._matcher.result()
        mask = matcher.compute_logit_bias()
        if matcher.is_error():
            self.problem = "it has no way to go on, or has grown too complex"
            return None
        return mask

    def advance(self, token_id: int) -> None:
        self._matcher.result().consume_token(token_id)


class Guides:
    """Compiles on a thread of its own, so that a large grammar holds up no step."""

    def __init__(self, model_folder: str, vocab_size: int) -> None:
        @cache
        def compiler() -> "Compiler":
            from ...text.grammar_compiler import Compiler

            source = (Path(model_folder) / "tokenizer.json").read_text("utf-8-sig")
            return Compiler(source, vocab_size)

        self._compiled = lru_cache(_CACHED_GRAMMARS)(lambda grammar: compiler().compile(grammar))
        self._thread = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_STACK_BYTES)
        # Indexing the vocabulary holds the GIL, so it is done before there are steps to stall.
        indexed = self._thread.submit(compiler)
        threading.stack_size(usual)
        indexed.exception()

    def __call__(self, request: Request) -> Guide:
        def prepare() -> "LLMatcher":
            matcher = self._compiled(request.sampling.grammar).deep_copy()
            matcher.consume_tokens(request.generated)
            return matcher

        return Guide(self._thread.submit(prepare))
