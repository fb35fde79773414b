"""The job view: the fold's result for one model, cached in SQLite.

Jobs that have not ended are held in memory. The file only spares a restart from reading the whole
log again, and ended jobs from taking up memory: delete it and it is rebuilt.
"""

import fcntl
import itertools
import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from ..schemas import wire
from ..schemas.errors import FatalError
from ..schemas.fold import HORIZON_S, JobState, Status, fold
from ..schemas.lanes import Lane

logger = logging.getLogger("fairlane.view")

# A file of any other version is rebuilt.
_FORMAT_VERSION = 1
_CHECKPOINT_EVERY_S = 5.0

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE progress (topic_id TEXT NOT NULL, next_offset INTEGER NOT NULL);
INSERT INTO progress VALUES ('', 0);
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, lane TEXT NOT NULL, status TEXT NOT NULL,
    created_at REAL NOT NULL, forget_at REAL, state BLOB);
CREATE INDEX by_age ON jobs (tenant, created_at, id);
CREATE INDEX by_status ON jobs (tenant, status, created_at, id);
CREATE INDEX by_expiry ON jobs (forget_at);
PRAGMA user_version = {_FORMAT_VERSION};
"""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(JobState).decode

# Called after each valid event, and with None for each unfinished job that was in the file.
Listener = Callable[[JobState, wire.Event | None], None]


class JobView:
    """Used from one thread. A job's state is one object, changed in place until the job ends."""

    def __init__(self, folder: Path, name: str, *, keep_results: bool) -> None:
        self.live: dict[str, JobState] = {}
        self.listener: Listener = lambda job, event: None
        self._keep_results = keep_results
        self._unsaved: set[str] = set()
        self._next_offset = 0
        self._log_time = 0.0
        # False while a record is half applied, a state that must never be saved.
        self._intact = True
        self._saved_at = time.monotonic()
        try:
            self._path, self._lock = _reserve(folder, name)
            self._db = self._open()
        except (OSError, sqlite3.Error) as error:
            raise FatalError(f"cannot open the job view in {folder}: {error}") from error

    def resume(self, topic_id: str, start: int, end: int) -> int:
        saved_id, offset = self._db.execute("SELECT * FROM progress").fetchone()
        if saved_id != topic_id or not start <= offset <= end:
            self.live.clear()
            self._db.execute("DELETE FROM jobs")
            self._db.execute("UPDATE progress SET topic_id = ?", (topic_id,))
            offset = start
        self._next_offset = offset
        for job in self.live.values():
            self.listener(job, None)
        return offset

    def apply(self, offset: int, at: float, events: list[wire.Event]) -> None:
        try:
            self._intact = False
            for event in events:
                self._apply(event, at)
            self._next_offset, self._log_time = offset + 1, at
            if time.monotonic() - self._saved_at > _CHECKPOINT_EVERY_S:
                self._checkpoint()
            self._intact = True
        except sqlite3.Error as error:
            raise FatalError(f"cannot write the job view {self._path}: {error}") from error

    def get(self, job_id: str) -> JobState | None:
        if job := self.live.get(job_id):
            return job
        row = self._db.execute("SELECT state FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return _decode(row[0]) if row else None

    def page(
        self,
        tenant: str,
        now: float,
        limit: int,
        *,
        status: Status | None = None,
        lane: Lane | None = None,
        after: JobState | None = None,
        newest_first: bool = True,
    ) -> list[JobState]:
        where = "tenant = ? AND coalesce(forget_at >= ?, 1)"
        values: list[object] = [tenant, now]
        for column, value in (("status", status), ("lane", lane)):
            if value is not None:
                where += f" AND {column} = ?"
                values.append(value.value)
        if after is not None:
            where += f" AND (created_at, id) {'<' if newest_first else '>'} (?, ?)"
            values += [after.created_at, after.id]
        order = "created_at DESC, id DESC" if newest_first else "created_at, id"
        query = f"SELECT id, state FROM jobs WHERE {where} ORDER BY {order} LIMIT ?"
        rows = self._db.execute(query, [*values, limit]).fetchall()
        return [self.live.get(job_id) or _decode(state) for job_id, state in rows]

    def close(self) -> None:
        with suppress(sqlite3.Error):
            if self._intact:
                self._checkpoint()
        self._db.close()
        self._lock.close()

    def _apply(self, event: wire.Event, at: float) -> None:
        known = self.get(event.id) if isinstance(event, wire.Accepted) else self.live.get(event.id)
        job = fold(known, event, at)
        if job is None:
            return
        if job.ended:
            del self.live[job.id]
            self._unsaved.discard(job.id)
            self._save(job)
        else:
            self.live[job.id] = job
            if isinstance(event, wire.Output):
                self._unsaved.add(job.id)
            else:
                self._save(job)
        self.listener(job, event)

    def _save(self, job: JobState) -> None:
        if job.ended and not self._keep_results:
            job = msgspec.structs.replace(job, choices=[], journal=[])
        spec = job.spec
        self._db.execute(
            "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                job.id,
                spec.tenant,
                spec.lane,
                job.status,
                job.created_at,
                job.forget_at,
                _encode(job),
            ),
        )

    def _checkpoint(self) -> None:
        """Jobs and offset commit together, so after a crash the file is a true earlier state."""
        for job_id in self._unsaved:
            self._save(self.live[job_id])
        self._unsaved.clear()
        # The margin covers a broker clock that steps back.
        self._db.execute("DELETE FROM jobs WHERE forget_at < ?", (self._log_time - HORIZON_S,))
        self._db.execute("UPDATE progress SET next_offset = ?", (self._next_offset,))
        self._db.commit()
        self._saved_at = time.monotonic()

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path)
        try:
            if db.execute("PRAGMA user_version").fetchone() == (_FORMAT_VERSION,):
                (self._next_offset,) = db.execute("SELECT next_offset FROM progress").fetchone()
                rows = db.execute("SELECT state FROM jobs WHERE forget_at IS NULL")
                jobs = sorted((_decode(state) for (state,) in rows), key=lambda j: j.created_at)
                self.live = {job.id: job for job in jobs}
                db.execute("PRAGMA synchronous = NORMAL")
                return db
        except (sqlite3.DatabaseError, msgspec.DecodeError):
            logger.warning("%s is damaged; rebuilding it from the log", self._path)
        db.close()
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        db = sqlite3.connect(self._path)
        db.executescript(f"PRAGMA synchronous = NORMAL; {_SCHEMA}")
        return db


def _reserve(folder: Path, name: str) -> tuple[Path, IO[str]]:
    """The first view file of this name that no running process holds."""
    folder.mkdir(parents=True, exist_ok=True)
    for index in itertools.count():
        lock = (folder / f"{name}.{index}.lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return folder / f"{name}.{index}.sqlite", lock
    raise AssertionError
