"""What every adapter adds to one linear layer, in the form that a step of mixed adapters needs."""

from typing import NamedTuple

from torch import Tensor

# In a step's list of each token's adapter, a token of the base model.
NO_ADAPTER = -1


class LoraWeights(NamedTuple):
    """A token of adapter i adds b[i] @ (a[i] @ input) to the layer's output.

    An adapter of a lower rank, or one that leaves the layer alone, is padded with zeros.
    """

    # [adapters, rank, inputs], in the model's type.
    a: Tensor
    # [adapters, outputs, rank], with the adapter's scale multiplied in.
    b: Tensor
