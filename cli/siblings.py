"""Several workers from one command, each a process with a device or some cores of its own."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from ..engine.interface import EngineSettings
from ..schemas.errors import FatalError

# The first process runs its own command line again for each of the others, with this set.
_RANK = "_FAIRLANE_RANK"


@dataclass(frozen=True, slots=True)
class WorkerRank:
    rank: int = 0
    size: int = 1
    on_cuda: bool = False

    def share_of(self, settings: EngineSettings) -> EngineSettings:
        if self.size == 1:
            return settings
        if self.on_cuda:
            return replace(settings, device=f"cuda:{self.rank}")
        threads = settings.threads or max(1, (os.cpu_count() or 1) // self.size)
        return replace(settings, threads=threads)


def find_rank(size: int, device: str) -> WorkerRank:
    """This process's rank among the command's workers. A `size` of 0 takes every GPU."""
    if given := os.environ.get(_RANK):
        stop_with_parent()
        rank, size, on_cuda = map(int, given.split())
        return WorkerRank(rank, size, bool(on_cuda))
    if size == 1:
        return WorkerRank()
    if ":" in device:
        raise FatalError("with --data-parallel-size, choose GPUs by CUDA_VISIBLE_DEVICES")
    gpus = 0 if device == "cpu" else _count_gpus()
    if (gpus or device == "cuda" or not size) and gpus < max(1, size):
        raise FatalError(f"--data-parallel-size {size}: there are {gpus} GPUs to use")
    return WorkerRank(0, size or gpus, gpus > 0)


@asynccontextmanager
async def sibling(worker: WorkerRank) -> AsyncIterator[asyncio.subprocess.Process]:
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *sys.orig_argv[1:],
        env=os.environ | {_RANK: f"{worker.rank} {worker.size} {worker.on_cuda:d}"},
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def _count_gpus() -> int:
    """Counts the GPUs in another process, since this one must stay free of torch."""
    count = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(count, capture_output=True, check=False).stdout or 0)


def stop_with_parent() -> None:
    """Stops this process once the pipe on its input closes, as it does when its parent ends."""

    def follow() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=follow, daemon=True).start()
