"""Rounds weights to 4 bits for `--quantization int4`, with rounding.h's search for each scale.

A group's weights share a scale, so a column of small weights would be lost beside its neighbours.
Such a column tends to meet large inputs, and so to matter most. Each column is therefore brought to
one size before rounding, and the kernels multiply its input by what it was divided by.

Where the sizes of the inputs have been measured, columns that meet large ones are enlarged further.
Each group is then rotated, so that those few columns do not set its scale.
"""

from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Self

import torch
from torch import Tensor

from ...weights.layouts import FourBit
from ...weights.rounding import Rounding, to_int8
from . import structs
from .library import Kernels

# Closer together near zero, where most weights are. Looking a code up costs the kernels nothing.
TABLE = tuple(map(float, (-34, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29)))
# As matrix.h's OWN_GROUP.
GROUP = 64

# No column is enlarged more than about ten times, since its input would then be lost in turn.
_LEAST_VARIANCE = 0.01
# Rows that one thread measures. It is fixed, so that any number of threads gives the same sums.
_BAND = 128
# Added to each input's relative mean square, since a short trial may leave an input nearly idle.
_LEAST_INPUT = 0.1

# As matrix.h's `rotate_group`.
_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6) / 8


@dataclass(frozen=True, eq=False)
class Balanced(FourBit):
    """A matrix that we rounded. Each weight is also multiplied by its column's scale."""

    # fp32 [..., inputs].
    column_scales: Tensor = field(kw_only=True)
    is_rotated: bool = False

    def rows(self, index: slice | Tensor) -> Self:
        return replace(self, values=self.values[..., index, :], scales=self.scales[..., index, :])

    def widen(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._rotated(super().widen()).mul_(self.column_scales.unsqueeze(-2)).to(dtype)

    def apply(self, inputs: Tensor) -> Tensor:
        plain = FourBit(self.values, self.scales, self.group, self.inputs, self.table)
        return plain.apply(self._rotated(inputs * self.column_scales)).to(inputs.dtype)

    def _rotated(self, rows: Tensor) -> Tensor:
        if not self.is_rotated:
            return rows
        return (rows.unflatten(-1, (-1, GROUP)) @ _HADAMARD).flatten(-2)


def rounding_for(quantization: str, kernels: Kernels) -> Rounding | None:
    return {"int8": to_int8, "int4": partial(to_int4, kernels)}.get(quantization)


def to_int4(kernels: Kernels, rows: Tensor, input_squares: Tensor | None = None) -> Balanced:
    """Rounds a matrix to 4 bits. `input_squares` holds each input's mean square, in any unit."""
    rows, table = rows.contiguous(), torch.tensor(TABLE).to(torch.int8)
    (outputs, inputs), kind = rows.shape, structs.FLOATS[rows.dtype]
    groups = -(-inputs // GROUP)
    task = structs.Rounding(
        rows.data_ptr(), table.data_ptr(), outputs=outputs, inputs=inputs, format=kind, band=_BAND
    )
    bands = torch.zeros(-(-outputs // _BAND), groups * GROUP, dtype=torch.float32)
    task.variances = bands.data_ptr()
    kernels.run("measure_columns", task)
    variances = bands.sum(dim=0)
    factors = (variances / variances[:inputs].mean().clamp(min=1e-30) + _LEAST_VARIANCE).rsqrt()
    if input_squares is not None and inputs % GROUP == 0:
        # These factors give the least expected error in the outputs.
        relative = input_squares / input_squares.mean().clamp(min=1e-30) + _LEAST_INPUT
        factors, task.rotates = (factors * relative.sqrt()).sqrt(), True

    codes = torch.empty(outputs, groups * GROUP // 2, dtype=torch.uint8)
    scales = torch.empty(outputs, groups, dtype=torch.float32)
    task.factors, task.codes, task.scales = (each.data_ptr() for each in (factors, codes, scales))
    kernels.run("round", task)
    codes, columns = codes[:, : (inputs + 1) // 2], 1 / factors[:inputs]
    return Balanced(
        codes,
        scales.bfloat16(),
        GROUP,
        inputs,
        TABLE,
        column_scales=columns,
        is_rotated=bool(task.rotates),
    )
