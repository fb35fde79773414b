"""The few ways in which a matrix is held in memory. Every checkpoint format is decoded to one.

A matrix is [outputs, inputs], or [experts, outputs, inputs] for a stack of experts. The torch code
here is the reference and the slow path. A back end repacks a layout into a `Matrix` of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

# Widened weights are worked on in pieces of about this many, so that they stay in a CPU's cache.
_CPU_PIECE, _GPU_PIECE = 2**19, 2**26

# What the codes of a 4-bit float stand for.
E2M1 = tuple(sign * each for sign in (1, -1) for each in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


class Matrix(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def widen(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """All of it as plain numbers. The result may be the matrix's own memory."""

    @abstractmethod
    def rows(self, index: slice | Tensor) -> "Matrix":
        """The matrix of some of its outputs, for every expert."""

    @abstractmethod
    def expert(self, index: int) -> "Matrix": ...

    def apply(self, inputs: Tensor) -> Tensor:
        """The product of [..., inputs] with one matrix, in the type of the inputs."""
        # Small products kept between the widened pieces would fragment the heap.
        result, first = inputs.new_empty(*inputs.shape[:-1], self.shape[-2]), 0
        for each in self.pieces():
            end = first + each.shape[-2]
            result[..., first:end], first = functional.linear(inputs, each.widen(inputs.dtype)), end
        return result

    def pieces(self) -> Iterator["Matrix"]:
        """Its rows in order, in runs that are small enough to widen."""
        step = max(1, (_CPU_PIECE if self.device.type == "cpu" else _GPU_PIECE) // self.shape[-1])
        return (self.rows(slice(at, at + step)) for at in range(0, self.shape[-2], step))


@dataclass(frozen=True, eq=False)
class Layout(Matrix):
    """A matrix in plain tensors, each of which is [..., outputs, something] apart from `order`."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for two layouts whose tensors can be joined."""
        traits = (each.dtype if isinstance(each, Tensor) else each for each in vars(self).values())
        return (type(self), self.shape[-1], *traits)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(each) for name, each in self.tensors.items()})

    def rows(self, index: slice | Tensor) -> Self:
        by_row = {name: each for name, each in self.tensors.items() if name != "order"}
        return replace(self, **{name: each[..., index, :] for name, each in by_row.items()})

    def expert(self, index: int) -> Self:
        return self.map(lambda each: each[index])


