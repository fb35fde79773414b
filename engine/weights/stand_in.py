"""Stand-ins for a model's large weights, so that transformers' code runs on any `Matrix`.

torch hands a call with a stand-in among its arguments to `StandIn.__torch_function__`. Products,
look-ups and picking an expert go to the matrix. Any other use widens it for that one call.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layouts import Matrix, Wide


class StandIn:
    """A matrix that acts as a tensor of `dtype`. A back end may replace it with its own form."""

    def __init__(
        self, matrix: Matrix | Callable[[], Matrix], dtype: torch.dtype, is_transposed: bool = False
    ) -> None:
        """Given a function, it reads the matrix at its first use."""
        self._matrix = matrix
        self.dtype = dtype
        # The model's code takes it to be [..., inputs, outputs].
        self.is_transposed = is_transposed

    @property
    def matrix(self) -> Matrix:
        if not isinstance(self._matrix, Matrix):
            self._matrix = self._matrix()
        return self._matrix

    @matrix.setter
    def matrix(self, matrix: Matrix) -> None:
        self._matrix = matrix

    @property
    def shape(self) -> torch.Size:
        *experts, outputs, inputs = self.matrix.shape
        return (
            torch.Size((*experts, inputs, outputs))
            if self.is_transposed
            else torch.Size(self.matrix.shape)
        )

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if func is functional.embedding and isinstance(table := args[1], StandIn):
            return table[args[0].flatten()].view(*args[0].shape, -1)
        if func is functional.linear and _is_matrix(args[1], is_transposed=False):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            product = args[1].matrix.apply(args[0])
            return product if bias is None else product.add_(bias)
        if args and _is_matrix(args[-1], is_transposed=True) and not kwargs:
            if name in ("matmul", "__matmul__"):
                return args[1].matrix.apply(args[0])
            if name == "addmm":
                return args[2].matrix.apply(args[1]).add_(args[0])
        return func(*_plain(args), **{key: _plain(each) for key, each in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.widened(), name)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.widened() @ other

    def __getitem__(self, index: Any) -> Any:
        is_one = isinstance(index, int) or getattr(index, "ndim", None) == 0
        if len(self.matrix.shape) == 3 and is_one:
            return StandIn(self.matrix.expert(int(index)), self.dtype, self.is_transposed)
        first: Any
        first, *rest = index if isinstance(index, tuple) else (index,)
        is_rows = isinstance(first, slice) or (isinstance(first, Tensor) and first.ndim == 1)
        if is_rows and _is_matrix(self, is_transposed=False):
            return self.matrix.rows(first).widen(self.dtype)[(slice(None), *rest)]
        return self.widened()[index]

    def widened(self) -> Tensor:
        wide = self.matrix.widen(self.dtype)
        return wide.mT if self.is_transposed else wide


def stand_in(module: nn.Module, name: str = "weight") -> StandIn:
    """A weight's stand-in, which takes the place of a plain parameter at the first call."""
    weight = getattr(module, name)
    if not isinstance(weight, StandIn):
        flipped = is_transposed(module)
        values = weight.detach().mT if flipped else weight.detach()
        put(module, name, weight := StandIn(Wide(values), weight.dtype, flipped))
    return weight


def stand_ins(model: Any) -> dict[str, StandIn]:
    """Takes over every large weight. Tied ones share a stand-in, listed under its first path."""
    dtype, found = model.dtype, dict[int, tuple[str, Any, StandIn]]()
    anchor(model, dtype, model.device)
    for path, module, name in large_weights(model):
        weight = getattr(module, name)
        if id(weight) not in found:
            found[id(weight)] = path, weight, stand_in(module, name)
        shared = found[id(weight)][2]
        shared.dtype = dtype
        put(module, name, shared)
    use_plain_experts(model)
    return {path: each for path, _, each in found.values()}


def use_plain_experts(model: Any) -> None:
    """Has transformers run experts one at a time, so that no stack is ever widened whole."""
    if getattr(model.config.get_text_config(), "_experts_implementation", None):
        model.set_experts_implementation("eager")


def put(module: nn.Module, name: str, weight: StandIn | nn.Parameter) -> None:
    delattr(module, name)
    setattr(module, name, weight)


def anchor(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Gives a model an empty parameter, from which transformers takes its type and device."""
    empty = torch.empty(0, dtype=dtype, device=device)
    model.register_parameter("fairlane_anchor", nn.Parameter(empty, requires_grad=False))


def large_weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The path, module and name of each linear layer's matrix, table, and stack of experts."""
    for path, module in model.named_modules():
        held = {**dict(module.named_parameters(recurse=False)), **vars(module)}
        for name, weight in held.items():
            is_plain = isinstance(weight, Tensor) and is_large(module, name, weight)
            if is_plain or isinstance(weight, StandIn):
                yield f"{path}.{name}".lstrip("."), module, name


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def is_large(module: nn.Module, name: str, weight: Tensor) -> bool:
    if is_linear(module) or isinstance(module, nn.Embedding):
        return name == "weight"
    return weight.ndim == 3 and "Experts" in type(module).__name__


def is_transposed(module: nn.Module) -> bool:
    """Whether its weights are [..., inputs, outputs]."""
    name = type(module).__name__
    return name in ("Conv1D", "Llama4TextExperts") or getattr(module, "is_transposed", False)


def _is_matrix(value: Any, is_transposed: bool) -> bool:
    is_single = isinstance(value, StandIn) and len(value.matrix.shape) == 2
    return is_single and value.is_transposed == is_transposed


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.widened() if isinstance(value, StandIn) else value
