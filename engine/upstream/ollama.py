"""Talks to Ollama through its own API.

Its OpenAI routes drop the oldest messages of a conversation that does not fit, and say nothing.
Only its own chat route can be told to refuse instead.
"""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from ...schemas.errors import FatalError
from ..interface import Request
from .dialects import Unsupported
from .exchanges import ChatExchange, StreamUpdate
from .server import Json, Server, UpstreamError

# Earlier releases pass over `truncate` and `shift`.
_OLDEST = (0, 13)

_OPTIONS = {
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "seed")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
}
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium"}


class OllamaModel(NamedTuple):
    context: int
    # Such as "vision" and "thinking".
    capabilities: tuple[str, ...]
    # It always thinks, and takes an effort where others take a switch.
    has_efforts: bool


async def ollama_version(server: Server) -> str | None:
    """Ollama's version, or None for any other server."""
    with suppress(UpstreamError):
        return (await server.ask("/api/version")).get("version")
    return None


async def inspect_ollama(server: Server, name: str) -> OllamaModel:
    """Loads the model, since only then does Ollama say which context it has given it."""
    version = await ollama_version(server) or "0.0"
    # A build from source calls itself 0.0.0.
    if (0, 0) < tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise FatalError(
            f"--upstream is Ollama {version}, which drops messages in silence; use 0.13 or newer"
        )
    shown = await server.ask("/api/show", {"model": name})
    if "completion" not in (capabilities := tuple(shown.get("capabilities") or ())):
        raise FatalError(f"--upstream is Ollama, and its model {name} does not generate text")
    await server.complete("/api/chat", {"model": name, "messages": []}, 0, None)
    loaded = {each.get("name"): each for each in (await server.ask("/api/ps")).get("models") or ()}
    if not (context := loaded.get(name, {}).get("context_length")):
        raise UpstreamError(f"it does not list {name} as loaded", 503)
    return OllamaModel(context, capabilities, shown.get("details", {}).get("family") == "gptoss")


class OllamaExchange(ChatExchange):
    """Rewrites a chat request as Ollama's, and each of Ollama's events as a chat chunk."""

    path = "/api/chat"

    def __init__(self, model: OllamaModel, request: Request) -> None:
        super().__init__("ollama", request)
        chat, choice = self.body, self.body.get("tool_choice", "auto")
        if choice not in ("auto", "none"):
            raise Unsupported("tool_choice")
        self._most_calls = 1 if chat.get("parallel_tool_calls") is False else None
        self._calls_seen = 0
        thinks = chat.get("chat_template_kwargs", {}).get("thinking")
        if model.has_efforts and (effort := chat.get("reasoning_effort")):
            thinks = _EFFORTS.get(effort, "high" if thinks else "low")
        body = {
            "messages": _messages(chat["messages"], "vision" in model.capabilities),
            "tools": chat.get("tools") if choice == "auto" else None,
            "format": chat.get("response_format", {}).get("json_schema", {}).get("schema"),
            "think": thinks if "thinking" in model.capabilities else None,
            "options": {_OPTIONS[name]: chat[name] for name in _OPTIONS if name in chat},
            "truncate": False,
            "shift": False,
        }
        self.body = {name: value for name, value in body.items() if value is not None}

    def read(self, event: Json) -> StreamUpdate:
        message, calls = event["message"], []
        for call in message.get("tool_calls") or ():
            if self._calls_seen != self._most_calls:
                calls.append(call | {"index": self._calls_seen})
                self._calls_seen += 1
        delta = {"content": message["content"], "reasoning": message.get("thinking")}
        choice = {"delta": delta | {"tool_calls": calls}, "finish_reason": event.get("done_reason")}
        counts = {"prompt_tokens": "prompt_eval_count", "completion_tokens": "eval_count"}
        usage = {ours: event[theirs] for ours, theirs in counts.items() if theirs in event}
        return super().read({"choices": [choice], "usage": usage})


def _messages(messages: list[Json], takes_images: bool) -> list[Json]:
    names: dict[str, str] = {}
    written = []
    for message in messages:
        content = message.get("content", "")
        parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        if urls and not takes_images:
            # It would answer as if it had seen them.
            raise Unsupported("images, as its model takes only text")
        calls = message.get("tool_calls", ())
        names |= {call["id"]: call["function"]["name"] for call in calls}
        fields = {
            "images": [url.partition(",")[2] for url in urls],
            "thinking": message.get("reasoning"),
            "tool_calls": [{"id": e["id"], "function": _function(e["function"])} for e in calls],
            "tool_call_id": message.get("tool_call_id"),
            "tool_name": names.get(message.get("tool_call_id", "")),
        }
        text = "\n".join(part["text"] for part in parts if "text" in part)
        stated = {name: value for name, value in fields.items() if value}
        written.append({"role": message["role"], "content": text, **stated})
    return written


def _function(called: Json) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(called["arguments"] or "{}"), dict):
            return {"name": called["name"], "arguments": arguments}
    raise Unsupported("an earlier call whose arguments are not a JSON object")