@dataclass(frozen=True, eq=False)
class Wide(Layout):
    """A matrix in fp32, bf16 or fp16. It may be a transposed view, or lie in a mapped file."""

    def widen(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.values.to(dtype)

    def apply(self, inputs: Tensor) -> Tensor:
        if inputs.dtype == self.values.dtype:
            return functional.linear(inputs, self.values)
        return super().apply(inputs)


@dataclass(frozen=True, eq=False)
class EightBit(Layout):
    """A matrix in which weight = value x scale, and `values` is int8 or float8_e4m3fn."""

    # fp32 [..., outputs, groups]. A scale for a block or a whole tensor is repeated for each row.
    scales: Tensor
    # How many inputs share a scale. The last group may be short.
    group: int

    def widen(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return _scaled(self.values.float(), self.scales, self.group).to(dtype)


@dataclass(frozen=True, eq=False)
class FourBit(Layout):
    """weight = (code - zero) x scale x gain, or with a table, table[code] x scale x gain.

    `values` is uint8 [..., outputs, inputs / 2, rounded up], and a byte's low nibble comes first.
    """

    # [..., outputs, groups], in fp16, bf16, fp32 or float8_e4m3fn. They may be negative.
    scales: Tensor
    # How many inputs share a scale. The last group may be short.
    group: int
    inputs: int
    # 16 numbers, such as `E2M1`.
    table: tuple[float, ...] | None = None
    # uint8, shaped as `scales`. None stands for 8.
    zeros: Tensor | None = None
    # fp32 [..., outputs, 1]. None stands for 1.
    gains: Tensor | None = None
    # int32 [..., inputs]. Column k of the codes multiplies input `order[k]`. None stands for k.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.inputs)

    @property
    def is_e2m1(self) -> bool:
        return self.table == E2M1

    def codes(self) -> Tensor:
        """uint8 [..., outputs, inputs], from 0 to 15."""
        return unpack_nibbles(self.values)[..., : self.inputs]

    def widen(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scales = self.scales.float()
        if self.is_e2m1:
            # Its bits, put at these places in an fp16, give the same number over 2^14.
            bits = self.codes().to(torch.int16)
            wide = ((bits & 7) << 9 | (bits & 8) << 12).view(torch.float16).float().mul_(2**14)
        elif self.table:
            # A byte's two floats are looked up as one word, which is many times quicker.
            table = torch.tensor(self.table, dtype=torch.float32, device=self.device)
            pairs = torch.cartesian_prod(table, table).flip(1).view(torch.int64).flatten()
            wide = pairs.index_select(0, self.values.flatten().int()).view(torch.float32)
            wide = wide.view(*self.shape[:-1], -1)[..., : self.inputs]
        elif self.zeros is None:
            wide = self.codes().float().sub_(8)
        else:
            wide = self.codes().float().sub_(_spread(self.zeros, self.group, self.inputs))
        wide = _scaled(wide, scales if self.gains is None else scales * self.gains, self.group)
        if self.order is not None:
            places = self.order.long().unsqueeze(-2).expand_as(wide)
            wide = torch.empty_like(wide).scatter_(-1, places, wide)
        return wide.to(dtype)


def can_fuse(matrices: Sequence[Matrix]) -> bool:
    """Whether `fuse` keeps them as narrow as they are."""
    first = matrices[0]
    if not _are_alike(matrices):
        return False
    if not isinstance(first, FourBit) or (order := first.order) is None:
        return True
    return all(torch.equal(order, vars(each)["order"]) for each in matrices)


def fuse(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with all of their outputs, in order. It is wide if their layouts differ."""
    if len(matrices) == 1:
        return matrices[0]
    layouts = _layouts(matrices, can_fuse(matrices))
    names = layouts[0].tensors.keys() - {"order"}
    joined = {name: torch.cat([each.tensors[name] for each in layouts], dim=-2) for name in names}
    return replace(layouts[0], **joined)


def stack(matrices: Sequence[Matrix]) -> Layout:
    """A stack of these experts. It is wide if their layouts differ."""
    layouts = _layouts(matrices, _are_alike(matrices))
    names = layouts[0].tensors
    return replace(layouts[0], **{n: torch.stack([e.tensors[n] for e in layouts]) for n in names})


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs uint8 codes in pairs, along the last dimension."""
    codes = functional.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def unpack_nibbles(pairs: Tensor) -> Tensor:
    # Each byte becomes two in one pass, which is several times quicker than interleaving them.
    words = pairs.to(torch.int16, memory_format=torch.contiguous_format)
    return ((words | words << 4) & 0x0F0F).view(torch.uint8)


def _are_alike(matrices: Sequence[Matrix]) -> bool:
    kinds = {each.kind if isinstance(each, Layout) else None for each in matrices}
    return len(kinds) == 1 and None not in kinds


def _layouts(matrices: Sequence[Matrix], are_alike: bool) -> list[Layout]:
    return [e if are_alike and isinstance(e, Layout) else Wide(e.widen()) for e in matrices]


def _scaled(wide: Tensor, scales: Tensor, group: int) -> Tensor:
    if wide.shape[-1] % group:
        return wide.mul_(_spread(scales, group, wide.shape[-1]))
    return wide.unflatten(-1, (-1, group)).mul_(scales.unsqueeze(-1)).flatten(-2)


def _spread(by_group: Tensor, group: int, inputs: int) -> Tensor:
    return by_group.unsqueeze(-1).expand(*by_group.shape, group).flatten(-2)[..., :inputs]
