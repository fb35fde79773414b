"""From the flags of `fairlane run` to its spec and its schedule."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from pydantic_core import from_json

from ...schemas.errors import FatalError
from ...store.text_files import UnreadableText, encoding_of, mend_text, open_text
from ...table_runner.inputs import Source
from ...table_runner.schedule import Schedule
from ...table_runner.spec import RunSpec, SpecError
from ...tables.formats.folders import read_folder
from ...tables.reading import require_pyarrow
from .options import TYPED_TIMES
from .status import reading_status

_AS_GIVEN = (
    *("embed", "max_tokens", "temperature", "sheet", "header_line", "limit"),
    *("group_by", "reduce_max_tokens"),
)


def spec_of(flags: dict[str, Any], output: Path | None, served_model: str | None) -> RunSpec:
    if flags["prompt"] is not None and flags["prompt_file"]:
        raise click.UsageError("give --prompt or --prompt-file, not both")
    if flags["truncate"] and not flags["embed"]:
        raise click.UsageError("--truncate goes with --embed; give --long truncate")
    if flags["truncate"] and flags["long"] not in (None, "truncate"):
        raise click.UsageError(f"--truncate does not go with --long {flags['long']}")
    try:
        return RunSpec(
            long="truncate" if flags["truncate"] else flags["long"] or "fail",
            prompt=_prompt(flags["prompt"], flags["prompt_file"]),
            prompt_is_file=bool(flags["prompt_file"]),
            system=flags["system"] and mend_text(flags["system"]),
            schema=flags["schema"] and _schema(flags["schema"]),
            reduce=flags["reduce"] and mend_text(flags["reduce"]),
            model=served_model or None,
            output_format=output.suffix.lower() if output else ".jsonl",
            **{name: flags[name] for name in _AS_GIVEN},
        )
    except SpecError as error:
        raise click.UsageError(str(error)) from None


def source_of(file: Path, output: Path | None, flags: dict[str, Any]) -> Source:
    """The input. A folder's rows leave out the files that the command itself names."""
    if not file.is_dir():
        _say_encoding(file)
        return file
    own = (flags[name] for name in ("reduce_output", "progress_dir", "prompt_file", "schema"))
    return read_folder(file, list(filter(None, (output, *own))), reading_status())


def check_outputs(file: Path, output: Path | None, flags: dict[str, Any]) -> None:
    """Refuses outputs that are missing, or that would replace the input or each other."""
    reduced, is_dry = flags["reduce_output"], flags["dry_run"]
    if output is None and not is_dry:
        raise click.MissingParameter(param_type="option", param_hint="'-o' / '--output'")
    if output and (output == Path("-") or _is_same(output, file)):
        raise click.UsageError("--output must be a file other than the input")
    if reduced and flags["reduce"] is None:
        raise click.UsageError("--reduce-output goes with --reduce")
    if flags["reduce"] is not None and not (reduced or is_dry):
        raise click.UsageError("--reduce needs --reduce-output, the file for its result")
    if reduced and any(_is_same(reduced, each) for each in (file, output) if each):
        raise click.UsageError("--reduce-output must be a file other than the input and --output")
    read = list(filter(None, (flags["prompt_file"], flags["schema"])))
    if any(_is_same(written, each) for written in (output, reduced) if written for each in read):
        raise click.UsageError("an output would replace --prompt-file or --schema")
    if reduced and reduced.suffix.lower() == ".parquet":
        require_pyarrow()


def schedule_of(flags: dict[str, Any]) -> Schedule:
    typed = click.get_current_context().meta.get(TYPED_TIMES)
    return Schedule(flags["start_at"], flags["finish_by"], typed and repr(sorted(typed.items())))


def _say_encoding(path: Path) -> None:
    """Names any encoding but UTF-8, since only the user can tell if Windows-1252 is right."""
    if not path.is_file():
        return
    # A workbook or a Parquet file has none.
    with suppress(OSError, UnreadableText), path.open("rb") as file:
        if (encoding := encoding_of(file)) != "UTF-8":
            click.echo(f"Reading {path} as {encoding}", err=True)


def _is_same(one: Path, other: Path) -> bool:
    return (
        one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()
    )


def _prompt(prompt: str | None, path: Path | None) -> str | None:
    if path is None:
        return prompt and mend_text(prompt)
    try:
        # Editors end a file with a line break, which is no part of the prompt.
        return _text_of(path).rstrip()
    except (OSError, UnreadableText) as error:
        raise FatalError(f"--prompt-file {path} cannot be read: {error}") from None


def _schema(path: Path) -> dict[str, Any]:
    try:
        schema = from_json(_text_of(path), allow_inf_nan=False)
    except (OSError, ValueError, UnreadableText) as error:
        raise FatalError(f"--schema {path} cannot be read as JSON: {error}") from None
    if not isinstance(schema, dict):
        raise FatalError(f"--schema {path} is not a JSON object")
    return schema


def _text_of(path: Path) -> str:
    _say_encoding(path)
    with path.open("rb") as file:
        return open_text(file).read()
