"""Holds a sequence to its grammar. Any worker can rebuild the state from the tokens."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...schemas.errors import first_line
from ..interface import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from ...text.constraints.grammar_compiler import Compiler

_CACHED_GRAMMARS = 32

# The compiler recurses. This is far more than the API's check has, so what passed there fits here.
_STACK_BYTES = 256 * 1024 * 1024


# Spelling out costs a mask for each byte.
_BYTES_PER_DRAFT = 5


class Vocabulary:
    """A model's vocabulary as llguidance has it, with an end token after the model's last."""

    def __init__(self, compiler: "Compiler") -> None:
        self.compiler, tokenizer = compiler, compiler.tokenizer
        self.end_token = compiler.end_token
        self.mask_bytes = (tokenizer.vocab_size + 31) // 32 * 4
        tokens = (each for n in range(256) for each in tokenizer.tokenize_bytes(bytes([n])))
        self._singles = np.array(
            sorted({t for t in tokens if len(tokenizer.decode_bytes([t])) == 1})
        )

    def only_byte(self, matcher: "LLMatcher") -> int | None:
        """The token of the one byte that may come next, if there is no other way on."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = self._singles[bits[self._singles >> 3] >> (self._singles & 7) & 1 == 1]
        return int(allowed[0]) if len(allowed) == 1 and not matcher.is_accepting() else None


class Guide:
    def __init__(self, prepared: "Future[tuple[LLMatcher, Vocabulary]]") -> None:
        self._prepared = prepared
        self._matcher: LLMatcher | None = None
        self.vocabulary: Vocabulary | None = None
        # Set once no token can follow. Never quotes the grammar or the output.
        self.problem: str | None = None

    @property
    def ready(self) -> bool:
        if not (self._matcher or self.problem) and self._prepared.done():
            if error := self._prepared.exception():
                self.problem = f"the worker cannot apply grammars ({first_line(error)})"
            else:
                self._matcher, self.vocabulary = self._prepared.result()
        return bool(self._matcher or self.problem)

    def write_mask(self, address: int, size: int) -> None:
        """A bit for each token that is allowed, in `vocabulary.mask_bytes` bytes."""
        assert self._matcher is not None
        self._matcher.unsafe_compute_mask_ptr(address, size)
        if self._matcher.is_error():
            self.problem = "it has no way to go on, or has grown too complex"

    def forced(self, most: int) -> list[int]:
        """The usual tokens for the text that must come next. The model may spell it otherwise."""
        matcher, vocabulary, spelt = self._matcher, self.vocabulary, list[int]()
        if matcher is None or vocabulary is None:
            return []
        while len(spelt) < most * _BYTES_PER_DRAFT:
            if (token_id := vocabulary.only_byte(matcher)) is None:
                break
            matcher = matcher if spelt else matcher.deep_copy()
            matcher.consume_token(token_id)
            spelt.append(token_id)
        tokenizer = vocabulary.compiler.tokenizer
        return tokenizer.tokenize_bytes(tokenizer.decode_bytes(spelt))[:most] if spelt else []

    def advance(self, token_id: int) -> None:
        assert self._matcher is not None
        self._matcher.consume_token(token_id)


class Guides:
    """Makes guides, compiling on a thread of its own, so that a large grammar holds up no step."""

    def __init__(self, model_folder: str, vocab_size: int) -> None:
        @cache
        def vocabulary() -> Vocabulary:
            from ...text.constraints.grammar_compiler import Compiler

            source = (Path(model_folder) / "tokenizer.json").read_text("utf-8-sig")
            return Vocabulary(Compiler(source, vocab_size))

        self._compiled = lru_cache(_CACHED_GRAMMARS)(lambda g: vocabulary().compiler.compile(g))
        self._vocabulary = vocabulary
        self._thread = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_STACK_BYTES)
        # Indexing the vocabulary holds the GIL, so it is done before there are steps to stall.
        indexed = self._thread.submit(vocabulary)
        threading.stack_size(usual)
        indexed.exception()

    def __call__(self, request: Request) -> Guide:
        def prepare() -> "tuple[LLMatcher, Vocabulary]":
            matcher = self._compiled(request.sampling.grammar).deep_copy()
            matcher.consume_tokens(request.generated)
            return matcher, self._vocabulary()

        return Guide(self._thread.submit(prepare))
