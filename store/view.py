"""The job view: the fold's result for one partition of one model, cached in SQLite.

What has not ended is held in memory. The file only spares a restart from reading the whole
log again, and ended jobs from taking up memory: delete it and it is rebuilt.
"""

import itertools
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from ..core.folds.notices import Notice
from ..core.folds.partition_state import Change, Context, Unsaved, WebhookOf
from ..core.folds.usage import Account, Counts
from ..schemas import wire
from ..schemas.batches import BatchState
from ..schemas.compact import Runs
from ..schemas.errors import FatalError, StartOver
from ..schemas.jobs import HORIZON_S, JobState
from .snapshots import Snapshots, unfinished_of
from .view_file import Selection, ViewFile, age, is_transient
from .view_tables import READ_COMPACT_RECORDS

logger = logging.getLogger("fairlane.view")

_SAVE_EVERY_S = 5.0
# Changed jobs beyond those that run. At the second figure the fold waits for the last save.
_SAVE_EVERY_JOBS, _MAX_JOBS = 250, 2500

# A job that takes more bytes than this in the file is read on a thread, where the caller can.
_LONG_JOB_BYTES = 64 * 1024

# While the disk is full, ended jobs gather in memory up to this many.
_MAX_UNSAVED = 200_000

# A file that is fewer records behind a snapshot than this catches up from the log instead.
_WORTH_FETCHING = 1000


