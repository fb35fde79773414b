"""What `fairlane run` prints before and after its work."""

import time
from pathlib import Path

import click
import msgspec

from ...table_runner.estimate import Estimate
from ...table_runner.reduce import Reduction
from ...table_runner.run import Run
from ...tables.results import Summary
from ..terminal import say
from .status import clock_time, duration

# Of each end of a long prompt.
_SHOWN_CHARS = 2000


def print_summary(run: Run, summary: Summary, output: Path, seconds: float) -> None:
    failed = summary.failures.total()
    click.echo(
        f"Wrote {output}: {summary.answered:,} rows answered and {failed:,} failed; "
        f"{run.rows.tokens:,} tokens in {duration(seconds)}."
    )
    if run.rows.reused:
        click.echo(f"{run.rows.reused:,} rows reused, from an earlier run on the same model.")
    if run.rows.repeated:
        click.echo(
            f"{run.rows.repeated:,} rows repeated another row's prompt, and share its answer."
        )
    if summary.truncated:
        click.echo(f"{_count(summary.truncated, 'row')} cut short to fit the context.")
    if summary.split:
        click.echo(
            f"{_count(summary.split, 'row')} split into {summary.pieces:,}, to fit the context."
        )
    _say_skipped(summary.skipped)
    if summary.cut_short:
        click.echo(f"{summary.cut_short:,} answers ran into their token limit.")
    for code, count in summary.failures.most_common():
        say(f"{count:,} failed with {code}, first on {summary.examples[code]}")
    if run.spec.reduce is None:
        _say_if_late(run)


def print_reduction(run: Run, reduction: Reduction, output: Path) -> None:
    groups, failed, rounds = reduction.groups, reduction.failed, run.reduce_rounds
    combined = sum(each.rows for each in groups if not each.problem)
    results, tokens = len(groups) - len(failed), sum(each.tokens for each in rounds)
    click.echo(
        f"Wrote {output}: {_count(combined, 'answer')} combined into {results:,}; "
        f"{tokens:,} tokens in {_count(len(rounds), 'round')}."
    )
    if reused := sum(each.reused for each in rounds):
        click.echo(f"{reused:,} of its {_count(sum(r.total for r in rounds), 'request')} reused.")
    if reduction.left_out:
        click.echo(f"{_count(reduction.left_out, 'row')} left out, for lack of an answer.")
    if cut := sum(each.is_cut_short for each in groups):
        limit = f"--reduce-max-tokens, which is {reduction.max_tokens:,}"
        click.echo(f"{_count(cut, 'result')} ran into {limit}, and may be incomplete.")
    if failed and (problem := failed[0].problem):
        which = f", first {failed[0].name[:80]!r}" if run.spec.group_by else ""
        say(f"{_count(len(failed), 'result')} failed{which}: {problem['message']}")
    _say_if_late(run)


def print_advice(run: Run, summary: Summary) -> None:
    """Says what to do about the rows that failed."""
    if summary.worth_retrying:
        again = "Run it again without --fresh" if run.is_fresh else "Run it again"
        advice = f"{again} to retry the failed rows; {summary.worth_retrying:,} may then succeed."
    else:
        advice = "Those rows would fail again as they are."
    if summary.answered:
        advice += f" The other answers are kept in {run.folder} for the next run."
    click.echo(advice, err=True)


def print_first_request(run: Run) -> None:
    url, body = run.rows.first()
    if run.spec.prompt is None:
        say(f"The first request, to {url}:")
        say(body.decode())
        return
    fields = msgspec.json.decode(body)
    for each in fields.get("messages") or [{"role": "user", "content": fields["input"]}]:
        say("The system message:" if each["role"] == "system" else "The first prompt:")
        for line in _abridged(each["content"]).split("\n"):
            say(line)
        say("")


def print_estimate(run: Run, found: Estimate | None) -> None:
    left = run.rows.total - run.rows.reused - run.rows.repeated
    answered = f", of which {run.rows.reused:,} already have answers" if run.rows.reused else ""
    unsent = run.rows.unsent()
    click.echo(f"{run.rows.total + run.rows.skipped + unsent.failures.total():,} rows{answered}.")
    for code, count in unsent.failures.most_common():
        say(f"{count:,} would fail with {code}, first on {unsent.examples[code]}")
    _say_skipped(run.rows.skipped)
    if run.rows.repeated:
        click.echo(
            f"{run.rows.repeated:,} rows repeat another row's prompt, and will share its answer."
        )
    if run.spec.reduce:
        click.echo("The work of --reduce depends on the answers, and is not counted here.")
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
    if found.cramped:
        click.echo(
            f"{found.cramped:,} of {found.sampled:,} leave too little room for a full answer, and "
            "would fail if it is cut off; see --long."
        )
    if found.token_s is None:
        click.echo("No time is estimated: that needs a service at --url that has done work.")
        return
    if likely is None and most:
        least, longest = duration(found.seconds(0)), duration(found.seconds(most))
        span = f"{least} to {longest}, by the length of the answers"
    else:
        span = f"about {duration(found.seconds(likely or 0))}"
    click.echo(f"Estimated time, if the service has no other work: {span}.")


def _abridged(text: str) -> str:
    if (left_out := len(text) - 2 * _SHOWN_CHARS) < _SHOWN_CHARS:
        return text
    return f"{text[:_SHOWN_CHARS]}\n[{left_out:,} characters not shown]\n{text[-_SHOWN_CHARS:]}"


def _say_skipped(count: int) -> None:
    if count:
        click.echo(f"{count:,} rows skipped, with no answer: their cells for the prompt are empty.")


def _say_if_late(run: Run) -> None:
    if (deadline := run.schedule.finish_by) and time.time() > deadline:
        click.echo(f"It ended after --finish-by, which was {clock_time(deadline)}.")


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
