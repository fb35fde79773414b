"""Picks the next token for a batch of sequences.

The random draw is a hash of seed, choice and position. So a job gets the same tokens whatever it
is batched with, and the sampler has no state to save when a job moves to another worker.

The draw is a race, also known as Gumbel-max: each candidate's probability is divided by its own
exponential noise, and the largest wins. Rounding changes the winner only when the first two are
nearly level, whereas it shifts every boundary of a running sum. To need little noise, there are
three heats: among sections of the vocabulary, the winner's stretches, and that winner's tokens.
"""

import hashlib
import struct

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...schemas.inference.sampling import Sampling
from ..scheduler.sequence import Sequence
from ..transfer import send, upload
from .adjustments import adjust

# Below this, dividing by the temperature overflows and the result is greedy anyway.
_GREEDY_BELOW = 1e-5

# Tokens in a stretch, and stretches in a section.
_HEAT = 64

# On the host, top-p looks first above this probability.
_LIKELY = 5e-5
# On a device, a row that may keep more tokens than this is sorted whole.
_SHORTLIST = 1024


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Picks a token for each row of `logits`, which is in fp32 and is overwritten.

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
    if probs.is_cpu:
        for row, each in zip(probs.numpy(), settings, strict=True):
            if floor := _floor_on_host(row, each):
                row *= row >= floor
    else:
        truncate_on_device(probs, settings)
    return _race(probs, sequences)


def _race(probs: Tensor, sequences: list[Sequence]) -> Tensor:
    tokens = _in_heats(probs)
    stretches = _in_heats(tokens.sum(dim=2))
    sections = stretches.sum(dim=2)
    noise = send(_noise(sequences, 2 * _HEAT + sections.shape[1]), probs.device)
    rows = torch.arange(len(probs), device=probs.device)
    section = sections.div_(noise[:, 2 * _HEAT :]).argmax(dim=1)
    stretch = stretches[rows, section].div_(noise[:, _HEAT : 2 * _HEAT]).argmax(dim=1)
    stretch.add_(section, alpha=_HEAT)
    token = tokens[rows, stretch].div_(noise[:, :_HEAT]).argmax(dim=1)
    return token.add_(stretch, alpha=_HEAT)


def _in_heats(masses: Tensor) -> Tensor:
    """[rows, heats, candidates]. The last heat is filled with zeros, which never win."""
    lacking = -masses.shape[1] % _HEAT
    return (pad(masses, (0, lacking)) if lacking else masses).unflatten(1, (-1, _HEAT))


def _noise(sequences: list[Sequence], count: int) -> Tensor:
    """Exponentially distributed numbers for each sequence's next token, all above zero."""
    keys = (
        struct.pack("<qII", each.request.sampling.seed, each.request.draw, each.generated)
        for each in sequences
    )
    words = np.frombuffer(b"".join(hashlib.shake_128(key).digest(4 * count) for key in keys), "<u4")
    return torch.from_numpy(-np.log((words + 0.5) * 2.0**-32).astype(np.float32)).view(-1, count)


def truncate_on_device(probs: Tensor, settings: list[Sampling]) -> None:
    """Zeroes what top-k, top-p and min-p rule out. Only the rows that need a sort get one."""
    vocabulary = probs.shape[1]
    shortlisted: dict[int, int] = {}
    whole: dict[int, int] = {}
    for row, each in enumerate(settings):
        if 0 < each.top_k < vocabulary:
            (shortlisted if each.top_k <= _SHORTLIST else whole)[row] = each.top_k
        elif each.top_p < 1:
            # To learn whether a shortlist was long enough, the host would have to wait.
            whole[row] = vocabulary
        elif each.min_p:
            shortlisted[row] = 1
    if not (shortlisted or whole):
        return
    floors = probs.new_zeros((len(probs), 1))
    for widths in filter(None, (shortlisted, whole)):
        index = upload(list(widths), torch.long, probs.device)
        own = probs if len(widths) == len(probs) else probs[index]
        best = own.sort(descending=True) if widths is whole else own.topk(max(widths.values()))
        floors[index] = _floors(best.values, [settings[row] for row in widths], vocabulary)
    probs.masked_fill_(probs < floors, 0)


def _floors(best: Tensor, settings: list[Sampling], vocabulary: int) -> Tensor:
    """The least probability that each row keeps, given its largest ones in falling order."""
    top_k = [each.top_k if 0 < each.top_k < vocabulary else 0 for each in settings]
    mass = best.cumsum(dim=-1)

    k = upload(top_k, torch.long, best.device).unsqueeze(1)
    last = (k - 1).clamp(min=0)
    top_p = _column([each.top_p for each in settings], best)
    wanted = top_p * mass.gather(1, last).masked_fill_(k == 0, 1)
    end = torch.searchsorted(mass, wanted)

    floor = best[:, :1] * _column([each.min_p for each in settings], best)
    floor = floor.maximum(best.gather(1, last) * (k > 0))
    return floor.maximum(best.gather(1, end.clamp(max=best.shape[1] - 1)) * (top_p < 1))


def _floor_on_host(probs: np.ndarray, settings: Sampling) -> float:
    """The least probability that the row keeps, found with no sort of the whole vocabulary."""
    top_k, wanted = settings.top_k, settings.top_p
    floor = probs.max() * settings.min_p if settings.min_p else 0.0
    if 0 < top_k < len(probs):
        best = np.partition(probs, -top_k)[-top_k:]
        floor, wanted = max(floor, best.min()), wanted * best.sum()
    elif wanted < 1:
        best = probs.compress(probs >= _LIKELY)
        if best.sum() < wanted:
            # All the tokens below this together weigh less than top-p leaves out.
            best = probs.compress(probs >= (1 - wanted) / len(probs))
    else:
        return floor
    if settings.top_p < 1 and len(best):
        best = np.sort(best)[::-1]
        floor = max(floor, best[min(best.cumsum(dtype=float).searchsorted(wanted), len(best) - 1)])
    return floor
