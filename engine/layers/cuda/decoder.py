"""Turns each operation of a program into launches on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ...attention.triton_kernels import attend
from ...models.runner import PackedBatch
from ...scheduler.sizes import BLOCK_TOKENS
from .. import program as ops
from ..program import Norm, Operation, Program, capped
from . import e4m3
from .layout import Indices
from .linear import Dense, Stack
from .pointwise import gated
from .recurrent import recur
from .routing import Groups, combine, group, route


class _Step:
    """The values that the operations pass on, which `program.py` describes."""

    normalized: Tensor
    projection: Tensor
    result: Tensor
    choices: Tensor
    weights: Tensor
    layer_inputs: Tensor

    def __init__(self, indices: Indices, state: Tensor, adapters: Groups | None) -> None:
        self.indices, self.state, self.adapters = indices, state, adapters
        self.aside: Tensor | None = None

    def add(self, addend: Tensor, is_aside: bool) -> None:
        if is_aside:
            self.aside = addend if self.aside is None else self.aside.add_(addend)
        else:
            self.state += addend


class Decoder:
    """Runs a program on a GPU, without waiting for the device or reading the indices back."""

    def __init__(self, program: Program) -> None:
        assert program.head is not None
        self._program = program
        self.device = program.final_norm.weight.device
        self.dtype = program.embed(torch.zeros(1, dtype=torch.int32, device=self.device)).dtype
        # How many adapters the model has.
        self.adapters = 0
        self._layers = [list(map(self._bound, layer)) for layer in program.layers]
        self._final_norm, self._head = self._norm(program.final_norm), self._dense(program.head)
        attends = (op for layer in program.layers for op in layer if isinstance(op, ops.Attend))
        # The fewest query heads that share a KV head.
        self.sharing = min((op.heads // op.kv_heads for op in attends), default=1)

    def allocate(self, blocks: int, slots: int, kv_dtype: torch.dtype) -> None:
        empty, program = partial(torch.empty, device=self.device), self._program
        # The old ones go first, since there may be no room for both.
        self.cache = self._state_pool = empty(0)
        self.cache = e4m3.as_bytes(empty(blocks, BLOCK_TOKENS * program.kv_width, dtype=kv_dtype))
        self._state_pool = empty(slots, program.state_size, dtype=torch.float32)

    def states(
        self,
        indices: Indices,
        gate: Callable[[], None] | None = None,
        batch: PackedBatch | None = None,
    ) -> Tensor:
        """The last layer's output for each row, normalized. `gate` is called before each layer."""
        program, adapters = self._program, None
        if indices.layout.has_adapters:
            adapters = group(indices.adapters[:, None], self.adapters)
        state = program.embed(indices.token_ids)
        step = _Step(indices, batch.with_images(state) if batch else state, adapters)
        if program.layer_inputs:
            step.layer_inputs = program.layer_inputs(indices.token_ids, step.state).contiguous()
        for layer in self._layers:
            if gate:
                gate()
            for operation in layer:
                operation(step)
        return _normalized(step.state, self._final_norm)

    def logits(self, states: Tensor) -> Tensor:
        logits, program = self._head(states).float(), self._program
        if program.logit_scale != 1:
            logits *= program.logit_scale
        return capped(logits, program.logit_cap)

    def _bound(self, op: Operation) -> Callable[[_Step], None]:
        """The operation with its weights in the form that the kernels take."""
        match op:
            case ops.Normalize():
                return partial(_normalize, self._norm(op.norm))
            case ops.Project():
                return partial(_project, self._dense(*op.linears))
            case ops.Attend():
                return partial(self._attend, op)
            case ops.Recur():
                return partial(self._recur, op)
            case ops.Gate():
                return partial(_gate, op, self._dense(*op.linears))
            case ops.Add():
                return partial(_add, op, self._dense(op.linear), self._norm(op.norm))
            case ops.Route():
                return partial(_route, op, self._dense(op.linear))
            case ops.Experts():
                stacks = Stack(op.gate_up, self.dtype), Stack(op.down, self.dtype)
                return partial(_experts, op, *stacks, self._norm(op.norm))
            case ops.Merge():
                return partial(_merge, self._norm(op.norm))
            case ops.Scale():
                return partial(_scale, op.factor)

    def _dense(self, *linears: Any) -> Dense:
        dense = Dense(list(linears), self.dtype)
        self.adapters = dense.lora_a.shape[0] if dense.lora_a else self.adapters
        return dense

    def _norm(self, norm: Norm | None) -> Norm | None:
        """torch fuses a norm only if its weight has the type of its input."""
        return norm and norm._replace(weight=norm.weight.to(self.dtype))

    def _attend(self, op: ops.Attend, step: _Step) -> None:
        shape = (2, BLOCK_TOKENS, op.kv_heads, op.head_size)
        size = 2 * BLOCK_TOKENS * op.kv_heads * op.head_size
        own = self.cache.narrow(1, BLOCK_TOKENS * op.place.offset, size)
        cache = own.unflatten(1, shape).transpose(0, 1)
        step.result = attend(op, step.projection, cache, step.indices)
        if op.is_gated:
            heads = step.projection.unflatten(1, (-1, op.head_size))
            gates = heads[:, 1 : 2 * op.heads : 2].sigmoid()
            step.result.view(gates.shape).mul_(gates)

    def _recur(self, op: ops.Recur, step: _Step) -> None:
        indices = step.indices
        step.result = recur(op, step.projection, self._state_pool, indices.runs, indices.targets)


