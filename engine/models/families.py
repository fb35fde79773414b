"""The families whose forward pass is described here, and so runs on a back end's own kernels.

Any other runs through transformers' code. A start-up probe compares either with transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..layers.program import (
    Activation,
    Add,
    Attend,
    Clamped,
    Experts,
    Gate,
    Merge,
    Norm,
    Normalize,
    Operation,
    Place,
    Program,
    Project,
    Recur,
    Route,
    Scale,
)
from ..scheduler.tables import arrange
from ..weights.linear import Linear
from .runner import Unavailable


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama, beyond what its modules and config show by themselves."""

    # A norm multiplies by this plus its weight.
    norm_offset: float = 0.0
    # Attention and the MLP each have a norm after them too.
    has_output_norms: bool = False
    # The config's multipliers scale the embeddings, what each layer adds, and the logits.
    has_multipliers: bool = False
    # The queries' projection also makes a gate for attention's result.
    gates_attention: bool = False


FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "ministral3", "mixtral"), Family()),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "smollm3", "phi3", "gpt_oss"), Family()),
    **dict.fromkeys(
        ("qwen3_5_text", "qwen3_5_moe_text"), Family(norm_offset=1, gates_attention=True)
    ),
    **dict.fromkeys(("granite", "granitemoe"), Family(has_multipliers=True)),
    "gemma": Family(norm_offset=1),
    **dict.fromkeys(("gemma2", "gemma3_text"), Family(norm_offset=1, has_output_norms=True)),
    "gemma4_text": Family(has_output_norms=True),
}

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def describe(body: Any, head: Any, positions: int) -> Program:
    """Writes the program of `body`, a decoder without its head. Raises `Unavailable`."""
    config = body.config
    if (family := FAMILIES.get(config.model_type)) is None:
        raise Unavailable(f"they do not cover {config.model_type}")
    writer, embeddings = _Writer(body, family, positions), body.embed_tokens
    layers = [writer.layer(*each) for each in enumerate(body.layers)]
    first = config.embedding_multiplier if family.has_multipliers else 1

    def layer_inputs(ids: Tensor, state: Tensor) -> Tensor:
        return body.project_per_layer_inputs(state, body.get_per_layer_inputs(ids, None))

    return Program(
        embed=embeddings if first == 1 else lambda ids: embeddings(ids) * first,
        layers=layers,
        final_norm=writer.norm(body.norm),
        head=head and Linear.of(head),
        logit_scale=1 / config.logits_scaling if family.has_multipliers else 1.0,
        logit_cap=getattr(config, "final_logit_softcapping", None),
        hidden=config.hidden_size,
        windows=writer.tables.windows,
        kv_width=writer.tables.width,
        state_size=writer.state_size,
        layer_inputs=layer_inputs if hasattr(body, "embed_tokens_per_layer") else None,
    )


