"""Short trial runs at start-up: is a runner right, how quick is it, and what memory does it use?"""

import ctypes
import statistics
import time
from typing import Any

import torch

from ...schemas.flows import Flow, Standing
from ...schemas.lanes import Lane
from ...schemas.sampling import Sampling
from ..interface import Limits, Request, SequenceId
from ..sampling.sampler import sample
from ..scheduler.blocks import BlockPool, blocks_for
from ..scheduler.sequence import Chunk, Sequence
from .runner import Runner

SHORTEST = 21


class Probe:
    """Two prompts, and what the untouched transformers model makes of them."""

    def __init__(self, model: Any, length: int) -> None:
        self.length = length
        prompts = (torch.tensor([_prompt(n)], device=model.device) for n in (length, 6))
        self._expected = torch.stack([model(each).logits[0, -1] for each in prompts]).float()

    def agrees(self, runner: Runner, is_exact: bool) -> bool:
        """Packs the prompts together and splits them, which shows any state outside the cache."""
        long, short = _placed(runner, [self.length, 6])
        runner.forward([Chunk(long, self.length - 4), Chunk(short, 5)], ctypes.c_int())
        long.computed, short.computed = self.length - 4, 5
        logits = runner.forward([Chunk(long, 4), Chunk(short, 1)], ctypes.c_int())
        assert logits is not None
        tolerance = 1e-3 if is_exact else 0.1
        return bool((logits - self._expected).norm() <= tolerance * self._expected.norm())


def solo_step_s(runner: Runner) -> float:
    (sequence,) = _placed(runner, [1])
    times: list[float] = []
    for position in range(7):
        sequence.computed = position
        began = time.perf_counter()
        logits = runner.forward([Chunk(sequence, 1)], ctypes.c_int())
        assert logits is not None
        sequence.token_ids.append(int(logits.argmax()))
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def run_largest_step(runner: Runner, limits: Limits) -> None:
    """Afterwards, torch's allocator holds about as much memory as a step can need."""
    length = -(-limits.max_num_batched_tokens // limits.max_num_seqs)
    sequences = _placed(runner, [min(length, limits.max_model_len)] * limits.max_num_seqs)
    logits = runner.forward([Chunk(each, each.pending) for each in sequences], ctypes.c_int())
    assert logits is not None
    sample(logits, sequences).tolist()


def _prompt(length: int) -> list[int]:
    return [(7 * n + length) % 50 + 3 for n in range(length)]


def _placed(runner: Runner, lengths: list[int]) -> list[Sequence]:
    standing, sampling = Standing(Flow(Lane.STANDARD, ""), 0), Sampling(1, top_p=0.9)
    pool = BlockPool(sum(map(blocks_for, lengths)))
    runner.allocate(pool.total)
    sequences = [
        Sequence(Request(SequenceId("probe", 0, index), _prompt(length), sampling, standing, 0.0))
        for index, length in enumerate(lengths)
    ]
    for sequence in sequences:
        pool.grow(sequence)
    return sequences
