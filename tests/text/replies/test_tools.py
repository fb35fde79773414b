"""Tools in prompts, and tool calls in output, for each format."""

import dataclasses
import json
import random
import shutil

import pytest
import transformers
from tokenizers import Tokenizer

from fairlane.protocols.chat.request import ChatRequest
from fairlane.protocols.rendering import Renderer
from fairlane.protocols.settings import RenderFlags
from fairlane.schemas.errors import Refusal
from fairlane.schemas.reply_options import ToolUse
from fairlane.schemas.validation import validate
from fairlane.text.constraints.grammar_compiler import Compiler
from fairlane.text.model import load_model
from fairlane.text.prompts.template import ChatTemplate
from fairlane.text.replies.parser import ReplyParser
from fairlane.text.replies.parts import CallArguments, CallStart

from ...builders import render

ARGS = '{"city": "a}\\"{ </tool_call>", "n": {"k": [1]}}'
F, G = f'{{"name": "f", "arguments": {ARGS}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", ARGS), ("g", "{}")]


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def parsed(style, pieces, parallel=True):
    parser, text, calls = ReplyParser(ToolUse(style, ("f", "g"), parallel), None), "", []
    for index, piece in enumerate(pieces, 1):
        for part in parser.feed(piece, index == len(pieces)):
            if isinstance(part, CallStart):
                calls.append((part.name, ""))
            elif isinstance(part, CallArguments):
                calls[part.number] = (calls[part.number][0], calls[part.number][1] + part.text)
            else:
                text += part
    return text, calls


def cut_up(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, len(text) + 1)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


# Format, output, the text that remains (None for all of it), and the calls.
OUTPUTS = [
    ("hermes", tagged(F, G), "", BOTH),
    ("hermes", "Let me see. \n" + tagged(F) + "\nDone", "Let me see.Done", BOTH[:1]),
    ("hermes", f"<tool_call>[{F}, {G}]</tool_call>", "", BOTH),
    ("hermes", tagged('{"arguments": {"a": 1}, "name": "f"}'), "", [("f", '{"a": 1}')]),
    ("hermes", tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), "", [("f", '{"a": 1}')]),
    ("hermes", tagged('{"name": "g"}'), "", BOTH[1:]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ', "", [("f", '{"a": ')]),
    ("hermes", tagged('{"name": "other", "arguments": {}}'), None, []),
    ("hermes", tagged("{not json}"), None, []),
    ("hermes", "Use <tool_call> tags, as in a <tool ", None, []),
    ("hermes", F, None, []),
    ("hermes", tagged("{not json", G), "<tool_call>\n{not json\n</tool_call>", BOTH[1:]),
    ("hermes", tagged(F[:-1], G), "", BOTH),
    ("llama3_json", f"{F}; {G}".replace("arguments", "parameters"), "", BOTH),
    ("llama3_json", '{"name": "Ada", "age": 3} is JSON', None, []),
    ("llama3_json", f" Try {F}", None, []),
    ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
    ("mistral_args", f"Ok[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[ARGS]{{}}", "Ok", BOTH),
    ("mistral_args", "[TOOL_CALLS]h[ARGS]{}", None, []),
]


@pytest.mark.parametrize(("style", "output", "text", "calls"), OUTPUTS)
def test_calls_are_found_however_the_text_is_cut(style, output, text, calls):
    rng, text = random.Random(1), output if text is None else text
    for pieces in ([output], list(output), *(cut_up(output, rng) for _ in range(20))):
        assert parsed(style, pieces) == (text, calls)
        assert parsed(style, pieces, parallel=False) == (text, calls[:1])


@pytest.mark.parametrize("style", ["hermes", "llama3_json", "mistral", "mistral_args"])
def test_any_output_streams_as_it_reads_whole(style):
    rng = random.Random(2)
    bits = [
        F,
        G,
        F[:27],
        *'{}[]",; \n<f\\',
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
    ]
    for _ in range(1500):
        output = "".join(rng.choices(bits, k=rng.randint(1, 10)))
        text, calls = parsed(style, [output])
        assert parsed(style, cut_up(output, rng)) == (text, calls), output
        assert calls or text == output


CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "<é>", "parameters": CITY}},
    {"type": "function", "function": {"name": "g"}},
]
HI = [{"role": "user", "content": "Hi"}]
OSLO = '{"name": "f", "arguments": {"city": "Oslo"}}'
SHOW = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}"


