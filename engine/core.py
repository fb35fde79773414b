"""One step: schedule, run, sample, record."""

import ctypes
import logging
import time

import torch

from .interface import Report
from .runner import Runner
from .sampler import sample
from .scheduler import Scheduler
from .scoring import StepScores

logger = logging.getLogger("fairlane.engine")


class EngineCore:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        # Another thread sets this when an urgent request arrives. A step that holds no urgent
        # work is then dropped at the next layer, and planned again with the newcomer.
        self.interrupt = ctypes.c_int()

    @torch.inference_mode()
    def step(self) -> Report | None:
        """None if there was nothing to run, or the step was interrupted or too large."""
        chunks = self.scheduler.plan()
        if not chunks:
            # All that is present waits for a grammar to compile.
            time.sleep(0.001)
            return None
        yields = self.scheduler.may_interrupt(chunks)
        began = time.perf_counter()
        try:
            logits = self.runner.forward(chunks, self.interrupt if yields else ctypes.c_int())
            if logits is None:
                return None
            sampling = [chunk.sequence for chunk in chunks if chunk.samples]
            scores = StepScores(logits, chunks)
            sampled = sample(scores.sampling_logits, sampling) if sampling else []
            scored = scores.finish(sampled)
        except (MemoryError, RuntimeError) as error:
            if not (_is_out_of_memory(error) and (tokens := self.scheduler.shrink(chunks))):
                raise
            logger.warning("out of memory; steps are cut to %d tokens for now", tokens)
            return None
        report = self.scheduler.record(chunks, sampled, time.perf_counter() - began)
        report.scored.extend(scored)
        return report


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator has no class of error to itself.
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or "can't allocate memory" in str(error)
