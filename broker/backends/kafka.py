"""The log on Apache Kafka."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.cluster import ClusterMetadata
from kafka.errors import (
    CoordinatorLoadInProgressError,
    CoordinatorNotAvailableError,
    GroupAuthorizationFailedError,
    KafkaError,
    NoError,
    NotCoordinatorError,
    OffsetOutOfRangeError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)
from kafka.structs import OffsetAndMetadata, TopicPartition

from ...schemas.errors import BrokerUnavailable, first_line
from ..log import (
    READ_AHEAD_BYTES,
    WRITE_TIMEOUT_S,
    Denied,
    Extent,
    Log,
    Position,
    Record,
    Topic,
    partition_name,
    split_name,
)
from .kafka_access import KafkaAccess
from .kafka_producer import Producer
from .kafka_topics import FRAMING_BYTES, TopicSetup

# A broker that is asked about a deleted topic would make it again, with the wrong settings. The
# clients have an option against that, but kafka-python 3.0.13 does not pass it on.
ClusterMetadata.DEFAULT_CONFIG["allow_auto_create_topics"] = False

# The protocol's stand-ins for a timestamp, when asking for offsets.
_EARLIEST, _LATEST = -2, -1

# A cluster creates its offsets topic at the first commit that it ever sees.
_COORDINATOR_STARTING = (
    CoordinatorNotAvailableError,
    CoordinatorLoadInProgressError,
    NotCoordinatorError,
)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except TopicAuthorizationFailedError as error:
        raise Denied(f"an ACL on a topic is missing ({first_line(error)})") from error
    except GroupAuthorizationFailedError as error:
        raise Denied("the Read ACL on the consumer group is missing") from error
    except (KafkaError, OSError) as error:
        raise BrokerUnavailable(first_line(error)) from error


def _partition(name: str) -> TopicPartition:
    return TopicPartition(*split_name(name))


class KafkaLog(Log):
    def __init__(self, access: KafkaAccess) -> None:
        self._access = access
        # Untyped, since pyright's bundled stubs describe kafka-python 2.
        self._admin: Any = access.connect(
            lambda: KafkaAdminClient(**access.settings(KafkaAdminClient))
        )
        self._producer = access.connect(lambda: Producer(access.settings(KafkaProducer)))
        self._setup = TopicSetup(self._admin, access.replication_factor)
        self._seeker: KafkaConsumer | None = None
        self._sought: set[str] = set()
        self._seeker_lock = threading.Lock()

    def ensure(self, topics: Sequence[Topic]) -> None:
        with translated():
            self._setup.ensure(topics)
            self._producer.learn_of({topic.name: topic.partitions or 1 for topic in topics})

    def add_copies(self) -> None:
        with translated():
            self._setup.copies.add_missing()

    def append(self, topic: str, value: bytes, key: bytes | None = None) -> Future[Position]:
        self._producer.send(topic, value, key, future := Future[Position]())
        return future

    def hold_appends(self) -> Callable[[], None]:
        return self._producer.hold()

    def reader(self, offsets: dict[str, int]) -> "_KafkaReader":
        with translated():
            consumer = self._consumer(auto_offset_reset="earliest", fetch_max_wait_ms=1000)
            consumer.assign([_partition(topic) for topic in offsets])
            for topic, offset in offsets.items():
                consumer.seek(_partition(topic), offset)
        return _KafkaReader(consumer)

    def read_at(self, topic: str, offset: int) -> list[Record]:
        with self._seeker_lock, translated():
            if self._seeker is None:
                # No long poll: a seek would have to wait out the one that the last read began.
                self._seeker = self._consumer(
                    auto_offset_reset="none",
                    fetch_max_wait_ms=0,
                    max_partition_fetch_bytes=READ_AHEAD_BYTES,
                    enable_incremental_fetch_sessions=False,
                )
            partition = _partition(topic)
            if partition.topic not in self._sought:
                # A consumer that is assigned a new topic forgets the leaders of all the others.
                self._sought.add(partition.topic)
                self._seeker.assign(list(map(_partition, self._sought)))
            self._seeker.assign([partition])
            self._seeker.seek(partition, offset)
            deadline = time.monotonic() + WRITE_TIMEOUT_S
            while time.monotonic() < deadline:
                try:
                    records = _records(self._seeker.poll(timeout_ms=250))
                except OffsetOutOfRangeError:
                    return []
                if records:
                    return records if records[0].offset == offset else []
                if self.end(topic) <= offset:
                    return []
        raise BrokerUnavailable(f"no answer to a read of {topic}")

    def extents(self, topics: Sequence[str]) -> dict[str, Extent]:
        starts, ends = self._offsets(topics, _EARLIEST), self.ends(topics)
        ids, extents = self.topic_ids(list({split_name(each)[0] for each in topics})), {}
        for each in topics:
            name, number = split_name(each)
            own_id = ids.get(name, "") + (f"-{number}" if number else "")
            extents[each] = Extent(own_id, starts[each], ends[each])
        return extents

    def ends(self, topics: Sequence[str]) -> dict[str, int]:
        return self._offsets(topics, _LATEST)

    def record_limits(self, topics: Sequence[str]) -> dict[str, int]:
        with translated():
            found = self._setup.settings(topics)
        limits = {topic: each.get("max.message.bytes") for topic, each in found.items()}
        return {topic: int(limit) - FRAMING_BYTES for topic, limit in limits.items() if limit}

    def topic_ids(self, topics: Sequence[str]) -> dict[str, str]:
        with translated():
            described = self._admin.describe_topics(list(topics))
            codes = {each["error_code"] for each in described}
            if others := codes - {0, UnknownTopicOrPartitionError.errno}:
                raise for_code(min(others))()
        return {each["name"]: str(each["topic_id"]) for each in described if not each["error_code"]}

    def commit(self, group: str, offsets: dict[str, int]) -> None:
        marks = {_partition(topic): OffsetAndMetadata(at, "", -1) for topic, at in offsets.items()}
        deadline = time.monotonic() + WRITE_TIMEOUT_S
        with translated():
            while True:
                try:
                    for outcome in self._admin.alter_group_offsets(group, marks).values():
                        if outcome is not NoError:
                            raise outcome()
                    return
                except _COORDINATOR_STARTING:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)

    def committed(self, group: str) -> dict[str, int]:
        with translated():
            marks = self._admin.list_group_offsets(group)[group]
        return {partition_name(*partition): mark.offset for partition, mark in marks.items()}

    def close(self) -> None:
        self._producer.close()
        self._admin.close()
        with self._seeker_lock:
            if self._seeker is not None:
                self._seeker.close()

    def _offsets(self, topics: Sequence[str], which: int) -> dict[str, int]:
        with translated():
            found = self._admin.list_partition_offsets({_partition(n): which for n in topics})
        return {topic: found[_partition(topic)].offset for topic in topics}

    def _consumer(self, **settings: Any) -> KafkaConsumer:
        """A consumer that does its I/O on the thread that polls it, and only during a poll.

        Passing each fetch to kafka-python's own thread and back costs as much as the fetch. While
        no fetch can be sent, a poll moves on by one step of I/O in each `retry_backoff_ms`.
        """
        settings |= {"enable_auto_commit": False, "metrics_enabled": False, "retry_backoff_ms": 5}
        consumer: Any = KafkaConsumer(**self._access.settings(KafkaConsumer, **settings))
        consumer._net.stop()
        return consumer


class _KafkaReader:
    def __init__(self, consumer: KafkaConsumer) -> None:
        self._consumer = consumer

    def poll(self, timeout_s: float) -> list[Record]:
        with translated():
            return _records(self._consumer.poll(timeout_ms=int(timeout_s * 1000)))

    def close(self) -> None:
        self._consumer.close()


def _records(polled: dict[Any, Any]) -> list[Record]:
    return [
        Record(name, each.offset, each.timestamp / 1000, each.key, each.value or b"")
        for name, batch in ((partition_name(*p), batch) for p, batch in polled.items())
        for each in batch
    ]
