"""`fairlane batches`."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from ...schemas.errors import FatalError
from ..connection import LONG_PATIENCE_S, with_client
from ..flags import OutputPath, Time
from ..terminal import local_time, print_page, print_reply, print_status, say, seconds

if TYPE_CHECKING:
    from ...client import Client

_ENDINGS = ("completed", "failed", "expired", "cancelled")

_PAST = Time(is_past=True)


@click.group()
def batches() -> None:
    """List, show, reschedule, cancel or download batches."""


@batches.command("list")
@click.option("--limit", type=click.IntRange(1, 100), default=20, show_default=True)
@click.option("--after", metavar="BATCH_ID", help="For the next page: the last id shown.")
@click.option("--filename", metavar="TEXT", help="Only those whose input file's name has this.")
@click.option("--since", "created_after", type=_PAST, help="Only those created from this time on.")
@click.option("--before", "created_before", type=_PAST, help="Only those created before this.")
@with_client
def list_batches(client: "Client", **query: Any) -> None:
    """Your batches, newest first."""
    columns = ["Batch", "File", "Status", "Rows", "Completed", "Failed", "Created", "Time left"]
    columns.append("Deadline")
    print_page(client.request("GET", "/v1/batches", query), columns, _batch_row)


@batches.command()
@click.argument("batch_id")
@with_client
def show(client: "Client", batch_id: str) -> None:
    """A batch's progress, tokens and expected end, or why it failed."""
    print_reply(client.request("GET", _path(batch_id)), _print_batch)


@batches.command()
@click.argument("batch_id")
@click.option("--finish-by", type=Time(), help="Such as 08:00, or 2030-01-31T08:00.")
@click.option("--no-deadline", is_flag=True, help="Remove the deadline.")
@with_client
def reschedule(client: "Client", batch_id: str, finish_by: float | None, no_deadline: bool) -> None:
    """Set, move or remove a batch's deadline."""
    if no_deadline == (finish_by is not None):
        raise click.UsageError("give either --finish-by or --no-deadline")
    reply = client.request("PATCH", _path(batch_id), json={"finish_by": finish_by})
    print_reply(reply, _print_batch)


@batches.command()
@click.argument("batch_id")
@with_client
def cancel(client: "Client", batch_id: str) -> None:
    """Stop a batch. Rows that have finished keep their results."""
    print_reply(client.request("POST", f"{_path(batch_id)}/cancel"), print_status)


@batches.command()
@click.argument("batch_id")
@click.option("-o", "--output", type=OutputPath(), default="-", help="[standard output]")
@click.option("--errors", is_flag=True, help="The rows that failed, not those that completed.")
@partial(with_client, patience_s=LONG_PATIENCE_S)
def download(client: "Client", batch_id: str, output: Path, errors: bool) -> None:
    """A batch's results as JSON Lines. Of one that is under way, the results so far."""
    batch = client.request("GET", _path(batch_id))
    if batch["status"] == "failed":
        raise FatalError(f"{batch['id']} failed, so it has no results; `batches show` says why")
    path = f"{_path(batch_id)}/{'errors' if errors else 'output'}"
    is_to_file = output != Path("-")
    try:
        # A download that is cut off must not leave a file that looks whole.
        with tempfile.TemporaryFile() as whole:
            client.request("GET", path, save_to=whole)
            whole.seek(0)
            rows = sum(1 for _ in whole)
            whole.seek(0)
            with click.open_file(output, "wb") as file:
                shutil.copyfileobj(whole, file)
    except BrokenPipeError:
        raise  # click ends quietly on it.
    except OSError as error:
        raise FatalError(f"{error.filename or output}: {error.strerror}") from None
    if is_to_file:
        print_reply(batch, f"Wrote {output}: {rows:,} rows.")
    if batch["status"] not in _ENDINGS:
        click.echo(f"The batch is {batch['status']}, so these are the rows so far.", err=True)
    if (failed := batch["request_counts"]["failed"]) and not errors:
        click.echo(f"{failed:,} rows have no result; download those with --errors.", err=True)


def _path(batch_id: str) -> str:
    """A batch's route. Slashes are replaced, since the server reads even an escaped one as such."""
    return f"/v1/batches/{quote(batch_id.strip().replace('/', '-'), '') or '-'}"


def _batch_row(batch: dict[str, Any]) -> tuple[object, ...]:
    rows = batch["request_counts"]
    counts = (rows["total"], rows["completed"], _failed(batch))
    times = (local_time(batch["created_at"]), seconds(batch["eta_s"]))
    deadline = batch["finish_by"] and _verdict(batch)
    return batch["id"], batch["input_filename"], batch["status"], *counts, *times, deadline


def _failed(batch: dict[str, Any]) -> int:
    """The rows that failed, without those that were cancelled or expired."""
    return batch["request_counts"]["failed"] - sum(batch["unfinished_counts"].values())


def _verdict(batch: dict[str, Any]) -> str:
    if batch["status"] in _ENDINGS:
        return "met" if batch["on_track"] else "not met"
    return {True: "on track", False: "not on track", None: "no forecast yet"}[batch["on_track"]]


def _print_batch(batch: dict[str, Any]) -> None:
    rows, has_ended = batch["request_counts"], batch["status"] in _ENDINGS
    say("{id} is {status}: {endpoint} on {model}".format_map(batch))
    counts = {"completed": rows["completed"], "failed": _failed(batch)}
    counts |= {why: count for why, count in batch["unfinished_counts"].items() if count}
    say(f"{rows['total']:,} rows: " + ", ".join(f"{n:,} {what}" for what, n in counts.items()))
    say("{input_tokens:,} tokens in, {output_tokens:,} out".format_map(batch["usage"]))
    source = f" from {batch['input_filename']}" if batch["input_filename"] else ""
    say(f"Created at {local_time(batch['created_at'])}{source}")
    if batch["start_at"]:
        say(f"Set to start at {local_time(batch['start_at'])}")
    if batch["finish_by"]:
        say(f"Deadline {local_time(batch['finish_by'])}: {_verdict(batch)}")
    if batch["expected_end_at"]:
        end, left = local_time(batch["expected_end_at"]), seconds(batch["eta_s"])
        say(f"Expected to end at {end}, in about {left}")
    if has_ended:
        say(f"Ended at {local_time(batch[batch['status'] + '_at'])}")
    else:
        say(f"Expires at {local_time(batch['expires_at'])}")
    for name, value in (batch["metadata"] or {}).items():
        say(f"{name}: {value}")
    for error in (batch["errors"] or {}).get("data", ()):
        say(f"{error['code']}: {error['message']}")
