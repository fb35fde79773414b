"""Takes up and gives up one model's partitions, as the layout and the fleet change."""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from msgspec.structs import replace

from ..core.partitions.groups import assignment_for
from ..schemas.errors import BrokerUnavailable
from ..schemas.partitions import Following
from .client import LogClient
from .control import Control
from .events import Events, EventSink
from .membership import Membership
from .waiting import wait_for_event

logger = logging.getLogger("fairlane.log")

_TICK_S = 0.5
_TIDY_EVERY_S = 600.0


class Sinks(Protocol):
    @property
    def followed(self) -> Mapping[int, Any]: ...

    def open(self, partition: int, log_is_compact: bool) -> EventSink: ...

    def attach(self, partition: int) -> None: ...

    def detach(self, partition: int) -> None: ...

    def tidy(self, is_partitioned: bool) -> None: ...


class Role:
    """What a process wants of the partitions. This one follows them all."""

    # The fewest members of a group of its kind.
    min_group_size = 1

    def kind(self) -> str | None:
        """The kind with which it shares partitions. None follows all, and "" keeps its own."""
        return None

    def visited(self, home: set[int]) -> int | None:
        return None

    def in_use(self) -> Collection[int]:
        """The partitions that it must go on reading, even if they are no longer its own."""
        return ()

    def on_assigned(self, following: Following) -> None:
        return


class Follower:
    def __init__(
        self,
        model: str,
        role: Role,
        sinks: Sinks,
        client: LogClient,
        events: Events,
        control: Control,
        membership: Membership,
    ) -> None:
        self._model = model
        self._role = role
        self._sinks = sinks
        self._client = client
        self._events = events
        self._control = control
        self._member = membership
        self._complaint = ""

    async def start(self) -> None:
        """Takes up its first partitions. Call it once `control` and the heartbeats are read."""
        while not await self._try(is_starting=True):  # noqa: ASYNC110
            await asyncio.sleep(2 * _TICK_S)

    async def run(self) -> None:
        tidied_at = time.monotonic()
        while True:
            await wait_for_event(self._control.layout_changed, _TICK_S)
            await self._try()
            await self._events.check_clocks(self._model, self._sinks.followed)
            if time.monotonic() - tidied_at > _TIDY_EVERY_S:
                tidied_at = time.monotonic()
                await asyncio.to_thread(self._sinks.tidy, self._control.layout.count > 1)

    async def _try(self, is_starting: bool = False) -> bool:
        """Takes a step towards the wanted partitions, and returns whether that worked."""
        count = self._control.layout.count
        try:
            await self._client.ensure_partitions(count, is_fatal=is_starting)
            await self._step(count)
        except BrokerUnavailable as error:
            if str(error) != self._complaint:
                logger.error("cannot take up the partitions of %s yet: %s", self._model, error)
            self._complaint = str(error)
            return False
        self._complaint = ""
        return True

    async def _step(self, count: int) -> None:
        before = own = self._member.following.get(self._model, Following())
        kind, home = self._role.kind(), set(range(count))
        own = replace(own, kind=kind or "")
        if kind:
            members = self._member.roster.of_kind(self._model, kind) | {self._member.id: own}
            group, home = assignment_for(self._member.id, members, count, self._role.min_group_size)
            own = replace(own, group=group)
        elif kind is not None and own.home:
            home = set(own.home)
        visited = self._role.visited(home)
        # The others count on it from now on, but give it their partitions only once it has them.
        self._member.following[self._model] = own
        wanted = home if visited is None else home | {visited}
        await self._take_up(wanted - self._sinks.followed.keys())

        own = replace(own, home=(*sorted(home),), visited=visited)
        self._member.following[self._model] = own
        self._role.on_assigned(own)
        if count > 1 and own.home != before.home:
            which = "all" if len(home) == count else ", ".join(map(str, own.home))
            logger.info("%s follows %s of %d partitions", self._member.id, which, count)
        if unwanted := self._sinks.followed.keys() - wanted:
            for partition in unwanted - set(self._role.in_use()):
                self._events.unfollow(self._model, partition)
                self._sinks.detach(partition)

    async def _take_up(self, partitions: Collection[int]) -> None:
        if not partitions:
            return
        sinks: dict[int, EventSink] = {}
        for partition in sorted(partitions):
            sinks[partition] = self._sinks.open(partition, self._control.was_compact)
            # Opening a file takes milliseconds, and streams are under way.
            await asyncio.sleep(0)
        try:
            await self._events.follow(self._model, sinks)
        except BrokerUnavailable:
            for partition in sinks:
                self._sinks.detach(partition)
            raise
        for partition in sinks:
            self._sinks.attach(partition)
