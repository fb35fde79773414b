"""Lays weights out as matrix.h describes, and keeps the memory that the kernels point into."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...weights.layouts import EightBit, FourBit, Layout, Matrix, Wide, unpack_nibbles
from ...weights.linear import Linear
from ...weights.mapped import release
from ...weights.rounding import Rounding, rounded
from . import structs
from .library import Kernels
from .memory import Arena, rounded_up, trim_heap
from .packed import Packed
from .rounding import Balanced
from .structs import Format

# Of matrix.h.
_STRIP, _LONGEST_BLOCK = 16, 128
# Of adapters.h.
_RANKS = 4
_WEIGHTS_AT_ONCE = 2**20
_WORTH_TRIMMING = 1024 * 1024
_FLOATS = {kind: dtype for dtype, kind in structs.FLOATS.items()}
_BITS = dict(zip(Format, (32, 16, 16, 8, 8, 8, 4), strict=True))
_NAMES = {Format.INT8: "int8", Format.SCALED_INT8: "int8", Format.SCALED_FP8: "fp8"}


class Packer:
    """Packs weights for the kernels. With `rounding`, it rounds its copies of wide layers."""

    def __init__(self, kernels: Kernels, rounding: Rounding | None = None) -> None:
        self.kernels = kernels
        self._rounding = rounding
        self._lanes = kernels.lanes
        self._arena = Arena()
        self._memory: list[Any] = []
        self._orders: dict[bytes, int] = {}
        self._formats: set[Format] = set()

    @property
    def name(self) -> str:
        return f"native kernels, {32 * self._lanes}-bit vectors{self.note}"

    @property
    def note(self) -> str:
        """The narrowest weights that have been packed, as a suffix for a runner's name."""
        narrowest = max(self._formats, default=Format.FP32)
        name = "int4" if narrowest is Format.NIBBLES else _NAMES.get(narrowest)
        return f", {name} weights" if name else ""

    def pack(self, matrix: Matrix) -> Packed:
        if not isinstance(matrix, Packed):
            layout = matrix if isinstance(matrix, Layout) else Wide(matrix.widen())
            is_stack = len(layout.shape) == 3
            experts = map(layout.expert, range(layout.shape[0])) if is_stack else [layout]
            matrix = Packed(self.kernels, tuple(map(self._packed, experts)), is_stack, self._memory)
            if layout.nbytes >= _WORTH_TRIMMING:
                release(layout.values)
                trim_heap()
        self._formats.add(Format(matrix.matrices[0].format))
        return matrix

    def linear(self, linears: Sequence[Linear]) -> structs.Linear:
        """Packs linear layers side by side, as one."""
        columns = [self._parts(each) for each in linears]
        return structs.Linear(
            parts=self.array([part for expert in zip(*columns, strict=True) for part in expert]),
            count=len(linears),
            experts=len(columns[0]),
            inputs=linears[0].in_features,
            outputs=sum(each.out_features for each in linears),
        )

    def keep(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
        """Keeps a copy of a tensor, and returns its address."""
        kept = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        self._memory.append(kept)
        return kept.data_ptr()

    def array(self, items: Sequence[ctypes.Structure]) -> int:
        """Keeps a copy of structs of one type, and returns its address."""
        self._memory.append(kept := (type(items[0]) * len(items))(*items))
        return ctypes.addressof(kept)

    def _parts(self, linear: Linear) -> list[structs.Part]:
        """A linear layer's packed parts, one for each expert."""
        matrix = linear.matrix()
        if self._rounding and isinstance(matrix, Wide):
            matrix = rounded(matrix, self._rounding)
        packed = self.pack(matrix)
        self._memory.append(packed.memory)
        bias, adapters = linear.bias(), None
        if lora := linear.lora:
            adapters = self.array(list(map(self._adapter, lora.a, lora.b)))
        biases = None if bias is None else bias.view(len(packed.matrices), -1)
        return [
            structs.Part(matrix, None if biases is None else self.keep(biases[at]), adapters)
            for at, matrix in enumerate(packed.matrices)
        ]

    def _adapter(self, a: Tensor, b: Tensor) -> structs.Adapter:
        """Packs an adapter without the ranks that only pad it to the highest among the adapters."""
        used = b.any(dim=0)
        a, b, lanes = _padded(a[used], _RANKS, self._lanes), b.T[used], self._lanes
        if not len(a):
            return structs.Adapter()
        a = a.unflatten(0, (-1, _RANKS)).unflatten(2, (-1, lanes)).transpose(1, 2)
        b = _padded(b, _RANKS, _RANKS * lanes).unflatten(1, (-1, _RANKS * lanes)).transpose(0, 1)
        places = [self._arena.take(4 * e.numel()).view(torch.float32).view(e.shape) for e in (a, b)]
        self._memory += places
        return structs.Adapter(
            places[0].copy_(a).data_ptr(), places[1].copy_(b).data_ptr(), rank=b.shape[1]
        )

    def _packed(self, layout: Layout) -> structs.Matrix:
        """Packs one matrix, a few panels at a time."""
        (outputs, inputs), panel = layout.shape, 2 * self._lanes
        group = getattr(layout, "group", inputs)
        if group < inputs and group % _STRIP:
            return self._packed(Wide(layout.widen()))
        kind, group = _format(layout), rounded_up(min(group, inputs), _STRIP)
        made = structs.Matrix(inputs=inputs, outputs=outputs, format=kind, group=group)
        made.depth = rounded_up(inputs, group)
        gains, headers = self._scaling(layout, made)
        made.gains = None if gains is None else self.keep(gains)
        header_bytes = 2 * panel * len(headers)
        group_bytes = header_bytes + group * panel * _BITS[kind] // 8
        made.panel_bytes = made.depth // group * group_bytes
        memory = self._arena.take(-(-outputs // panel) * made.panel_bytes)
        self._memory.append(memory)
        made.weights, groups = memory.data_ptr(), memory.view(-1, made.depth // group, group_bytes)
        for at, header in enumerate(headers):
            header = (
                _padded(header, panel, 1).unflatten(0, (-1, 2, self._lanes)).permute(0, 3, 2, 1)
            )
            _fill(groups[:, :, 2 * panel * at : 2 * panel * (at + 1)], header.to(torch.int16))
        step = max(1, _WEIGHTS_AT_ONCE // made.depth // panel)
        for at in range(0, len(groups), step):
            rows = layout.values[at * panel : (at + step) * panel]
            _fill(groups[at : at + step, :, header_bytes:], self._panels(rows, made))
        return made

    def _panels(self, rows: Tensor, made: structs.Matrix) -> Tensor:
        """Some rows' weights in the kernels' order, as [panel, group, ...]."""
        kind = Format(made.format)
        if kind in _FLOATS:
            rows = rows.to(_FLOATS[kind])
        else:
            rows = unpack_nibbles(rows) if kind is Format.NIBBLES else rows.view(torch.uint8)
        rows = _padded(rows[:, : made.inputs], 2 * self._lanes, made.depth)
        if kind is Format.NIBBLES:
            fours = rows.contiguous().view(torch.int32)
            rows = fours[:, ::2] | fours[:, 1::2] << 4
        elif kind in (Format.SCALED_INT8, Format.SCALED_FP8):
            rows = rows.contiguous().view(torch.int16)
        # [panel, vector, lane, group, within the group]
        panels = rows.unflatten(0, (-1, 2, self._lanes)).unflatten(
            3, (made.depth // made.group, -1)
        )
        if kind is Format.INT8:
            return panels.unflatten(4, (-1, 2)).permute(0, 3, 4, 2, 5, 1)
        return panels.permute(0, 3, 4, *((2, 1) if kind is Format.BF16 else (1, 2)))

    def _scaling(self, layout: Layout, made: structs.Matrix) -> tuple[Tensor | None, list[Tensor]]:
        """Each output's gain, and the [outputs, groups] numbers that lead each group."""
        if not isinstance(layout, EightBit | FourBit):
            return None, []
        scales, zeros = layout.scales.float(), []
        if made.format == Format.INT8:
            return scales, []
        if isinstance(layout, FourBit):
            scales = scales * self._set_codes(layout, made)
            scales = scales if layout.gains is None else scales * layout.gains
            zeros = [] if layout.zeros is None else [layout.zeros]
        elif made.format == Format.SCALED_FP8:
            scales = scales * 256
        # A power of two, so that scales which were stored in 16 bits or fewer stay exact.
        gains = (
            (scales.abs().amax(dim=1, keepdim=True) / 32767).clamp(min=1e-30).log2().ceil().exp2()
        )
        return gains, [(scales / gains).round().clamp(-32767, 32767), *zeros]

    def _set_codes(self, layout: FourBit, made: structs.Matrix) -> float:
        """Gives the matrix a table of small whole numbers, and returns the value of one unit."""
        table = layout.table or range(-8, 8)
        unit = next(each for each in (1, 0.5) if all(value % each == 0 for value in table))
        whole = [int(value / unit) for value in table]
        made.offset, made.has_zeros = max(map(abs, whole)), layout.zeros is not None
        if made.has_zeros:
            whole, made.offset = list(range(16)), 16
        assert max(whole) + made.offset < 128
        made.table[:] = [value + made.offset for value in whole] * 4
        made.block = math.gcd(made.group, _LONGEST_BLOCK)
        # A checkpoint should give its maker's results. Our own rounding errs far more than a byte.
        if isinstance(layout, Balanced):
            made.is_rough, made.column_scales = True, self.keep(layout.column_scales)
            made.is_rotated = layout.is_rotated
        if layout.order is not None:
            # Layers with equal orders then share their rounded inputs.
            key = layout.order.int().numpy().tobytes()
            if key not in self._orders:
                self._orders[key] = self.keep(layout.order, torch.int32)
            made.order = self._orders[key]
        return unit


def _format(layout: Layout) -> Format:
    if isinstance(layout, FourBit):
        return Format.NIBBLES
    if isinstance(layout, EightBit):
        if layout.values.dtype != torch.int8:
            return Format.SCALED_FP8
        return Format.INT8 if layout.scales.shape[-1] == 1 else Format.SCALED_INT8
    if layout.values.dtype != torch.float32:
        return structs.FLOATS[layout.values.dtype]
    is_narrow = all(torch.equal(e.bfloat16().float(), e) for e in layout.values.split(1024))
    return Format.BF16 if is_narrow else Format.FP32


def _padded(matrix: Tensor, *units: int) -> Tensor:
    """A matrix padded with zeros to a multiple of each unit."""
    rows, columns = (-size % unit for size, unit in zip(matrix.shape, units, strict=True))
    return pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _fill(memory: Tensor, source: Tensor) -> None:
    memory.view(source.dtype).view(source.shape).copy_(source)
