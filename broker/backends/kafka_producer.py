"""A Kafka producer that outlives its errors.

kafka-python's idempotent producer is dead for good after any error that it cannot retry, and after
a time-out while it asks for an id. So any failed write replaces it with a new one.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

from kafka import KafkaProducer
from kafka.errors import (
    AuthorizationError,
    KafkaError,
    KafkaTimeoutError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
)

from ...schemas.errors import BrokerUnavailable, RecordTooLarge, first_line
from ..log import WRITE_TIMEOUT_S, Denied, Position, split_name

_RETRY_S = 0.2


class _Write(NamedTuple):
    topic: str
    value: bytes
    key: bytes | None
    future: Future[Position]


class Producer:
    """A thread-safe producer. Writes that come while its client is replaced wait, in order."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        # Reentrant, since a write can fail inside the call that sends it.
        self._lock = threading.RLock()
        self._client: Any = self._connect()
        self._topics: dict[str, int] = {}
        self._sent: set[Future[Position]] = set()
        self._waiting: list[_Write] = []
        self._closed = threading.Event()

    def learn_of(self, topics: Mapping[str, int]) -> None:
        """Fetches the metadata of topics with so many partitions, so that `send` never blocks."""
        self._topics = {**self._topics, **topics}
        if client := self._client:
            _fetch_metadata(client, self._topics)

    def send(self, topic: str, value: bytes, key: bytes | None, future: Future[Position]) -> None:
        with self._lock:
            self._send(_Write(topic, value, key, future))

    def hold(self) -> Callable[[], None]:
        """Leaves the client's thread asleep until the returned function is called.

        The first write of a group would wake it, and go in a request of its own.
        """
        if (client := self._client) is None:
            return lambda: None
        sender = client._sender
        sender.wakeup = lambda: None

        def wake() -> None:
            vars(sender).pop("wakeup", None)
            sender.wakeup()

        return wake

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            client, self._client = self._client, None
        if client:
            # With the broker away, writes are left unsent.
            with suppress(KafkaError):
                client.flush(timeout=1)
            _stop(client)

    def _connect(self) -> Any:
        # `send` runs on the event loop. It waits only for a topic that it does not know.
        own = {"max_block_ms": 10, "batch_size": 256 * 1024, "metrics_enabled": False}
        # Tickets are token ids in JSON, which shrink to less than half.
        settings: dict[str, Any] = {**own, "compression_type": "zstd", **self._settings}
        return KafkaProducer(**settings)

    def _send(self, write: _Write) -> None:
        client, future = self._client, write.future
        if client is None:
            self._waiting.append(write)
            return

        def landed(ack: Any) -> None:
            self._sent.discard(future)
            with suppress(InvalidStateError):
                future.set_result(Position(ack.offset, ack.timestamp / 1000))

        def failed(error: BaseException) -> None:
            # On a thread of its own, since the client may hold locks while it calls this.
            threading.Thread(target=self._replace, args=(client, write, error), daemon=True).start()

        self._sent.add(future)
        try:
            topic, partition = split_name(write.topic)
            # A key with a null value is a tombstone.
            value = write.value or (None if write.key else b"")
            sent = client.send(topic, value, write.key, partition=partition)
        # A partition that the client has not heard of is a `ValueError`.
        except (KafkaError, OSError, ValueError) as error:
            failed(error)
        else:
            sent.add_callback(landed)
            sent.add_errback(failed)

    def _replace(self, client: Any, write: _Write, error: BaseException) -> None:
        """Replaces the client. The write fails once that is out of use, so the next one works."""
        with self._lock:
            is_first = client is self._client
            others: list[Future[Position]] = []
            if is_first:
                self._client, others, self._sent = None, list(self._sent), set()
        _fail([write.future], _explained(error, write))
        if not is_first:
            return
        _stop(client)
        # None of these may be acknowledged after a write that came later.
        _fail(others, BrokerUnavailable(f"an earlier write failed: {first_line(error)}"))
        while not self._closed.is_set():
            try:
                self._resume(self._connect())
                return
            except Exception as problem:  # whatever it is, no other thread would try again
                with self._lock:
                    waiting, self._waiting = self._waiting, []
                _fail((each.future for each in waiting), BrokerUnavailable(first_line(problem)))
                self._closed.wait(_RETRY_S)

    def _resume(self, client: Any) -> None:
        for topic, partitions in self._topics.items():
            # A topic that may not be described must not keep the others from being written.
            with suppress(KafkaError):
                _fetch_metadata(client, {topic: partitions})
        with self._lock:
            if not self._closed.is_set():
                self._client, waiting, self._waiting = client, self._waiting, []
                for write in waiting:
                    self._send(write)
                return
        _stop(client)


def _fetch_metadata(client: Any, topics: Mapping[str, int]) -> None:
    deadline = time.monotonic() + WRITE_TIMEOUT_S
    for topic, partitions in topics.items():
        while True:
            with suppress(KafkaTimeoutError):
                if len(client.partitions_for(topic)) >= partitions:
                    break
                # By itself it would hear of new partitions only after minutes.
                client._metadata.request_update()
                client._sender.wakeup()
                time.sleep(0.02)
            if time.monotonic() > deadline:
                raise KafkaTimeoutError(f"no word of the partitions of {topic}")


def _stop(client: Any) -> None:
    # `close` alone gives up before it ends the client's thread, if any write is still unsent.
    with suppress(Exception):
        client._sender.force_close()
        client.close(timeout=1)


def _explained(error: BaseException, write: _Write) -> BrokerUnavailable:
    if isinstance(error, MessageSizeTooLargeError | RecordListTooLargeError):
        return RecordTooLarge(write.topic, len(write.value))
    if isinstance(error, AuthorizationError):
        return Denied(f"it denies writing to {write.topic}; check the Write ACL")
    return BrokerUnavailable(first_line(error))


def _fail(futures: Iterable[Future[Position]], error: BrokerUnavailable) -> None:
    for future in futures:
        with suppress(InvalidStateError):
            future.set_exception(error)
