"""Reads PEFT's LoRA adapters onto a model's linear layers, and applies them in transformers' code.

The base weights never change, so they may be quantized, and one step can mix adapters.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ...schemas.errors import FatalError, first_line
from ...text.checkpoints.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..interface import LoraFiles
from ..transfer import upload
from .lora import NO_ADAPTER, LoraWeights
from .stand_in import is_linear, is_transposed

# Settings that we apply, or that mattered only in training. PEFT keeps gaining variants of LoRA,
# so any other setting is refused if it is switched on.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
    *("runtime_config", "ensure_weight_tying", "merge_weights"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways, such as PiSSA, also change the base's weights, which the adapter lacks.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Classes and releases of transformers wrap the same layers in different ones of these.
_WRAPPERS = {"base_model", "model", "language_model", "text_model"}
# These see only some of a step's tokens, or are no linear layer to a back end.
_UNADAPTED = re.compile(r"\.experts\.|router|[._]gate$|per_layer_model_projection")
_TOWER = re.compile(r"vision|visual|audio|projector|connector")

# For the pass that is under way: the rows of each adapter's tokens.
_rows: ContextVar[dict[int, Tensor | slice]] = ContextVar("rows")


def check_adapters(adapters: Sequence[LoraFiles]) -> None:
    """Refuses settings that we cannot apply, before a model takes minutes to load."""
    for adapter in adapters:
        with _blaming(adapter):
            _config(Path(adapter.folder))


def load_adapters(model: Any, adapters: Sequence[LoraFiles], runs_tower: bool) -> None:
    """Gives each layer that any of them changes a `lora`, in which they have this order."""
    head = model.get_output_embeddings()
    layers = {
        _plain(path): module
        for path, module in model.named_modules()
        if is_linear(module) and module is not head and not _UNADAPTED.search(path)
    }
    terms = defaultdict[nn.Module, dict[int, tuple[Tensor, Tensor]]](dict)
    for index, adapter in enumerate(adapters):
        with _blaming(adapter):
            for module, a, b in _read(Path(adapter.folder), layers, runs_tower):
                terms[module][index] = a, b
    for module, pairs in terms.items():
        module.lora = _stacked(pairs, len(adapters), model.dtype, model.device)  # pyright: ignore
        module.register_forward_hook(_add)
    layers_of = [sum(index in pairs for pairs in terms.values()) for index in range(len(adapters))]
    model.fairlane_widest_adapter = layers_of.index(max(layers_of))


def widest_adapter(model: Any) -> int:
    """The adapter that changes the most layers, which is the best to check a back end with."""
    return getattr(model, "fairlane_widest_adapter", NO_ADAPTER)


@contextmanager
def applying(adapters: Sequence[int], device: torch.device) -> Iterator[None]:
    """A context in which the model gives each token its adapter. A single one is for all."""
    distinct = set(adapters)
    rows: dict[int, Tensor | slice] = {
        index: upload([at for at, each in enumerate(adapters) if each == index], torch.long, device)
        if len(distinct) > 1
        else slice(None)
        for index in distinct - {NO_ADAPTER}
    }
    outer = _rows.set(rows)
    try:
        yield
    finally:
        _rows.reset(outer)


def _add(module: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    inputs, outputs, lora = args[0].flatten(0, -2), output.flatten(0, -2), module.lora
    for index, rows in _rows.get({}).items():
        outputs[rows] += inputs[rows] @ lora.a[index].T @ lora.b[index].T
    return outputs.view_as(output)


@contextmanager
def _blaming(adapter: LoraFiles) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and json raise many kinds
        name = adapter.name or adapter.folder
        raise FatalError(f"cannot apply the adapter {name}: {first_line(error)}") from error


def _config(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            what = (
                "is DoRA (use_dora)" if name == "use_dora" else f"has {name}: {json.dumps(value)}"
            )
            raise ValueError(f"it {what}, and only plain LoRA and rsLoRA work; merge it instead")
    return config


def _read(
    folder: Path, layers: dict[str, Any], runs_tower: bool
) -> Iterator[tuple[nn.Module, Tensor, Tensor]]:
    """Each layer that an adapter changes, with A, and with B times the scale."""
    config = _config(folder)
    halves = defaultdict[str, dict[str, Tensor]](dict)
    for key, tensor in load_file(folder / ADAPTER_WEIGHTS).items():
        # A tower that never runs changes no answer.
        if (is_tower := _TOWER.search(key)) and not runs_tower:
            continue
        if is_tower or not (match := _KEY.fullmatch(key)) or _plain(match[1]) not in layers:
            raise ValueError(
                f"it has {key}, and only this model's attention and MLP layers can be adapted, "
                "not embeddings, heads, routers, experts or towers"
            )
        halves[match[1]][match[2]] = tensor.float()
    if not halves:
        raise ValueError("it changes no layer of the language model")
    for path, pair in halves.items():
        module = layers[_plain(path)]
        if len(pair) < 2:
            raise ValueError(f"it has only lora_{min(pair)} for {path}")
        a, b, rank = pair["A"], pair["B"], _setting(config, "r", "rank_pattern", path)
        outputs, inputs = module.weight.shape[:: -1 if is_transposed(module) else 1]
        if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
            raise ValueError(f"its {path} does not fit this model's at rank {rank}")
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"its {path} has weights that are not finite")
        alpha = _setting(config, "lora_alpha", "alpha_pattern", path)
        yield module, a, b * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _setting(config: dict[str, Any], name: str, exceptions: str, path: str) -> Any:
    patterns = (config.get(exceptions) or {}).items()
    found = (value for each, value in patterns if re.fullmatch(rf"(.*\.)?({each})", path))
    return next(found, config.get(name, 8))


def _stacked(
    pairs: dict[int, tuple[Tensor, Tensor]], count: int, dtype: torch.dtype, device: torch.device
) -> LoraWeights:
    first_a, first_b = next(iter(pairs.values()))
    rank, inputs, outputs = max(len(a) for a, _ in pairs.values()), first_a.shape[1], len(first_b)
    all_a, all_b = torch.zeros(count, rank, inputs), torch.zeros(count, outputs, rank)
    for index, (a, b) in pairs.items():
        all_a[index, : len(a)], all_b[index, :, : len(a)] = a, b
    return LoraWeights(all_a.to(device, dtype), all_b.to(device, dtype))


def _plain(path: str) -> str:
    return ".".join(name for name in path.split(".") if name not in _WRAPPERS)
