"""Rounds a model's wide weights to 8 or 4 bits at start-up, as `--quantization` asks.

The model is then like one from a quantized checkpoint, so a back end sees only layouts.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .calibration import input_squares
from .layouts import EightBit, Layout, Matrix, Wide, stack
from .mapped import release
from .stand_in import StandIn, large_weights, stand_in, stand_ins

# From a whole matrix in any float type, which may be too large to widen at once.
# One that is calibrated takes the mean squares of the matrix's inputs too.
Rounding = Callable[..., Layout]


# A router's choice is all or nothing, and a recurrent layer's gates compound, so these few
# weights are never rounded.
_DELICATE = re.compile(r"router|(\.|_)gate\.weight$|\.in_proj_(a|b|ba)\.weight$")


def to_int8(rows: Tensor) -> EightBit:
    values, first = rows.new_empty(rows.shape, dtype=torch.int8), 0
    steps = rows.new_empty(len(rows), 1, dtype=torch.float32)
    for piece in (each.widen() for each in Wide(rows).pieces()):
        own, first = slice(first, first + len(piece)), first + len(piece)
        steps[own] = piece.abs().amax(dim=1, keepdim=True).clamp_(min=1e-20) / 127
        values[own] = (piece / steps[own]).round_()
    return EightBit(values, steps, rows.shape[1])


def rounded(matrix: Matrix, rounding: Rounding) -> Matrix:
    if len(matrix.shape) == 3:
        return stack([rounded(matrix.expert(at), rounding) for at in range(matrix.shape[0])])
    return rounding(matrix.values if isinstance(matrix, Wide) else matrix.widen())


def round_model(
    model: Any, rounding: Rounding, with_towers: bool = True, calibrates: bool = False
) -> None:
    """Rounds a model's wide weights in place, and leaves those that the checkpoint quantized.

    Only the decoder's layers get `rounding`. The head gets 8 bits, since its errors reach the
    logits undiluted, and so does a tower. A table stays wide unless it is also the head, because a
    step reads only a few of its rows.

    With `calibrates`, the layers' inputs are measured first. Experts are rounded before that and
    without it, since each sees too few tokens, and all of them might not fit in memory while wide.
    """
    weights = stand_ins(model)
    head = getattr(model.get_output_embeddings(), "weight", None)
    tables = {stand_in(each) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    layers = {stand_in(module, name) for _, module, name in large_weights(model.get_decoder())}
    waiting: dict[StandIn, Wide] = {}
    for path, weight in weights.items():
        is_wanted = weight not in tables and (with_towers or weight in layers)
        if not (weight is head or is_wanted) or _DELICATE.search(path):
            continue
        if isinstance(wide := weight.matrix, Wide):
            is_layer = weight in layers and weight is not head
            if calibrates and is_layer and len(wide.shape) == 2:
                waiting[weight] = wide
                continue
            weight.matrix = rounded(wide, rounding if is_layer else to_int8)
            release(wide.values)
    squares = input_squares(model, waiting) if waiting else {}
    while waiting:
        weight, wide = waiting.popitem()
        weight.matrix = rounding(wide.values, squares.get(weight))
        release(wide.values)
