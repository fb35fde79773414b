"""Says at start-up how a model's replies will be read."""

import logging

from ...schemas.errors import FatalError
from ..model import Model
from .families import BARE, CALL_FORMATS, THOUGHT_FORMATS
from .profile import formats_named, profile_of

_log = logging.getLogger(__name__)


def check_parser_names(reasoning_parser: str, tool_call_parser: str) -> None:
    """Raises `FatalError` if either flag names a parser that is not known."""
    for flag, name, words, formats in (
        ("--reasoning-parser", reasoning_parser, ("auto", "none"), THOUGHT_FORMATS),
        ("--tool-call-parser", tool_call_parser, ("auto",), CALL_FORMATS),
    ):
        if name not in words and not any(name in (f.name, *f.aliases) for f in formats.values()):
            raise FatalError(f"{flag} {name} is not one of {', '.join([*words, *sorted(formats)])}")


def check_formats(model: Model, reasoning_parser: str, tool_call_parser: str) -> None:
    if model.template is None:
        return
    profile = profile_of(model.template, model.spelling, reasoning_parser, tool_call_parser)
    thoughts, calls = profile.thoughts, profile.calls
    if calls is BARE and not formats_named([BARE], tool_call_parser):
        message = '%s writes tool calls in a format that is not known%s, so "auto" is refused'
        _log.warning(message, model.name, profile.sample_call)
    elif profile.history.writes_calls and not profile.is_confirmed:
        message = "%s writes tool calls that --tool-call-parser %s does not read%s"
        _log.warning(message, model.name, tool_call_parser, profile.sample_call)
    _log.info(
        "%s: tool calls are read as %s, and thinking as %s",
        model.name,
        calls.name,
        thoughts.name if thoughts and reasoning_parser != "none" else "none",
    )
