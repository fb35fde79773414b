"""Shares the API's own time among tenants: its threads, and its event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

# A body that is whole at this size is never refused for what others hold.
SMALL_BODY_BYTES = 64 * 1024

# Smaller bodies are handled on the event loop, which is quicker than a hop to a thread and back.
_INLINE_BYTES = 4096

_Result = TypeVar("_Result")


class _Semaphores:
    def __init__(self, size: int) -> None:
        self._size = size
        self._by_tenant: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, tenant: str) -> asyncio.Semaphore:
        return self._by_tenant.setdefault(tenant, asyncio.Semaphore(self._size))


class Threads:
    """A pool of which one tenant gets half at most. Tenants use a single thread in rotation."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, name)
        self._places = _Semaphores(max(1, count // 2))

    async def run(
        self, tenant: str, work: Callable[[], _Result], check: Callable[[], None] = lambda: None
    ) -> _Result:
        """`check` is called when the turn has come, and may raise to give it up."""
        async with self._places.of(tenant):
            check()
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


class RequestThreads:
    """For work whose cost grows with a request's size, so that it stalls no other request."""

    def __init__(self) -> None:
        # Few, since each may hold a large prompt's encoding.
        self._heavy = Threads(2, "render")
        self._light = Threads(8, "render-light")

    async def run(
        self,
        tenant: str,
        body_bytes: int,
        work: Callable[[], _Result],
        may_block: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> _Result:
        """If it has to wait for a thread, `check` is called first, and may raise."""
        if body_bytes <= _INLINE_BYTES and not may_block:
            return work()
        threads = self._heavy if body_bytes > SMALL_BODY_BYTES else self._light
        return await threads.run(tenant, work, check)


class LoopTurns:
    """Long work on the event loop goes in pieces, one for each tenant in each turn of the loop."""

    def __init__(self) -> None:
        self._places = _Semaphores(1)

    async def wait(self, tenant: str) -> None:
        async with self._places.of(tenant):
            await asyncio.sleep(0)
