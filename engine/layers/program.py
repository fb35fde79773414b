"""A decoder as a list of operations. A family writes one, and each back end runs it.

The operations pass these values on, each with a row for every token:

| Value | Written by | Read by |
|---|---|---|
| the *state* | `Add`, `Experts`, `Merge`, `Scale` | `Normalize` |
| the *normalized* state | `Normalize` | `Project`, `Gate`, `Route`, `Experts` |
| the *projection* | `Project` | `Attend`, `Recur` |
| the *result* | `Attend`, `Recur`, `Gate` | `Add` |
| the *choices* and their weights | `Route` | `Experts`, `Add` |
| the sum *aside* | `Add`, `Experts` | `Merge` |

A layer begins with `Normalize`. Layers may differ in their operations and in every size but
`hidden`. `devkit/reference.py` states each operation in plain torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from ..weights.linear import Linear

NO_WINDOW = 2**30


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    epsilon: float


class Clamped(NamedTuple):
    """Gives g * sigmoid(alpha * g) * (1 + clamp(up, -limit, limit)), for g = min(gate, limit)."""

    alpha: float
    limit: float


# A function of a `gate` and an `up`. The named ones are name(gate) * up.
Activation = Literal["silu", "gelu_tanh"] | Clamped


class Place(NamedTuple):
    """Where a layer's keys and values lie in the KV cache.

    A block has `Program.kv_width` numbers for each of its tokens. The layer owns the
    2 * kv_heads * head_size of them that begin at `offset`, in the blocks that a sequence's table
    number `table` lists. Their order within the block is the back end's own.
    """

    table: int
    offset: int


class Normalize(NamedTuple):
    # None passes the state on as it is.
    norm: Norm | None


class Project(NamedTuple):
    """Projects by layers side by side. Their layouts may differ, and one may come twice."""

    linears: list[Linear]


class Attend(NamedTuple):
    """Attention over the projection, which is the queries, the keys and the values, head by head.

    A head is normalized, then rotated, and a query is then scaled. No entry of a sequence's table
    is read whose block lies wholly before the window.
    """

    scale: float
    # RoPE's cosines and sines in fp32, each [positions, pairs]. A head's element i < pairs turns
    # with element i + pairs, and those from 2 * pairs on stay as they are.
    rotation: tuple[Tensor, Tensor] | None
    # For each head of the queries, and of the keys.
    head_norms: tuple[Norm, Norm] | None
    window: int | None
    softcap: float | None
    heads: int
    kv_heads: int
    head_size: int
    place: Place
    # [heads] in fp32: a score that joins the softmax as it is, and has no value.
    sinks: Tensor | None = None
    # [positions] in fp32: a further scale for the queries at each position.
    position_scales: Tensor | None = None
    # Each query head is followed by as many gates, whose sigmoids multiply that head's result.
    is_gated: bool = False
    # Each head of the values is divided by its root mean square, with `head_norms`' epsilon.
    normalizes_values: bool = False
    # If not, the projection is only the queries, and an earlier layer has filled `place`.
    stores: bool = True


class Recur(NamedTuple):
    """Gated DeltaNet. The projection is q, k, v, z, b and a, and all the arithmetic is in fp32.

    q and k have `key_heads` of `key_size`. v and z have `heads` of `value_size`, and b and a one
    number for each of those. Head h uses key head h // (heads // key_heads). For each token:

        q, k, v = silu(the sum over i of taps[-1 - i] * (q, k, v) as projected i tokens ago)
        q, k = q / sqrt(q . q + 1e-6) / sqrt(key_size), k / sqrt(k . k + 1e-6)
        S = S * exp(rates * softplus(a + biases))
        S = S + outer(k, (v - k @ S) * sigmoid(b))
        result = norm(q @ S) * silu(z)

    It owns `state_size` numbers of a slot, from `offset` on: each head's S, which is
    [key_size, value_size], and then the last len(taps) - 1 tokens' projected (q, k, v), oldest
    first. `Chunk` says which slots a step reads and writes.
    """

    # [taps, channels of q, k and v]
    taps: Tensor
    # Each [heads].
    rates: Tensor
    biases: Tensor
    # For each head of the result.
    norm: Norm
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    offset: int

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.value_size + self.taps[1:].numel()


class Gate(NamedTuple):
    """Sets the result to an activation of the layers' outputs: first the gate, and then `up`."""

    linears: list[Linear]
    activation: Activation
    # If given, their outputs are all gate, and `up` is `Program.layer_inputs`' [:, layer_input].
    layer_input: int | None = None


class Add(NamedTuple):
    """Adds the layer's output for the result to the state."""

    linear: Linear
    # Applied in this order, before the sum.
    scale: float = 1.0
    norm: Norm | None = None
    # Last, each row is multiplied by the weight of its one choice.
    is_weighted: bool = False
    # It goes to the sum aside instead.
    is_aside: bool = False


class Route(NamedTuple):
    """Chooses the `count` experts with the highest outputs. Its matrix is never rounded."""

    linear: Linear
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    # Their weights are a softmax over the chosen outputs or over all, or each one's sigmoid.
    weighting: Literal["chosen", "all", "sigmoid"] = "chosen"
    # [experts] in fp32: they multiply the weights.
    scales: Tensor | None = None


class Experts(NamedTuple):
    """Sums weight * down(activation(gate_up(normalized))) over each token's choices.

    That sum is then scaled, normalized and added as by `Add`. Both layers are stacks.
    """

    gate_up: Linear
    down: Linear
    activation: Activation
    scale: float = 1.0
    norm: Norm | None = None
    is_aside: bool = False
    # `gate_up`'s outputs go gate, up, gate, up. If not, their first half is the gate.
    is_interleaved: bool = False


class Merge(NamedTuple):
    """Adds the sum aside, normalized, to the state. That sum then starts from zero again."""

    norm: Norm


class Scale(NamedTuple):
    """Multiplies the state."""

    factor: float


Operation = Normalize | Project | Attend | Recur | Gate | Add | Route | Experts | Merge | Scale


@dataclass(frozen=True)
class Program:
    # From token ids to the first state.
    embed: Callable[[Tensor], Tensor]
    layers: list[list[Operation]]
    final_norm: Norm
    # None for an embedder.
    head: Linear | None
    logit_scale: float
    logit_cap: float | None
    hidden: int
    # For each of a sequence's block tables, the window of the layers that use it.
    windows: tuple[int | None, ...]
    # How many numbers a block of the KV cache has for each token.
    kv_width: int
    # How many fp32 numbers a slot of recurrent state has.
    state_size: int = 0
    # From token ids and the first state to [tokens, layers, width], in torch, with no wait.
    layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits
