"""Plain roundings into every form of layout that a quantized checkpoint is decoded to."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...engine.weights.layouts import E2M1, EightBit, FourBit, Layout, pack_nibbles
from ...engine.weights.rounding import to_int8


def _scaled(rows: Tensor, group: int, largest: float) -> tuple[Tensor, Tensor]:
    """The rows over their groups' scales, and those scales."""
    groups = pad(rows.float(), (0, -rows.shape[1] % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(dim=2).clamp(min=1e-8) / largest
    return (groups / scales[..., None]).flatten(1)[:, : rows.shape[1]].contiguous(), scales


def _fp8(rows: Tensor, group: int) -> EightBit:
    levels, scales = _scaled(rows, group, 448)
    return EightBit(levels.to(torch.float8_e4m3fn), scales, group)


def to_int4(rows: Tensor) -> FourBit:
    """Gives each group's largest weight the code for -8, and fits the scale by least squares."""
    inputs, group = rows.shape[1], 32
    groups = pad(rows.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    peaks = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))
    levels = (groups * (-8 / peaks)).nan_to_num_(0, 0, 0).round_().clamp_(-8, 7)
    scales = (groups * levels).sum(dim=2) / levels.square().sum(dim=2).clamp_(min=1)
    codes = levels.add_(8).to(torch.uint8).flatten(1)[:, :inputs]
    return FourBit(pack_nibbles(codes), scales.half(), group, inputs)


def _with_zeros(rows: Tensor) -> FourBit:
    levels, scales = _scaled(rows, 128, 6)
    zeros = (7 + torch.arange(scales.numel(), device=rows.device) % 3).view(scales.shape)
    codes = levels.round() + zeros.repeat_interleave(128, dim=1)[:, : rows.shape[1]]
    return FourBit(
        pack_nibbles(codes.byte()), scales.half(), 128, rows.shape[1], zeros=zeros.byte()
    )


def _reordered(rows: Tensor) -> FourBit:
    order = torch.arange(rows.shape[1], device=rows.device).roll(37).flip(0)
    return replace(_with_zeros(rows[:, order]), order=order.int())


def _e2m1(rows: Tensor, group: int) -> FourBit:
    levels, scales = _scaled(rows, group, 6)
    bounds = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=rows.device)
    codes = torch.bucketize(levels.abs(), bounds) + 8 * (levels < 0)
    return FourBit(pack_nibbles(codes.byte()), scales.bfloat16(), group, rows.shape[1], E2M1)


def _nvfp4(rows: Tensor) -> FourBit:
    made = _e2m1(rows, 16)
    gains = made.scales.float().amax(dim=1, keepdim=True) / 448
    return replace(made, scales=(made.scales / gains).to(torch.float8_e4m3fn), gains=gains)


LAYOUTS: dict[str, Callable[[Tensor], Layout]] = {
    "int8": to_int8,
    "fp8 by channel": lambda rows: _fp8(rows, rows.shape[1]),
    "fp8 by block": lambda rows: _fp8(rows, 128),
    "int4": to_int4,
    "int4 with zeros": _with_zeros,
    "int4 reordered": _reordered,
    "mxfp4": lambda rows: _e2m1(rows, 32),
    "nvfp4": _nvfp4,
}