def _normalized(rows: Tensor, norm: Norm | None) -> Tensor:
    return rms_norm(rows, [len(norm.weight)], norm.weight, norm.epsilon) if norm else rows


def _normalize(norm: Norm | None, step: _Step) -> None:
    step.normalized = _normalized(step.state, norm)


def _project(dense: Dense, step: _Step) -> None:
    step.projection = dense(step.normalized, step.adapters)


def _gate(op: ops.Gate, dense: Dense, step: _Step) -> None:
    outputs = dense(step.normalized, step.adapters)
    if op.layer_input is None:
        gates, ups = outputs.chunk(2, dim=1)
    else:
        gates, ups = outputs, step.layer_inputs[:, op.layer_input]
    step.result = gated(gates, ups, op.activation)


def _add(op: ops.Add, dense: Dense, norm: Norm | None, step: _Step) -> None:
    if not (norm or op.is_weighted or op.is_aside):
        dense.add_to(step.state, step.result, step.adapters, op.scale)
        return
    outputs = dense(step.result, step.adapters)
    outputs = _normalized(outputs if op.scale == 1 else outputs.mul_(op.scale), norm)
    step.add(outputs.mul_(step.weights) if op.is_weighted else outputs, op.is_aside)


def _route(op: ops.Route, dense: Dense, step: _Step) -> None:
    scores = dense(step.normalized, step.adapters)
    step.choices, step.weights = route(op, scores, step.indices.row_tiles)


def _experts(op: ops.Experts, gate_up: Stack, down: Stack, norm: Norm | None, step: _Step) -> None:
    groups, is_large = group(step.choices, down.experts), step.indices.layout.is_large
    both = gate_up(step.normalized, groups, gathers=True, is_large=is_large)
    gates, ups = (both[:, ::2], both[:, 1::2]) if op.is_interleaved else both.chunk(2, dim=1)
    outputs = down(gated(gates, ups, op.activation), groups, gathers=False, is_large=is_large)
    step.add(_normalized(combine(outputs, groups, step.weights, op.scale), norm), op.is_aside)


def _merge(norm: Norm | None, step: _Step) -> None:
    assert step.aside is not None
    step.state += _normalized(step.aside, norm)
    step.aside = None


def _scale(factor: float, step: _Step) -> None:
    step.state *= factor
