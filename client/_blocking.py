"""Lets either client run a function that blocks, and that calls the service as it goes."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")


class Caller:
    def __init__(self, request: Callable[..., Any]) -> None:
        self.request = request

    def call(self, function: Callable[[Any], T]) -> T:
        """Calls `function` with an object that has the client's `request`."""
        return function(self)


class AsyncCaller:
    def __init__(self, request: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        self._request = request

    async def call(self, function: Callable[[Any], T]) -> T:
        """Calls `function` on a thread, with an object whose `request` runs on this event loop.

        If the task is cancelled, so are the function's requests. This still waits for it to return.
        """
        loop, under_way, is_cancelled = asyncio.get_running_loop(), set[Any](), False

        def request(*given: Any, **named: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(send(*given, **named), loop).result()

        async def send(*given: Any, **named: Any) -> Any:
            if is_cancelled:
                raise asyncio.CancelledError
            under_way.add(task := asyncio.current_task())
            try:
                return await self._request(*given, **named)
            finally:
                under_way.remove(task)

        # The loop's own pool is small, and a batch may take all night.
        thread = ThreadPoolExecutor(1)
        work = loop.run_in_executor(thread, function, SimpleNamespace(request=request))
        thread.shutdown(wait=False)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            is_cancelled = True
            for task in under_way:
                task.cancel()
            await asyncio.gather(work, return_exceptions=True)
            raise
