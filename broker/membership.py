"""The `heartbeats` topic: what this process says of itself, and who else is alive."""

import uuid
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ..core.roster import Roster
from ..schemas import wire
from ..schemas.errors import BrokerUnavailable
from ..schemas.partitions import Following, Peer, Summary
from .client import LogClient
from .log import Extent, Position, Record

# Enough to hold the latest heartbeat of every process, without reading the topic's whole past.
_RECENT_HEARTBEATS = 3000


class Membership:
    def __init__(
        self, client: LogClient, role: str, lease_s: float, has_wrong_store: Callable[[], bool]
    ) -> None:
        self.id = f"{role}-{uuid.uuid4().hex[:12]}"
        self.roster = Roster(self.id)
        # Workers set these, and they go out with each heartbeat.
        self.capacity: wire.Capacity | None = None
        self.load = wire.Load()
        # API replicas set this once they are ready: their copy of each model.
        self.renders_for: dict[str, wire.Fingerprint] = {}
        self.following: dict[str, Following] = {}
        # API replicas set these.
        self.summaries: dict[str, list[Summary]] = {}
        self.peer: Peer | None = None
        self._client = client
        self._lease_s = lease_s
        self._has_wrong_store = has_wrong_store
        self._leaving = False

    @property
    def offer(self) -> wire.Capacity | None:
        """A worker's capacity as it is now."""
        state = {"draining": self.roster.is_told_to_drain, "wrong_store": self._has_wrong_store()}
        return self.capacity and replace(self.capacity, **state)

    async def start(self, extent: Extent) -> int:
        return max(extent.start, extent.end - _RECENT_HEARTBEATS)

    def take(self, record: Record) -> None:
        self.roster.hear(wire.decode(record.value, wire.Heartbeat), record.at)
        self._client.pacer.processes = len(self.roster)

    async def beat(self, drain: dict[str, bool] | None = None) -> Position:
        """Writes a heartbeat. It can carry orders to drain, which end with their workers."""
        beat = wire.Heartbeat(
            v=wire.VERSION,
            id=self.id,
            lease_s=self._lease_s,
            capacity=self.offer,
            leaving=self._leaving,
            models=tuple(self.renders_for),
            load=self.load,
            drain=drain,
            renders_for=self.renders_for or None,
            wrong_store=self._has_wrong_store(),
            following=self.following or None,
            summaries=self.summaries or None,
            peer=self.peer,
        )
        return await self._client.append(self._client.topics.heartbeats, wire.encode(beat))

    async def leave(self) -> None:
        """Says goodbye, which spares the others the wait for this process's lease."""
        self._leaving = True
        if self._client.status.connected:
            with suppress(BrokerUnavailable):
                await self.beat()
