"""Picks the next token for a batch of sequences.

The random draw is a hash of seed, choice and position. So a job gets the same tokens whatever it
is batched with, and the sampler has no state to save when a job moves to another worker.
"""

import hashlib
import struct
from collections import Counter

import torch
from torch import Tensor

from ..schemas.sampling import Sampling
from .sequence import Sequence

# Below this, dividing by the temperature overflows and the result is greedy anyway.
_GREEDY_BELOW = 1e-5

# top-p nearly always ends within this many tokens, which spares a sort of the whole vocabulary.
_SHORTLIST = 512


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """`logits` is [sequences, vocabulary] in fp32, and is overwritten."""
    for row, sequence in enumerate(sequences):
        _adjust(logits, row, sequence)
    chosen = _argmax(logits)
    rows = [
        row
        for row, sequence in enumerate(sequences)
        if sequence.request.sampling.temperature >= _GREEDY_BELOW
    ]
    if rows:
        chosen[rows] = _draw(logits[rows], [sequences[row] for row in rows])
    return chosen.tolist()


def _argmax(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu":
        # NumPy's is vectorised, and several times quicker.
        return torch.from_numpy(logits.numpy().argmax(axis=-1))
    return logits.argmax(dim=-1)


def _adjust(logits: Tensor, row: int, sequence: Sequence) -> None:
    sampling = sequence.request.sampling
    if sampling.logit_bias:
        logits[row, list(sampling.logit_bias)] += logits.new_tensor([*sampling.logit_bias.values()])
    if sampling.repetition_penalty != 1:
        seen = list(set(sequence.token_ids))
        scores, penalty = logits[row, seen], sampling.repetition_penalty
        logits[row, seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.generated:
        counts = Counter(sequence.token_ids[-sequence.generated :])
        repeats = logits.new_tensor(list(counts.values()))
        logits[row, list(counts)] -= (
            sampling.presence_penalty + sampling.frequency_penalty * repeats
        )
    if sequence.generated < sampling.min_tokens and sampling.ending_token_ids:
        logits[row, list(sampling.ending_token_ids)] = -torch.inf
    if sampling.allowed_token_ids:
        allowed = list(sampling.allowed_token_ids)
        kept = logits[row, allowed]
        logits[row] = -torch.inf
        logits[row, allowed] = kept
    if sampling.bad_token_runs:
        logits[row, _bad_endings(sequence)] = -torch.inf
    if sequence.guide and (mask := sequence.guide.allowed()):
        ruled_out = torch.frombuffer(bytearray(mask), dtype=torch.uint8)[: logits.shape[1]] == 0
        ruled_out[list(sampling.eos_token_ids)] = not mask[-1]
        if ruled_out.all():
            sequence.guide.problem = "it allows no token of this model"
        else:
            logits[row].masked_fill_(ruled_out.to(logits.device), -torch.inf)


def _bad_endings(sequence: Sequence) -> list[int]:
    """The tokens that would complete a forbidden run."""
    tokens = sequence.token_ids
    return [
        last
        for *lead, last in sequence.request.sampling.bad_token_runs
        if len(lead) <= sequence.generated and tokens[len(tokens) - len(lead) :] == lead
    ]


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    settings = [sequence.request.sampling for sequence in sequences]
    temperature = logits.new_tensor([[each.temperature] for each in settings])
    probs = torch.softmax(logits.div_(temperature), dim=-1)
    if any(each.top_k > 0 or each.top_p < 1 or each.min_p > 0 for each in settings):
        probs.masked_fill_(probs < _floor(probs, settings), 0)
    cumulative = probs.cumsum(dim=-1)
    uniform = logits.new_tensor([[_uniform(sequence)] for sequence in sequences])
    picked = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
    return picked.squeeze(1).clamp_(max=logits.shape[1] - 1)


def _floor(probs: Tensor, settings: list[Sampling], shortlist: int = _SHORTLIST) -> Tensor:
    """The least probability that each row keeps after top-k, then top-p, then min-p."""
    vocabulary = probs.shape[1]
    top_k = [each.top_k if 0 < each.top_k < vocabulary else 0 for each in settings]
    width = min(vocabulary, max(shortlist, *top_k))
    best = probs.topk(width, dim=-1).values
    mass = best.cumsum(dim=-1)

    k = torch.tensor(top_k, device=probs.device).unsqueeze(1)
    last = (k - 1).clamp(min=0)
    top_p = probs.new_tensor([[each.top_p] for each in settings])
    wanted = top_p * torch.where(k > 0, mass.gather(1, last), 1.0)
    end = torch.searchsorted(mass, wanted)

    floor = best[:, :1] * probs.new_tensor([[each.min_p] for each in settings])
    floor = floor.maximum(best.gather(1, last) * (k > 0))
    floor = floor.maximum(best.gather(1, end.clamp(max=width - 1)) * (top_p < 1))
    if width < vocabulary:
        longer = ((end == width) & (top_p < 1)).squeeze(1).nonzero().squeeze(1).tolist()
        if longer:
            floor[longer] = _floor(probs[longer], [settings[row] for row in longer], vocabulary)
    return floor


def _uniform(sequence: Sequence) -> float:
    """In (0, 1], and exact in fp32. Zero would pick the first token even if it was ruled out."""
    request = sequence.request
    key = struct.pack("<qII", request.sampling.seed, request.draw, sequence.generated)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=3).digest()) + 1) / 2**24