class JobView:
    """Keeps a partition's state in step with its file, and answers queries from both.

    It is used from one thread, and saved on another. Methods raise `StartOver` once the file is
    found to be damaged or deleted.
    """

    def __init__(
        self,
        folder: Path,
        name: str,
        *,
        on_change: Callable[[Change], None],
        webhook_of: WebhookOf,
        keep_results: bool,
        snapshots: Snapshots | None,
        log_is_compact: bool,
    ) -> None:
        try:
            self.file = ViewFile(folder, name)
        except (OSError, sqlite3.Error) as error:
            raise FatalError(f"cannot open the job view in {folder}: {error}") from error
        self.state = self.file.state
        self.log_time = 0.0
        self.events_folded = self.events_saved = 0
        # False while the disk refuses writes.
        self.is_writable = True
        self._on_change = on_change
        self._context = Context(self.get, self.get_batch, webhook_of, keep_results)
        self._snapshots = snapshots
        # A release that cannot read compact records skips them, and its files then lack output.
        self._least_version = READ_COMPACT_RECORDS if log_is_compact else 1
        self._fetched: Path | None = None
        # What the save that is under way is writing.
        self._saving = Unsaved()
        self._writer = ThreadPoolExecutor(1, "view-save")
        self._save: tuple[Future[None], int] | None = None
        self._next_offset: int | None = None
        self._saved_at = time.monotonic()
        self._damaged = False

    @property
    def live(self) -> dict[str, JobState]:
        return self.state.live

    @property
    def batches(self) -> dict[str, BatchState]:
        return self.state.batches

    @property
    def notices(self) -> dict[str, Notice]:
        return self.state.notices

    def prepare(self, topic_id: str, start: int, end: int) -> None:
        """Fetches a snapshot, if one is well ahead of the file. Blocks; for any thread."""
        file = self.file
        if self._snapshots:
            self._snapshots.delete_ahead(topic_id, end)
        if self._snapshots and not file.was_damaged:
            usable = self._fits(topic_id, start, end)
            earliest = file.next_offset + _WORTH_FETCHING if usable else start
            target = file.path.with_suffix(".fetched")
            wanted = (range(earliest, end + 1), target, self._least_version)
            names = (
                [topic_id] if self._context.keep_results else [unfinished_of(topic_id), topic_id]
            )
            if wanted[0] and any(self._snapshots.fetch(name, *wanted) for name in names):
                self._fetched = target

    def resume(self, topic_id: str, start: int, end: int) -> int:
        """Loads the state that fits a topic with these offsets, and returns its next offset."""
        file = self.file
        try:
            if self._fetched:
                file.replace(self._fetched)
                logger.info("starting from the snapshot at offset %d", file.next_offset)
            if not self._fits(topic_id, start, end):
                if file.topic_id == topic_id and file.next_offset < start:
                    gone = (file.next_offset, start - 1, file.path.name)
                    logger.error("events %d to %d were deleted before %s had read them", *gone)
                file.replace(None)
                file.topic_id, file.next_offset = topic_id, start
        except (OSError, sqlite3.Error) as error:
            raise FatalError(f"cannot write the job view {file.path}: {error}") from error
        self.state, self._next_offset = file.state, file.next_offset
        return file.next_offset

    def apply(self, offset: int, at: float, events: Sequence[wire.Event | Runs]) -> None:
        # None while a record is half applied, a state that must never be saved.
        self._next_offset, state = None, self.state
        for change in state.apply(offset, at, events, self._context):
            self._on_change(change)
        self._next_offset, self.log_time = offset + 1, at
        self.events_folded += sum(sum(e.outputs) if isinstance(e, Runs) else 1 for e in events)
        changed = len(state.unsaved.jobs) - len(state.running)
        if changed >= _SAVE_EVERY_JOBS and self.is_writable:
            self._finish_save(wait=changed >= _MAX_JOBS)
            self._begin_save()

    def tend(self) -> None:
        """Saves if that is due, and notices a lost file. Call it about once a second."""
        if self._damaged or not self.file.is_in_place:
            raise self._complaint()
        self._finish_save(wait=False)
        if not self.is_writable or time.monotonic() - self._saved_at > _SAVE_EVERY_S:
            self._begin_save()

    def number_of(self, job_id: str) -> int | None:
        """The number by which a compact record may name a running job."""
        job = self.live.get(job_id)
        return number if job and self.state.running.get(number := job.spec.number) is job else None

    @property
    def next_offset(self) -> int:
        return self._next_offset or 0

    def rebase_usage(self, day: int, rows: Mapping[Account, Counts], next_offset: int) -> None:
        """Takes `rows` as the day's usage before an offset, adds what came later, and saves it."""
        totals = self.state.usage.rebase(day, rows, next_offset)
        self.state.unsaved.usage.update(((day, who), each) for who, each in totals.items())

    def recent(self, job_id: str) -> JobState | None:
        """The job, if it is in memory."""
        unsaved, saving = self.state.unsaved.jobs, self._saving.jobs
        return self.live.get(job_id) or unsaved.get(job_id) or saving.get(job_id)

    def get(self, job_id: str) -> JobState | None:
        if job := self.recent(job_id):
            return job
        with self._guarded():
            return self.file.get(job_id)

    def get_later(self, job_id: str) -> tuple[str, Callable[[], JobState | None]] | None:
        """A long job's tenant, and a function that reads the job on any thread. Else None."""
        if self.recent(job_id):
            return None
        with self._guarded():
            found = self.file.measure(job_id)
        if found is None or found[1] <= _LONG_JOB_BYTES:
            return None
        return found[0], self._guarded()(lambda: self.file.read(job_id))

    def page_later(
        self, selection: Selection, now: float, limit: int
    ) -> Callable[[], list[JobState]]:
        """Begins a page of jobs, and returns the function that finishes it on any thread."""
        unsaved = self._saving.jobs | self.state.unsaved.jobs
        recent = [
            job for job in unsaved.values() if selection.holds(job) and not job.forgotten(now)
        ]

        def read() -> list[JobState]:
            with self._guarded(), closing(self.file.select(selection, now)) as saved:
                wanted = (job for job in saved if job.id not in unsaved and selection.holds(job))
                jobs = [*itertools.islice(wanted, limit), *recent]
            return sorted(jobs, key=age, reverse=selection.newest_first)[:limit]

        return read

    def get_batch(self, batch_id: str) -> BatchState | None:
        for batches in (self.batches, self.state.unsaved.batches, self._saving.batches):
            if batch_id in batches:
                return batches[batch_id]
        with self._guarded():
            return self.file.get_batch(batch_id)

    def page_batches(
        self, tenant: str | None, after: BatchState | None, now: float, limit: int
    ) -> list[BatchState]:
        """A page of batches, newest first, and without parts."""
        before = age(after) if after else (float("inf"), "")
        unsaved = self._saving.batches | self.state.unsaved.batches
        with self._guarded():
            saved = self.file.batches_before(tenant, before)
            kept = (each for each in saved if each.id not in unsaved and not each.forgotten(now))
            batches = list(itertools.islice((b for b in kept if not b.spec.part_of), limit))
        recent = (b for b in unsaved.values() if not (b.spec.part_of or b.forgotten(now)))
        batches += (b for b in recent if tenant in (None, b.spec.tenant) and age(b) < before)
        return sorted(batches, key=age, reverse=True)[:limit]

    def save(self) -> None:
        """Blocks until all that has been folded is in the file."""
        self._finish_save(wait=True)
        self._begin_save()
        self._finish_save(wait=True)

    def close(self) -> None:
        with suppress(StartOver, FatalError):
            self.save()
        self._writer.shutdown()
        self.file.close(self._damaged)

    def discard(self) -> None:
        """Closes it and deletes its file, from which no old answer would otherwise ever go."""
        self._writer.shutdown()
        self.file.discard()

    def _begin_save(self) -> None:
        offset = self._next_offset
        if self._save or self._damaged or offset is None or offset == self.file.next_offset:
            return
        self._saving, self.state.unsaved = self.state.unsaved, Unsaved()
        changes = self.file.freeze(self._saving)
        # The margin covers a broker clock that steps back.
        written = self._writer.submit(self.file.save, changes, offset, self.log_time - HORIZON_S)
        self._save = (written, self.events_folded)

    def _finish_save(self, wait: bool) -> None:
        if self._save is None or not (wait or self._save[0].done()):
            return
        (written, folded), self._save = self._save, None
        try:
            with self._guarded():
                written.result()
        except sqlite3.Error as error:
            self.state.unsaved = self._saving.then(self.state.unsaved)
            complaint = f"cannot write the job view {self.file.path}: {error}"
            if len(self.state.unsaved.jobs) - len(self.live) > _MAX_UNSAVED:
                raise FatalError(complaint) from error
            if self.is_writable:
                logger.error("%s; it is kept in memory until there is room", complaint)
            self.is_writable = False
        else:
            self.events_saved, self._saved_at, self.is_writable = folded, time.monotonic(), True
        self._saving = Unsaved()

    def _fits(self, topic_id: str, start: int, end: int) -> bool:
        is_whole = self.file.opened_as_version >= self._least_version
        return is_whole and self.file.topic_id == topic_id and start <= self.file.next_offset <= end

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            if self.file.is_in_place:
                if is_transient(error):
                    raise
                self._damaged = True
            raise self._complaint() from None

    def _complaint(self) -> StartOver:
        fault = "is damaged" if self._damaged else "was deleted"
        return StartOver(f"the job view {self.file.path} {fault}")
