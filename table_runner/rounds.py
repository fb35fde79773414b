"""A round is a set of requests that can all run at once: a table's rows, or a step of a reduce.

It lives in three temporary tables, so its size costs disk and not memory:

- `rows` has each row in order, with its request and that request's key.
- `targets` has each route and model name that the rows use, and the id of the model behind it.
- `todo` has each distinct request that lacks an answer, and the batch that holds it, if any.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec

from ..schemas.batches import MAX_FILE_BYTES, MAX_ROWS
from ..tables.results import Json, Summary, finish_reason_of, problem_of, reply_of
from .inputs import RowRequest, unsent_result, with_fields
from .models import ServedModel, ServedModels, model_for
from .progress import NO_MODEL, PendingBatch, Progress
from .service import batch_line

_SCHEMA = """
CREATE TEMP TABLE {rows} (
    position INTEGER PRIMARY KEY, key TEXT, target INTEGER, is_sampled INTEGER,
    body BLOB, source BLOB, problem BLOB
);
CREATE TEMP TABLE {targets} (target INTEGER PRIMARY KEY, url TEXT, name TEXT, model INTEGER);
CREATE TEMP TABLE {todo} (
    position INTEGER PRIMARY KEY, key TEXT, url TEXT, model INTEGER, rows INTEGER, batch TEXT
);
CREATE INDEX {todo}_by_key ON {todo} (key);
CREATE INDEX {todo}_by_batch ON {todo} (batch, position, rows);
"""

# Sampling may set equal requests apart, so each gets its own key. Counting only the equal ones
# keeps the keys as they are when other rows come and go.
_NUMBER_SAMPLES = """
UPDATE {rows} SET key = key || '-' || nth FROM (
    SELECT position AS place, row_number() OVER (PARTITION BY key ORDER BY position) AS nth
    FROM {rows} WHERE is_sampled
) WHERE position = place AND nth > 1
"""

# Puts the rows of `_new` in the place of those whose positions they have, and numbers all again.
_MERGE_NEW_ROWS = (
    """INSERT INTO {rows}_new SELECT * FROM {rows}
    WHERE position NOT IN (SELECT position FROM {rows}_new)""",
    "DELETE FROM {rows}",
    """INSERT INTO {rows} SELECT NULL, substr(key, 1, instr(key || '-', '-') - 1),
        target, is_sampled, body, source, problem
    FROM {rows}_new ORDER BY position, rowid""",
    _NUMBER_SAMPLES,
)
# A change may wait for the service.
_CHANGES_AT_ONCE = 8

_FIND_TODO = """
INSERT INTO {todo} SELECT min(position), key, url, model, count(*), NULL
FROM {rows} AS rows CROSS JOIN {targets} AS targets USING (target)
WHERE key IS NOT NULL
AND NOT EXISTS (SELECT 1 FROM answers WHERE key = rows.key AND model = targets.model)
GROUP BY key
"""

# Whether the round has a request for a row of `answers`.
_USES_ANSWER = """EXISTS (
    SELECT 1 FROM {rows} AS rows CROSS JOIN {targets} AS targets USING (target)
    WHERE rows.key = answers.key AND targets.model = answers.model
)"""

# The same order on every run, with no pattern that a table's own could follow.
_SHUFFLED = "position * 2654435761 % 4294967296"

# What a line adds to its body.
_LINE_BYTES = 176


class Missing(NamedTuple):
    """A request that has no answer yet."""

    position: int
    key: str
    model: int
    is_sampled: bool


class Round:
    """Requests, and which of them have answers. Call `assign` before anything that needs those."""

    def __init__(self, progress: Progress, number: int, requests: Iterable[RowRequest]) -> None:
        self.progress, self.number = progress, number
        self._tables = {name: f"{name}_{number}" for name in ("rows", "targets", "todo")}
        self._targets: dict[tuple[str, str | None], int] = {}
        # The rows that have a request, and those that have nothing to ask.
        self.total = self.skipped = 0
        # Before any is sent: the rows that have an answer, and those that share another's request.
        self.reused = self.repeated = 0
        # The fields that every body gets when it is sent.
        self.shared_fields: Json = {}
        # Of the results that this process has stored.
        self.tokens = 0
        self._keys = hashlib.sha256()
        progress.db.executescript(_SCHEMA.format_map(self._tables))
        with progress.db as db:
            add = "INSERT INTO {rows} VALUES (NULL, ?, ?, ?, ?, ?, ?)".format_map(self._tables)
            db.executemany(add, map(self._row, requests))
            for (url, name), target in self._targets.items():
                self._run("INSERT INTO {targets} VALUES (?, ?, ?, ?)", target, url, name, NO_MODEL)
            self._run(_NUMBER_SAMPLES)
            # Sorting once is much quicker than keeping random keys in order as they come.
            self._run("CREATE INDEX {rows}_by_key ON {rows} (key, target)")

    @property
    def digest(self) -> str:
        """A hash of all the requests."""
        return self._keys.hexdigest()

    def assign(self, served: ServedModels, fresh_after: int = 0) -> None:
        """Finds the model for each request, and so the requests that lack an answer.

        Their answers with ids up to `fresh_after` are dropped.
        """
        models = self._models_in(served)
        ids = {key: self.progress.identify(m) if m else NO_MODEL for key, m in models.items()}
        with self.progress.db:
            for key, target in self._targets.items():
                self._run("UPDATE {targets} SET model = ? WHERE target = ?", ids[key], target)
            self._run(f"DELETE FROM answers WHERE id <= ? AND {_USES_ANSWER}", fresh_after)
            self._run("DELETE FROM {todo}")
            self._run(_FIND_TODO)

    def replace(self, above_bytes: int, change: Callable[[Any], Sequence[RowRequest]]) -> bool:
        """Replaces unanswered rows whose bodies are above a size. If so, `assign` again.

        `change` runs on threads. From a row's source it makes the requests that take its place, or
        none if it stays.
        """
        query = """SELECT position, source FROM {rows} WHERE position > ? AND length(body) > ?
            AND EXISTS (SELECT 1 FROM {todo} AS todo WHERE todo.key = {rows}.key)
            ORDER BY position LIMIT ?"""
        after, replaced = 0, 0
        with self.progress.db, ExitStack() as stack:
            threads = ThreadPoolExecutor(_CHANGES_AT_ONCE)
            # Ctrl-C does not wait for them.
            stack.callback(threads.shutdown, wait=False)
            self._run("CREATE TEMP TABLE {rows}_new AS SELECT * FROM {rows} LIMIT 0")
            while found := self._run(query, after, above_bytes, _CHANGES_AT_ONCE).fetchall():
                changes = threads.map(change, (pickle.loads(source) for _, source in found))
                for (after, _), requests in zip(found, changes, strict=True):
                    replaced += bool(requests)
                    for row in map(self._row, requests):
                        self._run(
                            "INSERT INTO {rows}_new VALUES (?, ?, ?, ?, ?, ?, ?)", after, *row
                        )
            self.total -= replaced
            for step in _MERGE_NEW_ROWS if replaced else ():
                self._run(step)
            self._run("DROP TABLE {rows}_new")
        return bool(replaced)

    def unsent(self) -> Summary:
        """Counts the rows that have failed without a request."""
        found = Summary()
        query = "SELECT source, problem FROM {rows} WHERE problem IS NOT NULL ORDER BY position"
        for source, problem in self._run(query):
            found.fail(pickle.loads(source)[0], msgspec.json.decode(problem))
        return found

    def models(self) -> dict[int, ServedModel]:
        """The models that the requests were assigned, by id."""
        ids = (id for (id,) in self._run("SELECT model FROM {targets}").fetchall())
        return {id: model for id in ids if (model := self.progress.model(id))}

    def is_still_assigned(self, served: ServedModels) -> bool:
        """Whether each request would run on the model that it was assigned."""
        before, now = self.models(), self._models_in(served)
        return all(
            id not in before or ((model := now[url, name]) and before[id].still_is(model))
            for url, name, id in self._run("SELECT url, name, model FROM {targets}")
        )

    @property
    def uses_answer(self) -> str:
        """An SQL condition on a row of `answers`: whether this round needs it."""
        return _USES_ANSWER.format_map(self._tables)

    def left(self) -> tuple[int, int]:
        """How many requests lack an answer, and for how many rows."""
        return self._run("SELECT count(*), coalesce(sum(rows), 0) FROM {todo}").fetchone()

    def rows_left_by_batch(self) -> dict[str | None, int]:
        """The rows that lack an answer, by the name of their batch. None is for the unsent."""
        return dict(self._run("SELECT batch, sum(rows) FROM {todo} GROUP BY batch"))

    def missing(self, at_once: int) -> Iterator[list[Missing]]:
        """The requests that lack an answer, in lists. The caller may `keep` answers in between."""
        query = """SELECT position, todo.key, model, is_sampled
            FROM {todo} AS todo JOIN {rows} USING (position)
            WHERE todo.position > ? ORDER BY todo.position LIMIT ?"""
        after = 0
        while found := [Missing(*row) for row in self._run(query, after, at_once)]:
            yield found
            after = found[-1].position

    def request_at(self, position: int) -> tuple[str, bytes]:
        """A row's url, and its body without the shared fields."""
        query = "SELECT url, body FROM {rows} JOIN {targets} USING (target) WHERE position = ?"
        return self._run(query, position).fetchone()

    def first(self) -> tuple[str, bytes]:
        """The url and body of the first request."""
        position = self._run("SELECT min(position) FROM {rows} WHERE body IS NOT NULL").fetchone()
        url, body = self.request_at(*position)
        return url, with_fields(body, self.shared_fields)

    def sample(self, count: int) -> list[tuple[str, bytes, int]]:
        """The url, body and line of requests that lack an answer, spread over the input."""
        query = f"""SELECT url, body, source FROM {{todo}} JOIN {{rows}} USING (position)
            WHERE position IN (SELECT position FROM {{todo}} ORDER BY {_SHUFFLED} LIMIT ?)
            ORDER BY position"""
        return [
            (url, with_fields(body, self.shared_fields), pickle.loads(source)[0])
            for url, body, source in self._run(query, count)
        ]

    def resume(self, pending: PendingBatch) -> bool:
        """Takes up a batch that an earlier run began, if the round has all of its requests."""
        unwanted = """SELECT EXISTS (SELECT 1 FROM batched WHERE batch = ? AND NOT EXISTS (
            SELECT 1 FROM {rows} AS rows CROSS JOIN {targets} USING (target)
            WHERE rows.key = batched.key AND model = ?
        ))"""
        if self._run(unwanted, pending.name, pending.model).fetchone()[0]:
            return False
        with self.progress.db:
            keys = "SELECT key FROM batched WHERE batch = ?1"
            self._run(f"UPDATE {{todo}} SET batch = ?1 WHERE key IN ({keys})", pending.name)
        return True

    def new_batch(self) -> PendingBatch | None:
        """Groups as many unsent requests as one batch can take. None if there are none."""
        unsent = "FROM {todo} JOIN {rows} USING (position) WHERE batch IS NULL"
        if not (first := self._run(f"SELECT url, model {unsent} ORDER BY position").fetchone()):
            return None
        pending = PendingBatch(uuid.uuid4().hex, self.number, *first)
        alike = "url = ? AND model = ?"
        query = f"SELECT position, length(body) {unsent} AND {alike} ORDER BY position LIMIT ?"
        added, size, last = _LINE_BYTES + len(with_fields(b"{}", self.shared_fields)), 0, 0
        for position, length in self._run(query, *first, MAX_ROWS).fetchall():
            size += length + added
            if last and size > MAX_FILE_BYTES:
                break
            last = position
        with self.progress.db:
            take = (
                f"UPDATE {{todo}} SET batch = ? WHERE batch IS NULL AND {alike} AND position <= ?"
            )
            self._run(take, pending.name, *first, last)
            note = "INSERT INTO batched SELECT batch, key FROM {todo} WHERE batch = ? ORDER BY key"
            self._run(note, pending.name)
            self._run("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *pending)
        return pending

    def lines(self, pending: PendingBatch) -> Iterator[bytes]:
        """The lines of a batch's input file."""
        query = """SELECT todo.key, body FROM {todo} AS todo JOIN {rows} USING (position)
            WHERE batch = ? ORDER BY position"""
        for key, body in self._run(query, pending.name):
            yield batch_line(key, pending.url, with_fields(body, self.shared_fields))

    def keep(self, answers: Sequence[tuple[str, int, bytes]]) -> None:
        """Stores answers from elsewhere, each as its key, model and result line."""
        with self.progress.db:
            for key, model, line in answers:
                self._tick_off(key, model)
                self._store(key, model, True, line)

    def finish(
        self,
        pending: PendingBatch,
        results: Iterable[tuple[Json, bytes]],
        is_failure: Callable[[Json], bool],
    ) -> None:
        """Stores a batch's results. Its requests that have none will go into another batch."""
        with self.progress.db:
            for result, line in results:
                self.tokens += (reply_of(result).get("usage") or {}).get("total_tokens", 0)
                key = result["custom_id"]
                judge = is_failure if self._tick_off(key, pending.model) else _may_have_failed
                self._store(key, pending.model, not judge(result), line)
            self._run("UPDATE {todo} SET batch = NULL WHERE batch = ?", pending.name)
            self._run("DELETE FROM batched WHERE batch = ?", pending.name)
            self._run("DELETE FROM batches WHERE name = ?", pending.name)

    def outcomes(self) -> Iterator[tuple[Any, Json | None]]:
        """Each row's source and result, in order. None for a row that has no result."""
        query = """SELECT source, line, problem
            FROM {rows} AS rows CROSS JOIN {targets} AS targets USING (target)
            LEFT JOIN answers ON answers.key = rows.key AND answers.model = targets.model
            ORDER BY position"""
        decode = msgspec.json.decode
        for source, line, problem in self._run(query):
            result = decode(line) if line else problem and unsent_result(decode(problem))
            # The pickles are this process's own, in a temporary table.
            yield pickle.loads(source), result

    def _row(self, request: RowRequest) -> tuple[object, ...]:
        target = self._targets.setdefault((request.url, request.model), len(self._targets))
        if key := request.key:
            self._keys.update(key.encode())
            self.total += 1
        self.skipped += not (key or request.problem)
        problem = request.problem and msgspec.json.encode(request.problem)
        return key, target, request.is_sampled, request.body, pickle.dumps(request.source), problem

    def _store(self, key: str, model: int | None, ok: bool, line: bytes) -> None:
        # A failure never replaces an answer, which a trial may have got meanwhile.
        add = f"INSERT OR {'REPLACE' if ok else 'IGNORE'} INTO answers VALUES (NULL, ?, ?, ?, ?)"
        self.progress.db.execute(add, (key, model, ok, line))

    def _tick_off(self, key: str, model: int | None) -> bool:
        """Notes that a request has a result. False if the round was not waiting for one."""
        return self._run("DELETE FROM {todo} WHERE key = ? AND model = ?", key, model).rowcount > 0

    def _models_in(self, served: ServedModels) -> dict[tuple[str, str | None], ServedModel | None]:
        """A request that names no served model goes into the batch of its route's others."""
        names: dict[str, list[str | None]] = {}
        for url, name in self._targets:
            names.setdefault(url, []).append(name)
        usual = {url: model_for(served, url, each) for url, each in names.items()}
        return {(url, name): served.get(name or "", usual[url]) for url, name in self._targets}

    def _run(self, query: str, *values: object) -> Any:
        return self.progress.db.execute(query.format_map(self._tables), values)


def _may_have_failed(result: Json) -> bool:
    """Judges an earlier run's result, whose settings are unknown. One cut short may be no use."""
    return bool(problem_of(result)) or finish_reason_of(result) == "length"
