"""Short trial runs at start-up: is a runner right, how quick is it, and what memory does it use?"""

import ctypes
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...schemas.flows import Flow, Standing
from ...schemas.inference.sampling import Sampling
from ...schemas.lanes import Lane
from ..interface import Limits, Request, SequenceId
from ..sampling.sampler import sample
from ..sampling.scoring import StepScores
from ..scheduler.blocks import BlockPool
from ..scheduler.sequence import Chunk, Sequence
from ..scheduler.sizes import BLOCK_TOKENS, CacheSize, blocks_for
from ..transfer import Download
from ..weights.adapters import applying, widest_adapter
from ..weights.layouts import Wide
from ..weights.lora import NO_ADAPTER
from ..weights.stand_in import StandIn
from .runner import Logits, Runner

SHORTEST = 40

_OTHER_LENGTH, _ROWS = 7, 4
_PLAIN = Sampling(1)
_NARROW = (torch.bfloat16, torch.float16)
# Of the logits' norm. With int8, the reference has the same weights, so only activations differ.
_EXACT, _INT8 = 1e-3, 1e-2
# In a narrow type, a runner may be this many times further from fp32 than transformers is.
_NOISE_FACTOR = 2.5
# An FP8 cache moves logits by hundredths. Keys beyond its range move them by far more.
_FP8_CACHE = 0.3


class Probe:
    """Two prompts, and what transformers' own code makes of them in fp32.

    If the model has adapters, the first prompt gets one.
    """

    def __init__(self, model: Any, length: int, int8: bool = False) -> None:
        self.length, self._adapter = length, widest_adapter(model)
        padded = _prompt(_OTHER_LENGTH) + _prompt(length)[_OTHER_LENGTH:]
        prompts = torch.tensor([_prompt(length), padded], device=model.device)
        ends = [*range(length - _ROWS, length), *range(_OTHER_LENGTH - _ROWS, _OTHER_LENGTH)]
        kept = torch.tensor(ends, device=model.device)

        def logits() -> Tensor:
            with applying([self._adapter] * length + [NO_ADAPTER] * length, model.device):
                both = model(input_ids=prompts, logits_to_keep=kept, use_cache=False).logits.float()
            return torch.cat([both[0, :_ROWS], both[1, _ROWS:]])

        self._expected, self.tolerance = logits(), _INT8 if int8 else _EXACT
        if model.dtype in _NARROW:
            with _Widening():
                narrow, self._expected = self._expected, logits()
            self.tolerance += _NOISE_FACTOR * _distance(narrow, self._expected)

    def error(self, runner: Runner) -> float:
        return _distance(_packed_logits(runner, self.length, self._adapter), self._expected)

    def agrees(self, runner: Runner) -> bool:
        return self.error(runner) <= self.tolerance


def narrow_cache(runner: Any) -> bool:
    """Gives the runner an FP8 KV cache, and says whether the model's logits bear that."""
    wide = _packed_logits(runner, SHORTEST)
    runner.kv_dtype = torch.float8_e4m3fn
    return _distance(_packed_logits(runner, SHORTEST), wide) <= _FP8_CACHE


def _packed_logits(runner: Runner, length: int, adapter: int = NO_ADAPTER) -> Tensor:
    """Packs two prompts together and splits them, which shows any state outside the cache."""
    sequences = _placed(runner, [length, _OTHER_LENGTH])
    sequences[0].adapter = adapter
    _run(runner, [Chunk(each, each.pending - _ROWS) for each in sequences])
    chunks = [Chunk(each, _ROWS) for each in sequences]
    for chunk in chunks:
        chunk.scored_positions = range(chunk.start, chunk.end - 1)
    return _run(runner, chunks)[:]


