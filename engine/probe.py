"""Short trial runs at start-up: is a runner right, and how long does its smallest step take?"""

import ctypes
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from ..schemas.lanes import Lane
from ..schemas.sampling import Sampling
from ..schemas.share import Flow, Standing
from .blocks import BlockPool
from .interface import Request, SequenceId
from .runner import Runner
from .sequence import Chunk, Sequence

PROMPT_LENGTHS = (21, 6)
_BLOCKS = 3


def reference_logits(model: Any) -> Tensor:
    """What the untouched transformers model makes of the probe's prompts."""
    rows = [
        model(torch.tensor([each.token_ids], device=model.device)).logits[0, -1]
        for each in _sequences()
    ]
    return torch.stack(rows).float()


def agrees(runner: Runner, reference: Tensor, dtype: torch.dtype) -> bool:
    """Packs the prompts together and splits one, which shows up any state outside the KV cache."""
    long, short = _placed(runner)
    runner.forward([Chunk(long, 17), Chunk(short, 5)], ctypes.c_int())
    long.computed, short.computed = 17, 5
    logits = runner.forward([Chunk(long, 4), Chunk(short, 1)], ctypes.c_int())
    assert logits is not None
    tolerance = 1e-3 if dtype is torch.float32 else 0.1
    return bool((logits - reference).norm() <= tolerance * reference.norm())


def solo_step_s(runner: Runner) -> float:
    sequence = _placed(runner)[0]
    times: list[float] = []
    for position in range(len(sequence.token_ids) - 14):
        del sequence.token_ids[position + 1 :]
        sequence.computed = position
        began = time.perf_counter()
        logits = runner.forward([Chunk(sequence, 1)], ctypes.c_int())
        assert logits is not None
        sequence.token_ids.append(int(logits.argmax()))
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _sequences() -> list[Sequence]:
    standing = Standing(Flow(Lane.STANDARD, ""), 0)
    prompts = [[(7 * n + length) % 50 + 3 for n in range(length)] for length in PROMPT_LENGTHS]
    return [
        Sequence(Request(SequenceId("probe", 0, index), prompt, Sampling(1), standing, 0.0))
        for index, prompt in enumerate(prompts)
    ]


def _placed(runner: Runner) -> list[Sequence]:
    runner.allocate(_BLOCKS)
    pool, sequences = BlockPool(_BLOCKS), _sequences()
    for sequence in sequences:
        pool.grow(sequence)
    return sequences
