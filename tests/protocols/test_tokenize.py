"""/tokenize gives the tokens that the chat route would run."""

import pytest

from fairlane.protocols.chat.request import ChatRequest
from fairlane.protocols.rendering import Renderer
from fairlane.protocols.settings import RenderFlags
from fairlane.protocols.tokenize import TokenizeRequest, tokenize
from fairlane.schemas.validation import validate

from ..builders import render

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
MESSAGES = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Sun"},
]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": [{"type": "custom", "custom": {"name": "shell"}}, {"type": "web_search"}]},
        {"functions": [FUNCTION], "function_call": {"name": "weather"}},
    ],
)
@pytest.mark.parametrize("parser", ["auto", "qwen3_coder"])
def test_messages_give_the_same_tokens_as_chat(tiny_model_files, parser, fields):
    renderer = Renderer(tiny_model_files, 2000, RenderFlags(tool_call_parser=parser))
    body = {"messages": MESSAGES} | fields
    tokens = tokenize(renderer, validate(TokenizeRequest, body))["tokens"]
    assert [tokens] == render(renderer, validate(ChatRequest, body)).prompts
    assert ("<function=weather>" in renderer.model.tokenizer.decode(tokens)) == (parser != "auto")
