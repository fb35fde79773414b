"""From the flags of `fairlane run` to its spec."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from pydantic_core import from_json

from ...schemas.errors import FatalError
from ...store.text_files import UnreadableText, encoding_of, mend_text, open_text
from ...table_runner.spec import RunSpec, SpecError

_AS_GIVEN = ("embed", "truncate", "max_tokens", "temperature", "sheet", "header_line", "limit")


def spec_of(flags: dict[str, Any], output: Path | None, served_model: str | None) -> RunSpec:
    if flags["prompt"] is not None and flags["prompt_file"]:
        raise click.UsageError("give --prompt or --prompt-file, not both")
    try:
        return RunSpec(
            prompt=_prompt(flags["prompt"], flags["prompt_file"]),
            prompt_is_file=bool(flags["prompt_file"]),
            system=flags["system"] and mend_text(flags["system"]),
            schema=flags["schema"] and _schema(flags["schema"]),
            model=served_model or None,
            output_format=output.suffix.lower() if output else ".jsonl",
            **{name: flags[name] for name in _AS_GIVEN},
        )
    except SpecError as error:
        raise click.UsageError(str(error)) from None


def say_encoding(path: Path) -> None:
    """Names any encoding but UTF-8, since only the user can tell if Windows-1252 is right."""
    if not path.is_file():
        return
    # A workbook or a Parquet file has none.
    with suppress(OSError, UnreadableText), path.open("rb") as file:
        if (encoding := encoding_of(file)) != "UTF-8":
            click.echo(f"Reading {path} as {encoding}", err=True)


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
    say_encoding(path)
    with path.open("rb") as file:
        return open_text(file).read()
