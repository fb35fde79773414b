"""A weight that is still in its file, in the guise of a tensor.

transformers knows each family's names for its weights, and which of them to stack or join. It is
given these, which only note what it does. Each is then read by itself, narrow and onto its device.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .layouts import Layout, Matrix, Wide, fuse, stack

aten = torch.ops.aten
_CPU = torch.device("cpu")


class StoredWeight(Tensor):
    read: Callable[[], Matrix]
    # It stands for the transpose of what `read` gives.
    is_transposed: bool
    # The checkpoint has it quantized.
    is_narrow: bool

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(
        shape: tuple[int, ...],
        dtype: torch.dtype,
        read: Callable[[], Matrix],
        is_narrow: bool,
        is_transposed: bool = False,
    ) -> "StoredWeight":
        """A weight that `read` will give, with `shape` as it is read."""
        shape = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        made: Any = Tensor._make_wrapper_subclass(StoredWeight, shape, dtype=dtype, device=_CPU)
        made.read, made.is_transposed, made.is_narrow = read, is_transposed, is_narrow
        return made

    def matrix(self, is_transposed: bool = False) -> Matrix:
        """Reads it, or its transpose."""
        matrix = self.read()
        if is_transposed == self.is_transposed:
            return matrix
        return Wide((matrix.values if isinstance(matrix, Wide) else matrix.widen(self.dtype)).mT)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (noted := _noted(func.overloadpacket, args, kwargs or {})) is not None:
            return noted
        # Anything else is done to the numbers themselves, as it would have been without us.
        args, kwargs = tree_map_only(StoredWeight, _numbers, (args, kwargs or {}))
        return func(*args, **kwargs)


def _noted(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if operation in (aten.alias, aten.detach, aten.clone, aten._to_copy):
        dtype = kwargs.get("dtype") or first.dtype
        return StoredWeight.of(
            _shape(first), dtype, first.read, first.is_narrow, first.is_transposed
        )
    if operation is aten.transpose and {d % first.ndim - first.ndim for d in args[1:]} == {-1, -2}:
        flipped = not first.is_transposed
        return StoredWeight.of(_shape(first), first.dtype, first.read, first.is_narrow, flipped)
    if operation is aten.equal and _are_plain(args) and first.shape == args[1].shape:
        pairs = zip(first.read().pieces(), args[1].read().pieces(), strict=True)
        return all(torch.equal(one.widen(), other.widen()) for one, other in pairs)
    if operation in (aten.stack, aten.cat) and _are_plain(first):
        return _joined(operation is aten.stack, first, args[1] if args[1:] else 0)
    if operation in (aten.split, aten.split_with_sizes) and _are_plain([first]):
        return _split(first, args[1], args[2] if args[2:] else 0)
    return None


def _joined(is_stack: bool, parts: list[StoredWeight], dim: int) -> StoredWeight | None:
    *experts, outputs, inputs = parts[0].shape
    if is_stack and not experts and dim == 0 and len({each.shape for each in parts}) == 1:
        join, shape = stack, (len(parts), outputs, inputs)
    elif not is_stack and dim in (len(experts), -2):
        join, shape = fuse, (*experts, sum(each.shape[-2] for each in parts), inputs)
    else:
        return None
    reads, is_narrow = [each.read for each in parts], any(each.is_narrow for each in parts)
    return StoredWeight.of(
        shape, parts[0].dtype, lambda: join([read() for read in reads]), is_narrow
    )


def _split(whole: StoredWeight, sizes: int | list[int], dim: int) -> list[StoredWeight] | None:
    *experts, outputs, inputs = whole.shape
    if dim not in (len(experts), -2):
        return None
    starts = range(0, outputs, sizes) if isinstance(sizes, int) else [0, *accumulate(sizes[:-1])]

    def read(rows: slice) -> Matrix:
        part = whole.read().rows(rows)
        return part.map(Tensor.clone) if isinstance(part, Layout) else part

    return [
        StoredWeight.of(
            (*experts, b - a, inputs), whole.dtype, partial(read, slice(a, b)), whole.is_narrow
        )
        for a, b in pairwise([*starts, outputs])
    ]


def _are_plain(tensors: Any) -> bool:
    return all(isinstance(each, StoredWeight) and not each.is_transposed for each in tensors)


def _shape(stored: StoredWeight) -> tuple[int, ...]:
    *experts, rows, columns = stored.shape
    return (*experts, columns, rows) if stored.is_transposed else (*experts, rows, columns)


def _numbers(stored: StoredWeight) -> Tensor:
    return stored.matrix().widen(stored.dtype).to("cpu", copy=True)
