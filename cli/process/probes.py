"""A worker's /health and /ready, for an orchestrator. They reveal nothing of any job."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from .http_server import Listener


@asynccontextmanager
async def serve_probes(listener: Listener, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def ready(_: web.Request) -> web.Response:
        word, status = ("ready", 200) if is_ready() else ("not ready", 503)
        return web.json_response({"status": word}, status=status)

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/ready", ready)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener.socket).start()
        yield
    finally:
        await runner.cleanup()
