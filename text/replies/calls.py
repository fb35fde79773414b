"""Reads the tool calls that begin at a cursor."""

from collections.abc import Callable

import regex

from ...schemas.reply_options import ToolUse
from .arguments import argument_openings, json_object, read_arguments
from .cursor import Cursor, Parsing, Pattern, Sink, ignore, pattern
from .formats import CallFormat, json_text, with_one_marker_dropped
from .parts import CallArguments, CallStart, Part
from .schema_types import SchemaTypes, literal_value

_OBJECT_HEADS = tuple(
    pattern(f'{{"name": "{{name}}", "{key}":', "{") for key in ("arguments", "parameters")
)
_BEFORE_OBJECT = regex.compile(r"[\s\[]*")
_AFTER_OBJECT = regex.compile(r"[\s,;\]]*")


class CallReader:
    """Reads calls in any format, and leaves a call of an unknown function as text."""

    def __init__(self, cursor: Cursor, use: ToolUse, emit: Callable[[Part], object]) -> None:
        self.calls = 0
        self._cursor, self._use, self._emit = cursor, use, emit
        self._schemas: dict[str, SchemaTypes] = {}

    def read(self, format: CallFormat, write: Sink) -> Parsing[bool]:
        """Reads the calls that begin here, and returns whether there were any.

        Text that it consumed and that was no call goes to `write`.
        """
        if format.syntax == "object":
            return (yield from self._objects(format, write))
        if not (yield from self._call(format, format.opener + format.start)):
            return False
        while (yield from self._call(format, format.between)):
            pass
        if format.closer:
            yield from self._cursor.skip(pattern(format.closer))
        return True

    def begins_unopened(self, format: CallFormat) -> Parsing[bool]:
        """Whether the head of a call stands here without its opener. Consumes nothing."""
        found = yield from self._cursor.peek(
            pattern(format.start + format.heads[0], *argument_openings(format))
        )
        return bool(found and found["name"] in self._use.names)

    def _call(self, format: CallFormat, before: str) -> Parsing[bool]:
        is_lenient = self._use.is_lenient
        short = (
            each for head in format.heads if is_lenient for each in with_one_marker_dropped(head)
        )
        for head in (*format.heads, *format.also_read, *short):
            if name := (
                yield from self._name(
                    pattern(before + head, *argument_openings(format, is_lenient))
                )
            ):
                if name not in self._schemas:
                    self._schemas[name] = SchemaTypes((self._use.schemas or {}).get(name, {}))
                sink = self._begin(name)
                yield from read_arguments(
                    self._cursor, format, self._schemas[name], sink, is_lenient
                )
                if format.tail:
                    yield from self._cursor.skip(pattern(format.tail))
                return True
        return False

    def _name(self, head: Pattern) -> Parsing[str | None]:
        found = yield from self._cursor.peek(head)
        if not found or found["name"] not in self._use.names:
            return None
        self._cursor.pass_over(found)
        return found["name"]

    def _begin(self, name: str) -> Sink:
        if self.calls and not self._use.parallel:
            return ignore
        number, self.calls = self.calls, self.calls + 1
        self._emit(CallStart(number, name))
        return lambda text: text and self._emit(CallArguments(number, text))

    def _objects(self, format: CallFormat, write: Sink) -> Parsing[bool]:
        cursor, closer, count = self._cursor, format.closer.strip("]\n"), 0
        if not (opener := (yield from cursor.peek(pattern(format.opener, "{", "[")))):
            return False
        written = [cursor.pass_over(opener)]
        following = yield from cursor.run(written.append, _BEFORE_OBJECT)
        while following == "{" and (yield from self._object(written)):
            count, written = count + 1, []
            following = yield from cursor.run(ignore, _AFTER_OBJECT)
            while closer and (yield from cursor.skip(pattern(closer))):
                following = yield from cursor.run(ignore, _AFTER_OBJECT)
        write("".join(written))
        return bool(count)

    def _object(self, written: list[str]) -> Parsing[bool]:
        for head in _OBJECT_HEADS:
            if name := (yield from self._name(head)):
                if (yield from json_object(self._cursor, self._begin(name))):
                    yield from json_object(self._cursor, ignore, depth=1)
                return True
        # The keys may be in another order, which only the whole object can show.
        start = len(written)
        yield from json_object(self._cursor, written.append)
        if not isinstance(call := literal_value("".join(written[start:]), None), dict):
            return False
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = literal_value(arguments, None)
        if call.get("name") not in self._use.names or not isinstance(arguments, dict):
            return False
        self._begin(call["name"])(json_text(arguments))
        return True
