"""Takes answers from the progress folders beside a run's own, such as a trial's or last night's."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..tables import PROGRESS_SUFFIX
from .progress import DATABASE, FORMAT_VERSION, find_model, state_of
from .rounds import Round

# A nightly job leaves a folder each night, and the newest has nearly all that the others have.
_MOST_FOLDERS = 4
# While a lookup lasts, the folder's own run cannot store results.
KEYS_AT_ONCE = 500


def folders_beside(folder: Path) -> list[Path]:
    """The user's other progress folders in the same place, newest first."""
    found = []
    for other in folder.parent.glob(f"*{PROGRESS_SUFFIX}"):
        with suppress(OSError):
            # In a shared place, anyone could have left a folder of made-up answers.
            if other.name != folder.name and other.stat().st_uid == os.getuid():
                found.append(((other / DATABASE).stat().st_mtime_ns, other))
    return [other for _, other in sorted(found, reverse=True)]


@contextmanager
def reading(folder: Path) -> Iterator[sqlite3.Connection]:
    """Opens another run's progress. Raises `sqlite3.Error` if that cannot be read."""
    address = f"{(folder / DATABASE).absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(address, uri=True)) as db:
        if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise sqlite3.DatabaseError("it is from a newer release")
        yield db


def lenders(folders: list[Path], recipe: str) -> list[tuple[Path, bool]]:
    """The first few folders of runs with this prompt and settings, and whether each is a trial."""
    found = []
    for folder in folders:
        with suppress(sqlite3.Error), reading(folder) as db:
            if state_of(db, "recipe") == recipe:
                found.append((folder, not state_of(db, "run")))
        if len(found) == _MOST_FOLDERS:
            break
    return found


def borrow(round: Round, folder: Path, with_samples: bool) -> None:
    """Copies the answers that the round lacks, if the same model gave them."""
    for id, model in round.models().items():
        for missing in round.missing(KEYS_AT_ONCE):
            keys = [m.key for m in missing if m.model == id and (with_samples or not m.is_sampled)]
            query = "SELECT key, line FROM answers WHERE ok AND model = ? AND key IN"
            query += f" ({', '.join('?' * len(keys))})"
            try:
                with reading(folder) as db:
                    if not (theirs := find_model(db, model)):
                        break
                    found = db.execute(query, (theirs[0], *keys)).fetchall()
            except sqlite3.Error:
                # That folder is only a saving, so one that is damaged or busy is passed over.
                return
            # If only they know the weights, a later change of those must not go unseen.
            round.progress.identify(model.completed_by(theirs[1]))
            round.keep([(key, id, line) for key, line in found])