class _Writer:
    """Turns transformers' modules into operations, one layer after another."""

    def __init__(self, body: Any, family: Family, positions: int) -> None:
        self._config = config = body.config
        self._family = family
        name = getattr(config, "hidden_activation", None) or config.hidden_act
        if name not in _ACTIVATIONS:
            raise Unavailable(f"they do not cover the activation {name}")
        self._activation: Activation = _ACTIVATIONS[name]
        self._added: float = config.residual_multiplier if family.has_multipliers else 1.0
        places = torch.arange(positions, device=body.norm.weight.device)
        self._rotation = _rotations(body, places)
        self._position_scales = _position_scales(config.rope_parameters, places)
        attentions = (each.self_attn for each in body.layers if hasattr(each, "self_attn"))
        self.tables = arrange(
            [
                (self._window(each), 2 * self._kv_heads(each) * each.head_dim)
                for each in attentions
                if _stores(each)
            ]
        )
        self._places = iter(self.tables.places)
        # For each kind of layer, the last that stores its keys and values.
        self._stored: dict[str | None, Attend] = {}
        self.state_size = 0

    def norm(self, module: Any) -> Norm:
        return Norm(_wide(module.weight) + self._family.norm_offset, self._config.rms_norm_eps)

    def layer(self, index: int, module: Any) -> list[Operation]:
        before, after_mixer, after = self.norm(module.post_attention_layernorm), None, None
        if self._family.has_output_norms:
            after_mixer, before = before, self.norm(module.pre_feedforward_layernorm)
            after = self.norm(module.post_feedforward_layernorm)
        if delta := getattr(module, "linear_attn", None):
            mixer, output = self._recurrence(delta), delta.out_proj
        else:
            mixer, output = self._attention(index, module.self_attn), module.self_attn.o_proj
        made: list[Operation] = [
            Normalize(self.norm(module.input_layernorm)),
            *mixer,
            Add(Linear.of(output), self._added, after_mixer),
            Normalize(before),
            *self._feed_forward(module, after),
        ]
        if hasattr(module, "per_layer_input_gate"):
            made += [
                Normalize(None),
                Gate([Linear.of(module.per_layer_input_gate)], self._activation, layer_input=index),
                Add(
                    Linear.of(module.per_layer_projection),
                    norm=self.norm(module.post_per_layer_input_norm),
                ),
            ]
        factor = float(getattr(module, "layer_scalar", 1))
        return made if factor == 1 else [*made, Scale(factor)]

    def _attention(self, index: int, module: Any) -> list[Operation]:
        kinds, size = getattr(self._config, "layer_types", None), module.head_dim
        kind = kinds[index] if kinds else None
        if not _stores(module):
            source = self._stored[kind]
            assert source.head_norms is not None
            norms = (self.norm(module.q_norm), source.head_norms[1])
            return [
                Project([Linear.of(module.q_proj)]),
                source._replace(head_norms=norms, stores=False),
            ]
        linears = _linears(module, "qkv_proj", "q_proj", "k_proj", "v_proj")
        if getattr(module, "use_alternative_attention", False):
            linears.append(Linear.of(module.k_proj))
        has_norms = hasattr(module, "q_norm")
        self._stored[kind] = attend = Attend(
            scale=module.scaling,
            rotation=self._rotation(kind) if getattr(module, "use_rope", True) else None,
            head_norms=(self.norm(module.q_norm), self.norm(module.k_norm)) if has_norms else None,
            window=self._window(module),
            softcap=getattr(module, "attn_logit_softcapping", None),
            heads=self._config.num_attention_heads,
            kv_heads=self._kv_heads(module),
            head_size=size,
            place=Place(*next(self._places)),
            sinks=_wide(module.sinks) if hasattr(module, "sinks") else None,
            position_scales=self._position_scales,
            is_gated=self._family.gates_attention,
            normalizes_values=hasattr(module, "v_norm"),
        )
        return [Project(linears), attend]

    def _kv_heads(self, attention: Any) -> int:
        return self._config.num_attention_heads // attention.num_key_value_groups

    def _window(self, attention: Any) -> int | None:
        return getattr(attention, "sliding_window", getattr(self._config, "sliding_window", None))

    def _recurrence(self, module: Any) -> list[Operation]:
        if self._activation != "silu":
            raise Unavailable("they cover only SiLU after a convolution")
        recur = Recur(
            taps=_wide(module.conv1d.weight).squeeze(1).T.contiguous(),
            rates=-_wide(module.A_log).exp(),
            biases=_wide(module.dt_bias),
            norm=Norm(_wide(module.norm.weight), self._config.rms_norm_eps),
            heads=module.num_v_heads,
            key_heads=module.num_k_heads,
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
            offset=self.state_size,
        )
        self.state_size += recur.state_size
        linears = _linears(module, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        return [Project(linears), recur]

    def _feed_forward(self, layer: Any, after: Norm | None) -> list[Operation]:
        (block,) = _present(layer, "mlp", "block_sparse_moe")
        if hasattr(layer, "experts"):
            assert after is not None
            return [*self._beside_experts(layer), Merge(after)]
        if not hasattr(block, "experts"):
            return self._dense(block, norm=after)
        (router,) = _present(block, "router", "gate")
        weighting = "chosen" if getattr(router, "norm_topk_prob", True) else "all"
        made = [Route(Linear.of(router), router.top_k, weighting), self._experts(block.experts)]
        if hasattr(block, "shared_expert"):
            made.append(Route(Linear.of(block.shared_expert_gate), 1, "sigmoid"))
            made += self._dense(block.shared_expert, is_weighted=True)
        return made

    def _beside_experts(self, layer: Any) -> list[Operation]:
        """Gemma 4's MLP, router and experts, each with norms of its own."""
        router, first = layer.router, self.norm(layer.post_feedforward_layernorm_1)
        second = self.norm(layer.post_feedforward_layernorm_2)
        return [
            *self._dense(layer.mlp, norm=first, is_aside=True),
            Normalize(Norm(_wide(router.scale) * router.scalar_root_size, router.eps)),
            Route(
                Linear.of(router.proj),
                self._config.top_k_experts,
                scales=_wide(router.per_expert_scale),
            ),
            Normalize(self.norm(layer.pre_feedforward_layernorm_2)),
            self._experts(layer.experts, norm=second, is_aside=True),
        ]

    def _dense(self, mlp: Any, **adding: Any) -> list[Operation]:
        linears = _linears(mlp, "gate_up_proj", "gate_proj", "up_proj")
        return [
            Gate(linears, self._activation),
            Add(Linear.of(mlp.down_proj), self._added, **adding),
        ]

    def _experts(self, module: Any, **adding: Any) -> Experts:
        # Both are gpt-oss's.
        is_clamped, is_interleaved = hasattr(module, "limit"), not module.is_concatenated
        activation = Clamped(module.alpha, module.limit) if is_clamped else self._activation
        stacks = Linear.of(module, "gate_up_proj"), Linear.of(module, "down_proj")
        return Experts(*stacks, activation, self._added, **adding, is_interleaved=is_interleaved)


def _stores(attention: Any) -> bool:
    return not getattr(attention, "is_kv_shared_layer", False)


def _present(module: Any, *names: str) -> list[Any]:
    return [each for name in names if (each := getattr(module, name, None)) is not None]


def _linears(module: Any, *names: str) -> list[Linear]:
    return list(map(Linear.of, _present(module, *names)))


def _wide(parameter: Tensor) -> Tensor:
    return parameter.detach().float()


def _position_scales(rope: dict[str, Any], places: Tensor) -> Tensor | None:
    if not (beta := rope.get("llama_4_scaling_beta")):
        return None
    return 1 + beta * (places // rope["original_max_position_embeddings"]).float().log1p()


def _rotations(body: Any, places: Tensor) -> Callable[[Any], tuple[Tensor, Tensor]]:
    """RoPE's tables for each kind of layer, from the model's code, which knows every scaling."""
    rope = body.rotary_emb

    def piece(places: Tensor, *kind: str) -> Tensor:
        # Text is at the same place on all three axes of a multimodal RoPE.
        ids = places.expand(3, 1, -1) if hasattr(rope, "mrope_section") else places[None]
        pairs = len(getattr(rope, "_".join([*kind, "inv_freq"])))
        both = rope(torch.zeros(1, device=places.device), ids, *kind)
        return torch.cat([each[..., :pairs] for each in both])

    @cache
    def table(*kind: str) -> tuple[Tensor, Tensor]:
        # In pieces, since its working copies for a long context would take gigabytes.
        cos, sin = torch.cat([piece(each, *kind) for each in places.split(8192)], dim=1)
        return cos, sin

    return lambda kind: table(kind) if kind in body.config.rope_parameters else table()
