"""One run, from its input to its output, with a service to answer the rows.

with Run(spec, source, folder, url=url) as run:
    run.answer(service, show)
    summary = run.write(path)
    run.reduce(service, show, other_path)  # if the spec has a reduce
    run.finish()
"""

import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from ..schemas.errors import FatalError
from ..tables.results import Json, Summary, problem_of
from ..tables.writing import put_in_place
from . import neighbours, old_progress
from .driver import Driver, Show
from .estimate import Estimate, ask_estimate, estimate
from .inputs import Source, TableInput, digest, input_of, read_requests, with_fields
from .models import ServedModel, ServedModels, model_for, served_models
from .progress import Progress, state_of
from .reduce import Reduction
from .rounds import Round
from .schedule import LastRun, Schedule
from .service import Service
from .spec import RunSpec, SpecError
from .tokens import ContextWindow

_ANY_TIME = Schedule()
# Of the time left before a deadline: what the rows may take if a reduce follows, and what a round
# of it may take if another follows. Each round has a fraction of the last one's work.
_ROWS_SHARE, _ROUND_SHARE = 0.75, 0.6


class Run:
    """Runs `spec` on the rows of `source`, and keeps the answers in `folder` for the next run.

    Entering it locks the folder, and reads and checks every row. Its methods block, and raise
    `FatalError` or the service's `ServiceError`. After any interruption a new `Run` carries on.

    `url` is the service's address, which tells apart models whose weights are unknown. A `fresh`
    run reuses nothing. A `dry` one can only `estimate`, and leaves the folder as it is.
    `old_salt` is what the first releases' progress took for the model.
    """

    def __init__(
        self,
        spec: RunSpec,
        source: Source,
        folder: Path,
        *,
        url: str | None = None,
        fresh: bool = False,
        dry: bool = False,
        old_salt: str = "",
    ) -> None:
        self.spec, self.folder = spec, folder
        self.table = input_of(spec, source)
        self._source, self._url, self._old_salt = source, url, old_salt
        self.is_fresh, self._is_dry = fresh, dry
        # A trial leaves the full run's state, answers and batches as they are.
        self._state_name = "trial" if spec.limit else "run"
        self._state = LastRun()
        self._drivers: list[Driver] = []
        self._served: ServedModels = {}
        self._reduction: Reduction | None = None
        self._keeps_answers = True

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_explained(self.folder))
            place = self.folder
            if self._is_dry:
                place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._progress = stack.enter_context(closing(Progress(place)))
            stack.callback(self._delete_unless_needed)
            requests = read_requests(self.table, self._source, self.spec.limit)
            self.rows = Round(self._progress, 0, requests)
            if self.spec.group_by and isinstance(self.table, TableInput):
                _check_column(self.table, self.spec.group_by)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def notes(self) -> list[str]:
        """What the user should know of how the input was read."""
        return list(self.table.notes)

    @property
    def scratch(self) -> Path:
        """A folder for the caller's own files."""
        return self._progress.folder

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds anything for a later run."""
        return not self._progress.is_empty or old_progress.is_present(self._progress.db)

    @property
    def has_batches(self) -> bool:
        """Whether the service has batches whose results are still to be fetched."""
        return bool(self._progress.pending_batches())

    @property
    def batch_ids(self) -> list[str]:
        """The ids of those batches, as far as the service has told them."""
        return [each.batch_id for each in self._progress.pending_batches() if each.batch_id]

    @property
    def reduce_rounds(self) -> list[Round]:
        return [each.round for each in self._drivers[1:]]

    @property
    def schedule(self) -> Schedule:
        """The times that hold, once `answer` has begun. A repeated command keeps its first ones."""
        return self._state.schedule

    def estimate(self, service: Service) -> Estimate | None:
        """What the rows without an answer would cost. None if there are none."""
        self._prepare(service)
        return estimate(service, self.rows, self.table.answer_room) if self.rows.left()[0] else None

    def answer(self, service: Service, show: Show, schedule: Schedule = _ANY_TIME) -> None:
        """Gets a result for every row. `show` is told how far it is, at least every few seconds."""
        self._begin(schedule)
        if old_progress.is_present(self._progress.db):
            old_progress.collect(service, self._progress)
        self._prepare(service)
        share = _ROWS_SHARE if self._reduction else 1
        self._drive(service, show, self.rows, self.table.is_failure, share)

    def outcomes(self) -> Iterator[tuple[Any, Json | None]]:
        """Each row's source and result, as the table's `write` takes them."""
        return self.rows.outcomes()

    def write(self, path: Path) -> Summary:
        """Writes the rows with their answers. A file at `path` is replaced only at the end."""
        summary = self.table.write(self._progress.draft, self.outcomes)
        put_in_place(self._progress.draft, path)
        return summary

    def reduce(self, service: Service, show: Show, path: Path) -> Reduction:
        """Combines the answers that `answer` got, and writes them in the format of `path`."""
        reduction = self._reduction
        assert reduction and isinstance(self.table, TableInput)
        reduction.collect(self.table, self.outcomes())
        while not reduction.is_done:
            round = Round(self._progress, len(self._drivers), reduction.plan())
            round.shared_fields = {"model": self.spec.model} if self.spec.model else {}
            self._reuse(round)
            share = 1 if reduction.is_last_round else _ROUND_SHARE
            self._drive(service, show, round, lambda result: bool(problem_of(result)), share)
            reduction.take(round.outcomes())
        reduction.write(self._progress.draft, path.suffix.lower())
        put_in_place(self._progress.draft, path)
        return reduction

    def finish(self, keep_answers: bool = True) -> None:
        """Ends the run. Unless it is a trial, this drops every answer that it did not use."""
        progress, self._keeps_answers = self._progress, keep_answers
        if self._drivers and not self.spec.limit:
            self._drivers[-1].cancel(progress.pending_batches())
            used = " OR ".join(each.round.uses_answer for each in self._drivers)
            # The inner query reads only the index, and not the answers themselves.
            unused = f"SELECT id FROM answers WHERE NOT ({used})"
            with progress.db as db:
                db.execute(f"DELETE FROM answers WHERE id IN ({unused})")
            if old_progress.is_present(progress.db):
                old_progress.drop(progress)
        has_failures = bool(progress.one("SELECT EXISTS (SELECT 1 FROM answers WHERE NOT ok)"))
        ended = replace(self._state, is_finished=True, has_failures=has_failures)
        progress.set_state(self._state_name, ended)

    def _begin(self, schedule: Schedule) -> None:
        """Notes that a run is under way, and takes up what an interrupted one had decided."""
        progress = self._progress
        last = msgspec.convert(state_of(progress.db, self._state_name) or {}, LastRun)
        schedule = schedule.continuing(last, self.rows.digest, now := time.time())
        schedule.check(now)
        fresh_after = None if last.is_finished else last.fresh_after
        if self.is_fresh and fresh_after is None:
            fresh_after = progress.last_answer_id
            for pending in () if self.spec.limit else progress.pending_batches():
                progress.update(pending._replace(model=None))
        self.is_fresh = fresh_after is not None
        self._state = LastRun(
            schedule=schedule,
            rows_digest=self.rows.digest,
            fresh_after=fresh_after,
            is_finished=False,
        )

    def _prepare(self, service: Service) -> None:
        """Learns which model would run, and so which of the kept answers count."""
        self._served, model = served_models(service, self._url), None
        if isinstance(self.table, TableInput):
            model = model_for(self._served, self.table.answers.url, [self.spec.model])
            spec = self.spec.for_model(model.thinks if model else False)
            self.rows.shared_fields = self.table.shared_fields(spec)
            if self.rows.total:
                _check_settings(service, self.table, self.rows.shared_fields)
            if self.spec.reduce:
                if model is None:
                    raise FatalError("the service has no model that generates text")
                window = ContextWindow(service, self.spec.model, model.max_model_len)
                self._reduction = Reduction(self.spec, window, model.thinks)
        self._progress.set_state(self._state_name, self._state)
        if not (self.spec.limit and state_of(self._progress.db, "run")):
            self._progress.set_state("recipe", self._recipe())
        self._reuse(self.rows)
        if model and self.spec.long != "fail" and self._fit(service, model):
            self._reuse(self.rows)

    def _fit(self, service: Service, model: ServedModel) -> bool:
        """Cuts or splits the unanswered rows that are too long. False if there are none."""
        assert isinstance(self.table, TableInput)
        name = next(name for name, each in self._served.items() if each is model)
        state, model_id = f"{self._state_name} counts", str(self._progress.identify(model))
        kept = None if self.is_fresh else state_of(self._progress.db, state)
        spec, counts = self.spec, (kept or {}).get(model_id)
        window = ContextWindow(service, name, model.max_model_len, spec.system, spec.embed, counts)
        fitter = self.table.fitter(window.count, window.size)
        has_changed = self.rows.replace(fitter.plain_bytes, partial(self.table.fitted, fitter))
        self._progress.set_state(state, {model_id: window.counts})
        return has_changed

    def _drive(
        self,
        service: Service,
        show: Show,
        round: Round,
        is_failure: Callable[[Json], bool],
        share: float,
    ) -> None:
        schedule = self.schedule.with_share(share, time.time())
        models = partial(served_models, service, self._url)
        self._drivers.append(driver := Driver(service, round, models, is_failure, schedule))
        driver.run(show, is_trial=bool(self.spec.limit))

    def _reuse(self, round: Round) -> None:
        """Finds the answers that the round already has, here or in another folder."""
        round.assign(self._served, self._state.fresh_after or 0)
        if round.left()[0] and not self.is_fresh:
            self._borrow(round)
        requests, rows = round.left()
        round.reused, round.repeated = round.total - rows, rows - requests

    def _borrow(self, round: Round) -> None:
        beside = neighbours.folders_beside(self.folder)
        own = [(self.folder, True)] if self._is_dry else []
        # Running one prompt into several files is a way to draw several samples. So another
        # output's samples are taken only from a trial.
        for folder, is_trial in own + neighbours.lenders(beside, self._recipe()):
            neighbours.borrow(round, folder, with_samples=is_trial)
        if round is self.rows:
            for folder in old_progress.lenders(self.folder, beside, self._url):
                old_progress.borrow(round, folder, self.spec, self._old_salt, self.table.is_failure)

    def _recipe(self) -> str:
        """A hash of the prompt and settings, by which to pass over unrelated runs' folders."""
        spec = self.spec
        parts = (spec.prompt, spec.system, spec.schema, spec.max_tokens, spec.embed)
        return digest(msgspec.json.encode((*parts, float(spec.temperature or 0))))

    def _delete_unless_needed(self) -> None:
        if not (self._keeps_answers and self.has_progress):
            self._progress.delete()


def _check_column(table: TableInput, name: str) -> None:
    try:
        table.column(name)
    except FatalError as error:
        raise SpecError("group_by", f"cannot be used: {error}") from None


def _check_settings(service: Service, table: TableInput, shared_fields: Json) -> None:
    """Has the service check the shortest request, since what is wrong with it fails every row."""
    request = table.request(None, table.template.fill(dict.fromkeys(table.template.names, "a")))
    assert request.body
    ask_estimate(service, request.url, with_fields(request.body, shared_fields))


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(f"{error.filename or folder}: {error.strerror or error}") from None
    except sqlite3.Error as error:
        raise FatalError(f"cannot keep progress in {folder}: {error}") from None
