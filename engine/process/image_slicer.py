"""Shares the engine's time between steps and the encoding of images."""

import time
from typing import Protocol

from ..interface import Failure, Report
from ..scheduler.images import Encoding
from ..scheduler.scheduler import Scheduler
from ..scheduler.sequence import Chunk

# While chats run, an image of a lower lane gets about this share of the time. Otherwise half.
_BESIDE_CHATS = 0.1


class ImageEncoder(Protocol):
    def work_on(self, encoding: Encoding) -> None: ...


class ImageSlicer:
    def __init__(self, encoder: ImageEncoder, scheduler: Scheduler) -> None:
        self._encoder = encoder
        self._scheduler = scheduler
        self._ended_at = self._took_s = 0.0
        # The seconds that each waiting tenant's images have had.
        self._used_s: dict[str, float] = {}

    def take(self, planned: list[Chunk]) -> Report | None:
        """Does a slice of an image in place of the planned step, if images are due some time."""
        scheduler, began = self._scheduler, time.perf_counter()
        waiting, least = scheduler.unencoded, min(self._used_s.values(), default=0.0)
        self._used_s = {e.flow.tenant: self._used_s.get(e.flow.tenant, least) for e in waiting}
        if not waiting:
            return None
        sequence = min(
            waiting, key=lambda e: (scheduler.ledger.rank(e.flow)[:-1], self._used_s[e.flow.tenant])
        )
        is_behind_chats = not sequence.is_chat and any(each.sequence.is_chat for each in planned)
        share = _BESIDE_CHATS if is_behind_chats else 0.5
        if planned and began - self._ended_at < self._took_s * (1 / share - 1):
            return None
        self._encoder.work_on(encoding := waiting[sequence])
        self._ended_at = time.perf_counter()
        self._took_s = self._ended_at - began
        self._used_s[sequence.flow.tenant] += self._took_s
        # Even an empty report tells the worker that the engine is not hung.
        report = Report([], [], {each.flow for each in scheduler.sequences.values()})
        for each in (e for e in waiting if waiting[e] is encoding) if encoding.problem else ():
            scheduler.abort(each.request.id)
            report.failed.append(Failure(each.request.id, "invalid_image", encoding.problem or ""))
        return report
