"""Finds stop strings in a text that comes in pieces, and holds back what may begin one."""

from ..schemas.inference.sampling import Sampling
from ..schemas.reply_options import Reading
from .replies.parser import ReplyParser


class StopFinder:
    """Finds a choice's first stop string, outside its thoughts if `sampling` names their format."""

    def __init__(self, sampling: Sampling) -> None:
        # The stop string that has ended the text.
        self.found: str | None = None
        self._stops, self._keeps_stop = sampling.stop, sampling.include_stop_str_in_output
        self._held = ""
        # In characters: how many come before `_held`, and how many of its own have been searched.
        self._released = self._searched = 0
        # Reads as the API will, so that both agree on what the answer is.
        self._parser = None
        if sampling.thought_format:
            self._parser = ReplyParser(None, Reading(sampling.thought_format, sampling.in_thought))

    def push(self, fresh: str, final: bool, may_stop: bool = True) -> str:
        """Adds text, and returns what can be released. Push no more once a stop is `found`."""
        text = self._held + fresh
        settled, stretches = self._answer_in(text, fresh, final)
        if may_stop and (match := self._first_match(text, stretches)):
            end, _, self.found = match
            return text[: end if self._keeps_stop else end - len(self.found)]
        cut = len(text) if final else self._safe_length(text[:settled])
        self._held, self._searched = text[cut:], settled - cut
        self._released += cut
        return text[:cut]

    def _answer_in(self, text: str, fresh: str, final: bool) -> tuple[int, list[tuple[int, int]]]:
        """How much of `text` has been read, and where the answer begins and ends in that."""
        if (parser := self._parser) is None:
            return len(text), [(0, len(text))]
        parser.feed(fresh, final)
        *bounds, settled = (
            max(0, each - self._released) for each in (*parser.answer_bounds, parser.settled)
        )
        return settled, list(zip(bounds[::2], [*bounds[1::2], settled], strict=False))

    def _first_match(
        self, text: str, stretches: list[tuple[int, int]]
    ) -> tuple[int, int, str] | None:
        """The end, start and text of the stop string that the new text completes first."""
        matches = (
            (at + len(stop), at, stop)
            for start, end in stretches
            for stop in self._stops
            if (at := text.find(stop, max(start, self._searched - len(stop) + 1), end)) >= 0
        )
        return min(matches, default=None)

    def _safe_length(self, text: str) -> int:
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
