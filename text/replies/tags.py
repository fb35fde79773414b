"""Reads arguments that each stand between two tags, and passes them on as a JSON object."""

from dataclasses import dataclass, field
from typing import Literal

from .cursor import Cursor, Parsing, Sink, any_of, pattern
from .formats import CallFormat, Tags, json_text, literal_start, with_one_marker_dropped
from .schema_types import SchemaTypes

# No text has it, so a pattern that ends with it is met only by the end of the reply.
_END_OF_REPLY = "\0"


class _Members:
    """Writes a JSON object. A string goes out as it comes, and any other value when it is whole."""

    def __init__(self, schema: SchemaTypes, sink: Sink) -> None:
        self._schema, self._sink = schema, sink
        self._wanted: object = None
        self._is_string = self._has_begun = False
        self._pieces: list[str] = []
        sink("{")

    def begin(self, key: str, hint: str | None) -> None:
        self._end_value()
        self._sink(f"{', ' * self._has_begun}{json_text(key)}: ")
        self._has_begun, self._wanted = True, self._schema.member(self._schema.root, key)
        types = self._schema.types(self._wanted)
        self._is_string = types == {"string"} or (hint == "true" and "string" in types)
        self._sink('"' * self._is_string)

    def add(self, text: str) -> None:
        if self._is_string:
            self._sink(json_text(text)[1:-1])
        else:
            self._pieces.append(text)

    def end(self, is_whole: bool) -> None:
        if is_whole:
            self._end_value()
        self._sink("}" if is_whole else "".join(self._pieces))

    def _end_value(self) -> None:
        if self._has_begun:
            text, self._pieces = "".join(self._pieces), []
            self._sink(
                '"' if self._is_string else json_text(self._schema.value(self._wanted, text))
            )


@dataclass(slots=True)
class _Argument:
    key: str
    hint: str | None
    # If the value before it had no end tag: its opening as written, which may be that value's text.
    doubtful_tag: str | None
    pieces: list[str] = field(default_factory=list)


class TagReader:
    """Reads one call's tagged arguments, whose values may themselves hold any tag.

    An end tag counts only before the next argument or the call's end. If the reader is lenient, a
    value also ends without one: at the end of the call, or at an argument that the call would lack.
    """

    def __init__(
        self, cursor: Cursor, format: CallFormat, tags: Tags, schema: SchemaTypes, is_lenient: bool
    ) -> None:
        self._cursor, self._tags, self._tail, self._schema = cursor, tags, format.tail, schema
        self._is_lenient = is_lenient
        self._keys = (tags.key, *with_one_marker_dropped(tags.key)) if is_lenient else (tags.key,)
        self._seen: set[str] = set()
        # What follows a call's tail: another call, or the end of the reply.
        further = (format.between, format.closer + format.opener + format.start)
        self._after_call = (
            *(each + format.heads[0] for each in further),
            format.closer + _END_OF_REPLY,
        )

    def read(self, sink: Sink) -> Parsing[None]:
        cursor, tags, members = self._cursor, self._tags, _Members(self._schema, sink)
        # From a doubtful tag on, nothing is passed on until the call's end has settled it.
        held: list[_Argument] = []
        ending = "closed"
        while ending != "cut" and (found := (yield from cursor.skip_any(self._keys))):
            key, hint = found["key"].strip(), found.groupdict().get("is_string")
            pad = tags.pad if tags.pad and (yield from cursor.skip(any_of(tags.pad))) else ""
            self._seen.add(key)
            if held or ending == "open":
                held.append(_Argument(key, hint, found[0] + pad if ending == "open" else None))
            else:
                members.begin(key, hint)
            ending = yield from self._value(held[-1].pieces.append if held else members.add)
        certain = {each.key for each in held if each.doubtful_tag is None}
        for each in held:
            if each.doubtful_tag and each.key in certain:
                members.add(each.doubtful_tag)
            else:
                members.begin(each.key, each.hint)
            members.add("".join(each.pieces))
        members.end(is_whole=ending != "cut")

    def _value(self, sink: Sink) -> Parsing[Literal["closed", "open", "cut"]]:
        cursor, tags = self._cursor, self._tags
        is_wrapped = tags.wrap[0] and (yield from cursor.skip(any_of(tags.wrap[0])))
        end = (tags.wrap[1] if is_wrapped else "") + tags.end
        followers, others = (*self._keys, self._tail), ()
        if self._is_lenient and not is_wrapped:
            followers += self._after_call
            key, tail = literal_start(tags.key), literal_start(self._tail)
            # One tag alone could be mentioned in a sentence, so it has to begin a line.
            others = (tags.gap + key, *[key] * (len(self._keys) > 1), tags.gap + tail, tail)
        while marker := (yield from cursor.until(any_of(tags.pad + end, end, *others), sink)):
            if marker.endswith(end):
                if (yield from cursor.peek(pattern(end, *followers), or_cut_off=True)):
                    cursor.take(len(marker))
                    return "closed"
            elif (yield from self._begins_next()):
                return "open"
            sink(cursor.take(len(marker)))
        return "cut"

    def _begins_next(self) -> Parsing[bool]:
        """Whether an argument that is still missing begins here, or the call ends."""
        if found := (yield from self._cursor.peek(pattern(self._tags.key))):
            key, schema = found["key"].strip(), self._schema
            listed = (each.get("properties") for each in schema.branches(schema.root))
            return key not in self._seen and any(isinstance(e, dict) and key in e for e in listed)
        whole = pattern(self._tail, *self._after_call)
        return bool(
            (yield from self._cursor.peek(pattern(self._tail)))
            and (yield from self._cursor.peek(whole, or_cut_off=True))
        )
