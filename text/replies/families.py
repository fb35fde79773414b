"""The formats of the model families. A stored job names its formats, so a name never changes."""

from .formats import ELEMENT_MARK, CallFormat, Tags, ThoughtFormat

THINK = ThoughtFormat(
    "think",
    "<think>",
    "</think>",
    aliases=(
        *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "kimi_k2", "minimax_m2"),
        *("nemotron_v3", "olmo3", "qwen3", "step3p5"),
    ),
)
_NEXT_MESSAGE = "<|start|>assistant"

_THOUGHT_FORMATS = (
    ThoughtFormat("granite", "<think>", "</think>", filler=("<response>",), end="</response>"),
    THINK,
    ThoughtFormat("mistral", "[THINK]", "[/THINK]"),
    ThoughtFormat("seed_oss", "<seed:think>", "</seed:think>"),
    ThoughtFormat("minimax_m3", "<mm:think>", "</mm:think>"),
    ThoughtFormat("k2_horizon", "<ifm|think>", "</ifm|think>"),
    ThoughtFormat("hy_v3", "<think:opensource>", "</think:opensource>"),
    ThoughtFormat(
        "apriel",
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        end="[END FINAL RESPONSE]",
    ),
    ThoughtFormat("gemma4", "<|channel>thought", "<channel|>", is_readable=False),
    ThoughtFormat(
        "openai_gptoss",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        resume=_NEXT_MESSAGE,
        lead="<|channel|>final<|message|>",
        end="<|end|>",
        filler=(
            "<|channel|>final{content_type}<|message|>",
            "<|channel|>commentary{content_type}<|message|>",
            "<|call|>",
        ),
        is_readable=False,
    ),
    ThoughtFormat(
        "muse",
        " to=self<|message|>",
        "<|eom|>",
        resume=_NEXT_MESSAGE,
        lead=" to=user<|message|>",
        end="<|eom|>",
        filler=(" to={recipient}<|message|>", "<|message|>"),
        is_readable=False,
    ),
    ThoughtFormat(
        "inkling",
        "<|content_thinking|>",
        "<|end_message|>",
        resume="<|message_model|>",
        lead="<|content_text|>",
        end="<|end_message|>",
        is_readable=False,
    ),
    ThoughtFormat(
        "solar_open",
        "<|think|>",
        "<|end|>",
        resume="<|begin|>assistant",
        lead="<|content|>",
        end="<|end|>",
        is_readable=False,
    ),
    *(
        ThoughtFormat(
            name,
            "<|START_THINKING|>",
            "<|END_THINKING|>",
            lead=f"<|START_{word}|>",
            end=f"<|END_{word}|>",
            is_readable=False,
        )
        for name, word in (("cohere_command3", "RESPONSE"), ("cohere_command4", "TEXT"))
    ),
)

_OBJECT = ('{"name": "{name}", "arguments": ',)


def _object_list(name: str, opener: str, closer: str = "") -> CallFormat:
    return CallFormat(name, opener, _OBJECT, "object", "}", ", ", "]" + closer, "{space}[")


def _function_tags(name: str, tag: str, pad: str, *aliases: str) -> CallFormat:
    tags, closer = Tags("<parameter={key}>", "</parameter>", pad=pad), f"\n</{tag}>"
    heads, between = ("\n<function={name}>",), f"{closer}\n<{tag}>"
    return CallFormat(
        name, f"<{tag}>", heads, tags, "\n</function>", between, closer, aliases=aliases
    )


def _invoke_tags(name: str, section: str, prefix: str = "", hint: str = "") -> CallFormat:
    tags = Tags(f'<{prefix}parameter name="{{key}}"{hint}>', f"</{prefix}parameter>")
    heads, tail = (f'\n<{prefix}invoke name="{{name}}">',), f"\n</{prefix}invoke>"
    return CallFormat(name, f"<{section}>", heads, tags, tail, closer=f"\n</{section}>")


def _key_value_tags(suffix: str = "", prefix: str = "") -> Tags:
    key, value = f"{prefix}arg_key{suffix}", f"{prefix}arg_value{suffix}"
    return Tags(f"<{key}>{{key}}</{key}>\n<{value}>", f"</{value}>")


