"""How a family's way of writing thoughts and tool calls is described.

A description is the text as the family's template writes it, with placeholders such as `{name}`.
One description gives the parser's patterns, the grammar, and the text for a conversation's history.
"""

import json
import re
from functools import cache
from typing import Literal, NamedTuple


class ThoughtFormat(NamedTuple):
    name: str
    opener: str
    closer: str
    # Some families write a reply as several messages. `resume` begins each one but the first,
    # and the answer's own message goes from `lead` to `end`.
    resume: str = ""
    lead: str = ""
    end: str = ""
    # Other markers that may stand between the parts of a reply, and mean nothing.
    filler: tuple[str, ...] = ()
    # The markers make sense as text, so they may be left in the answer.
    is_readable: bool = True
    # vLLM's names.
    aliases: tuple[str, ...] = ()

    @property
    def texts(self) -> tuple[str, ...]:
        spelled = _spelled_out(*self.filler)
        return self.opener, self.closer, self.resume, self.lead, self.end, *spelled


class Tags(NamedTuple):
    """A syntax with each argument between two tags: a string as it is, anything else as JSON."""

    key: str
    end: str
    # Before each argument.
    gap: str = "\n"
    # Between a tag and the value.
    pad: str = ""
    # Around a value that holds markup.
    wrap: tuple[str, str] = ("", "")


# object:   the call is a JSON object that holds the name and the arguments, in any order.
# json:     the arguments are a JSON object.
# python:   keyword arguments.
# gemma:    like JSON, but keys are bare and strings stand between two marks.
# elements: an element for each argument, member and item, with a mark before every tag.
Syntax = Literal["object", "json", "python", "gemma", "elements"] | Tags

GEMMA_QUOTE = '<|"|>'
ELEMENT_MARK = "]<]minimax[>["


class CallFormat(NamedTuple):
    """The calls of a reply are `opener start call (between call)* closer`.

    A call is one of `heads`, its arguments, and `tail`.
    """

    name: str
    # Without one, calls can begin only where a reply or one of its messages does.
    opener: str
    heads: tuple[str, ...]
    syntax: Syntax
    tail: str = ""
    between: str = ""
    closer: str = ""
    start: str = ""
    # Heads that models write too, though a grammar does not offer them.
    also_read: tuple[str, ...] = ()
    # Its JSON has no spaces.
    is_compact: bool = False
    # What the template needs of a call's id: nine characters, or `functions.NAME:NUMBER`.
    ids: Literal["any", "short", "numbered"] = "any"
    # vLLM's names.
    aliases: tuple[str, ...] = ()

    @property
    def texts(self) -> tuple[str, ...]:
        marks = {"gemma": (GEMMA_QUOTE,), "elements": (ELEMENT_MARK,)}
        syntax = self.syntax
        own = (syntax.key, syntax.end) if isinstance(syntax, Tags) else marks.get(syntax, ())
        heads = _spelled_out(*self.heads, *self.also_read)
        return self.opener, self.start, self.tail, self.between, self.closer, *heads, *own

    def head(self, name: str, number: int) -> str:
        given = {"name": name, "number": str(number), "id": f"{number:09}"}
        return re.sub(
            PLACEHOLDER_PATTERN,
            lambda m: given.get(m[1]) or PLACEHOLDERS[m[1]].choices[0],
            self.heads[0],
        )

    def call_id(self, given: str, name: str, number: int) -> str:
        """A call's id in the form that the template needs.

        `number` counts the calls of the whole conversation.
        """
        if self.ids == "short":
            return given[-9:].rjust(9, "0")
        return f"functions.{name}:{number}" if self.ids == "numbered" else given


class Placeholder(NamedTuple):
    pattern: str
    # What a grammar lets a model write there. Empty if that depends on the request.
    choices: tuple[str, ...] = ()
    written: str = ""


PLACEHOLDERS = {
    "name": Placeholder(r"(?P<name>[\w.:-]{1,128})"),
    "key": Placeholder(r"""(?P<key>[^\s<>"'=(),][^\n<>"=(),]{0,127}+)"""),
    "is_string": Placeholder(r"(?P<is_string>true|false)"),
    "id": Placeholder(r"[\w.:-]{1,64}+", written="/[A-Za-z0-9]{1,9}/"),
    "number": Placeholder(r"\d{1,6}+", written="/[0-9]{1,4}/"),
    "space": Placeholder("", (" ", "")),
    "recipient": Placeholder(r"[\w.:-]{1,128}+"),
    "channel": Placeholder("(?:commentary|analysis)", ("commentary",)),
    "content_type": Placeholder(
        r"(?:<\|constrain\|> ?)?\w{0,32}+",
        (" json", " <|constrain|>json", " <|constrain|> json", ""),
    ),
}
PLACEHOLDER_PATTERN = r"\{([a-z_]+)\}"

_MARKER = re.compile(r"<[^<>{}]+>|\[[A-Z_]+\]")


def json_text(value: object) -> str:
    """A value in JSON as templates and models write it, with no letter escaped."""
    return json.dumps(value, ensure_ascii=False)


def markers_in(description: str) -> list[str]:
    """A description's tags and special tokens that have no placeholder."""
    return _MARKER.findall(description)


@cache
def with_one_marker_dropped(description: str) -> tuple[str, ...]:
    """The ways to write a description with one of its markers dropped."""
    spans = (each.span() for each in _MARKER.finditer(description))
    return tuple(description[:start] + description[end:] for start, end in spans)


@cache
def literal_start(description: str) -> str:
    """The text that a description begins with, up to its first placeholder."""
    return re.split(PLACEHOLDER_PATTERN, description.replace("{space}", "").lstrip())[0]


def _spelled_out(*descriptions: str) -> tuple[str, ...]:
    """The descriptions, and every text that their placeholders may hold."""
    placeholders = (
        PLACEHOLDERS[name]
        for each in descriptions
        for name in re.findall(PLACEHOLDER_PATTERN, each)
    )
    return *descriptions, *(choice for each in placeholders for choice in each.choices)
