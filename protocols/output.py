"""Reads a job's journal into the pieces that every kind of reply is made from."""

import hashlib
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from ..schemas import wire
from ..schemas.bodies.replies import Json
from ..schemas.errors import Refusal
from ..schemas.inference.scores import Rows
from ..schemas.jobs import MODEL_CHANGED, Delta, JobState, Problem, Status
from ..schemas.reply_options import ReplyOptions
from ..text.model import Model
from ..text.replies.families import CALL_FORMATS
from ..text.replies.parser import parser_for
from ..text.replies.parts import Parser, Part, Thought
from ..text.replies.relay import RelayParser
from .calls import CustomInputs, chat_calls, uses_legacy_functions

_PLAIN = ReplyOptions()

_STATUS_OF = {
    "ttl_expired": 504,
    "timed_out": 504,
    "shed": 503,
    "model_changed": 503,
    "record_too_large": 413,
    "cancelled": 409,
    "grammar_failed": 400,
    "context_length_exceeded": 400,
    "invalid_input": 400,
    "invalid_image": 400,
    "upstream_unsupported": 400,
    "upstream_refused": 400,
    "upstream_failed": 502,
    "cannot_resume": 502,
}


@dataclass(frozen=True, slots=True)
class Source:
    """All that a reply is made from. Every replica has the same, so all give the same reply."""

    job: JobState
    model: Model
    # Present if the job `needs_ticket`.
    ticket: wire.Ticket | None = None
    # The files that the entries being read name. Whoever reads them puts them here first.
    files: dict[wire.Scores, bytes] = field(default_factory=dict)
    # By choice and number, the ids that an upstream gave the calls that have been read.
    call_ids: dict[int, dict[int, str]] = field(default_factory=dict)

    @property
    def options(self) -> ReplyOptions:
        return self.ticket.options if self.ticket else _PLAIN

    @property
    def has_scores(self) -> bool:
        """Whether the reply has log probabilities."""
        asked = self.ticket and self.ticket.sampling
        return bool(asked and (asked.logprobs, asked.prompt_logprobs) != (None, None))

    def data(self, scores: wire.Scores | None) -> bytes:
        if scores is None:
            return b""
        return self.files[scores] if scores.file else scores.data

    def prompt(self, choice: int) -> list[int]:
        assert self.ticket is not None
        return self.ticket.prompts[choice // self.ticket.n]

    def echo(self, choice: int) -> str:
        return self.options.echo[choice // self.job.spec.n] if self.options.echo else ""

    def call_id(self, choice: int, number: int) -> str:
        if given := self.call_ids.get(choice, {}).get(number):
            return given
        digest = hashlib.sha256(f"{self.job.id} {choice} {number}".encode()).hexdigest()
        short = self.options.tools and CALL_FORMATS[self.options.tools.format].ids == "short"
        return digest[:9] if short else f"call_{digest[:24]}"

    @property
    def headers(self) -> dict[str, str]:
        """The headers that name what the request asked for and does not get."""
        return self.options.headers

    @property
    def service_tier(self) -> str:
        lane = self.job.spec.lane
        if lane == "interactive" and self.options.service_tier in ("priority", "fast", "ultrafast"):
            return "priority"
        return "flex" if lane == "batch" else "default"


def files_named(entries: Iterable[Status | Delta]) -> list[wire.Scores]:
    deltas = (entry for entry in entries if isinstance(entry, Delta))
    return [s for each in deltas for s in (each.scores, each.prompt_scores) if s and s.file]


@dataclass(slots=True)
class Piece:
    """A stretch of one choice."""

    choice: int
    is_first: bool
    parts: list[Part]
    token_ids: list[int]
    # Empty unless they were asked for.
    scores: list[Rows]
    prompt_scores: Rows | None
    finish_reason: str | None
    stop_reason: str | int | None

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Thought))

    def tool_calls(self, source: Source) -> list[Json]:
        """Its tool calls, in the form of a chat stream's deltas."""
        return chat_calls(self.parts, source.options, partial(source.call_id, self.choice))


