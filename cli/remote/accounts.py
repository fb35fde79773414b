"""`fairlane keys`, `usage` and `audit`."""

import io
import time
from contextlib import suppress
from datetime import date, timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from ...schemas import times
from ..connection import with_client
from ..terminal import (
    local_time,
    print_page,
    print_reply,
    print_status,
    print_table,
    say,
    wants_json,
)

if TYPE_CHECKING:
    from ...client import Client

_EXPIRY_HELP = "Its last day or a time, by this machine's clock, or a span such as 90d."


@click.group()
def keys() -> None:
    """Create, list or revoke named API keys."""


@keys.command()
@click.option("--tenant", required=True, help="One that the policy has.")
@click.option("--name", required=True, help="Who or what the key is for.")
@click.option("--expires-at", metavar="WHEN", help=_EXPIRY_HELP)
@with_client
def create(client: "Client", expires_at: str | None, **body: str) -> None:
    """Make a key, and print it. It cannot be shown again."""
    expiry = {"expires_at": None if expires_at is None else _expiry(expires_at)}
    key = client.request("POST", "/admin/keys", json=body | expiry)
    if not wants_json():
        click.echo(f"Made {key['id']}. Keep this key, since it is not shown again:", err=True)
    print_reply(key, key["key"])


@keys.command("list")
@click.option("--tenant")
@click.option("--status", type=click.Choice(["active", "expired", "revoked"]))
@click.option("--search", metavar="TEXT", help="Part of a key's name or id.")
@click.option("--limit", type=click.IntRange(1), help="[all]")
@click.option("--after", metavar="ID", help="For the next page: the id that the last page gave.")
@with_client
def list_keys(client: "Client", **query: Any) -> None:
    """List named keys, newest first."""
    columns = ["Key", "Tenant", "Name", "Status", "Created", "Expires"]
    print_page(client.request("GET", "/admin/keys", query), columns, _key_row)


@keys.command()
@click.argument("key_id")
@with_client
def revoke(client: "Client", key_id: str) -> None:
    """Stop a key from working, for good."""
    if not key_id.strip().startswith("key_"):
        # A URL may end up in a proxy's log.
        raise click.UsageError("give the key's id, which begins with key_, and not the key")
    print_reply(client.request("DELETE", f"/admin/keys/{quote(key_id.strip(), '')}"), print_status)


@click.command()
@click.option("--start", metavar="YYYY-MM-DD", help="The first day, in UTC. [30 days in all]")
@click.option("--end", metavar="YYYY-MM-DD", help="The last day. [today]")
@click.option(
    "--group-by",
    default="tenant",
    show_default=True,
    help="Any of tenant,key,key_name,model,lane,day.",
)
@click.option("--tenant", help="Admins: only this tenant.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@with_client
def usage(client: "Client", as_csv: bool, **query: Any) -> None:
    """Show jobs and tokens: your tenant's, or with an admin's key, everyone's."""
    is_admin = query["tenant"] or client.request("GET", "/v1/queue")["admin"]
    path = "/admin/usage" if is_admin else "/v1/usage"
    if as_csv:
        client.request("GET", path, query | {"format": "csv"}, save_to=(sink := io.BytesIO()))
        click.echo(sink.getvalue(), nl=False)
    else:
        print_reply(client.request("GET", path, query), _print_usage)


@click.command()
@click.option("--limit", type=click.IntRange(1, 100), default=20, show_default=True)
@click.option("--after", metavar="ID", help="For the next page: the id that the last page gave.")
@with_client
def audit(client: "Client", **query: Any) -> None:
    """Show what admins have done, newest first."""
    columns = ["At", "Tenant", "Key", "Action", "Details"]
    print_page(client.request("GET", "/admin/audit", query), columns, _audit_row)


def _expiry(text: str) -> float:
    from ...schemas.units import seconds_in

    if (span_s := seconds_in(text)) is not None:
        return time.time() + span_s
    with suppress(ValueError, OverflowError):
        # By the calendar, since a day on which the clocks change is not 24 hours long.
        text = f"{date.fromisoformat(text.strip()) + timedelta(days=1)}T00:00"
    try:
        return times.local_time(text, time.time())
    except ValueError:
        forms = "a day such as 2027-06-30, a time such as 2027-06-30T18:00, or a span such as 90d"
        raise click.BadParameter(f"it must be {forms}", param_hint="--expires-at") from None


def _key_row(key: dict[str, Any]) -> tuple[object, ...]:
    dates = (key[name] and local_time(key[name]) for name in ("created_at", "expires_at"))
    return key["id"], key["tenant"], key["name"], key["status"], *dates


def _print_usage(report: dict[str, Any]) -> None:
    span = f"{report['start']} to {report['end']}"
    if not (data := report["data"]):
        return say(f"No job ended from {span}.")
    columns = [name.replace("_", " ").capitalize() for name in data[0]]
    rows = [[f"{v:,}" if isinstance(v, int) else v for v in each.values()] for each in data]
    return print_table(span, columns, rows)


def _audit_row(entry: dict[str, Any]) -> tuple[object, ...]:
    details = ", ".join(f"{name}={value}" for name, value in entry["details"].items())
    return local_time(entry["at"]), entry["tenant"], entry["key"], entry["action"], details
