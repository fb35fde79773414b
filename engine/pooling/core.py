"""One step for an embedder or a cross-encoder: plan, check, run, record. Imports no torch."""

import ctypes
import logging
import time
from collections.abc import Callable
from typing import Protocol

from ..interface import EngineSettings, Failure, Limits, Report
from .scheduler import InputRange, PoolingScheduler

logger = logging.getLogger("fairlane.engine")

# One long input can take minutes on a CPU. Its step takes in the worker's commands this often.
_LOOK_UP_S = 0.5


class _Unwanted(Exception):
    """Every job of the step has been aborted."""


class PoolingModel(Protocol):
    # Token ids and type ids are below these. A model without types ignores them.
    vocabulary: int
    token_types: int | None

    def run(self, parts: list[InputRange], gate: Callable[[], None]) -> list[bytes | None]:
        """Each part's rows, or None where a number is not finite. Raises `MemoryError`.

        It calls `gate` between layers, and `gate` may call `run` again.
        """
        ...


def pooling_limits(
    settings: EngineSettings, longest: int, on_cpu: bool, description: str, dtype: str = "float32"
) -> Limits:
    """An engine's limits. `kv_tokens` bounds what a worker claims ahead, so that peers get work."""
    return Limits(
        max_num_seqs=settings.max_num_seqs or (128 if on_cpu else 1024),
        max_num_batched_tokens=settings.max_num_batched_tokens or (512 if on_cpu else 16_384),
        max_model_len=longest,
        kv_tokens=max(2**17 if on_cpu else 2**21, 2 * longest),
        description=description,
        precision=settings.precision(dtype),
    )


class PoolingCore:
    def __init__(self, limits: Limits, model: PoolingModel) -> None:
        self.scheduler = PoolingScheduler(limits)
        self.model = model
        # Another thread sets this when a query arrives.
        self.interrupt = ctypes.c_int()
        # What a paused step calls. The process's loop puts one of its own iterations here.
        self.give_way: Callable[[], object] = lambda: None
        self._marked_at = self._look_at = 0.0

    def step(self) -> Report | None:
        scheduler, is_pause = self.scheduler, self.scheduler.is_under_way
        if not (parts := scheduler.begin()):
            # Tells the worker that the paused step is slow, and not hung.
            return Report([], [], scheduler.unserved) if is_pause else None
        if not is_pause:
            self._marked_at = time.perf_counter()
            self._look_at = self._marked_at + _LOOK_UP_S
        failures = [self._check(part) for part in parts]
        sound = [part for part, failure in zip(parts, failures, strict=True) if not failure]
        if scheduler.is_contested:
            self.interrupt.value = 1
        try:
            rows = iter(self.model.run(sound, self._gate) if sound else ())
            results = [
                failure or next(rows) or _not_finite(part)
                for part, failure in zip(parts, failures, strict=True)
            ]
        except _Unwanted:
            results = [b""] * len(parts)
        except MemoryError:
            if sum(part.end - part.start for part in parts) > 1:
                logger.warning("out of memory; steps are cut to %d tokens", scheduler.shrink())
                return None
            problem = f"The worker has too little memory for an input of {parts[0].tokens} tokens."
            results = [Failure(parts[0].job.request.id, "out_of_memory", problem)]
        # Time that a step in between has reported is not counted twice.
        began, self._marked_at = self._marked_at, time.perf_counter()
        report = scheduler.end(list(results), self._marked_at - began)
        if scheduler.is_contested:
            self.interrupt.value = 1
        return report

    def _gate(self) -> None:
        if self.interrupt.value or time.perf_counter() >= self._look_at:
            self.give_way()
            self._look_at = time.perf_counter() + _LOOK_UP_S
            if not self.scheduler.is_wanted:
                raise _Unwanted

    def _check(self, part: InputRange) -> Failure | None:
        """Why a part's inputs cannot be run, if they cannot. The kernels trust what passes here."""
        request, model = part.job.request, self.model
        longest = self.scheduler.limits.max_model_len
        for index in range(part.start, part.end):
            ids = request.inputs[index] if request.inputs else []
            types = request.type_ids[index] if ids and request.type_ids else None
            if not 0 < len(ids) <= longest:
                problem = f"has {len(ids)} tokens, and the model takes from 1 to {longest}"
            elif min(ids) < 0 or max(ids) >= model.vocabulary:
                problem = f"has a token id outside the model's vocabulary of {model.vocabulary}"
            elif types is not None and not _are_types(types, len(ids), model.token_types):
                problem = "has token types that the model does not know"
            else:
                continue
            return Failure(request.id, "invalid_input", f"An input {problem}.")
        return None


def _are_types(types: list[int], tokens: int, known: int | None) -> bool:
    return len(types) == tokens and (known is None or 0 <= min(types) <= max(types) < known)


def _not_finite(part: InputRange) -> Failure:
    problem = "The model's output for an input is not finite. Its worker may need --dtype float32."
    return Failure(part.job.request.id, "not_finite", problem)
