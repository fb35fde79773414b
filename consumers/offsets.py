"""Commits each lane's oldest unfinished ticket, so that ordinary Kafka lag tools work."""

import asyncio
from contextlib import suppress

from ..broker.log import Log
from ..broker.topics import Topics
from ..schemas import wire
from ..schemas.errors import BrokerUnavailable
from ..schemas.jobs import JobState
from ..schemas.lanes import Lane
from ..store.views import Views

_EVERY_S = 5.0


class OffsetCommitter:
    def __init__(self, log: Log, topics: Topics, model: str, views: Views) -> None:
        self._log = log
        self._topics = topics
        self._model = model
        self._views = views
        self._ends: dict[tuple[Lane, int], int] = {}

    def observe(self, job: JobState, event: wire.Event | None) -> None:
        if event is None or isinstance(event, wire.Accepted):
            place = (job.spec.ticket_lane, job.spec.partition)
            self._ends[place] = max(self._ends.get(place, 0), job.spec.ticket_offset + 1)

    async def run(self) -> None:
        topics, committed = self._topics, {}
        while True:
            await asyncio.sleep(_EVERY_S)
            oldest = {at: end for at, end in self._ends.items() if at[1] in self._views.followed}
            # A job that waits for its `start_at` is no lag, and must not call for workers.
            for job in (each for each in self._views.live() if not each.is_scheduled):
                place = (job.spec.ticket_lane, job.spec.partition)
                oldest[place] = min(oldest[place], job.spec.ticket_offset)
            if oldest != committed:
                offsets = {topics.jobs(self._model, *place): at for place, at in oldest.items()}
                group = topics.worker_group(self._model)
                with suppress(BrokerUnavailable):
                    await asyncio.to_thread(self._log.commit, group, offsets)
                    committed = oldest
