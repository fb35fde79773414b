"""The `fairlane` command."""

import dataclasses
import gc
import logging
import os
import sys
from typing import Any, TypeVar

import click

from ..engine.interface import EngineSettings
from ..engine.process.client import require_engine
from ..schemas.errors import FatalError, StartOver
from .bench import bench
from .remote.accounts import audit, keys, usage
from .remote.batches import batches
from .remote.controls import files, lanes, partitions, policy, status, workers
from .remote.jobs import dead_letters, jobs
from .run.command import run
from .service_flags import common_flags, engine_flags, http_flags, probe_flag
from .settings import Common, Http
from .simulate import simulate
from .topics import topics

_Settings = TypeVar("_Settings", Common, Http, EngineSettings)


@click.group(context_settings={"max_content_width": 100, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fairlane")
def fairlane() -> None:
    """One OpenAI-compatible service for chat, background jobs and offline reports.

    Every flag is also a variable: --max-num-seqs is FAIRLANE_MAX_NUM_SEQS.
    """


@fairlane.command()
@common_flags
@http_flags
@engine_flags
def serve(**flags: Any) -> None:
    """Run the API, and one worker for each model."""
    _run(flags, api=True, worker=True)


@fairlane.command()
@common_flags
@http_flags
def api(**flags: Any) -> None:
    """Run one API replica."""
    _run(flags, api=True, worker=False)


@fairlane.command()
@common_flags
@engine_flags
@probe_flag
def worker(**flags: Any) -> None:
    """Run one worker for each model."""
    _run(flags, api=False, worker=True)


for command in (run, status, jobs, batches, dead_letters, lanes, workers, policy, files):
    fairlane.add_command(command)
for command in (keys, usage, audit, partitions, topics, bench, simulate):
    fairlane.add_command(command)


def _pick(kind: type[_Settings], flags: dict[str, Any]) -> _Settings:
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: flags[name] for name in names & flags.keys()})


def _run(flags: dict[str, Any], *, api: bool, worker: bool) -> None:
    if worker and not flags["upstream"] and flags["upstream_mode"] != "chat":
        require_engine("--upstream")
    # Start-up makes little garbage and many objects to look through.
    gc.disable()
    # Imported here to keep --help quick.
    import uvloop

    from .logs import set_up_logs
    from .process.parts import prepare
    from .process.roles import Process
    from .siblings import WorkerRank, find_rank

    common, http = _pick(Common, flags), _pick(Http, flags) if api else None
    names = common.served_model_name or common.model
    if len(names) != len(common.model) or len(set(names)) != len(names):
        raise click.UsageError("each --model needs a --served-model-name of its own, or none does")
    for name, given in (("--revision", common.revision), ("--chat-template", common.chat_template)):
        if given and len(given) != len(common.model):
            raise click.UsageError(f"give {name} once for each --model; '' is the model's own")
    if (
        worker
        and common.upstream
        and (flags["data_parallel_size"], flags["quantization"]) != (1, "none")
    ):
        raise click.UsageError("--data-parallel-size and --quantization do not go with --upstream")
    if common.upstream_mode == "chat" and worker and not common.upstream:
        raise click.UsageError("--upstream-mode chat needs --upstream")
    if common.upstream_mode == "chat" and any(common.chat_template):
        raise click.UsageError("with --upstream-mode chat, give --chat-template to the upstream")
    set_up_logs(common.log_format, flags["log_level"])

    own = find_rank(flags["data_parallel_size"], flags["device"]) if worker else WorkerRank()
    if own.rank:
        # The first process does these for all.
        common, http = dataclasses.replace(common, config=None), None
    parts = prepare(
        common, http, None if own.rank else flags.get("probes"), worker and not common.upstream
    )
    # `engines_for` fills in what differs from model to model.
    engine = _pick(EngineSettings, flags | {"model_folder": ""}) if worker else None

    async def work() -> None:
        await Process(parts).run(http, engine, own)

    # What is loaded by now stays for good, and requests leave few cycles behind.
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()
    # The event loop waits this long for the GIL each time that it finds a thread at work.
    sys.setswitchinterval(0.001)
    try:
        uvloop.run(work())
    except StartOver as reason:
        logging.getLogger("fairlane").warning("%s; starting over", reason)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def main() -> None:
    try:
        fairlane(standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"error: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except FatalError as error:
        sys.exit(f"error: {error}")
    except click.Abort:
        sys.exit(130)


if __name__ == "__main__":
    main()
