"""What the engines for an upstream have in common, whether it generates or embeds."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from ...core.ledger import Ledger
from ...core.queue_policy import Schedulable
from ...schemas.flows import Flow, Standing
from ..interface import EngineCrashed, EngineSettings, Limits, Report, SequenceId
from .handshake import Upstream, wait_for_upstream
from .server import Server

_Job = TypeVar("_Job", bound=Schedulable)


class Driver(ABC, Generic[_Job]):
    limits: Limits

    def __init__(self, server: Server, upstream: Upstream, settings: EngineSettings) -> None:
        self._server = server
        self._upstream = upstream
        self._settings = settings
        self._jobs: dict[SequenceId, _Job] = {}
        self._ledger = Ledger()
        self._report = Report([], [], set())
        self._has_news = asyncio.Event()
        self._crash: BaseException | None = None

    @abstractmethod
    def _schedule(self) -> None:
        """Opens and closes requests to the upstream, as the policy now has it."""

    @abstractmethod
    def abort(self, ids: list[SequenceId]) -> None: ...

    async def restart(self) -> None:
        """Drops every job and connects, waiting for as long as the server is down."""
        self.stop()
        self._info = await wait_for_upstream(self._server, self._upstream, self._settings)
        self.limits, self._crash = self._info.limits, None

    def stop(self) -> None:
        self.abort(list(self._jobs))

    def move(self, ids: list[SequenceId], standing: Standing) -> None:
        """Changes the jobs' standing. An open request keeps the priority that it was sent with."""
        for job in filter(None, map(self._jobs.get, ids)):
            job.request = replace(job.request, standing=standing)
        self._schedule()

    def set_shares(self, ledger: Ledger, queued: set[Flow]) -> None:
        # The worker's own, which it keeps current from the reports.
        self._ledger = ledger
        self._schedule()

    def _crashed(self, what: str) -> EngineCrashed:
        jobs = {each.job for each in self._jobs}
        alone = jobs.pop() if len(jobs) == 1 else None
        return EngineCrashed(f"the upstream is down: {what}", alone)
