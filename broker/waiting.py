"""Waits that may be cut short, and start-up steps that outlast a broker's bad moment."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from ..schemas.errors import BrokerUnavailable, RecordTooLarge
from .log import Denied

logger = logging.getLogger("fairlane.log")

# How long a process that is starting goes on trying a step that the broker does not answer.
START_PATIENCE_S = 60.0
_RETRY_S = 0.5

_Result = TypeVar("_Result")


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    """Returns when the event is set, or when the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def wait_for_future(future: asyncio.Future[None], timeout_s: float) -> None:
    """Waits for the future, and resolves it once the time is up. That is cheaper than a timeout."""
    timer = future.get_loop().call_later(timeout_s, resolve, future)
    try:
        await future
    finally:
        timer.cancel()


async def patiently(step: Callable[[], Awaitable[_Result]]) -> _Result:
    """Runs a step of start-up, and runs it again while the broker is unavailable, for a minute."""
    deadline = time.monotonic() + START_PATIENCE_S
    while True:
        try:
            return await step()
        except BrokerUnavailable as error:
            if isinstance(error, Denied | RecordTooLarge) or time.monotonic() > deadline:
                raise
            logger.warning("waiting for the broker: %s", error)
            await asyncio.sleep(_RETRY_S)
