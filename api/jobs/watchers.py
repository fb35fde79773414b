"""Tells requests of the changes to the jobs that they wait for."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ...broker.waiting import wait_for_future
from ...schemas.jobs import JobState

# Keeps a model's job current while it is waited for, in case it is another replica's.
Holding = Callable[[str, JobState], AbstractContextManager[None]]


class Watchers:
    def __init__(self, holding: Holding | None) -> None:
        """`holding` is None on a replica without peers."""
        self.is_closed = False
        self._holding = holding or (lambda model, job: nullcontext())
        self._callbacks: dict[str, list[Callable[[], None]]] = {}

    async def changed(
        self, model: str, job: JobState, timeout_s: float, handle: Callable[[], bool] | None = None
    ) -> None:
        """Returns at the job's next change, or when the time is up.

        `handle` is offered each change first, within the fold. If it returns True the wait goes on,
        which spares the request a turn of the event loop. What it raises is raised here.
        """
        future = asyncio.get_running_loop().create_future()

        def on_change() -> None:
            try:
                if not (future.done() or (handle and handle())):
                    future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        callbacks = self._callbacks.setdefault(job.id, [])
        callbacks.append(on_change)
        try:
            with self._holding(model, job):
                await wait_for_future(future, timeout_s)
        finally:
            callbacks.remove(on_change)
            if not callbacks:
                del self._callbacks[job.id]

    async def ended(self, model: str, job: JobState, timeout_s: float) -> None:
        """Returns when the job ends, the time is up, or the replica closes."""
        until, entries = time.monotonic() + timeout_s, len(job.journal)

        def only_advanced() -> bool:
            nonlocal entries
            before, entries = entries, len(job.journal)
            return entries > before and not (job.ended or self.is_closed)

        while not (job.ended or self.is_closed) and (left_s := until - time.monotonic()) > 0:
            await self.changed(model, job, left_s, only_advanced)

    def wake(self, job_id: str) -> None:
        for callback in self._callbacks.get(job_id, ()):
            callback()

    def close(self) -> None:
        """Ends every wait and stream."""
        self.is_closed = True
        for job_id in list(self._callbacks):
            self.wake(job_id)
