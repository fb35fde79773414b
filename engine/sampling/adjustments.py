"""Biases, penalties and masks, gathered on the host and applied to a whole batch at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat

import torch
from torch import Tensor

from ..scheduler.sequence import Sequence
from ..transfer import send, upload


class _Cells:
    """Places in the logits, each with a number."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.columns: list[int] = []
        self.values: list[float] = []

    def add(self, row: int, token_ids: Iterable[int], values: Iterable[float] = repeat(0)) -> None:
        for token_id, value in zip(token_ids, values, strict=False):
            self.rows.append(row)
            self.columns.append(token_id)
            self.values.append(value)

    def on(self, logits: Tensor) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
        """The index and the numbers on the logits' device, unless there are none."""
        if self.rows:
            index = upload([self.rows, self.columns], torch.long, logits.device).unbind()
            yield index, upload(self.values, logits.dtype, logits.device)


def adjust(logits: Tensor, sequences: list[Sequence]) -> None:
    biased, seen, repeated, allowed, barred = (_Cells() for _ in range(5))
    masks: dict[int, Tensor] = {}
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if sampling.logit_bias:
            biased.add(row, sampling.logit_bias, sampling.logit_bias.values())
        if sampling.repetition_penalty != 1:
            seen.add(row, set(sequence.token_ids), repeat(sampling.repetition_penalty))
        if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.generated:
            counts = Counter(sequence.token_ids[-sequence.generated :])
            once, each = sampling.presence_penalty, sampling.frequency_penalty
            repeated.add(row, counts, (once + each * count for count in counts.values()))
        if sampling.allowed_token_ids:
            allowed.add(row, sampling.allowed_token_ids)
        if sampling.min_tokens and sequence.generated < sampling.min_tokens:
            barred.add(row, sampling.ending_token_ids, repeat(-torch.inf))
        if sampling.bad_token_runs:
            barred.add(row, _bad_endings(sequence), repeat(-torch.inf))
        if sequence.guide and (mask := _ruled_out(sequence, logits.shape[1])) is not None:
            masks[row] = mask

    for index, bias in biased.on(logits):
        logits[index] += bias
    for index, penalty in seen.on(logits):
        scores = logits[index]
        logits[index] = torch.where(scores > 0, scores / penalty, scores * penalty)
    for index, penalty in repeated.on(logits):
        logits[index] -= penalty
    for index, _ in allowed.on(logits):
        kept = logits[index]
        rows = upload(sorted(set(allowed.rows)), torch.long, logits.device)
        logits.index_fill_(0, rows, -torch.inf)[index] = kept
    for index, nothing in barred.on(logits):
        logits[index] = nothing
    if masks:
        rows = upload(list(masks), torch.long, logits.device)
        ruled_out = send(torch.stack(list(masks.values())), logits.device)
        logits[rows] = logits[rows].masked_fill_(ruled_out, -torch.inf)


def _bad_endings(sequence: Sequence) -> list[int]:
    """The tokens that would complete a forbidden run."""
    tokens = sequence.token_ids
    return [
        last
        for *lead, last in sequence.request.sampling.bad_token_runs
        if len(lead) <= sequence.generated and tokens[len(tokens) - len(lead) :] == lead
    ]


def _ruled_out(sequence: Sequence, vocabulary: int) -> Tensor | None:
    """None if the grammar has no way on, which its guide then says."""
    assert sequence.guide is not None
    if not (mask := sequence.guide.allowed()):
        return None
    ruled_out = torch.frombuffer(bytearray(mask), dtype=torch.uint8)[:vocabulary] == 0
    ruled_out[list(sequence.request.sampling.eos_token_ids)] = not mask[-1]
    if ruled_out.all():
        sequence.guide.problem = "it allows no token of this model"
        return None
    return ruled_out
