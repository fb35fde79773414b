"""The real engine's loop and scheduler around a formula in place of a model. It needs no torch.

QUICK_STEP_S is how long a step takes. Each attempt that reaches it is noted in `starts.txt`.
"""

import ctypes
import os
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ..engine.interface import EngineSettings, Limits, Report, Request
from ..engine.pooling.core import PoolingCore, pooling_limits
from ..engine.pooling.scheduler import InputRange
from ..engine.process.loop import Core, serve
from ..engine.scheduler.scheduler import Scheduler
from ..schemas.inference.pooling import Pooling
from .quick_tokens import CRASH, HANG, pooled, token_at

_STEP_S = float(os.environ.get("QUICK_STEP_S", 0.005))


class _Scheduler(Scheduler):
    def __init__(self, limits: Limits, settings: EngineSettings) -> None:
        super().__init__(limits, solo_step_s=1.0, loras=[each.name for each in settings.loras])
        self._starts = Path("starts.txt").open("a", buffering=1)  # noqa: SIM115

    def add(self, request: Request) -> None:
        print(request.id.job, request.id.attempt, file=self._starts)
        super().add(request)


class QuickCore:
    def __init__(self, settings: EngineSettings) -> None:
        context = settings.max_model_len or 32_768
        slots, precision = settings.max_num_seqs or 64, settings.precision(settings.dtype)
        limits = Limits(slots, 4096, context, 2**20, "the quick engine", precision=precision)
        self.scheduler: Scheduler = _Scheduler(limits, settings)
        self.interrupt = ctypes.c_int()

    def step(self) -> Report | None:
        chunks = self.scheduler.plan()
        _take_a_step({chunk.sequence.request.prompt[0] for chunk in chunks})
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        # Each adapter gives the same tokens as the base, from a later place.
        tokens = [
            token_at(each.request.prompt, each.generated + each.adapter + 1) for each in sampling
        ]
        return self.scheduler.record(chunks, tokens, max(_STEP_S, 1e-6))


class QuickPoolingModel:
    vocabulary = 2**31
    token_types: int | None = None

    def __init__(self, pooling: Pooling) -> None:
        self._pooling = pooling
        self._starts = Path("starts.txt").open("a", buffering=1)  # noqa: SIM115

    def run(self, parts: list[InputRange], gate: Callable[[], None]) -> list[bytes | None]:
        for part in parts:
            if not part.start:
                print(part.job.request.id.job, part.job.request.id.attempt, file=self._starts)
        gate()
        _take_a_step({ids[0] for part in parts for ids in part.inputs})
        return [self._rows(part) for part in parts]

    def _rows(self, part: InputRange) -> bytes:
        width = part.job.request.dimensions or self._pooling.dimensions
        return b"".join(struct.pack(f"<{width}f", *pooled(ids, width)) for ids in part.inputs)


def _take_a_step(first_tokens: set[int]) -> None:
    if CRASH in first_tokens:
        os._exit(1)
    if _STEP_S or HANG in first_tokens:
        time.sleep(3600 if HANG in first_tokens else _STEP_S)


def _load(settings: EngineSettings) -> Core:
    if not (pooling := settings.pooling):
        return QuickCore(settings)
    longest = settings.max_model_len or pooling.max_length or 512
    limits = pooling_limits(settings, longest, on_cpu=True, description="the quick engine")
    return PoolingCore(limits, QuickPoolingModel(pooling))


def main() -> None:
    serve(int(sys.argv[1]), _load)
