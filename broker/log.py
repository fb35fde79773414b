"""What Fairlane needs of a log.

A partition is one ordered sequence. Wherever a method takes a topic's name, that stands for its
first partition, and `partition_name` gives a name for any other.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..schemas.errors import BrokerUnavailable

# How long a write is waited for.
WRITE_TIMEOUT_S = 5.0

# How much `read_at` returns, unless the first record alone is larger.
READ_AHEAD_BYTES = 64 * 1024


class Denied(BrokerUnavailable):
    """The broker answered that an ACL is missing. Start-up does not wait for that to change."""


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    # None for a compacted topic, which keeps the last value of each key for ever.
    retention_s: float | None
    # A topic that already exists with a shorter retention is refused.
    min_retention_s: float = 0.0
    # It gets at least this many. None is for a topic that must have only one.
    partitions: int | None = None


def partition_name(topic: str, number: int) -> str:
    """No topic's own name can hold a slash."""
    return f"{topic}/{number}" if number else topic


def split_name(name: str) -> tuple[str, int]:
    topic, _, number = name.partition("/")
    return topic, int(number or 0)


class Position(NamedTuple):
    offset: int
    # The clock of the partition's leader, in Unix seconds. It can step back.
    at: float


class Record(NamedTuple):
    topic: str
    offset: int
    at: float
    key: bytes | None
    value: bytes


class Extent(NamedTuple):
    # Differs between partitions, and changes when a topic is deleted and made again.
    topic_id: str
    start: int
    end: int


class Reader(Protocol):
    """Follows some partitions. It is for one thread."""

    def poll(self, timeout_s: float) -> list[Record]:
        """Block until there are records or the time is up. Offsets may have gaps."""
        ...

    def close(self) -> None: ...


class Log(Protocol):
    """A thread-safe log. All but appends block, and raise `BrokerUnavailable` if it is away."""

    def ensure(self, topics: Sequence[Topic]) -> None:
        """Create the topics and partitions that are missing. Raises `FatalError` if unfit."""
        ...

    def add_copies(self) -> None:
        """Gives ensured topics the copies that too few brokers had no room for. Call it often."""
        ...

    def append(self, topic: str, value: bytes, key: bytes | None = None) -> Future[Position]:
        """Writes to an ensured topic. Appends land in order, or fail with `BrokerUnavailable`.

        On a compacted topic, an empty value deletes its key. Readers get it for at least a day.

        Wait for it with a deadline: once one write has expired, kafka-python holds all later ones
        for as long as the broker is away.
        """
        ...

    def hold_appends(self) -> Callable[[], None]:
        """Lets the next appends wait to share a request, until the returned function is called."""
        return lambda: None

    def reader(self, offsets: dict[str, int]) -> Reader:
        """Follow topics from the given offsets, or from their start if those are gone."""
        ...

    def read_at(self, topic: str, offset: int) -> list[Record]:
        """A few records from `offset` on, or none if that offset is not in the log."""
        ...

    def extents(self, topics: Sequence[str]) -> dict[str, Extent]: ...

    def extent(self, topic: str) -> Extent:
        return self.extents([topic])[topic]

    def ends(self, topics: Sequence[str]) -> dict[str, int]:
        """The offset that each topic's next record will get. Quicker than `extents`."""
        ...

    def end(self, topic: str) -> int:
        return self.ends([topic])[topic]

    def record_limits(self, topics: Sequence[str]) -> dict[str, int]:
        """The largest value, with a short key, for each topic that has a limit."""
        ...

    def topic_ids(self, topics: Sequence[str]) -> dict[str, str]:
        """The id of each topic that exists. Raises `StartOver` if the whole log is gone."""
        ...

    def commit(self, group: str, offsets: dict[str, int]) -> None:
        """Note a group's progress for monitoring tools. Fairlane never resumes from it."""
        ...

    def committed(self, group: str) -> dict[str, int]: ...

    def close(self) -> None: ...
