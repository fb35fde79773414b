"""`fairlane jobs` and `dead-letters`."""

import time
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from ...schemas.jobs import Status
from ..connection import with_client
from ..terminal import local_time, print_page, print_reply, print_status, print_table, say, seconds
from .controls import LANE

if TYPE_CHECKING:
    from ...client import Client

_COLUMNS = ("Job", "Status", "Lane", "Tenant", "Waited")
_limit = click.option("--limit", type=click.IntRange(1, 100), default=20, show_default=True)
_after = click.option("--after", metavar="JOB_ID", help="For the next page: the last id shown.")


@click.group()
def jobs() -> None:
    """List, show, move, cancel, retry or delete jobs."""


@jobs.command("list")
@click.option("--status", type=click.Choice([each.value for each in Status]))
@click.option("--lane", type=LANE)
@click.option("--metadata", metavar="KEY=VALUE", multiple=True, help="Only jobs with every pair.")
@click.option("--all-tenants", is_flag=True, help="Admins: unfinished jobs, or by --status.")
@click.option("--tenant", help="Admins: the same, of one tenant.")
@_limit
@_after
@with_client
def list_jobs(client: "Client", all_tenants: bool, metadata: list[str], **query: Any) -> None:
    """Your jobs, newest first."""
    path = "/admin/jobs" if all_tenants or query["tenant"] else "/v1/jobs"
    if metadata and path != "/v1/jobs":
        raise click.UsageError("--metadata searches only your own jobs")
    for pair in metadata:
        key, equals, value = pair.partition("=")
        if not equals or query.setdefault(f"metadata[{key}]", value) != value:
            raise click.UsageError("give --metadata as KEY=VALUE, with one value for each key")
    print_page(client.request("GET", path, query), _COLUMNS, _job_row)


@jobs.command()
@click.argument("job_id")
@with_client
def show(client: "Client", job_id: str) -> None:
    """A job's history, why it waits, and its answer. An admin sees others' without the answer."""
    timeline, is_own = _own_or_any(client, "GET", job_id, "timeline")
    job = client.request("GET", _path(job_id)) if is_own else timeline["job"]
    history = {name: timeline[name] for name in ("why_waiting", "moments")}
    print_reply(job | history, _print_job)


@jobs.command()
@click.argument("job_id", required=False)
@click.option("--tenant", help="Admins: all of this tenant's unfinished jobs and batches.")
@click.option("--lane", type=LANE, help="Admins: all in this lane.")
@with_client
def cancel(client: "Client", job_id: str | None, **scope: str | None) -> None:
    """Cancel one job, or all of a tenant or lane."""
    if (job_id is None) == all(each is None for each in scope.values()):
        raise click.UsageError("give a job's id, or else --tenant, --lane or both")
    if job_id is not None:
        job, _ = _own_or_any(client, "POST", job_id, "cancel")
        print_reply(job, print_status)
    else:
        done = client.request("POST", "/admin/cancel", json=scope)
        print_reply(done, f"Cancelled jobs: {done['jobs']}; batches: {done['batches']}")


@jobs.command()
@click.argument("job_id")
@click.option("--lane", type=LANE)
@click.option("--priority", type=int)
@with_client
def move(client: "Client", job_id: str, **target: Any) -> None:
    """Give a job that has not ended another lane or priority."""
    if all(each is None for each in target.values()):
        raise click.UsageError("give --lane or --priority")
    print_reply(client.request("PATCH", _path(job_id), json=target), _print_summary)


@jobs.command()
@click.argument("job_id")
@with_client
def retry(client: "Client", job_id: str) -> None:
    """Run a job that has ended again, as a new job."""
    print_reply(client.request("POST", f"{_path(job_id)}/retry"), print_status)


@jobs.command()
@click.argument("job_id")
@with_client
def delete(client: "Client", job_id: str) -> None:
    """Cancel a job if need be, and hide it from every route."""
    job = client.request("DELETE", _path(job_id))
    print_reply(job, f"{job['id']} is deleted")


@click.group()
def dead_letters() -> None:
    """List or retry the jobs that were given up for crashing workers."""


@dead_letters.command("list")
@_limit
@_after
@with_client
def list_dead_letters(client: "Client", **query: Any) -> None:
    """Every tenant's, newest first."""
    print_page(client.request("GET", "/admin/dead-letters", query), _COLUMNS, _job_row)


@dead_letters.command("retry")
@click.argument("job_id")
@with_client
def retry_dead_letter(client: "Client", job_id: str) -> None:
    """Run one again, as a new job of the same tenant."""
    job = client.request("POST", f"{_path(job_id, '/admin/dead-letters')}/retry")
    print_reply(job, print_status)


def _path(job_id: str, base: str = "/v1/jobs") -> str:
    return f"{base}/{quote(job_id.strip(), '') or '-'}"


def _own_or_any(client: "Client", method: str, job_id: str, action: str) -> tuple[Any, bool]:
    """Calls a job's route, or else the admin's. Returns the reply, and whether the first worked."""
    from ...client import FairlaneError

    try:
        return client.request(method, f"{_path(job_id)}/{action}"), True
    except FairlaneError as error:
        if error.code != "job_not_found" or not client.request("GET", "/v1/queue")["admin"]:
            raise
    return client.request(method, f"{_path(job_id, '/admin/jobs')}/{action}"), False


def _job_row(job: dict[str, Any]) -> tuple[object, ...]:
    eligible_at = max(job["created_at"], job["start_at"] or 0)
    waited_s = (job["started_at"] or job["finished_at"] or time.time()) - eligible_at
    is_scheduled = job["status"] == "queued" and job["start_at"] and waited_s < 0
    waited = f"starts {local_time(eligible_at)}" if is_scheduled else seconds(waited_s)
    return job["id"], job["status"], job["lane"], job["tenant"], waited


def _print_summary(job: dict[str, Any]) -> None:
    say("{id} is {status}: {lane} lane, priority {priority}, tenant {tenant}".format_map(job))


def _print_job(job: dict[str, Any]) -> None:
    _print_summary(job)
    if job["start_at"]:
        say(f"Its start_at is {local_time(job['start_at'])}.")
    if job["why_waiting"]:
        say(f"{job['why_waiting']} It expires at {local_time(job['expires_at'])}.")
    if error := job["error"]:
        say(f"{error['code']}: {error['message']}")
    rows = [
        (
            _event(each),
            local_time(each["at"]),
            seconds(each["at"] - job["created_at"]),
            each["worker"],
        )
        for each in job["moments"]
    ]
    print_table("", ["Event", "At", "After", "Worker"], rows)
    if usage := job["usage"]:
        say(f"{usage['prompt_tokens']} tokens in, {usage['completion_tokens']} out")
    result = job["result"] or {}
    for choice in result.get("choices", ()):
        message = choice.get("message") or {}
        say(choice.get("text") or message.get("content") or message.get("tool_calls") or "")
    for item in result.get("output", ()):
        say("".join(part["text"] for part in item.get("content", ())) or item.get("arguments", ""))


def _event(moment: dict[str, Any]) -> str:
    return f"moved to {moment['lane']}" if moment.get("lane") else moment["event"]
