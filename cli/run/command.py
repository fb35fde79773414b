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
from ...table_runner.spec import DEFAULT_MAX_TOKENS, DEFAULT_THINKING_TOKENS
from ..connection import LONG_PATIENCE_S, connect
from ..flags import FILE, OutputPath, flag
from ..settings import DEFAULT_EMBEDDER, DEFAULT_MODEL, read_template
from .own_service import delete_state, own_service

if TYPE_CHECKING:
    from ...client import Client
    from ...table_runner.run import Run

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
        with (
            nullcontext(self.url) if self.url else own_service(folder, flags, role) as url,
            connect(url, self.key, LONG_PATIENCE_S) as client,
        ):
            yield client


@click.command()
@click.argument("file", type=FILE)
@click.option("-o", "--output", type=OutputPath(), help="The file to write.")
@click.option("--prompt", help="For a table: the prompt, such as 'Summarise: {text}'.")
@click.option("--prompt-file", type=FILE, help="The prompt, in a file. It may hold JSON as it is.")
@click.option("--system", help="A system message for every row.")
@click.option("--schema", type=FILE, help="A JSON schema. Each of its fields becomes a column.")
@click.option("--embed", is_flag=True, help="Give each row the vector of its prompt.")
@click.option("--truncate", is_flag=True, help="With --embed: cut a prompt that is too long.")
@click.option("--sheet", help="Which sheet of a workbook, if several have the prompt's columns.")
@click.option(
    "--header-line", type=click.IntRange(1), metavar="N", help="The header's line, if in doubt."
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    help=f"For each answer. [{DEFAULT_MAX_TOKENS}, or {DEFAULT_THINKING_TOKENS} if it may think]",
)
@click.option("--temperature", type=click.FloatRange(0, 2), help="[0]")
@click.option(
    "--limit", type=click.IntRange(1, sys.maxsize), metavar="N", help="Try only the first N rows."
)
@click.option(
    "--dry-run", is_flag=True, help="Show the first prompt and the cost, and run nothing."
)
@flag("--fresh", "Reuse no earlier answer.", is_flag=True)
@flag(
    "--progress-dir",
    "The folder that keeps the answers for the next run. [OUTPUT.fairlane]",
    type=click.Path(file_okay=False, path_type=Path),
)
@flag("--url", "A running service. Without it, one is started for this run.")
@flag("--api-key", "Sent as a bearer token.")
@flag("--model", "With --url, a served name. Without, a hub name or a folder.")
@flag("--revision", "Without --url: a branch, tag or commit of a hub model.")
@flag("--chat-template", "Without --url: a Jinja file in place of the model's.", metavar="FILE")
def run(
    file: Path,
    output: Path | None,
    url: str | None,
    api_key: str | None,
    model: str | None,
    dry_run: bool,
    **flags: Any,
) -> None:
    """Run FILE as a batch: Batch API JSONL, or with --prompt a table.

    A table is CSV, TSV, xlsx, Parquet or JSONL. After any interruption, the same command carries
    on. Exits with 0 if no row failed, and with 3 if the output was written but some rows failed.
    """
    from ...table_runner.inputs import InputError
    from ...table_runner.neighbours import SUFFIX
    from ...table_runner.run import Run
    from .input import say_encoding, spec_of

    if output is None and not dry_run:
        raise click.MissingParameter(param_type="option", param_hint="'-o' / '--output'")
    if output and (output == Path("-") or (output.exists() and output.samefile(file))):
        raise click.UsageError("--output must be a file other than the input")
    own = _own_service_flags(flags, bool(url))
    default = DEFAULT_EMBEDDER if flags["embed"] else DEFAULT_MODEL
    service = _Service(url, api_key, {"--model": model or default} | own)
    spec = spec_of(flags, output, url and model)
    # The service that it starts inherits this variable, and then has no engine of its own.
    if not (dry_run or url or os.environ.get("FAIRLANE_UPSTREAM")):
        require_engine("--url")
    folder, began = flags["progress_dir"] or Path(f"{output or ''}{SUFFIX}"), time.monotonic()
    how = {"url": url, "fresh": flags["fresh"], "dry": dry_run, "old_salt": _salt(model, own)}
    say_encoding(file)
    try:
        with Run(spec, file, folder, **how) as run:
            for note in run.notes:
                click.echo(f"{file}: {note}", err=True)
            if dry_run or output is None:
                _preview(run, service)
            elif not _complete(run, service, output, began):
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
        print_first_request(run)
        # An API alone can count tokens, and needs no weights.
        with service.client(run.scratch, "api") as client:
            found = run.estimate(client)
    print_estimate(run, found)


def _complete(run: "Run", service: _Service, output: Path, began: float) -> bool:
    """Answers the rows and writes the output. False if some rows failed."""
    from .output import print_advice, print_summary, progress_bar

    try:
        with service.client(run.scratch) if run.rows.total else nullcontext() as client:
            if client:
                with progress_bar() as show:
                    run.answer(client, show)
            summary = run.write(output)
            run.finish()
    except BaseException:
        if run.has_progress:
            click.echo(f"Progress is kept in {run.folder}; the same command carries on.", err=True)
        raise
    if not run.has_batches:
        delete_state(run.scratch)
    print_summary(run, summary, output, time.monotonic() - began)
    if summary.failures:
        print_advice(run, summary)
    elif run.spec.limit:
        click.echo(f"The answers are kept in {run.folder}, for the run without --limit.", err=True)
    return not summary.failures
