"""The engine's own process, where no Kafka or HTTP thread competes for the interpreter."""

import gc
import logging
import os
import pickle
import queue
import socket
import sys
import threading
from typing import Any, BinaryIO

from ..schemas.errors import FatalError
from ..schemas.lanes import Lane
from .channel import HEADER_BYTES, Abort, Add, Command, SetShares, frame
from .core import EngineCore
from .loader import load_engine


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    channel = socket.socket(fileno=int(sys.argv[1]))
    incoming = channel.makefile("rb")
    try:
        core = load_engine(_receive(incoming))
    except FatalError as error:
        channel.sendall(frame(error))
        return
    gc.collect()
    gc.freeze()
    channel.sendall(frame(core.scheduler.limits))

    commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, commands, core), daemon=True).start()
    while True:
        core.interrupt.value = 0
        while not (commands.empty() and core.scheduler.sequences):
            _obey(core, commands.get())
            core.interrupt.value = 0
        if report := core.step():
            channel.sendall(frame(report))


def _obey(core: EngineCore, command: Command) -> None:
    match command:
        case Add(requests):
            for request in requests:
                core.scheduler.add(request)
        case Abort(ids):
            for sequence_id in ids:
                core.scheduler.abort(sequence_id)
        case SetShares(ledger, queued):
            core.scheduler.ledger, core.scheduler.queued = ledger, queued


def _listen(incoming: BinaryIO, commands: queue.SimpleQueue[Command], core: EngineCore) -> None:
    while True:
        command = _receive(incoming)
        commands.put(command)
        if isinstance(command, Add) and any(
            request.standing.flow.lane is Lane.INTERACTIVE for request in command.requests
        ):
            core.interrupt.value = 1


def _receive(incoming: BinaryIO) -> Any:
    try:
        return pickle.loads(incoming.read(int.from_bytes(incoming.read(HEADER_BYTES))))
    except (EOFError, OSError, pickle.UnpicklingError):
        # The worker has gone, however it went. Nothing here needs saving.
        os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except ConnectionError:
        os._exit(0)
