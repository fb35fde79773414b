"""`fairlane run`: a file in, a file out."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...engine.process.client import require_engine
from ...schemas.errors import FatalError
from ...tables import PROGRESS_SUFFIX
from ..connection import LONG_PATIENCE_S, connect
from ..settings import DEFAULT_EMBEDDER, DEFAULT_MODEL, read_template
from .options import options
from .own_service import delete_state, own_service

if TYPE_CHECKING:
    from ...client import Client
    from ...table_runner.run import Run
    from ...table_runner.schedule import Schedule

_OWN_SERVICE_FLAGS = ("revision", "chat_template")

SOME_ROWS_FAILED = 3


@dataclass(frozen=True)
class _Service:
    """The service that a run uses: the one at --url, or else one of its own."""

    url: str | None
    key: str | None
    # The flags to start its own service with.
    flags: dict[str, str]

    @contextmanager
    def client(self, folder: Path, role: str = "serve") -> Iterator["Client"]:
        """Connects to the service. Without a URL, it first starts one that keeps `folder`."""
        if not self.url:
            click.echo(f"Loading {self.flags['--model']}", err=True)
        flags = [f"{option}={value}" for option, value in self.flags.items()]
        started = (
            nullcontext((self.url, self.key)) if self.url else own_service(folder, flags, role)
        )
        with started as (url, key), connect(url, key, LONG_PATIENCE_S) as client:
            yield client


@click.command()
@options
def run(
    file: Path,
    output: Path | None,
    url: str | None,
    api_key: str | None,
    model: str | None,
    **flags: Any,
) -> None:
    """Run FILE as a batch: Batch API JSONL, or with --prompt a table.

    A table is CSV, TSV, xlsx, Parquet or JSONL. A folder of documents is one too, with the columns
    path and text. After any interruption, the same command carries on. Exits with 0 if no row
    failed, and with 3 if the output was written but some rows failed.
    """
    from ...table_runner.inputs import InputError
    from ...table_runner.run import Run
    from .input import check_outputs, schedule_of, source_of, spec_of

    check_outputs(file, output, flags)
    dry_run, schedule = flags["dry_run"], schedule_of(flags)
    own = _own_service_flags(flags, bool(url))
    default = DEFAULT_EMBEDDER if flags["embed"] else DEFAULT_MODEL
    service = _Service(url, api_key, {"--model": model or default} | own)
    spec = spec_of(flags, output, url and model)
    # The service that it starts inherits this variable, and then has no engine of its own.
    if not (dry_run or url or os.environ.get("FAIRLANE_UPSTREAM")):
        require_engine("--url")
    folder = flags["progress_dir"] or Path(f"{output or ''}{PROGRESS_SUFFIX}")
    began = time.monotonic()
    how = {"url": url, "fresh": flags["fresh"], "dry": dry_run, "old_salt": _salt(model, own)}
    try:
        with Run(spec, source_of(file, output, flags), folder, **how) as run:
            for note in run.notes:
                click.echo(f"{file}: {note}", err=True)
            if dry_run or output is None:
                _preview(run, service)
            elif not _complete(run, service, schedule, file, output, flags["reduce_output"], began):
                sys.exit(SOME_ROWS_FAILED)
    except InputError as error:
        raise FatalError(f"{file}: {error}") from None


def _own_service_flags(flags: dict[str, Any], has_url: bool) -> dict[str, str]:
    own = {}
    for name in _OWN_SERVICE_FLAGS:
        option = f"--{name.replace('_', '-')}"
        source = click.get_current_context().get_parameter_source(name)
        if has_url and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option} does not go with --url; give it to that service")
        if flags[name] and not has_url:
            own[option] = flags[name]
    return own


def _salt(model: str | None, own: dict[str, str]) -> str:
    """What format 1 of the progress took for the model, and hashed beside each request."""
    values = (read_template(v) if option == "--chat-template" else v for option, v in own.items())
    return "\n".join([model or "", *values])


def _preview(run: "Run", service: _Service) -> None:
    from .output import print_estimate, print_first_request

    found = None
    if run.rows.total:
        # An API alone can count tokens, and needs no weights.
        with service.client(run.scratch, "api") as client:
            found = run.estimate(client)
    # Fitting may have changed the rows.
    if run.rows.total:
        print_first_request(run)
    print_estimate(run, found)


def _complete(
    run: "Run",
    service: _Service,
    schedule: "Schedule",
    file: Path,
    output: Path,
    reduce_output: Path | None,
    began: float,
) -> bool:
    """Answers the rows and writes the outputs. False if a row or a group has failed."""
    from ...tables.formats.folders import list_as_output
    from .output import print_advice, print_reduction, print_summary
    from .status import showing_status

    needs_service, reduction = run.rows.total or reduce_output, None
    try:
        with service.client(run.scratch) if needs_service else nullcontext() as client:
            if client:
                with showing_status() as show:
                    run.answer(client, show, schedule)
            summary = run.write(output)
            list_as_output(file, output)
            print_summary(run, summary, output, time.monotonic() - began)
            if client and reduce_output:
                with showing_status() as show:
                    reduction = run.reduce(client, show, reduce_output)
                list_as_output(file, reduce_output)
                print_reduction(run, reduction, reduce_output)
            run.finish()
    except BaseException:
        if run.has_progress:
            click.echo(f"Progress is kept in {run.folder}; the same command carries on.", err=True)
        else:
            delete_state(run.scratch)
        raise
    if not run.has_batches:
        delete_state(run.scratch)
    if summary.failures:
        print_advice(run, summary)
    elif run.spec.limit and summary.answered:
        click.echo(f"The answers are kept in {run.folder}, for the run without --limit.", err=True)
    return not (summary.failures or (reduction and reduction.failed))
