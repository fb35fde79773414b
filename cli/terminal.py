"""Prints what a service has answered, for people or as JSON."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click


def wants_json() -> bool:
    """Whether the running command was given --json."""
    return click.get_current_context().params["as_json"]


def write_json(value: object, path: Path | str = "-") -> None:
    """Writes a value as JSON to a file, or by default to standard output."""
    with click.open_file(path, "w") as file:
        click.echo(json.dumps(value, indent=1), file)


def print_reply(reply: Any, for_people: Callable[[Any], None] | str) -> None:
    """Prints a reply as JSON if that was asked for, and otherwise a line or by a function."""
    if wants_json():
        write_json(reply)
    elif isinstance(for_people, str):
        say(for_people)
    else:
        for_people(reply)


def print_page(page: Any, columns: Sequence[str], row: Callable[[Any], Sequence[object]]) -> None:
    """Prints one page of a list as a table, and says how to get the next."""
    if wants_json():
        write_json(page)
    elif not page["data"]:
        say("There are none.")
    else:
        print_table("", columns, list(map(row, page["data"])))
        if page.get("has_more"):
            say(f"For more: --after {page['last_id']}")


def print_status(item: dict[str, Any]) -> None:
    say(f"{item['id']} is {item['status']}")


def say(text: object) -> None:
    click.echo(_escaped(text))


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    from rich.console import Console

    from ..bench.tables import table

    cells = [["-" if cell is None else _escaped(cell) for cell in row] for row in rows]
    # In a pipe nothing is folded, so that an id can be found.
    Console(width=None if sys.stdout.isatty() else 400).print(
        table(_escaped(title), columns, cells)
    )


def seconds(value: float | None) -> str | None:
    if value is None:
        return None
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if value >= size * (1 if unit == "s" else 2):
            return f"{value / size:.1f} {unit}"
    return f"{max(0.0, value) * 1000:.0f} ms"


def local_time(at: float) -> str:
    return datetime.fromtimestamp(at).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.0%}"


def _escaped(value: object) -> str:
    """Escapes control characters, with which a prompt or an answer could command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: ascii(m[0])[1:-1], str(value))
