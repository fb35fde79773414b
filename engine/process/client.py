"""The worker's handle on the built-in engine's process. Does not import torch."""

import asyncio
import logging
import os
import pickle
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ...core.ledger import Ledger
from ...schemas.errors import FatalError
from ...schemas.flows import Flow, Standing
from ..interface import (
    EngineCrashed,
    EngineSettings,
    Limits,
    PoolingRequest,
    Report,
    Request,
    SequenceId,
)
from .channel import HEADER_BYTES, Abort, Add, Move, OnTrial, SetShares, frame

COMMAND = [sys.executable, "-P", "-m", str(__package__)]

# torch's OpenMP threads spin after each operation, which would take cores from the native kernels'
# threads, and from a second engine.
_BRIEF_SPINS = {"GOMP_SPINCOUNT": "3000"}


def require_engine(alternative: str) -> None:
    """Refuses in the light install. `alternative` is the flag that needs no engine."""
    if missing := " ".join(name for name in ("torch", "transformers") if not find_spec(name)):
        raise FatalError(
            f"the built-in engine is not installed; run `pip install {missing}`, "
            f"or use a running server with {alternative}"
        )


class EngineClient:
    limits: Limits

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._open: set[SequenceId] = set()
        self._silent_s = 0
        self._on_trial: str | None = None

    def add(self, requests: Sequence[Request | PoolingRequest]) -> None:
        self._open.update(request.id for request in requests)
        self._send(Add(list(requests)))

    def abort(self, ids: list[SequenceId]) -> None:
        self._open.difference_update(ids)
        self._send(Abort(ids))

    def move(self, ids: list[SequenceId], standing: Standing) -> None:
        self._send(Move(ids, standing))

    def set_shares(self, ledger: Ledger, queued: set[Flow]) -> None:
        self._send(SetShares(ledger, queued))

    async def reports(self) -> AsyncIterator[Report]:
        while True:
            message = await self._receive()
            if isinstance(message, OnTrial):
                self._on_trial = message.job
                continue
            self._silent_s = 0
            self._open.difference_update(t.id for t in message.tokens if t.finish_reason)
            self._open.difference_update(each.id for each in message.pooled if each.is_last)
            self._open.difference_update(each.id for each in message.failed)
            yield message

    async def restart(self) -> None:
        """Starts the engine's process, stopping any earlier one."""
        await self.stop()
        ours, theirs = socket.socketpair()
        with theirs:
            # Its own session keeps Ctrl-C for the worker, which hands its jobs back first.
            self._process = await asyncio.create_subprocess_exec(
                *COMMAND,
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=_BRIEF_SPINS | os.environ,
            )
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        self._send(self._settings)
        try:
            self.limits = await self._receive()
        except EngineCrashed as crash:
            raise FatalError(f"while loading the model, {crash}") from None
        # Measured again, the GPU's spare memory could be less, or be a later model's by then.
        if size := self.limits.kv_cache_bytes:
            self._settings = replace(self._settings, kv_cache_memory_bytes=size)

    async def stop(self) -> None:
        self._open, self._silent_s, self._on_trial = set(), 0, None
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
        if self._process:
            self._kill()
            await self._process.wait()

    async def watch(self) -> None:
        """Kills an engine that hangs. Ticks are counted, so a pause of this process is not."""
        while True:
            await asyncio.sleep(1)
            self._silent_s = self._silent_s + 1 if self._open else 0
            if self._silent_s > self._settings.step_timeout_s:
                self._kill()

    def _kill(self) -> None:
        assert self._process is not None
        with suppress(ProcessLookupError):
            self._process.kill()

    def _send(self, message: object) -> None:
        # If the engine has died, `reports` is where that is raised.
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))

    async def _receive(self) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(HEADER_BYTES))
            message = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            assert self._process is not None
            what = f"the engine's process exited with status {await self._process.wait()}"
            if self._silent_s > (limit_s := self._settings.step_timeout_s):
                what = f"the engine finished no step within --step-timeout-s {limit_s}"
            raise EngineCrashed(what, self._on_trial) from None
        if isinstance(message, logging.LogRecord):
            logging.getLogger(message.name).handle(message)
            return await self._receive()
        if isinstance(message, FatalError):
            raise message
        return message


@asynccontextmanager
async def start_engine(settings: EngineSettings) -> AsyncIterator[EngineClient]:
    client = EngineClient(settings)
    watching = asyncio.create_task(client.watch())
    try:
        await client.restart()
        yield client
    finally:
        watching.cancel()
        await client.stop()
