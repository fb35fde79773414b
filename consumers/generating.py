"""An attempt at a job that generates: tokens in from the engine, events out for the log."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from ..core.dispatch.room import Holding
from ..engine.interface import Limits, Request, Scored, SequenceId, Summary, Token
from ..schemas import wire
from ..schemas.compact import Outgoing, Run
from ..schemas.inference.usage import ServerUsage
from ..text.detokenizer import TextStream
from .attempt import Attempt

# Withheld output is cut into events of this many tokens, so that each fits a record.
_MAX_TOKENS = 2048
_MAX_CHARS = 65_536

# The most tokens that are added to a choice's progress when an upstream has counted them.
_MAX_UNSEEN_TOKENS = 65_536


class _Relayed:
    """Stands in for a `TextStream`, for a choice whose text the upstream has made."""

    finish_reason: wire.FinishReason | None = None
    stop_reason: str | int | None = None

    def push(self, token_id: int, finish_reason: wire.FinishReason | None = None) -> str:
        return self.flush(finish_reason)

    def flush(self, finish_reason: wire.FinishReason | None) -> str:
        self.finish_reason = finish_reason
        return ""


@dataclass(slots=True)
class _Choice:
    stream: TextStream | _Relayed
    # How many tokens have been handed over for publishing.
    position: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    closed: bool = False
    cached_tokens: int = 0
    began_at: float | None = None
    usage: ServerUsage | None = None
    scores: bytearray = field(default_factory=bytearray)
    prompt_scores: bytearray = field(default_factory=bytearray)
    # Its events so far, if none is to be published before its last.
    withheld: list[Outgoing] | None = None
    # The run that further output joins, until it is handed over.
    run: Run | None = None


class TextAttempt(Attempt):
    def __init__(self, holding: Holding, worker: str) -> None:
        spec = holding.job.spec
        # Nobody watches a batch's row, or a job whose client waits for the whole reply.
        super().__init__(holding, worker, spec.stream or not (spec.waiter or spec.row))
        self._is_streamed = spec.stream
        self._choices: list[_Choice] = []
        self._new_stream: Callable[[int], TextStream | _Relayed] | None = None
        self._sealed: list[Outgoing] = []

    def begin(self, ticket: wire.Ticket, tokenizer: Tokenizer, limits: Limits) -> list[Request]:
        job, requests = self.job, []
        self._new_stream = lambda n: (
            _Relayed()
            if ticket.chat
            else TextStream(tokenizer, ticket.prompts[n // ticket.n], ticket.sampling)
        )
        for index, folded in enumerate(job.choices):
            prompt = ticket.prompts[index // ticket.n]
            stream = self._new_stream(index)
            choice = _Choice(stream, len(folded.token_ids), closed=bool(folded.finish_reason))
            self._choices.append(choice)
            if choice.closed:
                continue
            for token_id in folded.token_ids:
                stream.push(token_id)
            if not ticket.chat and len(prompt) + choice.position >= limits.max_model_len:
                choice.text = stream.flush("length")
                continue
            requests.append(
                Request(
                    id=SequenceId(job.id, self.number, index),
                    prompt=prompt,
                    sampling=ticket.sampling,
                    standing=self._holding.standing,
                    arrived_at=job.queued_at,
                    watched=job.spec.stream,
                    generated=list(folded.token_ids),
                    on_trial=self.on_trial,
                    draw=index % ticket.n if ticket.sampling.seed_is_given else index,
                    cache_salt=ticket.cache_salt,
                    lora=next(iter(job.spec.fingerprint.loras), None),
                    images=ticket.images or (),
                    constraint=ticket.constraint,
                    is_strict=ticket.is_strict,
                    chat=ticket.chat,
                    preamble=ticket.preamble if limits.is_upstream else None,
                    is_relayed=ticket.options.is_relayed,
                    traceparent=self.trace.parent,
                )
            )
            if limits.is_upstream and not requests[-1].upstream_can_resume:
                self._holding.is_pinned = True
                choice.withheld = [] if requests[-1].is_withheld else None
        self.finished = not requests
        return requests

    def restart(self, index: int) -> None:
        """Forget a withheld choice's output."""
        assert self._new_stream is not None
        if not self._choices[index].stream.finish_reason:
            self._choices[index] = _Choice(self._new_stream(index), 0, withheld=[])

    def found_cached(self, choice: int, tokens: int) -> None:
        self._choices[choice].cached_tokens += tokens

    def score(self, scored: Scored) -> None:
        """Notes log probabilities, which must come before `take` has their token."""
        choice = self._choices[scored.id.choice]
        if not choice.stream.finish_reason:
            (choice.prompt_scores if scored.of_prompt else choice.scores).extend(scored.data)

    def take(self, token: Token, now: float) -> bool:
        """Adds a token, and returns whether its choice is over, as it is after a stop string."""
        choice = self._choices[index := token.id.choice]
        if choice.stream.finish_reason:
            return True
        if not self._has_published:
            self.trace.note_token()
        if not (choice.position or choice.token_ids):
            choice.began_at = now
        choice.token_ids.append(token.token_id)
        if token.scores:
            choice.scores += token.scores
        choice.text += choice.stream.push(token.token_id, token.finish_reason) + token.text
        # Clients of a stream expect a chunk for each token.
        if (
            self._is_streamed
            or len(choice.token_ids) >= _MAX_TOKENS
            or len(choice.text) >= _MAX_CHARS
        ):
            self._seal(index)
        if choice.stream.finish_reason:
            self._note_end()
        return choice.stream.finish_reason is not None

    def summarise(self, summary: Summary) -> int:
        """Notes an upstream's counts before `end`, and returns the tokens that were not taken."""
        choice = self._choices[summary.id.choice]
        choice.usage, choice.stream.stop_reason = summary.usage, summary.stop_reason
        unseen = summary.usage.output_tokens - choice.position - len(choice.token_ids)
        choice.token_ids += [0] * min(unseen, _MAX_UNSEEN_TOKENS)
        return max(0, unseen)

    def end(self, index: int, reason: wire.FinishReason) -> None:
        choice = self._choices[index]
        if not choice.stream.finish_reason:
            choice.text += choice.stream.flush(reason)
            self._note_end()

    def _note_end(self) -> None:
        self.finished = all(each.closed or each.stream.finish_reason for each in self._choices)

    @property
    def _positions(self) -> list[int]:
        return [choice.position for choice in self._choices]

    def _outputs(self) -> list[Outgoing]:
        for index, choice in enumerate(self._choices):
            if choice.withheld is None or choice.stream.finish_reason:
                self._seal(index)
                choice.run = None
        events, self._sealed = self._sealed, []
        return events

    def _seal(self, index: int) -> None:
        """Turns the choice's pending tokens into one entry of its job's journal."""
        choice = self._choices[index]
        stream, token_ids = choice.stream, choice.token_ids
        if choice.closed or not (token_ids or stream.finish_reason):
            return
        sealed = self._sealed if choice.withheld is None else choice.withheld
        has_more = choice.scores or choice.prompt_scores or choice.cached_tokens or choice.usage
        if choice.position and not (has_more or stream.finish_reason or stream.stop_reason):
            if (run := choice.run) is None:
                run = choice.run = Run(*self._author, index, choice.position, [], [], [])
                sealed.append(run)
            run.token_ids += token_ids
            run.sizes.append(len(token_ids))
            run.texts.append(choice.text)
        else:
            output = wire.Output(
                *self._author,
                choice=index,
                position=choice.position,
                token_ids=token_ids,
                text=choice.text,
                finish_reason=stream.finish_reason,
                stop_reason=stream.stop_reason,
                scores=_emptied(choice.scores),
                prompt_scores=_emptied(choice.prompt_scores),
                cached_tokens=choice.cached_tokens,
                began_at=choice.began_at,
                usage=choice.usage,
            )
            sealed.append(output)
            choice.run, choice.cached_tokens, choice.began_at = None, 0, None
            choice.closed = stream.finish_reason is not None
            if choice.closed and choice.withheld:
                self._sealed += choice.withheld
                choice.withheld = None
        choice.position += len(token_ids)
        choice.token_ids, choice.text = [], ""


def _emptied(rows: bytearray) -> wire.Scores | None:
    if not rows:
        return None
    scores = wire.Scores(bytes(rows))
    rows.clear()
    return scores
