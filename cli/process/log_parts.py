"""Wires the parts through which an API replica or a worker uses the log."""

from ...api.store_identity import follow_store
from ...broker.client import LogClient
from ...broker.control import Control
from ...broker.events import Events
from ...broker.log import Log
from ...broker.membership import Membership
from ...broker.tickets import Tickets
from ...broker.topics import Topics
from ...store.files import FileStore
from ...store.view import JobView


class LogParts:
    def __init__(
        self,
        log: Log,
        topics: Topics,
        role: str,
        lease_s: float,
        views: dict[str, JobView],
        files: FileStore,
    ) -> None:
        self.views = views
        self.client = LogClient(log, topics)
        self.control = Control(self.client)
        self.membership = Membership(self.client, role, lease_s, lambda: files.is_wrong)
        self.events = Events(self.client, views)
        self.tickets = Tickets(self.client, files.read, reuse=role == "api")
        follow_store(self.control, files)

    async def run(self) -> None:
        await self.client.run(list(self.views), self.membership.beat)
