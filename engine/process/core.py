"""One step: schedule, run, sample, record."""

import ctypes
import logging
import time
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import Report
from ..models.runner import Logits, Runner
from ..sampling.sampler import sample
from ..sampling.scoring import StepScores
from ..scheduler.scheduler import Scheduler
from ..scheduler.sequence import Chunk
from ..transfer import Download
from .image_slicer import ImageEncoder, ImageSlicer

logger = logging.getLogger("fairlane.engine")


class _PendingStep(NamedTuple):
    """A step that the device has been given, and whose tokens the host has not seen."""

    chunks: list[Chunk]
    report: Report
    scores: StepScores
    tokens: Tensor
    results: Download


class EngineCore:
    """Runs steps, and where the runner allows, queues each while the one before it still runs.

    Only the forward pass goes ahead. Sampling follows once the earlier tokens are known, so that
    grammars and penalties see them.
    """

    def __init__(
        self, scheduler: Scheduler, runner: Runner, tower: ImageEncoder | None = None
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        # Another thread sets this when a chat arrives. If the scheduler allows, the step is then
        # dropped at the next layer, and planned again with the newcomer.
        self.interrupt = ctypes.c_int()
        self._images = ImageSlicer(tower, scheduler) if tower else None
        self._pending: _PendingStep | None = None
        self._began = 0.0

    @torch.inference_mode()
    def step(self) -> Report | None:
        """Starts the next step, and returns the report of any step that has ended."""
        scheduler, earlier = self.scheduler, self._pending
        if earlier and scheduler.expects_drafts():
            return self._collect()
        chunks = scheduler.plan()
        size = sum(chunk.tokens for chunk in chunks)
        overlaps = 0 < size <= self.runner.overlap_tokens and not scheduler.on_trial
        overlaps = overlaps and not any(chunk.drafts for chunk in chunks)
        if earlier and (scheduler.unencoded or not overlaps):
            return self._collect()
        if self._images and (of_an_image := self._images.take(chunks)):
            return of_an_image
        if not chunks:
            # All that is present waits for a grammar to compile.
            time.sleep(0.001)
            return None
        if not earlier:
            self._began = time.perf_counter()
        interrupt = self.interrupt if scheduler.may_interrupt(chunks) else ctypes.c_int()
        report = None
        try:
            logits = self.runner.forward(chunks, interrupt, earlier.tokens if earlier else None)
            report = self._collect()
            if logits is not None:
                self._pending = self._launch(chunks, logits)
        except (MemoryError, RuntimeError) as error:
            if not (is_out_of_memory(error) and (tokens := scheduler.shrink(chunks))):
                raise
            logger.warning("out of memory; steps are cut to %d tokens for now", tokens)
        # With nothing left to run, no call may come for a long time.
        return report if overlaps and (report or scheduler.sequences) else self._collect()

    def _launch(self, chunks: list[Chunk], logits: Logits) -> _PendingStep | None:
        if not any(map(self.scheduler.holds, chunks)):
            return None
        scores = StepScores(logits, chunks)
        tokens = sample(scores.sampling_logits, [each.sequence for each in chunks if each.samples])
        results = Download([tokens, *scores.rows(tokens)])
        return _PendingStep(chunks, self.scheduler.advance(chunks), scores, tokens, results)

    def _collect(self) -> Report | None:
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        tokens, *rows = pending.results.wait()
        began, self._began = self._began, time.perf_counter()
        self.scheduler.resolve(pending.chunks, pending.report, tokens.tolist(), self._began - began)
        pending.report.scored.extend(pending.scores.labelled(rows))
        self._verify(pending.scores.after_drafts, pending.report)
        return pending.report

    def _verify(self, after_drafts: dict[Chunk, Tensor], report: Report) -> None:
        """Goes on sampling, just as later steps would, for as long as each draft proves right."""
        scheduler, right = self.scheduler, list(after_drafts)
        for depth in count():
            right = [
                chunk
                for chunk in right
                if scheduler.holds(chunk)
                and chunk.drafts[depth : depth + 1] == chunk.sequence.token_ids[-1:]
            ]
            if not right:
                return
            sequences = [chunk.sequence for chunk in right]
            logits = torch.stack([after_drafts[chunk][depth] for chunk in right])
            scores = StepScores(logits, [Chunk(each, 1) for each in sequences])
            tokens = sample(logits, sequences)
            tokens, *rows = Download([tokens, *scores.rows(tokens)]).wait()
            scored = {each.id: each.data for each in scores.labelled(rows)}
            for chunk, token_id in zip(right, tokens.tolist(), strict=True):
                scheduler.accept(
                    chunk, token_id, scored.get(chunk.sequence.request.id, b""), report
                )


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator has no class of error to itself.
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or "can't allocate memory" in str(error)
