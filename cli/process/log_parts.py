"""Wires the parts through which an API replica or a worker uses the log."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from ...api.control_copy import ControlCopy
from ...api.store_identity import has_no_store_yet
from ...broker.client import LogClient
from ...broker.control import Control
from ...broker.events import Events
from ...broker.following import Follower, Role
from ...broker.log import Log, Position
from ...broker.membership import Membership
from ...broker.tickets import Tickets
from ...broker.topics import Topics, model_slug
from ...broker.waiting import patiently
from ...core.control.control_state import STORE_KEY, ControlState
from ...protocols.registry import notice_of_job
from ...store.files import FileStore
from ...store.snapshots import Snapshots
from ...store.views import Listeners, ViewKeeper, Views

logger = logging.getLogger("fairlane.log")


class LogParts:
    def __init__(
        self,
        log: Log,
        topics: Topics,
        role: str,
        lease_s: float,
        models: Iterable[str],
        files: FileStore,
        data_dir: Path,
    ) -> None:
        def on_control(state: ControlState) -> None:
            files.expected = state.records.get(STORE_KEY, files.expected)
            copy.note_change()

        self.views = {model: Views() for model in models}
        self.client = client = LogClient(log, topics)
        self.copy = copy = ControlCopy(files, data_dir, topics.control)
        self.control = Control(client, on_control, copy.save_promptly)
        self.membership = Membership(client, role, lease_s, lambda: files.is_wrong)
        self.events = Events(client)
        self.tickets = Tickets(client, files.read)
        self._followers: list[Follower] = []
        self._keepers: list[ViewKeeper] = []
        self._role, self._files, self._data_dir = role, files, data_dir

    def follow(self, model: str, role: Role, listeners: Listeners) -> None:
        """Makes the follower of a model's partitions. Call it for each model, before `run`."""
        keeper = ViewKeeper(
            followed=self.views[model].followed,
            listeners=listeners,
            webhook_of=notice_of_job,
            keep_results=self._role == "api",
            folder=self._data_dir / "views",
            name=f"{self._role}.{model_slug(model)}",
            snapshots=Snapshots(self._files),
        )
        self._keepers.append(keeper)
        self._followers.append(
            Follower(model, role, keeper, self.client, self.events, self.control, self.membership)
        )

    def close(self) -> None:
        for keeper in self._keepers:
            keeper.close()

    async def run(self, partitions: int | None, each_second: Iterable[Callable[[], None]]) -> None:
        """Follows the log, and calls `each_second` before each heartbeat.

        `partitions` is the count for a new deployment.
        """

        async def beat() -> Position:
            for tend in (self.events.tend, *each_second):
                tend()
            return await self.membership.beat()

        client, topics = self.client, self.client.topics
        subscribers = {topics.control: self.control, topics.heartbeats: self.membership}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(client.run(list(self.views), subscribers, beat))
            await client.has_started.wait()
            await patiently(lambda: self._set_up(partitions))
            for follower in self._followers:
                await follower.start()
                tasks.create_task(follower.run())
            client.status.caught_up.set()

    async def _set_up(self, partitions: int | None) -> None:
        control = self.control
        await self.copy.restore(control)
        await control.upgrade()
        if partitions and control.layout.count == 1 < partitions and has_no_store_yet(control):
            await self.client.ensure_partitions(partitions)
            await control.set_partitions(partitions)
        if partitions not in (None, count := control.layout.count):
            can_rise = partitions > count
            advice = "`fairlane partitions N` raises it" if can_rise else "it cannot be lowered"
            logger.warning(
                "--partitions is %d, but this process follows the log, which says %d; %s",
                *(partitions, count, advice),
            )