def _deepseek(text: str) -> str:
    """Writes a tag as DeepSeek does, with a wide bar for `|` and a low block for `_`."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


_DSML, _HINT = _deepseek("|DSML|"), ' string="{is_string}"'
_DEEPSEEK = CallFormat(
    "deepseek_v31",
    _deepseek("<|tool_calls_begin|>"),
    (_deepseek("<|tool_call_begin|>{name}<|tool_sep|>"),),
    "json",
    tail=_deepseek("<|tool_call_end|>"),
    closer=_deepseek("<|tool_calls_end|>"),
)
_MISTRAL = CallFormat(
    "mistral_args",
    "[TOOL_CALLS]",
    ("{name}[ARGS]",),
    "json",
    between="[TOOL_CALLS]",
    ids="short",
    aliases=("mistral",),
)
_ATEM = _invoke_tags("muse", "atem:function_calls", "atem:")

HERMES = CallFormat(
    "hermes",
    "<tool_call>",
    _OBJECT,
    "object",
    "}",
    between="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    start="\n",
    aliases=("granite4",),
)
# For a model whose own format is unknown. It can only be had by grammar.
BARE = CallFormat("bare_json", "", _OBJECT, "object", "}", "\n")

# The first that reads a template's own calls is taken.
_CALL_FORMATS = (
    HERMES,
    _object_list("mistral", "[TOOL_CALLS]")._replace(ids="short"),
    _MISTRAL,
    _MISTRAL._replace(name="mistral_call_id", heads=("{name}[CALL_ID]{id}[ARGS]", "{name}[ARGS]")),
    _object_list("granite", "<|tool_call|>"),
    _object_list("apriel", "<tool_calls>", "</tool_calls>"),
    _object_list("nemotron_json", "<TOOLCALL>", "</TOOLCALL>"),
    CallFormat("minimax", "<tool_calls>", _OBJECT, "object", "}", "\n", "\n</tool_calls>", "\n"),
    CallFormat("gigachat3", "<|function_call|>", _OBJECT, "object", "}", "<|function_call|>"),
    _function_tags("qwen3_coder", "tool_call", "\n", "qwen3_xml", "step3p5"),
    _function_tags("seed_oss", "seed:tool_call", ""),
    _invoke_tags("minimax_m2", "minimax:tool_call"),
    _invoke_tags("deepseek_v32", f"{_DSML}function_calls", _DSML, _HINT),
    _invoke_tags("deepseek_v4", f"{_DSML}tool_calls", _DSML, _HINT),
    _invoke_tags("deepseek_v41", f"{_DSML} calls", f"{_DSML} ", _HINT),
    _DEEPSEEK,
    _DEEPSEEK._replace(
        name="deepseek_v3",
        heads=(_deepseek("<|tool_call_begin|>function<|tool_sep|>{name}\n```json\n"),),
        tail="\n```" + _DEEPSEEK.tail,
        between="\n",
    ),
    CallFormat(
        "glm45",
        "<tool_call>",
        ("{name}",),
        _key_value_tags(),
        "\n</tool_call>",
        "\n<tool_call>",
        aliases=("glm47", "poolside_v1"),
    ),
    CallFormat(
        "k2_horizon",
        "<ifm|tool_calls>",
        ("\n<ifm|tool_call>{name}",),
        _key_value_tags(prefix="ifm|"),
        "\n</ifm|tool_call>",
        closer="\n</ifm|tool_calls>",
    ),
    CallFormat(
        "hy_v3",
        "<tool_calls:opensource>",
        ("\n<tool_call:opensource>{name}<tool_sep:opensource>",),
        _key_value_tags(suffix=":opensource"),
        "\n</tool_call:opensource>",
        closer="\n</tool_calls:opensource>",
    ),
    CallFormat(
        "minicpm5",
        "<function",
        (' name="{name}">',),
        Tags('<param name="{key}">', "</param>", gap="", wrap=("<![CDATA[", "]]>")),
        "</function>",
        "\n<function",
    ),
    CallFormat(
        "minimax_m3",
        f"{ELEMENT_MARK}<tool_call>",
        (f'\n{ELEMENT_MARK}<invoke name="{{name}}">',),
        "elements",
        f"{ELEMENT_MARK}</invoke>",
        closer=f"\n{ELEMENT_MARK}</tool_call>",
    ),
    CallFormat("gemma4", "<|tool_call>", ("call:{name}",), "gemma", "<tool_call|>", "<|tool_call>"),
    CallFormat(
        "kimi_k2",
        "<|tool_calls_section_begin|>",
        ("<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>",),
        "json",
        "<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
        also_read=("<|tool_call_begin|>{name}:{number}<|tool_call_argument_begin|>",),
        ids="numbered",
    ),
    CallFormat(
        "lfm2", "<|tool_call_start|>", ("{name}(",), "python", ")", ", ", "]<|tool_call_end|>", "["
    ),
    CallFormat("olmo3", "<function_calls>", ("{name}(",), "python", ")", "\n", "</function_calls>"),
    CallFormat(
        "apertus", "<|tools_prefix|>", ('{"{name}": ',), "json", "}", ", ", "]<|tools_suffix|>", "["
    ),
    CallFormat(
        "cohere_command3",
        "<|START_ACTION|>",
        ('\n{"tool_call_id": "{id}", "tool_name": "{name}", "parameters": ',),
        "json",
        "}",
        ",",
        "\n]<|END_ACTION|>",
        "[",
        aliases=("cohere_command4",),
    ),
    CallFormat("functionary", "<function=", ("{name}>",), "json", "</function>", "<function="),
    CallFormat(
        "solar_open",
        "<|tool_calls|>",
        ("<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",),
        "json",
        "<|tool_call:end|>",
    ),
    CallFormat(
        "openai",
        "",
        (
            " to=functions.{name}<|channel|>{channel}{content_type}<|message|>",
            "<|channel|>{channel} to=functions.{name}{content_type}<|message|>",
        ),
        "json",
        between=f"<|end|>{_NEXT_MESSAGE}",
    ),
    _ATEM._replace(
        opener="",
        heads=(f" to={{name}}<|message|>{_ATEM.opener}{_ATEM.heads[0]}",),
        also_read=(_ATEM.opener + _ATEM.heads[0], _ATEM.heads[0]),
        between=f"{_ATEM.closer}<|eom|>{_NEXT_MESSAGE}",
    ),
    CallFormat(
        "inkling",
        "",
        ('{name}<|content_invoke_tool_json|>{"name":"{name}","args":',),
        "json",
        "}<|end_message|>",
        "<|message_model|>",
        is_compact=True,
    ),
    CallFormat("llama3_json", "", ('{"name": "{name}", "parameters": ',), "object", "}", "\n"),
    BARE,
)

THOUGHT_FORMATS = {each.name: each for each in _THOUGHT_FORMATS}
CALL_FORMATS = {each.name: each for each in _CALL_FORMATS}