def rendered(model, style="auto", **body):
    request = validate(ChatRequest, {"messages": HI, "tools": TOOLS} | body)
    return render(Renderer(model, 8192, RenderFlags(tool_call_parser=style)), request)


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    """A tokenizer with Mistral's markers as special tokens."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("marked") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return load_model(folder, "marked"), Compiler(tokenizer.to_str(), 49152)


@pytest.mark.parametrize(
    ("style", "calls"),
    [
        ("hermes", tagged(OSLO, G)),
        ("llama3_json", f"{OSLO}\n{G}".replace("arguments", "parameters")),
        ("mistral", f"[TOOL_CALLS][{OSLO}, {G}]"),
        (
            "mistral_args",
            '[TOOL_CALLS]f[ARGS]{"city": "Oslo"}[TOOL_CALLS]g[ARGS]{}',
        ),
    ],
)
def test_each_formats_grammar_admits_just_what_its_parser_reads(marked, style, calls):
    model, compiler = marked
    model = dataclasses.replace(model, template=ChatTemplate(SHOW, {}))

    def admits(text, **body):
        matcher = compiler.compile(rendered(model, style, **body).sampling.grammar)
        return matcher.consume_tokens(model.tokenizer.encode(text).ids) and matcher.is_accepting()

    free = rendered(model, style)
    assert (free.options.tools.format, free.sampling.grammar) == (style, None)
    assert free.sampling.skip_special_tokens == (not style.startswith("mistral"))
    assert parsed(style, [calls]) == ("", [("f", '{"city": "Oslo"}'), ("g", "{}")])

    strict = {"tools": [TOOLS[0], {"type": "function", "function": {"name": "g", "strict": True}}]}
    required, as_json = {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}
    for body in (strict, required, as_json):
        assert admits(calls, **body)
        assert admits("Hello there", **body) == (body is strict)
        assert not admits(calls, parallel_tool_calls=False, **body)
    for body in (strict, required):
        assert not admits(calls.replace("Oslo", "Rome"), **body)
    assert admits('{"a": 1}', **as_json) and admits('{"name": "f", "age": 1}', **as_json)


def test_a_format_that_is_not_known_needs_a_forced_call(tiny_model_files):
    model = dataclasses.replace(tiny_model_files, template=ChatTemplate(SHOW, {}))
    with pytest.raises(Refusal, match="`tool_choice` must be `required`"):
        rendered(model)
    assert rendered(model, tool_choice="required").options.tools.format == "bare_json"


def history(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    results = [{"role": "tool", "content": text, "tool_call_id": "call_1"} for text in "AB"]
    return [*HI, {"role": "assistant", "content": "", "tool_calls": [call]}, *results]


def test_a_template_gets_tools_and_calls_as_transformers_gives_them(tiny, tiny_model_files):
    source = SHOW.replace("m | tojson", "m | tojson(sort_keys=true)")
    model = dataclasses.replace(tiny_model_files, template=ChatTemplate(source, {}))
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        history({"city": "Oslo"}), tools=TOOLS, chat_template=source, tokenize=False
    )
    (prompt,) = rendered(model, "hermes", messages=history('{"city": "Oslo"}')).prompts
    assert model.tokenizer.decode(prompt) == expected


def test_a_template_without_tools_is_told_of_them_in_words(tiny_model_files):
    def prompt(**body):
        ids = rendered(tiny_model_files, messages=history('{"city": "Oslo"}'), **body).prompts[0]
        return tiny_model_files.tokenizer.decode(ids, skip_special_tokens=False)

    described = json.dumps(TOOLS[0]["function"], ensure_ascii=False)
    assert (described in prompt(), described in prompt(tool_choice="none")) == (True, False)
    assert f"assistant\n{tagged(OSLO)}<|im_end|>" in prompt()
    assert "A\n</tool_response>\n<tool_response>\nB" in prompt()
