"""A step's inputs as the models take them, and what every way of running a model offers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

# Called between layers. It may run another step before it returns.
Gate = Callable[[], None]


@dataclass(frozen=True)
class PoolingBatch:
    """A step's inputs. Its tensors hold their tokens end to end, without padding."""

    inputs: list[list[int]]
    types: list[list[int] | None]
    # For each input, how many of its first tokens are not pooled.
    unpooled: list[int]
    device: torch.device

    @cached_property
    def lengths(self) -> list[int]:
        return list(map(len, self.inputs))

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each input, and then the number of rows."""
        return list(accumulate(self.lengths, initial=0))

    @cached_property
    def first_rows(self) -> Tensor:
        return self.tensor(self.starts[:-1])

    @cached_property
    def token_ids(self) -> Tensor:
        return self.tensor(list(chain.from_iterable(self.inputs)))

    @cached_property
    def type_ids(self) -> Tensor:
        rows = (each or [0] * n for each, n in zip(self.types, self.lengths, strict=True))
        return self.tensor(list(chain.from_iterable(rows)))

    @cached_property
    def positions(self) -> Tensor:
        return self.tensor(np.arange(self.starts[-1]) - np.repeat(self.starts[:-1], self.lengths))

    def positions_after(self, pad_id: int) -> Tensor:
        """Positions as RoBERTa numbers them: from the padding token's id, which is passed over."""
        counted = self.token_ids != pad_id
        total = counted.cumsum(0)
        before = (total - counted.long())[torch.arange(len(total)).to(total) - self.positions]
        return (total - before) * counted + pad_id

    def groups(self, slack: float) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Inputs of about one length: their indices, their rows padded, and which rows are real."""
        order = sorted(range(len(self.inputs)), key=self.lengths.__getitem__)
        while order:
            longest = self.lengths[order[-1]]
            members = []
            while order and self.lengths[order[-1]] * (1 + slack) >= longest:
                members.append(order.pop())
            places = np.arange(longest)
            real = places < np.array([self.lengths[each] for each in members])[:, None]
            rows = np.array([self.starts[each] for each in members])[:, None] + places * real
            yield members, self.tensor(rows), self.tensor(real).bool()

    def tensor(self, numbers: list[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(numbers, dtype=np.int64)).to(self.device)


class Encoder(Protocol):
    name: str

    def states(self, batch: PoolingBatch, gate: Gate) -> Tensor:
        """The last layer's output, [tokens, hidden]."""
        ...
