"""The SQLite file under a job view, which saves and loads a partition's state."""

import fcntl
import itertools
import logging
import math
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from ..core.folds.notices import Notice
from ..core.folds.partition_state import PartitionState, Unsaved
from ..core.folds.usage import DAYS_IN_VIEW, Account, Counts, day_at
from ..schemas.batches import BatchState
from ..schemas.jobs import HORIZON_S, JobState, Reader, Status
from ..schemas.lanes import Lane
from . import job_blobs, job_tags
from .view_tables import FORMAT_VERSION, READABLE_VERSIONS, create, put, upgrade

logger = logging.getLogger("fairlane.view")

_SETTINGS = "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
_WIPE_EVERY_S = 30.0

_COPY_UNFINISHED = """
BEGIN;
DELETE FROM copy.progress;
INSERT INTO copy.progress SELECT * FROM main.progress;
INSERT INTO copy.resized SELECT * FROM main.resized;
INSERT INTO copy.batches SELECT * FROM main.batches;
INSERT INTO copy.jobs SELECT * FROM main.jobs WHERE forget_at IS NULL;
INSERT INTO copy.pieces SELECT * FROM main.pieces WHERE id IN (SELECT id FROM copy.jobs)
    ORDER BY rowid;
INSERT INTO copy.used_ids SELECT id, forget_at FROM main.jobs INDEXED BY by_any_status
    WHERE status IN ('completed', 'failed', 'cancelled', 'expired') AND created_at > {since};
COMMIT;
"""

# What `_job` takes: a job's blob, and whether it has pieces.
_STORED_JOB = "state, EXISTS (SELECT 1 FROM pieces WHERE pieces.id = jobs.id)"

_decode_batch = msgspec.msgpack.Decoder(BatchState).decode
_decode_notice = msgspec.msgpack.Decoder(Notice).decode
_encode = msgspec.msgpack.Encoder().encode


@dataclass(frozen=True, slots=True)
class Selection:
    """Which jobs to list. What is None does not narrow it."""

    tenant: str | None = None
    lane: Lane | None = None
    status: Status | None = None
    error: str | None = None
    after: JobState | None = None
    newest_first: bool = True
    # A job must have every pair. It needs `tenant`.
    metadata: Mapping[str, str] = field(default_factory=dict)
    reader: Reader | None = None
    id_prefix: str | None = None

    def holds(self, job: JobState) -> bool:
        if self.reader and not self.reader.may_read(job):
            return False
        if self.id_prefix and not job.id.startswith(self.id_prefix):
            return False
        wanted = (self.tenant, self.lane, self.status, self.error)
        if any(want not in (None, has) for want, has in zip(wanted, _columns(job), strict=True)):
            return False
        if self.metadata and not self.metadata.items() <= (job.spec.metadata or {}).items():
            return False
        if job.deleted_at or self.after is None:
            return not job.deleted_at
        return age(job) < age(self.after) if self.newest_first else age(job) > age(self.after)


def age(job: JobState | BatchState) -> tuple[float, str]:
    return job.created_at, job.id


class Changes(NamedTuple):
    """What one save writes, fixed at one moment."""

    # The rows of each table.
    rows: dict[str, Iterable[Sequence[object]]]
    settled_notices: list[str]
    # For each job that is written: how much of its output is in pieces before, and afterwards.
    extents: dict[str, tuple[job_blobs.Extent | None, job_blobs.Extent | None]]


