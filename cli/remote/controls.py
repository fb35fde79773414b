"""`fairlane status`, `lanes`, `workers`, `partitions`, `policy` and `files`."""

import json
import os
import time
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

import click

from ...schemas.errors import FatalError
from ...schemas.lanes import Lane
from ...schemas.partitions import MAX_PARTITIONS
from ..connection import with_client
from ..terminal import percent, print_reply, print_table, say, seconds

if TYPE_CHECKING:
    from ...client import Client

LANE = click.Choice([lane.value for lane in Lane])


@click.command()
@with_client
def status(client: "Client") -> None:
    """Show each lane's queue and share, and the workers."""
    print_reply(client.request("GET", "/v1/queue"), _print_queue)


def _print_queue(queue: dict[str, Any]) -> None:
    if not queue["broker_up"]:
        say("The broker is not answering, so this may be out of date.")
    for model in queue["models"]:
        print_table(
            f"{model['model']}, policy {queue['policy']}",
            ["Lane", "Waiting", "Running", "Oldest wait", "First token", "Share", "Configured"],
            [
                (
                    f"{name} (paused)" if lane["paused"] else name,
                    *(lane["depth"], lane["running"]),
                    seconds(lane["oldest_wait_s"] or None),
                    seconds(lane["first_token_p50_s"]),
                    *(percent(lane["achieved_share"]), percent(lane["configured_share"])),
                )
                for name, lane in model["lanes"].items()
            ],
        )
        if model["scheduled"]:
            say(f"Jobs with a start_at that have yet to start: {model['scheduled']}")
        print_table(
            f"Workers: {len(model['workers'])} up, {model['workers_needed']} needed",
            ["Worker", "State", "Jobs", "Slots", "KV cache"],
            [
                (w["id"], _state(w), w["running"], w["slots"], percent(w["kv_cache_usage"]))
                for w in model["workers"]
            ],
        )


def _state(worker: dict[str, Any]) -> str:
    if worker["draining"]:
        return "draining" if worker["running"] else "drained"
    return "busy" if worker["running"] else "idle"


@click.group()
def lanes() -> None:
    """Pause or resume a lane."""


@lanes.command()
@click.argument("lane", type=LANE)
@with_client
def pause(client: "Client", lane: str) -> None:
    """Start no more jobs in a lane. They are still accepted, and can expire."""
    print_reply(client.request("POST", f"/admin/lanes/{lane}/pause"), f"{lane} is paused")


@lanes.command("resume")
@click.argument("lane", type=LANE)
@with_client
def resume_lane(client: "Client", lane: str) -> None:
    """Start a paused lane's jobs again."""
    print_reply(client.request("POST", f"/admin/lanes/{lane}/resume"), f"{lane} is running")


@click.group()
def workers() -> None:
    """Drain a worker, or put it back to work."""


@workers.command()
@click.argument("worker_id")
@click.option("--wait", is_flag=True, help="Return only once it holds no job.")
@with_client
def drain(client: "Client", worker_id: str, wait: bool) -> None:
    """Let a worker finish its jobs and take no more. It stays up."""
    worker = client.request("POST", f"/admin/workers/{quote(worker_id, '')}/drain")
    while wait and worker["running"]:
        time.sleep(1)
        models = client.request("GET", "/v1/queue")["models"]
        live = (each for model in models for each in model["workers"])
        worker = next((each for each in live if each["id"] == worker_id), worker | {"running": 0})
    print_reply(worker, _print_worker)


@workers.command("resume")
@click.argument("worker_id")
@with_client
def resume_worker(client: "Client", worker_id: str) -> None:
    """Let a drained worker take jobs again."""
    worker = client.request("POST", f"/admin/workers/{quote(worker_id, '')}/resume")
    print_reply(worker, _print_worker)


def _print_worker(worker: dict[str, Any]) -> None:
    say(f"{worker['id']} is {_state(worker)}; jobs held: {worker['running']}")


@click.command()
@click.argument("count", type=click.IntRange(1, MAX_PARTITIONS), required=False)
@with_client
def partitions(client: "Client", count: int | None) -> None:
    """Show the partitions and who follows them, or raise their COUNT. It cannot be lowered."""
    if count is None:
        print_reply(client.request("GET", "/admin/partitions"), _print_partitions)
    else:
        answer = client.request("PUT", "/admin/partitions", json={"count": count})
        print_reply(answer, f"Partitions: {answer['count']}")


def _print_partitions(layout: dict[str, Any]) -> None:
    print_table(
        f"Partitions: {layout['count']}",
        ["Model", "Partition", "Waiting", "Running", "Workers", "API replicas"],
        [
            [each[name] for name in ("model", "partition", "waiting", "running")]
            + [len(each["workers"]), len(each["replicas"])]
            for each in layout["partitions"]
        ],
    )


@click.group()
def policy() -> None:
    """Read or replace the policy."""


@policy.command("show")
@with_client
def show_policy(client: "Client") -> None:
    """Print the policy in force, as JSON that `policy set` takes.

    Its `etag` makes `policy set` refuse the file if someone has changed the policy meanwhile.
    """
    from ...schemas.policy import etag_of

    shown = client.request("GET", "/admin/policy")
    click.echo(json.dumps({"etag": etag_of(shown)} | shown, indent=1))


@policy.command("set")
@click.argument("file", type=click.File("rb"))
@click.option("--allow-removing-keys", is_flag=True, help="Go from some tenants to none.")
@with_client
def set_policy(client: "Client", file: IO[bytes], allow_removing_keys: bool) -> None:
    """Replace the whole policy with a TOML or JSON file, or - for standard input.

    ${NAME} in a key or a webhook secret is taken from this command's environment.
    """
    from ...core.control.policy_secrets import expand_secrets
    from ...schemas.policy import InvalidPolicy, read_toml

    data = file.read()
    try:
        try:
            settings = json.loads(data)
        except json.JSONDecodeError:
            settings = read_toml(data)
    except (InvalidPolicy, ValueError):
        settings = None  # The service says what is wrong with it.
    try:
        if expand_secrets(settings, os.environ):
            data = json.dumps(settings, default=str).encode()
    except InvalidPolicy as error:
        raise FatalError(str(error)) from None
    query = {"allow_removing_keys": "true" if allow_removing_keys else None}
    print_reply(client.request("PUT", "/admin/policy", query, content=data), "It is in force.")


@click.group()
def files() -> None:
    """Manage the file store."""


@files.command()
@with_client
def adopt(client: "Client") -> None:
    """Replace a file store that is lost with that of the API replica at --url."""
    print_reply(client.request("POST", "/admin/files/adopt"), "Its store is now the deployment's.")
