"""What `fairlane run` prints."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click
import msgspec
from rich.console import Console
from rich.progress import BarColumn
from rich.progress import Progress as Bar

from ...table_runner.driver import Show, Status
from ...table_runner.estimate import Estimate
from ...table_runner.run import Run
from ...tables.results import Summary
from ..terminal import say


@contextmanager
def progress_bar() -> Iterator[Show]:
    """Shows the rows done: as a bar on a terminal, and elsewhere as a line now and then."""
    console, first, said_at = Console(stderr=True), None, time.monotonic()
    bar = Bar(BarColumn(), "{task.description}", console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task("")

        def show(status: Status) -> None:
            nonlocal first, said_at
            now, done, total = time.monotonic(), status.done, status.total
            first = first or (now, done)
            text = f"{done:,} of {total:,} rows"
            if done > first[1]:
                rate = (done - first[1]) / (now - first[0])
                text += f", {rate:,.1f} a second, {_clock((total - done) / rate)} left"
            bar.update(task, completed=done, total=total, description=text)
            if not console.is_terminal and now - said_at > 10:
                said_at = now
                click.echo(text, err=True)

        yield show


def print_summary(run: Run, summary: Summary, output: Path, seconds: float) -> None:
    failed = summary.failures.total()
    click.echo(
        f"Wrote {output}: {summary.answered:,} rows answered and {failed:,} failed; "
        f"{run.tokens:,} tokens in {_clock(seconds)}."
    )
    if run.reused:
        click.echo(f"{run.reused:,} rows reused, from an earlier run on the same model.")
    if run.repeated:
        click.echo(f"{run.repeated:,} rows repeated another row's prompt, and share its answer.")
    _say_skipped(summary.skipped)
    if summary.cut_short:
        click.echo(f"{summary.cut_short:,} answers ran into their token limit.")
    for code, count in summary.failures.most_common():
        say(f"{count:,} failed with {code}, first on {summary.examples[code]}")


def print_advice(run: Run, summary: Summary) -> None:
    """Says what to do about the rows that failed."""
    if summary.worth_retrying:
        advice = (
            f"Run it again to retry the failed rows; {summary.worth_retrying:,} may then succeed."
        )
    else:
        advice = "Those rows would fail again as they are."
    click.echo(f"{advice} The other answers are kept in {run.folder} for the next run.", err=True)


def print_first_request(run: Run) -> None:
    url, body = run.rows.first()
    if run.spec.prompt is None:
        say(f"The first request, to {url}:")
        say(body.decode())
        return
    fields = msgspec.json.decode(body)
    for each in fields.get("messages") or [{"role": "user", "content": fields["input"]}]:
        say("The system message:" if each["role"] == "system" else "The first prompt:")
        for line in each["content"].split("\n"):
            say(line)
        say("")


def print_estimate(run: Run, found: Estimate | None) -> None:
    left = run.rows.total - run.reused - run.repeated
    answered = f", of which {run.reused:,} already have answers" if run.reused else ""
    click.echo(f"{run.rows.total + run.rows.skipped:,} rows{answered}.")
    _say_skipped(run.rows.skipped)
    if run.repeated:
        click.echo(f"{run.repeated:,} rows repeat another row's prompt, and will share its answer.")
    if found is None:
        return
    most, likely = found.max_output_tokens, found.likely_output_tokens
    about, basis = ("about ", f", judged from {found.sampled:,} of them")
    about, basis = (about, basis) if found.sampled < left else ("", "")
    output = f", and up to {most:,.0f} in the answers" if most else ""
    click.echo(
        f"{left:,} rows to run, with {about}{found.prompt_tokens:,.0f} tokens{output}{basis}."
    )
    for code, count in found.refused.failures.most_common():
        first = found.refused.examples[code]
        say(f"{count:,} of {found.sampled:,} would fail with {code}, first on {first}")
    if found.token_s is None:
        click.echo("No time is estimated: that needs a service at --url that has done work.")
        return
    if likely is None and most:
        least, longest = _clock(found.seconds(0)), _clock(found.seconds(most))
        span = f"{least} to {longest}, by the length of the answers"
    else:
        span = f"about {_clock(found.seconds(likely or 0))}"
    click.echo(f"Estimated time, if the service has no other work: {span}.")


def _say_skipped(count: int) -> None:
    if count:
        click.echo(f"{count:,} rows skipped, with no answer: their cells for the prompt are empty.")


def _clock(seconds: float) -> str:
    return f"{int(seconds // 3600)}:{int(seconds // 60 % 60):02}:{int(seconds % 60):02}"
