"""A linear layer as a back end sees it: a matrix in some layout, a bias, and any adapters."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from .layouts import Matrix, fuse
from .lora import LoraWeights
from .stand_in import StandIn, stand_in


class Linear:
    """One or more of the model's layers, side by side. It copies nothing until it is fused.

    A stack of experts is a `Linear` too, whose matrix and bias have a first dimension more.
    """

    def __init__(
        self, parts: list[StandIn], biases: list[Tensor | None], lora: LoraWeights | None = None
    ) -> None:
        self._parts, self._biases, self.lora = parts, biases, lora
        self.widths = [each.matrix.shape[-2] for each in parts]
        self.out_features, self.in_features = sum(self.widths), parts[0].matrix.shape[-1]

    @classmethod
    def of(cls, module: nn.Module, name: str = "weight") -> "Linear":
        """A module's own weight, or its stack of experts of that name, such as `down_proj`."""
        bias = getattr(module, "bias" if name == "weight" else f"{name}_bias", None)
        bias = bias.detach() if isinstance(bias, Tensor) else None
        return cls([stand_in(module, name)], [bias], getattr(module, "lora", None))

    @classmethod
    def beside(cls, linears: Sequence["Linear"]) -> "Linear":
        """One layer with all of their outputs, in order. Their adapters stay with each."""
        return cls(
            [part for each in linears for part in each._parts],
            [bias for each in linears for bias in each._biases],
        )

    @property
    def matrices(self) -> list[Matrix]:
        """Each part's matrix."""
        return [each.matrix for each in self._parts]

    def matrix(self) -> Matrix:
        """The parts fused. With several parts that is a copy, so follow it with `adopt`."""
        return fuse(self.matrices)

    def bias(self) -> Tensor | None:
        if not (given := [each for each in self._biases if each is not None]):
            return None
        biases = [
            given[0].new_zeros((*given[0].shape[:-1], width)) if bias is None else bias
            for bias, width in zip(self._biases, self.widths, strict=True)
        ]
        return torch.cat(biases, dim=-1)

    def adopt(self, matrix: Matrix) -> None:
        """Makes the model use this form of `matrix()`, so that the weights are not held twice."""
        spans = pairwise(accumulate(self.widths, initial=0))
        for part, (start, stop) in zip(self._parts, spans, strict=True):
            part.matrix = matrix if len(self._parts) == 1 else matrix.rows(slice(start, stop))

    def __call__(self, inputs: Tensor) -> Tensor:
        """The base model's outputs in plain torch, for [tokens, inputs]."""
        outputs = torch.cat([each.apply(inputs) for each in self.matrices], dim=-1)
        if (bias := self.bias()) is not None:
            outputs += bias
        return outputs
