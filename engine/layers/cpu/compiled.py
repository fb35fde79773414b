"""A program in the form that decoder.h runs, with its weights packed."""

import ctypes
from array import array
from functools import cache
from itertools import accumulate

from torch import Tensor

from ...models.runner import Unavailable
from .. import program as ops
from . import structs
from .packing import Packer
from .structs import Kind


class CompiledProgram:
    """A packed program. It does not refer to the model's layers, so their memory can be freed."""

    def __init__(self, program: ops.Program, packer: Packer) -> None:
        _check_sizes(program)
        self._packer, self._hidden = packer, program.hidden
        self._is_embedder = program.head is None
        self._keep = cache(lambda tensor: None if tensor is None else packer.keep(tensor))
        made = [self._operation(op) for layer in program.layers for op in layer]
        if program.head:
            head = self._made(Kind.LOGITS, [program.head], scale=program.logit_scale)
            made += [self._operation(ops.Normalize(program.final_norm)), head]
            # Past the last mixing of tokens, only the rows that yield logits matter.
            mixers = [at for at, op in enumerate(made) if op.kind in (Kind.ATTEND, Kind.RECUR)]
            place = len(made) - 2 if program.layer_inputs else mixers[-1] + 1
            made.insert(place, self._made(Kind.KEEP_SAMPLED))
        self._operations, self._count = packer.array(made), len(made)
        self._layer_starts = list(accumulate(map(len, program.layers), initial=0))
        self.name = packer.name

    def run(self, state: Tensor, layer: int | None = None, **step: "int | array[int]") -> bool:
        """Runs it all or one layer, given a `structs.Step`'s other fields. False if interrupted."""
        first, end = (0, self._count) if layer is None else self._layer_starts[layer : layer + 2]
        whole = structs.Step(
            operations=self._operations + first * ctypes.sizeof(structs.Operation),
            count=end - first,
            state=state.data_ptr(),
            tokens=len(state),
            hidden=self._hidden,
            **{k: v.buffer_info()[0] if isinstance(v, array) else v for k, v in step.items()},
        )
        return self._packer.kernels.run("forward", whole)

    def _operation(self, op: ops.Operation) -> structs.Operation:
        match op:
            case ops.Normalize():
                return self._made(Kind.NORMALIZE, norm=op.norm)
            case ops.Project():
                return self._made(Kind.PROJECT, op.linears)
            case ops.Attend():
                norm = op.head_norms and op.head_norms[0]
                return self._made(Kind.ATTEND, norm=norm, scale=op.scale, attend=self._attend(op))
            case ops.Recur():
                return self._made(Kind.RECUR, norm=op.norm, recur=self._recur(op))
            case ops.Gate():
                made = self._made(Kind.GATE, op.linears, activation=_activation(op.activation))
                if op.layer_input is not None:
                    made.layer_input = op.layer_input * made.linear.outputs
                return made
            case ops.Add():
                made = self._made(Kind.ADD, [op.linear], op.norm, scale=op.scale)
                made.is_weighted, made.is_aside = op.is_weighted, op.is_aside
                return made
            case ops.Route():
                made = self._made(Kind.ROUTE, [op.linear], choices=op.count)
                made.weighting = structs.WEIGHTINGS.index(op.weighting)
                made.expert_scales = self._keep(op.scales)
                return made
            case ops.Experts():
                made = self._made(Kind.EXPERTS, [op.gate_up], op.norm, scale=op.scale)
                made.down, made.is_aside = self._packer.linear([op.down]), op.is_aside
                made.activation = _activation(op.activation, op.is_interleaved)
                return made
            case ops.Merge():
                return self._made(Kind.MERGE, norm=op.norm)
            case ops.Scale():
                return self._made(Kind.SCALE, scale=op.factor)

    def _made(
        self,
        kind: Kind,
        linears: list[ops.Linear] | None = None,
        norm: ops.Norm | None = None,
        **fields: object,
    ) -> structs.Operation:
        linear = self._packer.linear(linears) if linears else structs.Linear()
        return structs.Operation(
            linear=linear, norm=self._norm(norm), kind=kind, layer_input=-1, **fields
        )

    def _norm(self, norm: ops.Norm | None) -> structs.Norm:
        return structs.Norm(self._keep(norm.weight), norm.epsilon) if norm else structs.Norm()

    def _attend(self, op: ops.Attend) -> structs.Attend:
        cos, sin = op.rotation or (None, None)
        return structs.Attend(
            cos=self._keep(cos),
            sin=self._keep(sin),
            pairs=0 if cos is None else cos.shape[1],
            sinks=self._keep(op.sinks),
            position_scales=self._keep(op.position_scales),
            key_norm=self._norm(op.head_norms and op.head_norms[1]),
            window=op.window or ops.NO_WINDOW,
            softcap=op.softcap or 0,
            # An embedder's keys and values last for one layer, so all layers use the same place.
            **({} if self._is_embedder else op.place._asdict()),
            **_same(op, "heads kv_heads head_size is_gated normalizes_values stores"),
        )

    def _recur(self, op: ops.Recur) -> structs.Recur:
        return structs.Recur(
            *map(self._keep, (op.taps, op.rates, op.biases)),
            tap_count=len(op.taps),
            **_same(op, "heads key_heads key_size value_size offset"),
        )


def _same(op: ops.Operation, names: str) -> dict[str, int]:
    return {name: getattr(op, name) for name in names.split()}


def _activation(activation: ops.Activation, is_interleaved: bool = False) -> structs.Activation:
    if isinstance(activation, ops.Clamped):
        return structs.Activation(structs.FUNCTIONS.index("clamped"), is_interleaved, *activation)
    return structs.Activation(structs.FUNCTIONS.index(activation), is_interleaved)


def _check_sizes(program: ops.Program) -> None:
    every = [op for layer in program.layers for op in layer]
    if any(op.head_size % 32 for op in every if isinstance(op, ops.Attend)):
        raise Unavailable("they need attention heads whose size is a multiple of 32")
    recurrent = [op for op in every if isinstance(op, ops.Recur)]
    sizes = [program.hidden, *(size for op in recurrent for size in (op.key_size, op.value_size))]
    if any(size % 16 for size in sizes):
        raise Unavailable("they need a hidden size and recurrent heads that are multiples of 16")
