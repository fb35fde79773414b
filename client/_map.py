"""Runs a prompt over rows in memory, as `fairlane run` does over a file.

It imports much, so the clients load it only when `map` is called.
"""

import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel
from tqdm import tqdm

from ..schemas.errors import FatalError
from ..schemas.times import local_time, unix_time
from ..store.text_files import mend_text
from ..table_runner.driver import Show, Status
from ..table_runner.inputs import TableInput, digest, input_of
from ..table_runner.run import Run
from ..table_runner.schedule import Schedule
from ..table_runner.service import Service
from ..table_runner.spec import RunSpec
from ..tables import PROGRESS_SUFFIX
from ..tables.frames import Frame, frame_of
from ..tables.results import Summary
from ._errors import FairlaneError
from ._types import Json, When

log = logging.getLogger("fairlane.client")

# A batch may wait and run for three days.
KEPT_S = 7 * 24 * 3600

_GOES_ON = "map: a batch goes on. The same call collects it; `fairlane batches cancel %s` stops it"
_FLAG = re.compile(r"(?<!\S)(?:fairlane run )?--(?:long (split|truncate)|([a-z][a-z-]*))")


@dataclass(frozen=True)
class MapCall:
    """One call of `map`, with its arguments as they were given."""

    url: str
    # It keeps one key's batches and answers apart from another's.
    authorization: str
    rows: Any
    # The fields of a `RunSpec`.
    asked: Json
    start_at: When | None
    finish_by: When | None
    fresh: bool
    progress_dir: str | os.PathLike[str] | None
    keep_answers: bool
    progress_bar: bool | None

    def run(self, service: Service) -> Any:
        """Blocks until every row has a result, and returns the rows."""
        frame = frame_of(self.rows)
        try:
            spec, schedule = _spec(self.asked), _schedule(self.start_at, self.finish_by)
            # An empty list has no columns to check the prompt against.
            if not (frame.length or frame.header):
                return frame.extended([], [], [])
            texts = {at: frame.texts(at) for at in spec.template().columns(frame.header).values()}
        except FatalError as error:
            raise ValueError(_reworded(str(error))) from None
        source = frame.table(texts)
        if not frame.length:
            table = input_of(spec, source)
            assert isinstance(table, TableInput)
            list(table.prompts(source))
            return frame.extended(table.answered(tuple).columns, [], [])
        try:
            folder = Path(self.progress_dir or self._cache_folder(spec, list(texts.values())))
            folder = folder.expanduser()
            with Run(spec, source, folder, url=self.url, fresh=self.fresh) as run:
                return self._answered(run, service, frame, schedule)
        except FatalError as error:
            raise FairlaneError("run_failed", _reworded(str(error))) from None

    def _answered(self, run: Run, service: Service, frame: Frame, schedule: Schedule) -> Any:
        assert isinstance(run.table, TableInput)
        run.table.reword = _reworded
        if run.rows.total:
            try:
                with _progress_bar(run, self.progress_bar) as show:
                    run.answer(service, show, schedule)
            except BaseException:
                # A call with another prompt or other rows will not know of them.
                for id in run.batch_ids:
                    log.warning(_GOES_ON, id)
                raise
        summary, columns, rows, split_columns = run.table.answered(run.outcomes)
        made = frame.extended(columns, list(rows()), split_columns)
        run.finish(self.keep_answers)
        _report(summary, run.rows.reused)
        return made

    def _cache_folder(self, spec: RunSpec, texts: object) -> Path:
        """A folder for these very rows, so that calls on other rows can run at the same time.

        Those with the same prompt and settings lie beside it, and lend it their answers.
        """
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fairlane/map"
        recipe = digest(msgspec.json.encode((self.url, self.authorization, spec)))
        folder = cache / recipe / f"{digest(msgspec.json.encode(texts))}{PROGRESS_SUFFIX}"
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise FatalError(f"{cache}: {error.strerror}; give progress_dir") from None
        _delete_unused(cache)
        # Its age counts from its last use.
        with suppress(OSError):
            os.utime(folder)
        return folder


def _delete_unused(cache: Path) -> None:
    for path in (*cache.glob(f"*/*{PROGRESS_SUFFIX}"), *cache.iterdir()):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - KEPT_S:
                (shutil.rmtree if path.suffix == PROGRESS_SUFFIX else os.rmdir)(path)


def _spec(asked: Json) -> RunSpec:
    if not isinstance(asked["prompt"], str):
        raise TypeError("prompt must be a string, such as 'Summarise: {text}'")
    fields: Json = asked | {n: mend_text(asked[n]) for n in ("prompt", "system") if asked[n]}
    if isinstance(schema := asked["schema"], type) and issubclass(schema, BaseModel):
        fields["schema"] = _schema_of(schema)
    return RunSpec(**fields)


def _schema_of(model: type[BaseModel]) -> Json:
    """The model's JSON schema, with no fields but its own unless it asks for them."""
    schema = model.model_json_schema()
    # Otherwise an answer may go on adding fields until its tokens run out.
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def _schedule(start_at: When | None, finish_by: When | None) -> Schedule:
    start = _unix_time("start_at", start_at, after=time.time())
    finish = _unix_time("finish_by", finish_by, after=max(time.time(), start or 0))
    is_typed = isinstance(start_at, str) or isinstance(finish_by, str)
    schedule = Schedule(start, finish, as_typed=f"{start_at} {finish_by}" if is_typed else None)
    schedule.check(time.time())
    return schedule


def _unix_time(name: str, when: When | None, after: float) -> float | None:
    """A time without a zone is on the local clock."""
    try:
        if isinstance(when, str | datetime):
            # The `timestamp` of pandas would take a time without a zone for UTC.
            return local_time(when if isinstance(when, str) else when.isoformat(), after)
        return None if when is None else unix_time(when)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _reworded(message: str) -> str:
    """Names the arguments of `map` where a message names the command's flags."""
    return _FLAG.sub(lambda m: f'long="{m[1]}"' if m[1] else m[2].replace("-", "_"), message)


@contextmanager
def _progress_bar(run: Run, is_wanted: bool | None) -> Iterator[Show]:
    """A bar of plain text, which a notebook shows without any widgets."""
    if is_wanted is None:
        is_wanted = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    bar = None

    def show(status: Status) -> None:
        nonlocal bar
        if bar is None:
            rows = {"total": status.total, "initial": status.done, "unit": "row"}
            # With no smoothing, the rate is not thrown by rows that end together.
            bar = tqdm(**rows, disable=not is_wanted, smoothing=0, miniters=0)
        words = [f"{run.rows.reused:,} reused"] * bool(run.rows.reused)
        if status.starts_at:
            words.append(f"starts {datetime.fromtimestamp(status.starts_at):%a %H:%M}")
        if status.on_track is not None:
            words.append("on track" if status.on_track else "behind")
        bar.set_postfix_str(", ".join(words), refresh=False)
        bar.update(status.done - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()


def _report(summary: Summary, reused: int) -> None:
    log.info("map: %d rows answered, %d of them reused", summary.answered, reused)
    for code, count in summary.failures.most_common():
        log.warning("map: %d rows failed with %s; the `error` column says why", count, code)
