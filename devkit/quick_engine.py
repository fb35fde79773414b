"""The real engine's loop and scheduler around a formula in place of a model. It needs no torch.

QUICK_STEP_S is how long a step takes. Each attempt that reaches it is noted in `starts.txt`.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

from ..engine.interface import EngineSettings, Limits, Report, Request
from ..engine.process.loop import serve
from ..engine.scheduler.scheduler import Scheduler
from .quick_tokens import CRASH, HANG, token_at

_STEP_S = float(os.environ.get("QUICK_STEP_S", 0.005))


class _Scheduler(Scheduler):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits, solo_step_s=1.0)
        self._starts = Path("starts.txt").open("a", buffering=1)  # noqa: SIM115

    def add(self, request: Request) -> None:
        print(request.id.job, request.id.attempt, file=self._starts)
        super().add(request)


class QuickCore:
    def __init__(self, settings: EngineSettings) -> None:
        context = settings.max_model_len or 32_768
        limits = Limits(settings.max_num_seqs or 64, 4096, context, 2**20, "the quick engine")
        self.scheduler: Scheduler = _Scheduler(limits)
        self.interrupt = ctypes.c_int()

    def step(self) -> Report | None:
        chunks = self.scheduler.plan()
        firsts = {chunk.sequence.request.prompt[0] for chunk in chunks}
        if CRASH in firsts:
            os._exit(1)
        if _STEP_S or HANG in firsts:
            time.sleep(3600 if HANG in firsts else _STEP_S)
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        tokens = [token_at(each.request.prompt, each.generated) for each in sampling]
        return self.scheduler.record(chunks, tokens, max(_STEP_S, 1e-6))


def main() -> None:
    serve(int(sys.argv[1]), QuickCore)
