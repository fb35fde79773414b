"""API replicas inside the test's own event loop, for what depends on exact timing."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager, closing

import httpx

from fairlane.api.http.open_requests import RequestLimits
from fairlane.api.http.sites import TrustedSites
from fairlane.broker.backends.embedded import EmbeddedLog
from fairlane.broker.topics import Topics
from fairlane.cli.process.log_parts import LogParts
from fairlane.cli.process.replica import Replica
from fairlane.core.roster import LEASE_S
from fairlane.protocols.settings import RenderFlags
from fairlane.store.files import FileStore


class GatedLog(EmbeddedLog):
    """Its readers get nothing while `flowing` is clear."""

    def __init__(self, folder):
        super().__init__(folder)
        self.flowing = threading.Event()
        self.flowing.set()

    def reader(self, offsets):
        reader = super().reader(offsets)
        poll = reader.poll
        reader.poll = lambda timeout_s: (poll(timeout_s), self.flowing.wait())[0]
        return reader


@asynccontextmanager
async def replica(folder, model):
    """Yields a client, with the replica's `app`, `events`, `control`, `queues` and `log`."""
    async with AsyncExitStack() as stack:
        log = stack.enter_context(closing(GatedLog(folder)))
        files = FileStore(str(folder / "files"))
        parts = LogParts(log, Topics(), "api", LEASE_S, [model.name], files, folder)
        stack.callback(parts.close)
        api = Replica(
            parts,
            [model],
            files,
            RenderFlags(),
            RequestLimits(1000, 2**28, 30),
            2**22,
            TrustedSites(),
            None,
        )
        stack.callback(asyncio.create_task(parts.run(None, [api.overview.tend])).cancel)
        stack.callback(log.flowing.set)
        await parts.client.status.caught_up.wait()
        stack.callback(asyncio.create_task(api.run()).cancel)
        await asyncio.sleep(0)
        transport = httpx.ASGITransport(api.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            client.app, client.queues = api.app, api.queues
            client.events, client.control, client.log = parts.events, parts.control, log
            yield client


def offer(client, body=None, headers=None, **fields):
    job = {"url": "/v1/completions", "body": {"prompt": "Hello"} | (body or {}), **fields}
    return client.post("/v1/jobs", json=job, headers=headers)


async def until(check):
    async with asyncio.timeout(60):
        while not await check():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
