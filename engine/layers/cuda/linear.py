"""Linear layers on a GPU. They use torch's kernels where those fit, and else `matmul.py`."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ...weights.layouts import FourBit, Layout, Wide, can_fuse, fuse
from ...weights.linear import Linear
from .matmul import TILINGS, multiply, widen
from .routing import Groups

# With more rows than this, it pays to widen a narrow matrix for cuBLAS, unless it is very large.
WIDEN_ABOVE_ROWS, _MOST_WIDENED = 256, 2**28


class Dense:
    """Linear layers side by side, with their adapters. Neighbours of one layout are fused."""

    def __init__(self, linears: list[Linear], dtype: torch.dtype) -> None:
        runs: list[list[Linear]] = []
        for each in linears:
            if runs and can_fuse([*runs[-1][0].matrices, *each.matrices]):
                runs[-1].append(each)
            else:
                runs.append([each])
        self._parts = [_settled(Linear.beside(run), dtype) for run in runs]
        spans = pairwise(accumulate((each.out_features for each in linears), initial=0))
        loras = [(e.lora, span) for e, span in zip(linears, spans, strict=True) if e.lora]
        # The parts' A matrices take the same inputs, and so are fused. Each B has its own outputs.
        self.lora_a = fuse([Wide(lora.a) for lora, _ in loras]) if loras else None
        self._lora_bs = [(Wide(lora.b), slice(*span)) for lora, span in loras]

    def __call__(self, inputs: Tensor, adapters: Groups | None = None) -> Tensor:
        products = [_product(inputs, *each) for each in self._parts]
        outputs = products[0] if len(products) == 1 else torch.cat(products, dim=1)
        self._adapt(outputs, inputs, adapters, 1)
        return outputs

    def add_to(self, total: Tensor, inputs: Tensor, adapters: Groups | None, scale: float) -> None:
        ((matrix, bias),) = self._parts
        _product(inputs, matrix, bias, total, scale)
        self._adapt(total, inputs, adapters, scale)

    def _adapt(self, total: Tensor, inputs: Tensor, adapters: Groups | None, scale: float) -> None:
        """Adds the adapters' outputs. Each is like an expert that all of its tokens have chosen."""
        if not (adapters and isinstance(self.lora_a, Wide)):
            return
        narrow = multiply(inputs, self.lora_a, groups=adapters, gathers=True)
        parts = narrow.split([matrix.shape[-1] for matrix, _ in self._lora_bs], dim=1)
        for part, (matrix, outputs) in zip(parts, self._lora_bs, strict=True):
            multiply(part, matrix, groups=adapters, into=total[:, outputs], scale=scale)


class Stack:
    """A matrix for each expert."""

    def __init__(self, linear: Linear, dtype: torch.dtype) -> None:
        self._matrix, self._bias = matrix, bias = _settled(linear, dtype)
        self.experts, outputs, inputs = matrix.shape
        is_plain = isinstance(matrix, Wide) and bias is None and not (outputs % 8 or inputs % 8)
        self._suits_torch = is_plain and has_grouped_mm(matrix.device, dtype)

    def __call__(self, inputs: Tensor, groups: Groups, gathers: bool, is_large: bool) -> Tensor:
        """The result is in the groups' order, and so are the inputs unless it `gathers` them."""
        if not (is_large and self._suits_torch):
            return multiply(inputs, self._matrix, self._bias, groups, gathers)
        inputs = inputs.index_select(0, groups.rows) if gathers else inputs
        return functional.grouped_mm(inputs, self._matrix.values.mT, offs=groups.ends)


def row_counts() -> list[int]:
    """Numbers of rows whose products, between them, use every kernel that one matrix can."""
    return [1, *(most + 1 for most in (*list(TILINGS)[:-1], WIDEN_ABOVE_ROWS))]


def has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's grouped product works here without reading the groups' sizes back."""
    is_bf16 = device.type == "cuda" and dtype is torch.bfloat16
    return is_bf16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _settled(linear: Linear, dtype: torch.dtype) -> tuple[Layout, Tensor | None]:
    """A layer's matrix as the kernels read it, and its bias. The model shares that memory."""
    matrix, bias = linear.matrix(), linear.bias()
    assert isinstance(matrix, Layout)
    if isinstance(matrix, Wide):
        matrix = Wide(matrix.widen(dtype))
    linear.adopt(matrix := matrix.map(Tensor.contiguous))
    return matrix, bias if bias is None else bias.to(dtype)


def _product(
    inputs: Tensor,
    matrix: Layout,
    bias: Tensor | None,
    into: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    if isinstance(matrix, FourBit) and matrix.order is not None:
        inputs, matrix = inputs.index_select(1, matrix.order), replace(matrix, order=None)
    if isinstance(matrix, Wide):
        wide = matrix.values
    elif len(inputs) > WIDEN_ABOVE_ROWS and matrix.shape[0] * matrix.shape[1] <= _MOST_WIDENED:
        wide = widen(matrix, inputs.dtype)
    else:
        return multiply(inputs, matrix, bias, into=into, scale=scale)
    if into is None:
        return functional.linear(inputs, wide, bias)
    into.addmm_(inputs, wide.T, alpha=scale)
    return into if bias is None else into.add_(bias, alpha=scale)
