"""Takes over progress in format 1, which the first two releases wrote.

Its `results` are keyed by a hash of the request as it was then sent, and of the model's name as
typed. So one is used only if its reply names the model that would run now. `parts` lists the
batches under way. A trial's folder has a file that names the service. The first full run to finish
drops all of these.
"""

import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from ..tables.results import Json
from .inputs import digest
from .models import service_id
from .neighbours import KEYS_AT_ONCE, reading
from .progress import Progress
from .rounds import Round
from .service import ENDINGS, Service, delete_files, downloaded, result_files, unless_lost
from .spec import RunSpec

_TRIAL_MARK = "trial"
_MAX_TOKENS = 512
_POLL_S = 0.2
_FIND = """SELECT key, line, json_extract(CAST(line AS TEXT), '$.response.body.model')
FROM results WHERE ok AND key IN"""


def is_present(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'results'").fetchall())


def lenders(own: Path, others: list[Path], url: str | None) -> list[Path]:
    """The folders whose results may be used: the run's own, and trials on the same service."""
    marks, found = {}, []
    for folder in (own, *others):
        with suppress(OSError, ValueError):
            marks[folder] = (folder / _TRIAL_MARK).read_text()
        if marks.get(folder, service_id(url) if folder == own else None) == service_id(url):
            with suppress(sqlite3.Error), reading(folder) as db:
                found += [folder] * is_present(db)
    return found


def collect(service: Service, progress: Progress) -> None:
    """Cancels the batches under way, and stores what they have finished. The rest is sent anew."""
    db = progress.db
    for name, file_id, batch_id in db.execute("SELECT name, file, batch FROM parts").fetchall():
        batch, path = None, f"/v1/batches/{batch_id}/cancel"
        with unless_lost():
            while batch_id and (batch := service.request("POST", path))["status"] not in ENDINGS:
                time.sleep(_POLL_S)
        files = result_files(service, batch_id, batch)
        with downloaded(service, files, progress.folder) as results, db:
            rows = ((result["custom_id"], line) for result, line in results)
            db.executemany("INSERT OR IGNORE INTO results VALUES (?, 1, ?)", rows)
            db.execute("DELETE FROM parts WHERE name = ?", (name,))
        delete_files(service, [*files, file_id])


def borrow(
    rows: Round, folder: Path, spec: RunSpec, salt: str, is_failure: Callable[[Json], bool]
) -> None:
    """Copies the answers that the rows lack. `salt` is what was hashed for the model."""
    roots = {id: model.root for id, model in rows.models().items()}
    for missing in rows.missing(KEYS_AT_ONCE):
        wanted = {}
        for each in missing:
            url, body = rows.request_at(each.position)
            key = digest(f"{salt} {url} ".encode() + _old_body(body, spec))
            # A repeated request had the index of its row added.
            wanted[f"{key}-{each.position - 1}" if "-" in each.key else key] = each
        query = f"{_FIND} ({', '.join('?' * len(wanted))})"
        try:
            with reading(folder) as db:
                found = db.execute(query, list(wanted)).fetchall()
        except sqlite3.Error:
            return
        answers = []
        for key, line, named in found:
            request = wanted[key]
            is_same_model = named in (None, roots.get(request.model))
            if is_same_model and not is_failure(msgspec.json.decode(line)):
                answers.append((request.key, request.model, line))
        rows.keep(answers)


def drop(progress: Progress) -> None:
    (progress.folder / _TRIAL_MARK).unlink(missing_ok=True)
    # Only a vacuum lets a file that was made without `auto_vacuum` shrink from now on.
    progress.db.executescript(
        "BEGIN; DROP TABLE results; DROP TABLE parts; DROP TABLE sent; COMMIT;"
        "PRAGMA auto_vacuum = FULL; VACUUM"
    )


def _old_body(body: bytes, spec: RunSpec) -> bytes:
    if spec.prompt is None:
        return body
    now = msgspec.json.decode(body)
    if spec.embed:
        fields = {name: now[name] for name in ("input", "truncate_prompt_tokens") if name in now}
    else:
        fields = {"messages": now["messages"], "max_tokens": spec.max_tokens or _MAX_TOKENS}
        fields["temperature"] = spec.temperature or 0
    fields |= {"model": spec.model} if spec.model else {}
    if spec.schema is not None:
        wanted = {"name": "answer", "schema": spec.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": wanted}
    return msgspec.json.encode(fields)
