"""Compiles callers' grammars in a separate process, to find those that must be refused.

A few kilobytes of grammar can overflow the compiler's stack or keep it busy for minutes. That must
cost its sender a 400, and nobody else an API replica or an engine.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...schemas.errors import Refusal
from ..sandbox import Sandbox

if TYPE_CHECKING:
    from .grammar_compiler import Compiler

CPU_S = 2
MEMORY_BYTES = 4 * 1024**3
_STACK_BYTES = 2 * 1024**2
_REMEMBERED = 256


class CompileResult(NamedTuple):
    # What is wrong with the grammar, or nothing.
    problem: str
    cpu_s: float


class _UnusableTokenizer(Exception):
    pass


class GrammarCheck:
    def __init__(self, tokenizer: Path, vocab_size: int) -> None:
        self._model = (tokenizer, vocab_size)
        self._sandbox = Sandbox(CPU_S, MEMORY_BYTES, setup=partial(_prepare, *self._model))
        self.compile = lru_cache(_REMEMBERED)(self._compile)

    def problem(self, grammar: str) -> str:
        """What is wrong with the grammar, or nothing. Blocks."""
        return self.compile(grammar).problem

    def _compile(self, grammar: str) -> CompileResult:
        try:
            return self._sandbox.call(_compile, *self._model, grammar)
        except _UnusableTokenizer:
            message = "Structured output cannot be used with this model's tokenizer."
            raise Refusal(400, "unsupported_parameter", message) from None
        except Exception:  # a limit, a crash, or whatever the compiler raises
            return CompileResult(f"it is too complex to compile within {CPU_S} s", CPU_S)


@cache
def _compiler(tokenizer: Path, vocab_size: int) -> "Compiler":
    from .grammar_compiler import Compiler

    return Compiler(tokenizer.read_text("utf-8-sig"), vocab_size)


def _prepare(tokenizer: Path, vocab_size: int) -> None:
    try:
        problem = _compile(tokenizer, vocab_size, 'start: "a"').problem
    except Exception:  # the library refuses a tokenizer in many ways
        raise _UnusableTokenizer from None
    if problem:
        raise _UnusableTokenizer


def _compile(tokenizer: Path, vocab_size: int, grammar: str) -> CompileResult:
    compiler = _compiler(tokenizer, vocab_size)

    def timed() -> CompileResult:
        began = time.process_time()
        matcher = compiler.compile(grammar)
        if not (problem := matcher.get_error()):
            matcher.compute_logit_bias()
            problem = "no text can match it, or it is too complex" if matcher.is_error() else ""
        return CompileResult(problem, time.process_time() - began)

    # An engine's steps run on its main thread, whose stack is larger than this.
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(timed).result()
