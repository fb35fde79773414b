"""A wall clock that a test sets, for the processes that run in one folder."""

import ctypes
import mmap
import time
from pathlib import Path

_FILE = "clock"


class Clock:
    """It runs at the real pace, `offset_s` ahead of the real clock. Timers do not follow it.

    On the embedded log it may be moved at any time. On Kafka it must be set before the processes
    start: each adds the offset to the broker's stamps as it reads them, and all must agree.
    """

    def __init__(self, folder: Path) -> None:
        with (folder / _FILE).open("a+b") as file:
            file.truncate(ctypes.sizeof(ctypes.c_double))
            self._offset = ctypes.c_double.from_buffer(mmap.mmap(file.fileno(), 0))

    @property
    def offset_s(self) -> float:
        return self._offset.value

    def advance(self, seconds: float) -> None:
        self._offset.value += seconds

    def set(self, now: float) -> None:
        # In whole seconds, so that Kafka's stamps, which are whole milliseconds, move exactly.
        self._offset.value = round(now - time.time())
