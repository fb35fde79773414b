"""Keeps each batch that has ended for as long as its results. Every method blocks.

The job view forgets a batch after three days, since the log could not rebuild it much later. So the
feeder also writes the batch to the file store. One with results is written before it ends.
"""

import hashlib
import logging
import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ..schemas.batches import BatchState
from .files import ENDED_BATCHES, FileStore

logger = logging.getLogger("fairlane")

_NAME = re.compile(r"([0-9]+)-(batch_\w+)-([0-9]+)(-report)?")
_CACHED_RECORDS = 4096


class FoundBatch(NamedTuple):
    model: str
    batch: BatchState


class _Entry(NamedTuple):
    """What a record's name says, so that most records need not be read."""

    created_us: int
    id: str
    expires_at: int
    is_report: bool
    path: str


class BatchArchive:
    def __init__(self, files: FileStore) -> None:
        self._files = files
        self._read = lru_cache(_CACHED_RECORDS)(self._load)

    def put(self, model: str, batch: BatchState) -> None:
        assert batch.finished_at is not None
        expires_at = int(batch.finished_at) + batch.spec.output_life_s
        name = f"{_microseconds(batch.created_at)}-{batch.id}-{expires_at}"
        name += "-report" * batch.spec.is_report
        brief = replace(batch, open=set(), uncollected={}, segments=[], again=set(), rounds={})
        record = msgspec.msgpack.encode(FoundBatch(model, brief))
        self._files.write(f"{_folder(batch.spec.namespace)}/{name}", [record])

    def get(self, namespace: str, batch_id: str, now: float) -> FoundBatch | None:
        entries = self._entries(_folder(namespace))
        kept = (each for each in entries if each.id == batch_id and each.expires_at > now)
        return next(self._records(kept), None)

    def between(
        self,
        namespace: str,
        since: float,
        until: float,
        is_report: bool | None,
        skipped: Container[str],
        now: float,
    ) -> Iterator[FoundBatch]:
        """The batches of a kind, or of any, that were created in a span of time, newest first."""
        latest: dict[str, _Entry] = {}
        for entry in self._entries(_folder(namespace)):
            latest.setdefault(entry.id, entry)
        return self._records(
            each
            for each in latest.values()
            if since - 1 <= each.created_us / 1e6 <= until + 1
            and each.expires_at > now
            and is_report in (None, each.is_report)
            and each.id not in skipped
        )

    def forget_namesake(self, batch: BatchState) -> None:
        """Deletes any earlier batch of this id, which a reused Idempotency-Key has left."""
        for entry in self._entries(_folder(batch.spec.namespace)):
            if entry.id == batch.id and entry.created_us < _microseconds(batch.created_at):
                self._files.delete(entry.path)

    def delete_expired(self, now: float) -> None:
        for folder in self._files.names(ENDED_BATCHES):
            for entry in self._entries(f"{ENDED_BATCHES}/{folder}"):
                if entry.expires_at < now:
                    self._files.delete(entry.path)

    def _entries(self, folder: str) -> list[_Entry]:
        names = filter(None, map(_NAME.fullmatch, self._files.names(folder)))
        entries = (
            _Entry(int(n[1]), n[2], int(n[3]), bool(n[4]), f"{folder}/{n[0]}") for n in names
        )
        return sorted(entries, reverse=True)

    def _records(self, entries: Iterator[_Entry]) -> Iterator[FoundBatch]:
        return filter(None, (self._read(each.path) for each in entries))

    def _load(self, path: str) -> FoundBatch | None:
        try:
            return msgspec.msgpack.decode(self._files.read(path), type=FoundBatch)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError):
            logger.error("%s is damaged, so that batch is no longer listed", path)
            return None


def _microseconds(at: float) -> int:
    return round(at * 1e6)


def _folder(namespace: str) -> str:
    return f"{ENDED_BATCHES}/{hashlib.sha256(namespace.encode()).hexdigest()[:24]}"