def _distance(found: Tensor, expected: Tensor) -> float:
    """The relative error of the worse prompt's median row, since one token may change expert.

    A number that is added to every logit changes nothing, and must not hide a difference.
    """
    found, expected = (each - each.mean(dim=1, keepdim=True) for each in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    return float(errors.view(2, _ROWS).quantile(0.5, dim=1).max())


class _Widening(TorchFunctionMode):
    """Runs a narrow model in fp32, widening each weight only while it is used."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in _NARROW else value
            if type(value) in (list, tuple):
                return type(value)(map(wide, value))
            return torch.float32 if value is torch.bfloat16 or value is torch.float16 else value

        if getattr(func, "__name__", "") in ("__get__", "__getitem__", "size", "dim"):
            return func(*args, **kwargs or {})
        # A table or a head would take gigabytes if it were widened whole, so a stand-in does it.
        if func in (functional.embedding, functional.linear) and isinstance(args[1], Tensor):
            args = (args[0], StandIn(Wide(args[1]), torch.float32), *args[2:])
        return func(*wide(args), **{name: wide(each) for name, each in (kwargs or {}).items()})


def _run(runner: Runner, chunks: list[Chunk]) -> Logits:
    for chunk in chunks:
        slot = chunk.sequence.request.id.choice
        chunk.source, chunk.targets = slot if chunk.start else -1, [slot]
    logits = runner.forward(chunks, ctypes.c_int())
    assert logits is not None
    for chunk in chunks:
        chunk.sequence.computed = chunk.end
    return logits


def solo_step_s(runner: Runner) -> float:
    (sequence,) = _placed(runner, [1])
    times: list[float] = []
    for _ in range(7):
        began = time.perf_counter()
        sequence.token_ids.append(int(_run(runner, [Chunk(sequence, 1)])[:].argmax()))
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def warm_up(runner: Runner, limits: Limits, has_adapters: bool) -> None:
    """Runs steps of doubling sizes, so that no kernel is left to be compiled while serving."""
    most = limits.max_num_batched_tokens
    for tokens in sorted({min(16 << n, most) for n in range(most.bit_length())}):
        for adapter in {NO_ADAPTER, 0 if has_adapters else NO_ADAPTER}:
            sequences = _placed(runner, _lengths(tokens, 1, limits))
            sequences[0].adapter = adapter
            _run(runner, [Chunk(each, each.pending) for each in sequences])


def run_largest_step(runner: Runner, limits: Limits) -> int:
    """Leaves torch's allocator holding all that a step can need, and gives its cache's bytes."""
    lengths = _lengths(limits.max_num_batched_tokens, limits.max_num_seqs, limits)
    # It scores every token, and sorts a vocabulary for every sequence.
    sequences = _placed(runner, lengths, Sampling(1, top_p=0.9, prompt_logprobs=1))
    chunks = [Chunk(each, each.pending) for each in sequences]
    scores = StepScores(_run(runner, chunks), chunks)
    Download([sample(scores.sampling_logits, sequences)]).wait()
    tokens = BLOCK_TOKENS * _blocks(runner, lengths)
    return tokens * runner.kv_bytes_per_token + len(lengths) * runner.state_bytes


def _lengths(tokens: int, sequences: int, limits: Limits) -> list[int]:
    """Lengths for `sequences` or more prompts with `tokens` in all, the first as long as can be."""
    lengths: list[int] = []
    while tokens > 0 and len(lengths) < limits.max_num_seqs:
        others = max(0, sequences - len(lengths) - 1)
        lengths.append(max(1, min(tokens - others, limits.max_model_len)))
        tokens -= lengths[-1]
    return lengths


def _prompt(length: int) -> list[int]:
    return [(7 * n + length) % 50 + 3 for n in range(length)]


def _blocks(runner: Runner, lengths: list[int]) -> int:
    return len(runner.windows) * sum(map(blocks_for, lengths))


def _placed(runner: Runner, lengths: list[int], sampling: Sampling = _PLAIN) -> list[Sequence]:
    standing = Standing(Flow(Lane.STANDARD, ""), 0)
    pool = BlockPool(CacheSize(_blocks(runner, lengths), runner.windows, max(lengths)))
    runner.allocate(pool.total, len(lengths) if runner.state_bytes else 0)
    sequences = [
        Sequence(Request(SequenceId("probe", 0, index), _prompt(length), sampling, standing, 0.0))
        for index, length in enumerate(lengths)
    ]
    for sequence in sequences:
        pool.grow(sequence)
    return sequences
