"""What each field of a request renders to, and what is refused."""

import dataclasses

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from fairlane.protocols.chat.request import ChatRequest
from fairlane.protocols.completions.adapter import CompletionRequest
from fairlane.protocols.generate.adapter import GenerateRequest
from fairlane.protocols.generate.bodies import generate_bodies
from fairlane.protocols.rendering import Renderer
from fairlane.protocols.responses.request import ResponsesRequest
from fairlane.protocols.settings import RenderFlags
from fairlane.protocols.tokenize import TokenizeRequest, tokenize
from fairlane.schemas.errors import Refusal
from fairlane.schemas.validation import validate
from fairlane.text.spelling import Spelling

from ..builders import render

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TEXT, INPUT = {"prompt": "Hi"}, {"input": "Hi"}
KINDS = {
    "messages": ChatRequest,
    "input": ResponsesRequest,
    "token_ids": GenerateRequest,
    "prompt": CompletionRequest,
}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": 5}}}
CHAIN = "start: a0\n" + "".join(f"a{n}: a{n + 1}\n" for n in range(8000)) + 'a8000: "x"'


def parse(body):
    return validate(next(KINDS[name] for name in KINDS if name in body), body)


@pytest.fixture
def renderer(tiny_model_files):
    return Renderer(tiny_model_files, 1000)


def structured(**fields):
    return TEXT | {"structured_outputs": fields}


