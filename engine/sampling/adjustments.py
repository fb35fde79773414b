"""Biases, penalties and masks, gathered on the host and applied to a whole batch at a time."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..scheduler.sequence import Sequence
from ..transfer import send, staging, upload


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


class _TokenCounts:
    """The tokens that a sequence's penalties apply to, and how often each is in its output."""

    def __init__(self, sequence: Sequence) -> None:
        prompt = sequence.request.prompt
        seen = dict.fromkeys(prompt if sequence.request.sampling.repetition_penalty != 1 else ())
        self.token_ids, self.counts = array("i", seen), array("f", bytes(4 * len(seen)))
        self._places = dict(zip(seen, range(len(seen)), strict=True))
        self._counted = len(prompt)

    def catch_up(self, tokens: list[int]) -> "_TokenCounts":
        for token_id in tokens[self._counted :]:
            if (place := self._places.setdefault(token_id, len(self.counts))) == len(self.counts):
                self.token_ids.append(token_id)
                self.counts.append(0)
            self.counts[place] += 1
        self._counted = len(tokens)
        return self


def adjust(logits: Tensor, sequences: list[Sequence]) -> None:
    biased, allowed, barred = (_Cells() for _ in range(3))
    penalized: dict[int, Sequence] = {}
    guided: dict[int, Sequence] = {}
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if sampling.logit_bias:
            biased.add(row, sampling.logit_bias, sampling.logit_bias.values())
        if (
            sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        ):
            penalized[row] = sequence
        if sampling.allowed_token_ids:
            allowed.add(row, sampling.allowed_token_ids)
        if sampling.min_tokens and sequence.generated < sampling.min_tokens:
            barred.add(row, sampling.ending_token_ids, repeat(-torch.inf))
        if sampling.bad_token_runs:
            barred.add(row, _bad_endings(sequence), repeat(-torch.inf))
        if sequence.guide and not sequence.guide.problem:
            guided[row] = sequence

    for index, bias in biased.on(logits):
        logits[index] += bias
    if penalized:
        _penalize(logits, penalized)
    for index, _ in allowed.on(logits):
        kept = logits[index]
        rows = upload(sorted(set(allowed.rows)), torch.long, logits.device)
        logits.index_fill_(0, rows, -torch.inf)[index] = kept
    for index, nothing in barred.on(logits):
        logits[index] = nothing
    if guided:
        _mask(logits, guided)


def _penalize(logits: Tensor, by_row: dict[int, Sequence]) -> None:
    counted: list[_TokenCounts] = []
    settings: list[float] = []
    for row, sequence in by_row.items():
        sequence.token_counts, each = (
            sequence.token_counts or _TokenCounts(sequence),
            sequence.request.sampling,
        )
        counted.append(sequence.token_counts.catch_up(sequence.token_ids))
        settings += (row, each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
    sizes, device = [len(each.counts) for each in counted], logits.device
    if not any(sizes):
        return

    def joined(arrays: "Iterable[array[Any]]", dtype: torch.dtype) -> Tensor:
        return send(torch.frombuffer(bytearray().join(arrays), dtype=dtype), device)

    columns = joined((each.token_ids for each in counted), torch.int32)
    counts = joined((each.counts for each in counted), torch.float32)
    by_cell = (
        upload(settings, torch.float32, device)
        .view(-1, 4)
        .repeat_interleave(upload(sizes, torch.long, device), dim=0, output_size=len(counts))
    )
    rows, repetition, presence, frequency = by_cell.unbind(1)
    index = (rows.int(), columns)
    scores = logits[index]
    scores = torch.where(scores > 0, scores / repetition, scores * repetition)
    logits[index] = scores - (presence * (counts > 0) + frequency * counts)


def _mask(logits: Tensor, by_row: dict[int, Sequence]) -> None:
    """Rules out the tokens that grammars forbid. The masks go to the device as bits."""
    guides = [each.guide for each in by_row.values() if each.guide]
    vocabulary, width, device = guides[0].vocabulary, logits.shape[1], logits.device
    assert vocabulary is not None
    size, end = vocabulary.mask_bytes, vocabulary.end_token
    masks = staging((len(guides), size), torch.uint8, device)
    bits, first = masks.numpy(), masks.data_ptr()
    by_endings: dict[tuple[int, ...], list[int]] = {}
    for at, (guide, sequence) in enumerate(zip(guides, by_row.values(), strict=True)):
        guide.write_mask(first + at * size, size)
        by_endings.setdefault(sequence.request.sampling.eos_token_ids, []).append(at)
    # Which of the model's tokens end a job is up to the job.
    may_end = bits[:, end >> 3] >> (end & 7) & 1
    for endings, places in by_endings.items():
        for byte, bit in (divmod(each, 8) for each in endings):
            bits[places, byte] = bits[places, byte] & (255 ^ 1 << bit) | may_end[places] << bit
    bits[:, width >> 3] &= (1 << (width & 7)) - 1
    bits[:, (width >> 3) + 1 :] = 0
    for at in np.flatnonzero(bits.max(axis=1) == 0):
        guides[at].problem = guides[at].problem or "it allows no token of this model"
        bits[at] = 255

    spread = send(masks, device)[:, :, None] & upload(
        [1 << n for n in range(8)], torch.uint8, device
    )
    ruled_out = spread.flatten(1)[:, :width] == 0
    if len(guides) == len(logits):
        logits.masked_fill_(ruled_out, -torch.inf)
    else:
        rows = upload(list(by_row), torch.long, device)
        logits[rows] = logits[rows].masked_fill_(ruled_out, -torch.inf)


def _bad_endings(sequence: Sequence) -> list[int]:
    """The tokens that would complete a forbidden run."""
    tokens = sequence.token_ids
    return [
        last
        for *lead, last in sequence.request.sampling.bad_token_runs
        if len(lead) <= sequence.generated and tokens[len(tokens) - len(lead) :] == lead
    ]
