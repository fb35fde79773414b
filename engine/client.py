"""The worker's handle on the built-in engine's process. Does not import torch."""

import asyncio
import pickle
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from ..schemas.errors import FatalError
from ..schemas.share import Flow, Ledger
from .channel import HEADER_BYTES, Abort, Add, SetShares, frame
from .interface import EngineSettings, Limits, Report, Request, SequenceId


class EngineClient:
    limits: Limits

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer

    def add(self, requests: list[Request]) -> None:
        self._send(Add(requests))

    def abort(self, ids: list[SequenceId]) -> None:
        self._send(Abort(ids))

    def set_shares(self, ledger: Ledger, queued: set[Flow]) -> None:
        self._send(SetShares(ledger, queued))

    async def reports(self) -> AsyncIterator[Report]:
        while True:
            yield await self._receive()

    async def load(self, settings: EngineSettings) -> None:
        self._send(settings)
        self.limits = await self._receive()

    def _send(self, message: object) -> None:
        # If the engine has died, `reports` is where that is raised.
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def _receive(self) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(HEADER_BYTES))
            message = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self._process.wait()
            raise FatalError(f"the engine's process exited with status {status}") from None
        if isinstance(message, FatalError):
            raise message
        return message


@asynccontextmanager
async def start_engine(settings: EngineSettings) -> AsyncIterator[EngineClient]:
    ours, theirs = socket.socketpair()
    with theirs:
        # Its own session keeps Ctrl-C for the worker, which hands its jobs back first.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", f"{__package__}.process", str(theirs.fileno())),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        client = EngineClient(process, reader, writer)
        await client.load(settings)
        yield client
    finally:
        writer.close()
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