class Reader:
    """Reads a journal's deltas into pieces. It must get them in order, from the first."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._positions: dict[int, int] = {}
        self._parsers: dict[int, Parser] = {}
        self._inputs: dict[int, CustomInputs] = {}
        # For each choice that may think, where each of its tokens begins in its text.
        self._offsets: dict[int, list[int]] = {}

    @property
    def tokens(self) -> int:
        """How many output tokens have been read."""
        return sum(self._positions.values())

    @property
    def reasoning_tokens(self) -> int:
        """The tokens of the thoughts in all that has been read."""
        count = self._source.job.relayed_reasoning_tokens
        for index, offsets in self._offsets.items():
            bounds = [bisect_left(offsets, at) for at in self._parsers[index].thought_bounds]
            bounds += [len(offsets) - 1] * (len(bounds) % 2)
            count += sum(bounds[1::2]) - sum(bounds[::2])
        return count

    def read_verbatim(self, delta: Delta) -> bool:
        """Reads a later delta of a choice, if its piece would only continue the text by its own."""
        if delta.finish_reason or delta.scores or delta.choice in self._parsers:
            return False
        self._positions[delta.choice] += delta.tokens
        return True

    def read(self, delta: Delta) -> Piece:
        source, index = self._source, delta.choice
        choice, is_first = source.job.choices[index], index not in self._positions
        start = self._positions.get(index, 0)
        end = self._positions[index] = start + delta.tokens
        token_ids, reason = choice.token_ids[start:end], delta.finish_reason
        stop_reason = choice.stop_reason if reason else None
        piece = Piece(index, is_first, [delta.text], token_ids, [], None, reason, stop_reason)
        if source.ticket is None:
            return piece
        sampling, options = source.ticket.sampling, source.ticket.options
        if is_first and sampling.prompt_logprobs is not None:
            data, scored = source.data(delta.prompt_scores), source.prompt(index)[1:]
            piece.prompt_scores = Rows(data, scored, sampling.prompt_logprobs)
        if options.prompt_only:
            piece.parts, piece.token_ids = [], []
            piece.finish_reason, piece.stop_reason = "length", None
        elif sampling.logprobs is not None:
            piece.scores = [Rows(source.data(delta.scores), piece.token_ids, sampling.logprobs)]
        if is_first and options.is_relayed:
            self._parsers[index] = RelayParser(source.call_ids.setdefault(index, {}))
        elif is_first and (parser := parser_for(options)):
            self._parsers[index] = parser
        if parser := self._parsers.get(index):
            self._parse(parser, piece, delta.text, sampling.skip_special_tokens)
        return piece

    def _parse(self, parser: Parser, piece: Piece, text: str, skips_special: bool) -> None:
        options, final = self._source.options, piece.finish_reason is not None
        if options.marker_token_ids or options.reading:
            text = self._with_tokens_placed(piece, text, skips_special)
        piece.parts = parser.feed(text, final, is_cut=piece.finish_reason == "length")
        if options.hides_thoughts:
            piece.parts = [part for part in piece.parts if not isinstance(part, Thought)]
        if options.tool_aliases:
            inputs = self._inputs.setdefault(piece.choice, CustomInputs(options))
            piece.parts = inputs.feed(piece.parts, final)
        if parser.calls and piece.finish_reason == "stop":
            piece.finish_reason = (
                "function_call" if uses_legacy_functions(options) else "tool_calls"
            )

    def _with_tokens_placed(self, piece: Piece, text: str, skips_special: bool) -> str:
        """Notes where each token begins, and takes out the special ones that mark nothing."""
        offsets, spelling = self._offsets.setdefault(piece.choice, [0]), self._source.model.spelling
        markers, strays = self._source.options.marker_token_ids, set()
        for token_id in piece.token_ids:
            if (
                is_stray := bool(markers)
                and token_id in spelling.special
                and token_id not in markers
            ):
                strays.add(token_id)
            offsets.append(offsets[-1] + spelling.length(token_id, skips_special or is_stray))
        for token_id in strays:
            text = text.replace(spelling.text(token_id), "")
        return text


def whole_choices(source: Source, reader: Reader) -> list[Piece]:
    """One piece for each choice of a completed job. The reader must have read nothing yet."""
    wholes: dict[int, Piece] = {}
    for entry in source.job.journal:
        if not isinstance(entry, Delta):
            continue
        if (whole := wholes.get(entry.choice)) is None:
            whole = wholes[entry.choice] = reader.read(entry)
            if not source.options.prompt_only:
                whole.token_ids = source.job.choices[entry.choice].token_ids
        elif reader.read_verbatim(entry):
            whole.parts.append(entry.text)
        else:
            piece = reader.read(entry)
            whole.parts += piece.parts
            whole.scores += piece.scores
            whole.finish_reason, whole.stop_reason = piece.finish_reason, piece.stop_reason
    return [wholes[index] for index in sorted(wholes)]


def token_usage(prompt: int, generated: int, cached: int, reasoning: int) -> Json:
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + generated,
    }


def reasoning_tokens_in(reply: Json) -> int:
    """As a whole reply's `usage` gives them, under its own protocol's names."""
    usage = reply.get("usage") or {}
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return details.get("reasoning_tokens") or details.get("thinking_tokens") or 0


def failure_of(error: Problem) -> Refusal:
    """How a job that did not complete is answered."""
    status = _STATUS_OF.get(error.code, 500)
    retry_after_s = 1 if error.code == MODEL_CHANGED else None
    return Refusal(status, error.code, error.message, retry_after_s=retry_after_s)
