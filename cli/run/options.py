"""The arguments and flags of `fairlane run`."""

import sys
import time
from pathlib import Path
from typing import Any, get_args

import click

from ...table_runner.spec import (
    DEFAULT_MAX_TOKENS,
    DEFAULT_THINKING_TOKENS,
    OUTPUT_FORMATS,
    TEXT_FORMATS,
)
from ...tables import Long
from ..flags import FILE, POSITIVE, OutputPath, Time, flag, flag_group

# In the context's `meta`: the text of each time, by its flag.
TYPED_TIMES = "fairlane.typed_times"


class _TypedTime(Time):
    """A time whose text is kept too, by which a stopped run knows its own command again."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if param and ctx:
            ctx.meta.setdefault(TYPED_TIMES, {})[param.name] = value
        return time.time() if value == "now" else super().convert(value, param, ctx)


options = flag_group(
    click.argument("file", type=click.Path(exists=True, path_type=Path)),
    click.option("-o", "--output", type=OutputPath(), help="The file to write."),
    click.option("--prompt", help="For a table: the prompt, such as 'Summarise: {text}'."),
    click.option(
        "--prompt-file", type=FILE, help="The prompt, in a file. It may hold JSON as it is."
    ),
    click.option("--system", help="A system message for every row."),
    click.option("--schema", type=FILE, help="A JSON schema. Each of its fields becomes a column."),
    click.option("--embed", is_flag=True, help="Give each row the vector of its prompt."),
    flag(
        "--long",
        "For a row that does not fit the context. [fail]",
        type=click.Choice(get_args(Long)),
    ),
    click.option("--truncate", is_flag=True, help="With --embed: the same as --long truncate."),
    click.option(
        "--sheet", help="Which sheet of a workbook, if several have the prompt's columns."
    ),
    click.option(
        "--header-line", type=click.IntRange(1), metavar="N", help="The header's line, if in doubt."
    ),
    click.option(
        "--max-tokens",
        type=click.IntRange(1),
        help=f"For each row. [{DEFAULT_MAX_TOKENS}, or {DEFAULT_THINKING_TOKENS} if it may think]",
    ),
    click.option("--temperature", type=click.FloatRange(0, 2), help="[0]"),
    flag(
        "--reduce",
        "A prompt that combines the rows' answers, such as 'Summarise: {answers}'.",
        metavar="PROMPT",
    ),
    flag(
        "--group-by",
        "With --reduce: give one result for each value of this column.",
        metavar="COLUMN",
    ),
    flag(
        "--reduce-output",
        "The file for the result: a table, .md or .txt.",
        type=OutputPath(*OUTPUT_FORMATS, *TEXT_FORMATS),
    ),
    flag(
        "--reduce-max-tokens",
        "For each result. [as for a row, up to a quarter of the context]",
        type=POSITIVE,
    ),
    flag("--start-at", "When to start, such as 02:00. [now]", type=_TypedTime(), is_eager=True),
    flag(
        "--finish-by",
        "Aim to be done by then, such as by 08:00.",
        type=_TypedTime(after="start_at"),
    ),
    click.option(
        "--limit",
        type=click.IntRange(1, sys.maxsize),
        metavar="N",
        help="Try only the first N rows.",
    ),
    click.option(
        "--dry-run", is_flag=True, help="Show the first prompt and the cost, and run nothing."
    ),
    flag("--fresh", "Reuse no earlier answer.", is_flag=True),
    flag(
        "--progress-dir",
        "The folder that keeps the answers for the next run. [OUTPUT.fairlane]",
        type=click.Path(file_okay=False, path_type=Path),
    ),
    flag("--url", "A running service. Without it, one is started for this run."),
    flag("--api-key", "Sent as a bearer token."),
    flag("--model", "With --url, a served name. Without, a hub name or a folder."),
    flag("--revision", "Without --url: a branch, tag or commit of a hub model."),
    flag("--chat-template", "Without --url: a Jinja file in place of the model's.", metavar="FILE"),
)
