"""How any command declares a flag, and the types that check flags' values."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import click

from ..schemas.times import local_time
from ..schemas.validation import is_http_url

_Command = TypeVar("_Command", bound=Callable[..., Any])
POSITIVE = click.IntRange(min=1)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class ListItem(click.types.StringParamType):
    """A repeatable flag's value. Its variable is split at commas, since a path may hold spaces."""

    envvar_list_splitter = ","


class Matching(click.types.StringParamType):
    """A value that must match a pattern. `splitter` divides a repeatable flag's variable."""

    def __init__(self, pattern: str, expected: str, splitter: str | None = None) -> None:
        self._pattern, self._expected = pattern, expected
        self.envvar_list_splitter = splitter  # pyright: ignore[reportAttributeAccessIssue]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(self._pattern, value):
            self.fail(f"{value!r} is not {self._expected}", param, ctx)
        return value


class JsonObject(click.types.StringParamType):
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError):
            if isinstance(parsed := json.loads(value), dict):
                return parsed
        return self.fail('it must be a JSON object, such as {"num_beams": null}', param, ctx)


class _Url(click.types.StringParamType):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        # The value is not repeated, since it may hold a password.
        if not is_http_url(value):
            self.fail("it must be a URL such as http://127.0.0.1:8000", param, ctx)
        parts = urlsplit(value)
        if "@" in parts.netloc or parts.query:
            self.fail("it must hold no password or query", param, ctx)
        return value


URL = _Url()


class Time(click.types.StringParamType):
    """A point in time, as Unix seconds. `02:00` is the next such time on the local clock.

    If the eager option that `after` names is given, `02:00` is the next such time after that.
    With `is_past`, it is the next such time after this time yesterday.
    """

    name = "time"

    def __init__(self, after: str = "", is_past: bool = False) -> None:
        self._after, self._back_s = after, 86400 * is_past

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        start = ctx.params.get(self._after) if ctx else None
        after = max(time.time() - self._back_s, start if type(start) is float else 0)
        try:
            return local_time(str(value), after)
        except ValueError as error:
            return self.fail(f"{error}. A local time such as 02:00 works too", param, ctx)


class OutputPath(click.Path):
    """A file to write, checked before the work begins so that a wrong name loses no results."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, writable=True, allow_dash=True, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not Path(value).parent.is_dir():
            self.fail(f"there is no folder {Path(value).parent}", param, ctx)
        if self._suffixes and Path(value).suffix.lower() not in self._suffixes:
            self.fail(f"the name must end in one of {', '.join(self._suffixes)}", param, ctx)
        return super().convert(value, param, ctx)


def flag(name: str, text: str, **settings: Any) -> Callable[[_Command], _Command]:
    """An option that can also be given as a FAIRLANE_* variable."""
    variable = "FAIRLANE_" + name.partition("/")[0].lstrip("-").upper().replace("-", "_")
    return click.option(name, help=text, envvar=variable, show_default=True, **settings)


def flag_group(*flags: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for each in reversed(flags):
            command = each(command)
        return command

    return decorate
