"""Makes a prompt fit a model's context, by cutting a cell short or splitting it into pieces.

Tokens are counted by a function of the caller's, which may be a request to a service. So the search
makes two or three counts for a piece, and never counts a text that is far too long. A piece depends
only on the text from its start on, so an edit leaves the pieces well before it as they were.
"""

from collections.abc import Callable, Iterator
from functools import partial

import regex

from ..schemas.errors import FatalError
from .template import PromptTemplate

# The text of each cell that a prompt names.
Values = dict[str, str]

_USUAL_CHARS_PER_TOKEN, _MOST_CHARS_PER_TOKEN = 4, 32
# A text may take a token or two more once its end is cut off, or inside a template.
_SPARE_TOKENS = 2
_FEWEST_TOKENS = 8
_MOST_TRIES_TO_FILL = 4
_LONGEST_WORD_CHARS = 40

_PARAGRAPH = r"\n(?:[^\S\n]*+\n)++"
_CLOSERS = r"""[\p{Pe}\p{Pf}"'*]*+"""
# The stops of Chinese and Japanese have no space after them.
_WIDE_STOP = rf"[\u3002\uff01\uff1f\uff61]++{_CLOSERS}\s*+"
_STOP = rf"(?<!\p{{STerm}})\p{{STerm}}++{_CLOSERS}\s++"
# Not after an initial, a title or a list's number, nor before a small letter.
_SURE_STOP = rf"(?!(?<=\b\p{{Lu}}\p{{Ll}}?|\bMrs|\bProf|\n\d{{1,3}})\.){_STOP}(?!\p{{Ll}})"
_ANY_SENTENCE = f"{_PARAGRAPH}|{_WIDE_STOP}|{_STOP}"
# Where a piece may end, the best first, and the share of the room that it must then fill. A line's
# end ranks below a sentence's, since a PDF or an email breaks its lines anywhere.
_BREAKS = [
    (regex.compile(pattern), share)
    for pattern, share in (
        (_PARAGRAPH, 0.5),
        (f"{_WIDE_STOP}|{_SURE_STOP}", 0.5),
        (_ANY_SENTENCE, 0.1),
        (r"\n", 0.5),
        (r"\s|[\u3001\uff0c\uff1b]", 0.5),
    )
]
_SPACE, _CHARACTER = regex.compile(r"\s+"), regex.compile(r"\X")


class NoRoom(Exception):
    """A row's other cells leave too little room for pieces of its longest."""


class Fitter:
    """Fits the prompts of one template into `room` tokens.

    `count` gives the tokens of the whole request for a prompt.
    """

    def __init__(self, template: PromptTemplate, count: Callable[[str], int], room: int) -> None:
        self._template, self._count, self._room = template, count, room
        shortest = template.fill(dict.fromkeys(template.names, "a"))
        self._instructions = count(shortest)
        if (free := room - self._instructions) < _FEWEST_TOKENS:
            raise FatalError(
                f"the prompt may take {max(room, 0):,} tokens, which leaves no room for its cells; "
                "shorten it, or lower --max-tokens"
            )
        # A prompt of this size in UTF-8 fits even with a token for each byte of its cells.
        self.plain_bytes = len(shortest.encode()) + free - _FEWEST_TOKENS

    def fits(self, values: Values) -> bool:
        is_plain = len(self._template.fill(values).encode()) <= self.plain_bytes
        return is_plain or self._tokens(values) <= self._room

    def truncate(self, values: Values) -> Values:
        """Cuts the end off the longest cell, and off any others that would then be longer."""

        def start_of_each(size: int) -> Values:
            return {name: text[:size] for name, text in values.items()}

        most = max(map(len, values.values()))
        size = self._largest(start_of_each, most, self._instructions, enough=0.97)
        return {name: text[: _word_end(text, size)] for name, text in values.items()}

    def split(self, values: Values) -> tuple[str, Iterator[str]]:
        """The name of the longest cell, and pieces that add up to it. Raises `NoRoom`."""
        name = max(values, key=lambda each: len(values[each].encode()))
        others = self._tokens(values | {name: "a"}) if len(values) > 1 else self._instructions
        # Otherwise every piece would repeat the other cells for a few words of its own.
        if self._room - others < max(_FEWEST_TOKENS, (self._room - self._instructions) // 8):
            raise NoRoom
        return name, self._pieces(values, name, others)

    def _pieces(self, values: Values, name: str, others: int) -> Iterator[str]:
        def with_piece(start: int, size: int) -> Values:
            return values | {name: text[start : start + size]}

        text, start = values[name], 0
        while start < len(text):
            size = self._largest(partial(with_piece, start), len(text) - start, others, enough=0.9)
            end = _piece_end(text, start, start + size)
            yield text[start:end]
            start = end

    def _largest(self, cut: Callable[[int], Values], most: int, fixed: int, enough: float) -> int:
        """A size up to `most`, at least 1, at which `cut` fits and fills `enough` of the room.

        `fixed` is the tokens at a size of 1. Each guess goes by the last one's tokens a character.
        """
        free = self._room - fixed - _SPARE_TOKENS
        fitting, limit = 1, min(most, free * _MOST_CHARS_PER_TOKEN)
        size, tries = min(limit, free * _USUAL_CHARS_PER_TOKEN), 0
        while size > fitting:
            used = max(1, self._tokens(cut(size)) - fixed)
            if used > free:
                limit = size - 1
            else:
                fitting, tries = size, tries + 1
                if used >= enough * free or tries == _MOST_TRIES_TO_FILL:
                    break
            size = min(limit, int(size * free / used * (1 + enough) / 2))
        return fitting

    def _tokens(self, values: Values) -> int:
        prompt = self._template.fill(values)
        is_countable = len(prompt) <= self._room * _MOST_CHARS_PER_TOKEN
        return self._count(prompt) if is_countable else 2 * self._room


def _piece_end(text: str, start: int, limit: int) -> int:
    """The best place up to `limit` to end a piece."""
    if limit == len(text):
        return limit
    for pattern, share in _BREAKS:
        # The character after the limit shows whether a match really ends there.
        found = pattern.finditer(text, start + int(share * (limit - start)), limit + 1)
        if end := max((each.end() for each in found if each.end() <= limit), default=0):
            return end
    return _character_end(text, start, limit)


def _word_end(text: str, limit: int) -> int:
    if limit >= len(text):
        return len(text)
    spaces = _SPACE.finditer(text, max(limit // 2, limit - _LONGEST_WORD_CHARS), limit + 1)
    return max((each.start() for each in spaces), default=0) or _character_end(text, 0, limit)


def _character_end(text: str, start: int, limit: int) -> int:
    """The last place up to `limit` that parts no letter from its accents, and no emoji."""
    end = max(each.start() for each in _CHARACTER.finditer(text, start, limit + 1))
    return end if end > start else limit
