"""Shows how far `fairlane run` is: as a bar on a terminal, and elsewhere as a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import date, datetime

import click
from rich.console import Console
from rich.progress import BarColumn, Progress

from ...table_runner.driver import Show, Status

_LINE_EVERY_S, _FIRST_LINE_S = 10, 2
_HELD_BACK = "The service has no room for all of the run's batches yet. Keep this command running."


@contextmanager
def showing_status() -> Iterator[Show]:
    console = Console(stderr=True)
    bar = Progress(BarColumn(), "{task.description}", console=console, transient=True)
    task = bar.add_task("")
    # For each round: when it was first seen to be under way, and how far it then was.
    firsts: dict[int, tuple[float, int]] = {}
    last, said_at = Status(0, 0, 0), time.monotonic()

    def show(status: Status) -> None:
        nonlocal last, said_at
        now = time.monotonic()
        if status.starts_at or status.round not in firsts:
            firsts[status.round] = (now, status.done)
        since, done_then = firsts[status.round]
        text = describe(status, (status.done - done_then) / max(now - since, 1e-3))
        bar.update(task, completed=status.done, total=status.total, description=text)
        if status.is_held_back and not last.is_held_back:
            console.print(_HELD_BACK)
        is_news = (status.starts_at, status.on_track) != (last.starts_at, last.on_track)
        is_due = now - said_at > _LINE_EVERY_S and not status.starts_at
        if (is_news or is_due) and status.done < status.total and not console.is_terminal:
            said_at = now
            click.echo(text, err=True)
        last = status

    with bar if console.is_terminal else nullcontext():
        yield show


def reading_status() -> Callable[[int, int], None]:
    """Says now and then how many of a folder's files have been read."""
    due = time.monotonic() + _FIRST_LINE_S

    def show(done: int, total: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _LINE_EVERY_S
            click.echo(f"{done:,} of {total:,} files read", err=True)

    return show


def describe(status: Status, rows_a_second: float) -> str:
    what = f"requests of reduce round {status.round}" if status.round else "rows"
    parts = [f"{status.done:,} of {status.total:,} {what}"]
    if status.starts_at:
        parts.append(f"waiting to start at {clock_time(status.starts_at)}")
    elif rows_a_second > 0:
        parts.append(f"{rows_a_second:,.1f} a second")
    if status.on_track is not None or status.starts_at:
        parts += [f"should end at {clock_time(status.ends_at)}"] if status.ends_at else []
    elif rows_a_second > 0:
        parts.append(f"{duration((status.total - status.done) / rows_a_second)} left")
    if status.on_track is not None:
        parts.append("on track" if status.on_track else "behind its deadline")
    return ", ".join(parts)


def clock_time(at: float) -> str:
    """A time on the local clock, with its day unless that is today."""
    moment = datetime.fromtimestamp(at)
    return moment.strftime("%H:%M" if moment.date() == date.today() else "%H:%M on %a %d %b")


def duration(seconds: float) -> str:
    return f"{int(seconds // 3600)}:{int(seconds // 60 % 60):02}:{int(seconds % 60):02}"
