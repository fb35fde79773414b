"""What a run keeps in its folder: answers, the models that gave them, and batches under way.

An answer is kept under its request's key and its model. Edit a row or the prompt, and the key is
another, so only what changed is run again.
"""

import fcntl
import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..schemas.errors import FatalError
from .models import ServedModel

FORMAT_VERSION = 2
DATABASE = "progress.sqlite"
# The id for requests that no served model can run.
NO_MODEL = 0

_LOCK, _DRAFT = "lock", "output"
# Another run may be reading this one's answers.
_BUSY_S = 60

# Format 1 has other tables, which `old_progress.py` reads.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE IF NOT EXISTS served_models (id INTEGER PRIMARY KEY, seen_at REAL, model BLOB);
CREATE TABLE IF NOT EXISTS answers (
    id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT, model INTEGER, ok INTEGER, line BLOB,
    UNIQUE (key, model)
);
CREATE INDEX IF NOT EXISTS failures ON answers (id) WHERE NOT ok;
CREATE TABLE IF NOT EXISTS batches (
    name TEXT PRIMARY KEY, round INTEGER, url TEXT, model INTEGER,
    start_at REAL, finish_by REAL, file_id TEXT, batch_id TEXT
);
CREATE TABLE IF NOT EXISTS batched (batch TEXT, key TEXT, PRIMARY KEY (batch, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, value BLOB);
PRAGMA user_version = {FORMAT_VERSION};
DELETE FROM answers WHERE NOT ok;
COMMIT;
"""


class PendingBatch(NamedTuple):
    """A batch whose results are not yet stored.

    Its ids are filled in as its input file and its batch come to exist on the service.
    """

    name: str
    # 0 for the table's rows. The rounds of a reduce follow.
    round: int
    url: str
    # None once its results are not to be kept.
    model: int | None
    # As first sent, since asking again for the same batch takes the same request.
    start_at: float | None = None
    finish_by: float | None = None
    file_id: str | None = None
    batch_id: str | None = None


class Progress:
    """A progress folder, which it locks. Opening it forgets failures, so they get another try."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Where an output is written, until it is whole.
        self.draft = folder / _DRAFT
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            # It will hold prompts and answers. Not every user or file system can change a mode.
            with suppress(OSError):
                folder.chmod(folder.stat().st_mode & ~0o077)
        # A run's files could replace others of the same names.
        elif not any((folder / name).exists() for name in (DATABASE, _LOCK)):
            raise FatalError(f"cannot keep progress in {folder}, which holds other files")
        self._lock = (folder / _LOCK).open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise FatalError(f"another run is using {folder}") from None
        self.db = sqlite3.connect(folder / DATABASE, _BUSY_S)
        try:
            if self.one("PRAGMA user_version") > FORMAT_VERSION:
                raise FatalError(f"{folder} is from a newer release; upgrade, or delete it")
            self.db.executescript(_SCHEMA)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.db.close()
        self._lock.close()

    def delete(self) -> None:
        """Deletes the answers, and the folder too unless something else has been put in it."""
        for path in (self.folder / DATABASE, self.draft):
            path.unlink(missing_ok=True)
        if [each.name for each in self.folder.iterdir()] == [_LOCK]:
            (self.folder / _LOCK).unlink()
            # It may be a link or a mount point.
            with suppress(OSError):
                self.folder.rmdir()

    def one(self, query: str, *values: object) -> Any:
        """The first value of a query's first row."""
        return self.db.execute(query, values).fetchone()[0]

    @property
    def is_empty(self) -> bool:
        return not self.one(
            "SELECT EXISTS (SELECT 1 FROM answers) OR EXISTS (SELECT 1 FROM batches)"
        )

    @property
    def last_answer_id(self) -> int:
        """Every later answer will have a higher id."""
        return self.one("SELECT coalesce(max(id), 0) FROM answers")

    def set_state(self, name: str, value: object) -> None:
        with self.db as db:
            db.execute("REPLACE INTO state VALUES (?, ?)", (name, msgspec.json.encode(value)))

    def identify(self, model: ServedModel) -> int:
        """The id under which a model's answers are kept. It stores what is known of the model."""
        id, known = find_model(self.db, model) or (None, model)
        row = (id, time.time(), msgspec.json.encode(model.completed_by(known)))
        with self.db as db:
            return db.execute("REPLACE INTO served_models VALUES (?, ?, ?)", row).lastrowid or 0

    def model(self, id: int | None) -> ServedModel | None:
        found = self.db.execute("SELECT model FROM served_models WHERE id = ?", (id,)).fetchone()
        return found and msgspec.json.decode(found[0], type=ServedModel)

    def pending_batches(self) -> list[PendingBatch]:
        return [
            PendingBatch(*row) for row in self.db.execute("SELECT * FROM batches ORDER BY rowid")
        ]

    def update(self, pending: PendingBatch) -> PendingBatch:
        with self.db as db:
            db.execute("REPLACE INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?)", pending)
        return pending


def state_of(db: sqlite3.Connection, name: str) -> Any:
    found = db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
    return found and msgspec.json.decode(found[0])


def find_model(db: sqlite3.Connection, model: ServedModel) -> tuple[int, ServedModel] | None:
    """The stored model that is the same. While a digest is unknown several may be: the latest."""
    found = db.execute("SELECT id, model FROM served_models ORDER BY seen_at DESC").fetchall()
    stored = ((id, msgspec.json.decode(each, type=ServedModel)) for id, each in found)
    return next((each for each in stored if each[1].is_same(model)), None)
