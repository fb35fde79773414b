"""Decides when a process sends its next request to the broker.

A fetch or a write costs about a millisecond of CPU, however little it carries, and a record costs
far less. So a busy process makes few requests with many records in each. An idle one never waits.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from ..schemas.errors import BrokerUnavailable
from .log import WRITE_TIMEOUT_S, Log, Position
from .waiting import resolve, wait_for_event, wait_for_future

# The time between fetches while nothing urgent is awaited, and while something is. One worker
# writes less often than the first figure. In a larger fleet a record is nearly always waiting.
_INTERVALS_S, _LARGE_FLEET_INTERVALS_S = (0.05, 0.0), (0.1, 0.01)
_LARGE_FLEET = 4
# After a quiet spell, this many fetches are not delayed.
_BURST = 20
# The longest that a write waits for earlier ones, so that a slow partition holds up no other.
_LINGER_S = 0.01
MAX_UNACKNOWLEDGED_BYTES = 32 * 1024 * 1024


class _TokenBucket:
    _due = 0.0

    def take(self, interval_s: float) -> float:
        """Returns how long to wait for the token. A wait that was cut short leaves no debt."""
        now = time.monotonic()
        self._due = min(now, max(self._due, now - _BURST * interval_s)) + interval_s
        return self._due - now


class FetchPacer:
    """Spaces a reader's fetches, unless something urgent is awaited."""

    def __init__(self) -> None:
        self.processes = 0
        self._relaxed, self._urgent = _TokenBucket(), _TokenBucket()
        # Each condition with the time at which it stops being urgent, oldest first.
        self._awaited: dict[Callable[[], object], float] = {}
        self._became_urgent = asyncio.Event()

    def fetch_quickly_until(self, condition: Callable[[], object]) -> None:
        """Until the condition holds, or for a few seconds. Calling again renews that time."""
        if not condition():
            self._awaited.pop(condition, None)
            self._awaited[condition] = time.monotonic() + WRITE_TIMEOUT_S
            self._became_urgent.set()

    async def wait(self) -> None:
        """Returns when the next fetch is due."""
        is_large = self.processes >= _LARGE_FLEET
        relaxed_s, urgent_s = _LARGE_FLEET_INTERVALS_S if is_large else _INTERVALS_S
        if not self._is_urgent() and (delay_s := self._relaxed.take(relaxed_s)) > 0:
            self._became_urgent.clear()
            await wait_for_event(self._became_urgent, delay_s)
        elif (delay_s := self._urgent.take(urgent_s)) > 0:
            await asyncio.sleep(delay_s)

    def _is_urgent(self) -> bool:
        while self._awaited:
            condition, until = next(iter(self._awaited.items()))
            if time.monotonic() < until and not condition():
                return True
            del self._awaited[condition]
        return False


class Writes:
    """Sends a process's writes in groups, and bounds the bytes that await acknowledgement."""

    def __init__(self, log: Log) -> None:
        self._log = log
        # A write cannot be called back, so it still counts when its caller has given up.
        self._in_flight = self._bytes = 0
        # Whether this turn of the event loop has writes, which go together in the next.
        self._is_holding = False
        self._next: tuple[asyncio.Event, asyncio.TimerHandle] | None = None

    async def next_group(self) -> None:
        """Waits for the writes in flight, so that those which come meanwhile share a request."""
        if self._in_flight and not self._is_holding:
            loop = asyncio.get_running_loop()
            self._next = self._next or (asyncio.Event(), loop.call_later(_LINGER_S, self._release))
            await self._next[0].wait()

    async def send(self, topic: str, value: bytes, key: bytes | None) -> Position:
        if self._bytes + len(value) > MAX_UNACKNOWLEDGED_BYTES:
            raise BrokerUnavailable("too many writes await acknowledgement")
        loop = asyncio.get_running_loop()
        if not self._is_holding:
            self._is_holding = True
            loop.call_soon(self._send_held, self._log.hold_appends())
        write = self._log.append(topic, value, key)
        self._in_flight, self._bytes = self._in_flight + 1, self._bytes + len(value)
        is_over = loop.create_future()

        def on_done(_: object) -> None:
            # The loop may have closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._settle, len(value), is_over)

        write.add_done_callback(on_done)
        await wait_for_future(is_over, WRITE_TIMEOUT_S)
        if not write.done():
            raise BrokerUnavailable("a write was not acknowledged in time")
        return write.result()

    def _send_held(self, send: Callable[[], None]) -> None:
        self._is_holding = False
        send()

    def _settle(self, size: int, is_over: asyncio.Future[None]) -> None:
        resolve(is_over)
        self._in_flight, self._bytes = self._in_flight - 1, self._bytes - size
        if not self._in_flight:
            self._release()

    def _release(self) -> None:
        if self._next:
            (released, timer), self._next = self._next, None
            timer.cancel()
            released.set()
