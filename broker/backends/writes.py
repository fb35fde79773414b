"""A bound on the bytes that await acknowledgement, which neither kind of log has by itself."""

import threading
from concurrent.futures import Future

from ...schemas.errors import BrokerUnavailable
from ..log import MAX_UNACKNOWLEDGED_BYTES, Position


class PendingWrites:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes = 0

    def open(self, size: int) -> Future[Position]:
        """The future of one write. It has failed already if there is no room."""
        future: Future[Position] = Future()
        # A write cannot be called back, so neither can its future be cancelled.
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._bytes + size > MAX_UNACKNOWLEDGED_BYTES:
                future.set_exception(BrokerUnavailable("too many writes await acknowledgement"))
                return future
            self._bytes += size
        future.add_done_callback(lambda _: self._close(size))
        return future

    def _close(self, size: int) -> None:
        with self._lock:
            self._bytes -= size
