"""Picks the next token for a batch of sequences.

The random draw is a hash of seed, choice and position. So a job gets the same tokens whatever it
is batched with, and the sampler has no state to save when a job moves to another worker.
"""

import hashlib
import struct

import torch
from torch import Tensor

from ...schemas.sampling import Sampling
from ..scheduler.sequence import Sequence
from ..transfer import upload
from .adjustments import adjust

# Below this, dividing by the temperature overflows and the result is greedy anyway.
_GREEDY_BELOW = 1e-5

# top-p nearly always ends within this many tokens, which spares a sort of the whole vocabulary.
_SHORTLIST = 512


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """`logits` is [sequences, vocabulary] in fp32, and is overwritten.

    The tokens stay on the logits' device, and nothing here waits for it.
    """
    adjust(logits, sequences)
    rows = [
        row
        for row, sequence in enumerate(sequences)
        if sequence.request.sampling.temperature >= _GREEDY_BELOW
    ]
    if rows and len(rows) == len(sequences):
        return _draw(logits, sequences)
    chosen = _argmax(logits)
    if rows:
        index = upload(rows, torch.long, logits.device)
        chosen[index] = _draw(logits[index], [sequences[row] for row in rows])
    return chosen


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:
        # NumPy's is vectorised, and several times quicker.
        return torch.from_numpy(logits.numpy().argmax(axis=-1))
    return logits.argmax(dim=-1)


def _column(values: list[float], like: Tensor) -> Tensor:
    return upload(values, like.dtype, like.device).unsqueeze(1)


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    settings = [sequence.request.sampling for sequence in sequences]
    temperature = _column([each.temperature for each in settings], logits)
    probs = torch.softmax(logits.div_(temperature), dim=-1)
    if any(each.top_k > 0 or each.top_p < 1 or each.min_p > 0 for each in settings):
        probs.masked_fill_(probs < _floor(probs, settings), 0)
    cumulative = _running_sum(probs)
    uniform = _column(list(map(_uniform, sequences)), logits)
    picked = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
    return picked.squeeze(1).clamp_(max=logits.shape[1] - 1)


def _running_sum(probs: Tensor) -> Tensor:
    if probs.is_cpu:
        return probs.cumsum(dim=-1)
    # A GPU adds in a tree, so in floats the sum could rise at a token that is ruled out.
    return (probs * 2**40).long().cumsum(dim=-1).float()


def _floor(probs: Tensor, settings: list[Sampling], shortlist: int = _SHORTLIST) -> Tensor:
    """The least probability that each row keeps after top-k, then top-p, then min-p."""
    vocabulary = probs.shape[1]
    top_k = [each.top_k if 0 < each.top_k < vocabulary else 0 for each in settings]
    open_ended = any(each.top_p < 1 and not k for each, k in zip(settings, top_k, strict=True))
    if open_ended and not probs.is_cpu:
        # To learn whether the shortlist was long enough, the host would have to wait.
        shortlist = vocabulary
    width = min(vocabulary, max(shortlist, *top_k))
    best = probs.topk(width, dim=-1).values
    mass = best.cumsum(dim=-1)

    k = upload(top_k, torch.long, probs.device).unsqueeze(1)
    last = (k - 1).clamp(min=0)
    top_p = _column([each.top_p for each in settings], probs)
    wanted = top_p * mass.gather(1, last).masked_fill_(k == 0, 1)
    end = torch.searchsorted(mass, wanted)

    floor = best[:, :1] * _column([each.min_p for each in settings], probs)
    floor = floor.maximum(best.gather(1, last) * (k > 0))
    floor = floor.maximum(best.gather(1, end.clamp(max=width - 1)) * (top_p < 1))
    if open_ended and width < vocabulary:
        longer = ((end == width) & (top_p < 1)).squeeze(1).nonzero().squeeze(1).tolist()
        if longer:
            floor[longer] = _floor(probs[longer], [settings[row] for row in longer], vocabulary)
    return floor


def _uniform(sequence: Sequence) -> float:
    """In (0, 1], and exact in fp32. Zero would pick the first token even if it was ruled out."""
    request = sequence.request
    key = struct.pack("<qII", request.sampling.seed, request.draw, sequence.generated)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=3).digest()) + 1) / 2**24