# The body, the field at fault, and a part of the message.
REFUSED = [
    (TEXT | {"logprobs": -2}, "logprobs", "positive value or -1. (parameter=logprobs, value=-2)"),
    (TEXT | {"logprobs": "2"}, "logprobs", "`logprobs` must be an integer. (parameter=logprobs"),
    (TEXT | {"logprobs": True}, "logprobs", "must be an integer"),
    (CHAT | {"prompt_logprobs": 1.5}, "prompt_logprobs", "`prompt_logprobs` must be an integer."),
    (
        INPUT | {"top_logprobs": -3},
        "top_logprobs",
        "`top_logprobs` must be a positive value or -1.",
    ),
    (CHAT | {"top_logprobs": -1}, "top_logprobs", "`logprobs` must be set to true."),
    (CHAT | {"prompt_logprobs": -1, "stream": True}, "prompt_logprobs", "when `stream=True`."),
    (TEXT | {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "are not available"),
    (TEXT | {"logprobs": 49153}, "logprobs", "sample logprobs of 49153, which is greater than"),
    (TEXT | {"logprobs": -1, "max_tokens": 102}, "logprobs", "5013606 log probabilities"),
    ({"prompt": [5] * 200, "prompt_logprobs": -1}, "prompt_logprobs", "the limit is 5000000"),
    (TEXT | {"max_tokens": 0}, "max_tokens", "at least 1"),
    (TEXT | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "from 1 to"),
    (TEXT | {"cache_salt": "a/b"}, "cache_salt", "pattern"),
    (TEXT | {"request_id": "a\r\nb"}, "request_id", "pattern"),
    (TEXT | {"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids", "rule out all"),
    (TEXT | {"bad_words": [" "]}, "bad_words", "blank"),
    (TEXT | {"suffix": "x"}, "suffix", "not supported"),
    (TEXT | {"tools": [TOOL]}, "tools", "not supported"),
    (TEXT | {"guided_regex": "a"}, "guided_regex", "structured_outputs.regex"),
    (CHAT | {"echo": True}, "echo", "not supported"),
    (
        CHAT | {"continue_final_message": True, "add_generation_prompt": True},
        "continue_final_message",
        "cannot both",
    ),
    (structured(), "structured_outputs", "exactly one"),
    (structured(regex="a", choice=["a"]), "structured_outputs", "exactly one"),
    (structured(structural_tag="{}"), "structured_outputs.structural_tag", "not supported"),
    (structured(regex="("), "structured_outputs.regex", "unclosed group"),
    (structured(json="{"), "structured_outputs.json", "not valid JSON"),
    (structured(json={"type": "nope"}), "structured_outputs.json", "Invalid type"),
    (structured(json={"$ref": "#"}), "structured_outputs.json", "no text can match"),
    (structured(json={"$ref": "other.json"}), "structured_outputs.json", "does not fetch"),
    (structured(json={"type": "array", "uniqueItems": True}), "structured_outputs.json", "uniqueI"),
    (structured(json={"const": "x" * 140_000}), "structured_outputs.json", "limit of 131072"),
    (structured(grammar=CHAIN), "structured_outputs.grammar", "too complex"),
    (structured(grammar="root ::= ("), "structured_outputs.grammar", "structured_outputs.grammar"),
    (structured(regex="a") | {"ignore_eos": True}, "ignore_eos", "cannot be combined"),
    (CHAT | {"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
    (CHAT | {"tools": [{"type": "function"}]}, "tools[0].function", "is required"),
    (CHAT | {"tools": [TOOL, TOOL]}, "tools", "same name"),
    (CHAT | {"tool_choice": "required"}, "tool_choice", "not in `tools`"),
    (CHAT | {"tools": [BAD_TOOL], "tool_choice": "required"}, "tools", "cannot be enforced"),
    ({"input": []}, "input", "from 1 to"),
    ({"input": "word " * 2000}, "input", "maximum context length is 1000 tokens"),
    (
        {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
        "input[0].content[0].type",
        "images",
    ),
    ({"input": [{"type": "item_reference"}]}, "input[0].id", "is required"),
    ({"input": [{"type": "mesage"}]}, "input[0]", "not that of a known item"),
    (INPUT | {"tools": [{"type": "function"}]}, "tools[0].name", "is required"),
    (INPUT | {"conversation": "c"}, "conversation", "not supported"),
    (INPUT | {"n": 2}, "n", "no place"),
    (INPUT | {"background": True, "store": False}, "store", "needs `store`"),
    (
        INPUT | {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
        "text.format",
        "`text.format` cannot be enforced",
    ),
    ({"token_ids": [], "sampling_params": {}}, "token_ids", "is empty"),
    ({"token_ids": [1], "sampling_params": {"best_of": 2}}, "best_of", "not supported"),
]


@pytest.mark.parametrize(("body", "field", "words"), REFUSED, ids=[each[1] for each in REFUSED])
def test_a_refusal_names_the_field_and_the_cause(renderer, body, field, words):
    with pytest.raises(Refusal) as caught:
        render(renderer, parse(body))
    assert (caught.value.status, caught.value.param) == (400, field)
    assert words in caught.value.message


def test_logprobs_face_the_operators_cap_and_shrink_an_unstated_limit(renderer):
    everything = parse(CHAT | {"logprobs": True, "top_logprobs": -1})
    assert render(renderer, everything).sampling.max_tokens == 5_000_000 // 49153
    capped = dataclasses.replace(renderer, flags=RenderFlags(max_logprobs=20))
    with pytest.raises(Refusal, match=r"prompt logprobs of 49152, .* max allowed: 20 \(param"):
        render(capped, parse(TEXT | {"prompt_logprobs": -1}))
    assert render(capped, parse(TEXT | {"prompt_logprobs": 0, "stream": True})).needs_ticket
    assert not render(capped, parse(TEXT | {"logprobs": False, "user": "u"})).needs_ticket


def test_a_prompt_is_truncated_from_its_start(renderer):
    text = " ".join(map(str, range(100_000)))
    ids = renderer.model.tokenizer.encode(text[-9000:]).ids

    def kept(**body):
        return render(renderer, parse({"prompt": text} | body)).prompts[0]

    assert kept(truncate_prompt_tokens=7) == kept(prompt=ids, truncate_prompt_tokens=7) == ids[-7:]
    assert kept(truncate_prompt_tokens=-1, max_tokens=100) == ids[-900:]
    assert len(render(renderer, parse({"input": text, "truncation": "auto"})).prompts[0]) == 875


def test_a_final_message_is_continued_as_in_transformers(renderer, tiny):
    messages = [*CHAT["messages"], {"role": "assistant", "content": "Hi"}]
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    body = {"messages": messages, "continue_final_message": True}
    assert render(renderer, parse(body)).prompts == [expected]
    assert tokenize(renderer, validate(TokenizeRequest, body))["tokens"] == expected


@pytest.mark.parametrize("body", [{}, {"temperature": 1, "top_k": 0}])
def test_the_models_defaults_are_applied_once_on_the_way_to_generate(renderer, body):
    defaults = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9}
    renderer = Renderer(dataclasses.replace(renderer.model, defaults=defaults), 1000)
    request = parse(CHAT | body | {"seed": 1, "logprobs": True, "top_logprobs": -1})
    direct = render(renderer, request)
    assert (direct.sampling.temperature, direct.sampling.max_tokens) == (1 if body else 0.6, 9)
    (generate,) = generate_bodies(renderer, request, direct, 0)
    assert generate["sampling_params"]["logprobs"] == -1
    assert render(renderer, parse(generate)).sampling == direct.sampling


def test_tokens_spell_their_bytes(tiny_model_files):
    text = " naïve 🦀\n日本語<|im_end|>"
    ids = tiny_model_files.tokenizer.encode(text).ids
    assert b"".join(map(tiny_model_files.spelling.bytes, ids)) == text.encode()

    pieces = Tokenizer(models.BPE({"a": 0, "▁b": 1, "<0xE2>": 2}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pieces.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    assert list(map(Spelling(pieces).text, (1, 2, 3))) == [" b", "bytes:\\xe2", "token_id:3"]


def test_a_whole_number_may_be_written_with_a_point():
    request = parse(TEXT | {"max_tokens": 3.0, "logprobs": 2.0, "temperature": 1.0})
    assert repr((request.max_tokens, request.logprobs, request.temperature)) == "(3, 2, 1.0)"
    with pytest.raises(Refusal, match="max_tokens"):
        parse(TEXT | {"max_tokens": 3.5})