class ViewFile:
    """A view's file: the first of its name that no running process holds.

    `read`, `select`, `save` and `copy_to` may be called on any thread, and the rest on only one.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.path, self._lock = _reserve(folder, name)
        _unlink_copies(self.path)
        self._wiped_at = 0.0
        self.was_damaged = False
        # The long job that was read last, by its blob, until the next save. Making and freeing a
        # copy holds the GIL, and the garbage collector walks each, so its readers share one.
        self._last_read: dict[bytes, JobState] = {}
        self.opened_as_version = FORMAT_VERSION
        self._open()

    @property
    def is_in_place(self) -> bool:
        """Whether the file at its path is still the one that it opened."""
        with suppress(FileNotFoundError):
            return self.path.stat().st_ino == self._inode
        return False

    def get(self, job_id: str) -> JobState | None:
        return self._find(self._db, job_id)

    def measure(self, job_id: str) -> tuple[str, int] | None:
        """A job's tenant, and its size in bytes."""
        in_pieces = "SELECT total(length(output)) FROM pieces WHERE id = :id"
        query = f"SELECT tenant, length(state) + ({in_pieces}) FROM jobs WHERE id = :id"
        return self._db.execute(query, {"id": job_id}).fetchone()

    def read(self, job_id: str) -> JobState | None:
        with self._connection("BEGIN") as db:
            return self._find(db, job_id)

    def select(self, selection: Selection, now: float) -> Generator[JobState]:
        """The jobs that `selection` holds, in its order, and perhaps a few others."""
        where = "1"
        values: list[object] = []
        for column in ("tenant", "lane", "status", "error"):
            if (value := getattr(selection, column)) is not None:
                where += f" AND {column} = ?"
                values.append(str(value))
        with self._connection("BEGIN") as db:
            if prefix := selection.id_prefix:
                # SQLite would rather go through all of the tenant's jobs, which are in order.
                tables = "jobs INDEXED BY sqlite_autoindex_jobs_1"
                where += " AND id BETWEEN ? AND ?"
                values += (prefix, f"{prefix}~")
            else:
                tags = job_tags.tags_of(selection.tenant or "", selection.metadata)
                tables, where = job_tags.narrow(db, tags, where, values)
            if selection.after is not None:
                where += f" AND (created_at, id) {'<' if selection.newest_first else '>'} (?, ?)"
                values += age(selection.after)
            where += " AND coalesce(forget_at >= ?, 1)"
            order = "created_at DESC, id DESC" if selection.newest_first else "created_at, id"
            query = f"SELECT {_STORED_JOB} FROM {tables} WHERE {where} ORDER BY {order}"
            with closing(db.execute(query, [*values, now])) as rows:
                yield from (self._job(db, *row) for row in rows)

    def get_batch(self, batch_id: str) -> BatchState | None:
        row = self._db.execute("SELECT state FROM batches WHERE id = ?", (batch_id,)).fetchone()
        return _decode_batch(row[0]) if row else None

    def batches_before(self, tenant: str | None, before: tuple[float, str]) -> Iterator[BatchState]:
        whose = "? IS NULL" if tenant is None else "tenant = ?"
        query = (
            f"SELECT state FROM batches WHERE {whose} AND (created_at, id) < (?, ?) "
            "ORDER BY created_at DESC, id DESC"
        )
        with closing(self._db.execute(query, (tenant, *before))) as rows:
            yield from (_decode_batch(state) for (state,) in rows)

    def freeze(self, unsaved: Unsaved) -> Changes:
        """Fixes what the next save writes. Call it only while no save is under way."""
        jobs, tagged, extents = [], [], {}
        for id, job in unsaved.jobs.items():
            stored = self._extents.get(id)
            stored = stored if stored and stored.job is job else None
            blob, extent = job_blobs.freeze(job, stored)
            jobs.append((id, *_columns(job), job.created_at, job.forget_at, blob))
            extents[id] = (stored, extent)
            if job.spec.metadata:
                tagged.append((id, job.spec.tenant, job.created_at, job.spec.metadata))
        batches = unsaved.batches.values()
        rows = {
            "jobs": jobs,
            "tags": job_tags.rows(tagged),
            "batches": [
                (b.id, b.spec.tenant, b.created_at, b.forget_at, _encode(b)) for b in batches
            ],
            "notices": [(id, _encode(each)) for id, each in unsaved.notices.items() if each],
            "usage": [(day, *who, *counts) for (day, who), counts in unsaved.usage.items()],
            "resized": [(self.state.partitions,)],
        }
        return Changes(rows, [id for id, each in unsaved.notices.items() if not each], extents)

    def save(self, changes: Changes, next_offset: int, forget_before: float) -> None:
        """Commits the changes with their offset, so that a crash leaves a true earlier state."""
        with self._connection() as db, db:
            anew = [id for id, (since, _) in changes.extents.items() if since is None]
            _delete(db, "pieces", anew)
            _delete(db, "notices", changes.settled_notices)
            for table, rows in changes.rows.items():
                put(db, table, rows)
            for id, (since, until) in changes.extents.items():
                if until and until is not since:
                    put(db, "pieces", ((id, each) for each in job_blobs.pieces(since, until)))
            db.execute("DELETE FROM usage WHERE day < ?", (day_at(forget_before) - DAYS_IN_VIEW,))
            for table in ("jobs", "batches", "used_ids"):
                db.execute(f"DELETE FROM {table} WHERE forget_at < ?", (forget_before,))
            db.execute(
                "UPDATE progress SET topic_id = ?, next_offset = ?", (self.topic_id, next_offset)
            )
        self.next_offset, self._last_read = next_offset, {}
        for id, (_, extent) in changes.extents.items():
            self._extents.pop(id, None)
            if extent and not extent.job.ended:
                self._extents[id] = extent
        if abs(forget_before - self._wiped_at) >= _WIPE_EVERY_S and self._empty_journal():
            self._wiped_at = forget_before

    def copy_to(self, target: Path) -> int:
        """Copies the file, even while it is written, and returns the copy's next offset."""
        with self._connection() as db:
            db.execute("VACUUM INTO ?", (str(target),))
        return _next_offset(target)

    def copy_unfinished_to(self, target: Path, since: float) -> int:
        """Copies all but the ended jobs. The copy has the ids of those created after `since`."""
        with closing(sqlite3.connect(target)) as db:
            create(db)
        with self._connection() as db:
            db.execute("ATTACH ? AS copy", (str(target),))
            db.executescript(_COPY_UNFINISHED.format(since=float(since)))
        return _next_offset(target)

    def replace(self, source: Path | None) -> None:
        """Replaces the file with another view's, or with an empty one."""
        self._erase()
        if source:
            source.replace(self.path)
        self._open()

    def discard(self) -> None:
        self._erase()
        self._lock.close()

    def close(self, damaged: bool = False) -> None:
        if damaged:
            self._erase()
            # The next start then knows, and trusts no snapshot: the damage may have come from one.
            self.path.write_text("damaged")
        self._db.close()
        self._lock.close()

    @contextmanager
    def _connection(self, begin: str = "") -> Iterator[sqlite3.Connection]:
        """A connection for this thread. With "BEGIN", all that it reads is of one moment."""
        if not self.is_in_place:
            raise sqlite3.OperationalError("the file was deleted")
        with closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", uri=True)) as db:
            db.executescript(_SETTINGS + begin)
            yield db

    def _find(self, db: sqlite3.Connection, job_id: str) -> JobState | None:
        row = db.execute(f"SELECT {_STORED_JOB} FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return self._job(db, *row) if row else None

    def _job(self, db: sqlite3.Connection, blob: bytes, has_pieces: bool) -> JobState:
        job = job_blobs.decode(blob)
        if not has_pieces:
            return job
        if shared := self._last_read.get(blob):
            return shared
        rows = db.execute("SELECT output FROM pieces WHERE id = ? ORDER BY rowid", (job.id,))
        job = job_blobs.with_pieces(job, (piece for (piece,) in rows))
        if job.ended:
            self._last_read = {blob: job}
        return job

    def _empty_journal(self) -> bool:
        """Drops the write-ahead log's copies of forgotten jobs. False while it is being read."""
        with self._connection() as db:
            db.execute("PRAGMA busy_timeout = 0")
            return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def _erase(self) -> None:
        self._db.close()
        _unlink(self.path)

    def _open(self) -> None:
        try:
            if (version := self._connect()) in READABLE_VERSIONS:
                self.opened_as_version = version
                self._load()
                return
        except (sqlite3.Error, msgspec.DecodeError, TypeError) as error:
            if is_transient(error):
                raise
            self.was_damaged = True
            logger.warning("%s is damaged; rebuilding it from the log", self.path)
        self._erase()
        self._connect()
        self.opened_as_version = FORMAT_VERSION
        create(self._db)
        self._load()

    def _connect(self) -> int:
        self._db = sqlite3.connect(self.path)
        self._inode = self.path.stat().st_ino
        # SQLite gives its journals the mode of the file.
        with suppress(OSError):
            self.path.chmod(0o600)
        self._db.executescript(f"{_SETTINGS} PRAGMA journal_mode = WAL;")
        return self._db.execute("PRAGMA user_version").fetchone()[0]

    def _load(self) -> None:
        db = self._db
        self.topic_id, self.next_offset = db.execute("SELECT * FROM progress").fetchone()
        upgrade(db)
        rows = db.execute(f"SELECT {_STORED_JOB} FROM jobs WHERE forget_at IS NULL")
        live = sorted((self._job(db, *row) for row in rows), key=age)
        rows = db.execute("SELECT state FROM batches WHERE forget_at IS NULL")
        batches = sorted((_decode_batch(state) for (state,) in rows), key=age)
        rows = db.execute("SELECT id, state FROM notices ORDER BY rowid")
        newest = "SELECT created_at FROM jobs WHERE status = ? ORDER BY created_at DESC LIMIT 1"
        times = [at for status in Status for (at,) in db.execute(newest, (status,))]
        self.state = PartitionState(
            live={job.id: job for job in live},
            batches={batch.id: batch for batch in batches},
            notices={id: _decode_notice(state) for id, state in rows},
            partitions=db.execute("SELECT max(partitions) FROM resized").fetchone()[0] or 1,
            used_ids=dict(db.execute("SELECT * FROM used_ids")),
            # The margin covers a writer whose idea of the broker's clock was ahead.
            last_sent_at=max(times, default=-math.inf) + HORIZON_S,
        )
        for day, *row in db.execute("SELECT * FROM usage ORDER BY day"):
            self.state.usage.add(day, Account(*row[:4]), Counts(*row[4:]))
        # For long jobs that have not ended: how much of their output is in `pieces`.
        self._extents: dict[str, job_blobs.Extent] = {}


def is_transient(error: Exception) -> bool:
    """Whether the disk is full or failing, as opposed to the file's content being wrong."""
    codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def discard_unused(folder: Path, pattern: str, before: float) -> None:
    """Deletes the views of such a name that no process holds, if they were last written before."""
    for path in folder.glob(f"{pattern}.*.sqlite"):
        with suppress(OSError), _open_lock(path.with_suffix(".lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _unlink_copies(path)
            if path.stat().st_mtime < before:
                _unlink(path)


def _unlink_copies(path: Path) -> None:
    """Deletes the snapshots that a process was writing or fetching when it died."""
    for suffix in (".snapshot", ".brief", ".fetched"):
        _unlink(path.with_suffix(suffix))


def _unlink(path: Path) -> None:
    for suffix in ("-wal", "-shm", "-journal", ""):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _next_offset(path: Path) -> int:
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT next_offset FROM progress").fetchone()[0]


def _delete(db: sqlite3.Connection, table: str, ids: list[str]) -> None:
    listed = msgspec.json.encode(ids).decode()
    db.execute(f"DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))", (listed,))


def _columns(job: JobState) -> tuple[str, str, str, str | None]:
    return job.spec.tenant, job.spec.lane, job.status, job.error.code if job.error else None


def _open_lock(path: Path) -> IO[str]:
    path.touch(mode=0o600)
    return path.open("w")


def _reserve(folder: Path, name: str) -> tuple[Path, IO[str]]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Release 0.1 left it open to all.
    with suppress(OSError):
        folder.chmod(0o700)
    for index in itertools.count():
        lock = _open_lock(folder / f"{name}.{index}.lock")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return folder / f"{name}.{index}.sqlite", lock
    raise AssertionError
