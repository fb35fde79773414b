"""The part of a ticket that says how to make a reply from the output. Only the API reads it."""

from typing import Any, Literal

import msgspec


class _Options(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class ToolUse(_Options, frozen=True):
    """How to find tool calls in the output."""

    format: str
    names: tuple[str, ...]
    parallel: bool = True
    # Each function's, where the format does not show the types of arguments.
    schemas: dict[str, dict[str, Any]] | None = None
    # A second format, for a model that was only told of its tools in words.
    also: str | None = None
    # No grammar binds the calls, so the model may have dropped a marker.
    is_lenient: bool = False


class Reading(_Options, frozen=True):
    """How to set thinking apart from the answer."""

    format: str
    # The prompt ends inside a thought.
    in_thought: bool = False


class ToolAlias(_Options, frozen=True):
    """The caller's tool for which a plain function stands in the prompt."""

    name: str
    namespace: str | None = None
    # A legacy tool is one of chat's older `functions`.
    kind: Literal["function", "custom", "legacy"] = "function"


class ReplyOptions(_Options, frozen=True):
    request_id: str | None = None
    service_tier: str | None = None
    # The prompts' text, to put before the output; or with `prompt_only`, in its place.
    echo: tuple[str, ...] | None = None
    prompt_only: bool = False
    # The width of the reply's own `prompt_logprobs`. An echo may need the prompt scored too.
    prompt_logprobs: int | None = None
    token_ids: bool = False
    tokens_as_ids: bool = False
    # Generate: text beside the token ids.
    with_text: bool = False
    tools: ToolUse | None = None
    reading: Reading | None = None
    # If there are any, the output spells every special token, and only these mean something.
    marker_token_ids: tuple[int, ...] = ()
    # Thinking is counted, but not shown.
    hides_thoughts: bool = False
    # Messages: thinking that is not shown goes into its block's signature.
    signs_thoughts: bool = False
    # An upstream has parsed the reply, and the output holds the parts that it found.
    is_relayed: bool = False
    # By the name of the function that the model is shown.
    tool_aliases: dict[str, ToolAlias] | None = None
    # What the request asked for and does not get. `ignored` names them for the reply.
    ignored_tools: tuple[str, ...] = ()
    ignored_keywords: tuple[str, ...] = ()
    ignored_content: tuple[str, ...] = ()
    # Messages: the output limit that was asked for, if the context leaves less.
    asked_max_tokens: int | None = None
    # Embeddings: each vector is written as base64.
    as_base64: bool = False
    # Rerank: the documents to repeat, and how many of the best to give.
    documents: tuple[str, ...] | None = None
    top_n: int | None = None
    # Rerank and score on an embedder: this many of the first rows are the queries' vectors.
    query_rows: int = 0
    # Responses: the settings that the reply repeats, and the input with all its history.
    response: dict[str, Any] | None = None
    items: tuple[dict[str, Any], ...] = ()

    @property
    def ignored(self) -> dict[str, list[str]]:
        """What the request asked for and does not get, by kind. Empty if it gets everything."""
        named = {
            "tools": self.ignored_tools,
            "schema_keywords": self.ignored_keywords,
            "content": self.ignored_content,
        }
        return {kind: list(names) for kind, names in named.items() if names}

    @property
    def headers(self) -> dict[str, str]:
        """The reply's headers that name what was ignored."""
        return {
            f"X-Ignored-{kind.replace('_', '-').title()}": ", ".join(names)
            for kind, names in self.ignored.items()
        }
