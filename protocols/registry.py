"""The protocols that are served."""

from typing import Any

from ..schemas.wire import Route
from .adapter import Adapter
from .chat.adapter import Chat
from .completions.adapter import Completions
from .generate.adapter import Generate
from .responses.adapter import Responses

_ALL = (Chat(), Completions(), Responses(), Generate())

ADAPTERS: dict[Route, Adapter[Any]] = {adapter.url: adapter for adapter in _ALL}
