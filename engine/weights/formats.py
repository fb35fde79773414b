"""Decodes each quantized format's tensors into a layout.

The tensors that are present decide which layers are quantized: the configs' lists of exceptions
use names of their own, and can be incomplete. Scales for activations are dropped. Activations stay
wide, which is a little more exact than the format asks for.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .files import Files
from .layouts import E2M1, EightBit, FourBit, Layout, pack_nibbles, unpack_nibbles
from .scheme import Scheme, UnsupportedScheme

_OF_ACTIVATIONS = (
    *("input_scale", "input_zero_point", "input_global_scale"),
    *("activation_scale", "output_scale"),
)
# Which nibble of an AWQ word holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Quantized(NamedTuple):
    # The name that the wide weight would have.
    key: str
    shape: tuple[int, ...]
    read: Callable[[], Layout]
    # The wide weight would be [..., inputs, outputs].
    is_transposed: bool = False


class FormatReader:
    """Finds the quantized weights. Their tensors' shapes are checked at once, and read later."""

    def __init__(self, files: Files, scheme: Scheme) -> None:
        self._files, self._scheme = files, scheme
        # The tensors that are not, or not yet, part of a quantized weight.
        self.others = {k: v for k, v in files.entries.items() if not k.endswith(_OF_ACTIVATIONS)}

    def weights(self) -> Iterator[Quantized]:
        method = self._scheme.method
        for key, (dtype, shape) in list(self.others.items()):
            stem, _, name = key.rpartition(".")
            if name == "qweight" and method in ("awq", "gptq"):
                yield self._awq(stem) if method == "awq" else self._gptq(stem)
            elif name == "weight_packed" and dtype == "I32":
                yield self._packed_integers(stem)
            elif name in ("weight", "weight_packed") and dtype == "U8":
                yield self._packed_floats(key, f"{stem}.weight")
            elif name.endswith("_blocks") and dtype == "U8":
                yield self._mxfp4_experts(key.removesuffix("_blocks"))
            elif dtype in ("F8_E4M3", "I8") and name.endswith(("weight", "proj")) and shape[1:]:
                yield self._eight_bits(key)

    def _eight_bits(self, key: str) -> Quantized:
        shape, read = self._take(key), self._files.read
        scale = self._any(f"{key}_scale_inv", f"{key}_scale") or f"{key}_scale"
        rows, group = self._block(scale, shape, self._take(scale))
        if (zeros := self._any(f"{key}_zero_point")) and self._files.mapped(zeros).float().any():
            raise UnsupportedScheme("8-bit weights with zero points")
        self.others.pop(zeros or "", None)

        def decode() -> Layout:
            # Whatever the name suggests, `scale_inv` is multiplied too.
            return EightBit(read(key), _by_row(_numbers(read(scale)).float(), shape, rows), group)

        return Quantized(key, shape, decode)

    def _packed_integers(self, stem: str) -> Quantized:
        """compressed-tensors' W4A16."""
        key, read = f"{stem}.weight", self._files.read
        self._take(f"{key}_shape")
        *experts, outputs, inputs = shape = tuple(self._files.mapped(f"{key}_shape").tolist())
        self._take(f"{key}_packed", (*experts, outputs, -(-inputs // 8)))
        rows, group = self._block(f"{key}_scale", shape, self._take(f"{key}_scale"))
        if zero_key := self._any(f"{key}_zero_point"):
            self._take(zero_key)
        order = self._order(f"{key}_g_idx", inputs, group)

        def decode() -> Layout:
            pairs = read(f"{key}_packed").view(torch.uint8)[..., : -(-inputs // 2)].contiguous()
            zeros = None if zero_key is None else read(zero_key)
            if zeros is not None and zeros.dtype is torch.int32:
                zeros = _nibbles(zeros.mT)[..., :outputs].mT.contiguous()
            elif zeros is not None:
                zeros = _by_row((zeros + 8).to(torch.uint8), shape, rows)
            scales = _by_row(read(f"{key}_scale"), shape, rows)
            return _sorted(FourBit(pairs, scales, group, inputs, zeros=zeros), order)

        return Quantized(key, shape, decode)

    def _packed_floats(self, packed: str, key: str) -> Quantized:
        """NVFP4 in both dialects, and compressed-tensors' MXFP4."""
        (*rest, pairs), read = self._take(packed), self._files.read
        shape = (*rest, 2 * pairs)
        rows, group = self._block(f"{key}_scale", shape, self._take(f"{key}_scale"))
        gain = self._any(f"{key}_scale_2", f"{key}_global_scale")
        if gain or self._files.entries[f"{key}_scale"].dtype == "F8_E4M3":
            self._take(gain or f"{key}_global_scale")

        def decode() -> Layout:
            gains = None if gain is None else _by_row(read(gain).float(), shape, shape[-2])
            # ModelOpt's is a factor, and compressed-tensors' a divisor.
            if gains is not None and gain == f"{key}_global_scale":
                gains = 1 / gains
            scales = _by_row(_numbers(read(f"{key}_scale")), shape, rows)
            return FourBit(read(packed), scales, group, shape[-1], E2M1, gains=gains)

        return Quantized(key, shape, decode)

    def _mxfp4_experts(self, key: str) -> Quantized:
        (*rest, groups, pairs), read = self._take(f"{key}_blocks"), self._files.read
        self._take(f"{key}_scales", (*rest, groups))
        group = 2 * pairs

        def decode() -> Layout:
            values, scales = read(f"{key}_blocks").flatten(-2), _numbers(read(f"{key}_scales"))
            return FourBit(values, scales, group, groups * group, E2M1)

        return Quantized(key, (*rest, groups * group), decode, is_transposed=True)

    def _awq(self, stem: str) -> Quantized:
        (inputs, words), read = self._take(f"{stem}.qweight"), self._files.read
        groups, outputs = self._take(f"{stem}.scales")
        self._expect(f"{stem}.qweight", (inputs, -(-outputs // 8)))
        self._take(f"{stem}.qzeros", (groups, words))
        _, group = self._block(f"{stem}.scales", (outputs, inputs), (outputs, groups))

        def unpacked(key: str) -> Tensor:
            # Whole words are transposed, which moves an eighth as many things.
            by_word = read(key).T.contiguous()
            codes = torch.stack([(by_word >> 4 * at).to(torch.uint8) for at in _AWQ_NIBBLES], 1)
            return codes.flatten(0, 1)[:outputs].bitwise_and_(15)

        def decode() -> Layout:
            pairs, scales = pack_nibbles(unpacked(f"{stem}.qweight")), read(f"{stem}.scales")
            zeros = unpacked(f"{stem}.qzeros")
            return FourBit(pairs, scales.T.contiguous(), group, inputs, zeros=zeros)

        return Quantized(f"{stem}.weight", (outputs, inputs), decode)

    def _gptq(self, stem: str) -> Quantized:
        (words, outputs), read = self._take(f"{stem}.qweight"), self._files.read
        indices, offset = self._files.entries.get(f"{stem}.g_idx"), self._scheme.zero_offset
        inputs, groups = indices.shape[0] if indices else 8 * words, self._take(f"{stem}.scales")[0]
        self._expect(f"{stem}.qweight", (-(-inputs // 8), outputs))
        self._expect(f"{stem}.scales", (groups, outputs))
        self._take(f"{stem}.qzeros", (groups, -(-outputs // 8)))
        _, group = self._block(f"{stem}.scales", (outputs, inputs), (outputs, groups))
        if self._scheme.is_reordered and groups > 1 and not indices:
            raise ValueError(f"its weights lack {stem}.g_idx")
        order = self._order(f"{stem}.g_idx", inputs, group)

        def decode() -> Layout:
            pairs = read(f"{stem}.qweight").T.contiguous().view(torch.uint8)
            pairs, zeros = pairs[:, : -(-inputs // 2)].contiguous(), None
            if offset is not None:
                zeros = (_nibbles(read(f"{stem}.qzeros"))[:, :outputs].T.contiguous() + offset) & 15
            scales = read(f"{stem}.scales").T.contiguous()
            return _sorted(FourBit(pairs, scales, group, inputs, zeros=zeros), order)

        return Quantized(f"{stem}.weight", (outputs, inputs), decode)

    def _order(self, key: str, inputs: int, group: int) -> Tensor | None:
        """The inputs in the order of their groups, if the checkpoint reordered them."""
        if key not in self.others:
            return None
        self._take(key, (inputs,))
        groups, plain = self._files.mapped(key).long(), torch.arange(inputs) // group
        # Some files fill it with -1 when they do not use it.
        if (groups < 0).all() or (torch.equal(groups, plain) and not self._scheme.is_reordered):
            return None
        found, order = groups.sort(stable=True)
        if not torch.equal(found, plain):
            raise ValueError(f"{key} does not put {group} inputs in each group")
        return order.int()

    def _block(self, key: str, shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, int]:
        """How many outputs and inputs share a scale. Edge blocks are partial, so shapes alone
        cannot tell."""
        *experts, outputs, inputs = shape
        if prod(grid) == prod(experts):
            return outputs, inputs
        if grid in ((*experts, outputs), (*experts, outputs, 1)):
            return 1, inputs
        blocks = self._scheme.blocks
        fits = [(n, k) for n, k in blocks if grid == (*experts, -(-outputs // n), -(-inputs // k))]
        fits = [(n, k) for n, k in fits if len(fits) == 1 or not (outputs % n or inputs % k)]
        if len(fits) != 1:
            raise ValueError(f"{key} does not fit the groups that its quantization_config states")
        return fits[0]

    def _any(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self.others), None)

    def _take(self, key: str, shape: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Marks the tensor as used, and gives its shape."""
        if key not in self.others:
            raise ValueError(f"its weights lack {key}")
        self._expect(key, shape or self.others[key].shape)
        return self.others.pop(key).shape

    def _expect(self, key: str, shape: tuple[int, ...]) -> None:
        if (found := self._files.entries[key].shape) != shape:
            raise ValueError(f"{key} has the shape {list(found)}, where 4 bits need {list(shape)}")


def _numbers(scales: Tensor) -> Tensor:
    """Scales that are stored as a byte's power of two become bf16, whose exponent is that byte."""
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        return scales
    return (scales.view(torch.uint8).short() << 7).view(torch.bfloat16)


def _by_row(scales: Tensor, shape: tuple[int, ...], rows: int) -> Tensor:
    """[..., outputs, groups], from scales that `rows` outputs share."""
    *experts, outputs, _ = shape
    grid = scales.reshape(*experts, -(-outputs // rows), 1, -1)
    spread = grid.expand(*grid.shape[:-2], rows, -1).flatten(-3, -2)
    return spread[..., :outputs, :].contiguous()


def _nibbles(words: Tensor) -> Tensor:
    return unpack_nibbles(words.clone(memory_format=torch.contiguous_format).view(torch.uint8))


def _sorted(layout: FourBit, order: Tensor | None) -> FourBit:
    """A layout with each group's columns side by side, so that a kernel meets one scale at once."""
    if order is None:
        return layout
    order = order.to(layout.device)
    return replace(layout, values=pack_nibbles(layout.codes().index_select(-1, order)), order=order)
