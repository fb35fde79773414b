"""Loads a checkpoint's weights, one at a time, onto the device that the settings name."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ...schemas.errors import FatalError, first_line
from ..interface import EngineSettings
from ..weights.adapters import check_adapters, load_adapters
from ..weights.files import Files
from ..weights.formats import FormatReader
from ..weights.layouts import Matrix, Wide
from ..weights.scheme import Scheme, read_scheme
from ..weights.stand_in import StandIn, anchor, is_large, is_transposed, put, use_plain_experts
from ..weights.stored import StoredWeight
from .devices import choose_device

_WIDE = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

# Tables that older code saved and today's works out again, and the scales of an FP8 KV cache.
_SPARE = (
    *(".inv_freq", ".attn.bias", ".masked_bias", ".attention.bias"),
    *(".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale"),
)


@torch.inference_mode(False)
def load_checkpoint(settings: EngineSettings) -> Any:
    """A model of transformers. One that generates keeps its large weights as they are stored.

    Quantized ones are then `StandIn`s. On the CPU in fp32, wide ones may have a narrower type than
    the model and lie in their file, and the model works only once `stand_ins` has taken them over.
    """
    if settings.threads:
        torch.set_num_threads(settings.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device, folder = choose_device(settings.device), Path(settings.model_folder)
    check_adapters(settings.loras)
    try:
        config, scheme = _config(folder)
        files, kind = Files(folder, device), _model_class(config, settings)
        weights = _weights(files, scheme)
        if config.model_type.startswith("gemma4"):
            _stack_experts(weights)
        if kind.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        dtype = _dtype(settings, config, files)
        model, loaded = kind.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
        )
        _check(model, loaded, settings, weights)
        _read_weights(model, files, settings, dtype)
        model.to(device)
        if settings.loras:
            load_adapters(model, settings.loras, runs_tower=settings.vision is not None)
        return model
    except FatalError:
        raise
    except Exception as error:  # transformers and safetensors raise many kinds
        raise FatalError(f"cannot load {folder}: {first_line(error)}") from error


def _config(folder: Path) -> tuple[Any, Scheme | None]:
    """The config, apart from its quantization, for which transformers would want other packages."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    other = getattr(config, "transformers_weights", None)
    if other not in (None, "model.safetensors", "model.safetensors.index.json"):
        raise NotImplementedError(f"its transformers_weights names {other}, not model.safetensors")
    stated = [
        vars(each).pop(name, None)
        for each in (config, config.get_text_config())
        for name in ("quantization_config", "compression_config")
    ]
    return config, read_scheme(folder, next(filter(None, stated), None))


def _model_class(config: Any, settings: EngineSettings) -> Any:
    if settings.pooling is None:
        # The second is for a text model that is found only inside a multimodal one.
        kinds = ["MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"]
    elif settings.pooling.task == "score":
        kinds = ["MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"]
    else:
        # Of T5 and its like, only the encoder.
        is_t5 = config.model_type.endswith("t5")
        kinds = ["MODEL_FOR_TEXT_ENCODING_MAPPING" if is_t5 else "MODEL_MAPPING"]
    for mapping in map(partial(getattr, transformers), kinds):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    task = settings.pooling.task if settings.pooling else "generate"
    raise NotImplementedError(f"transformers has no {config.model_type} model that can {task}")


def _dtype(settings: EngineSettings, config: Any, files: Files) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    # On a CPU, fp32 is the quickest as well as exact.
    if files.device.type == "cpu":
        return torch.float32
    stored = (_WIDE[each.dtype] for each in files.entries.values() if each.dtype in _WIDE)
    dtype = config.dtype or next(stored)
    # fp32 gets no tensor cores. An embedder keeps it, since its vectors are stored and compared.
    if dtype is torch.float32 and not settings.pooling:
        dtype = torch.bfloat16
    # Before Ampere, tensor cores take only fp16.
    has_bf16 = files.device.type != "cuda" or torch.cuda.get_device_capability(files.device)[0] >= 8
    # Gemma overflows in fp16, which AWQ and GPTQ write whatever a model was trained in.
    if config.model_type.startswith("gemma") and dtype is not torch.float32:
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.float16 if dtype is torch.bfloat16 and not has_bf16 else dtype


def _weights(files: Files, scheme: Scheme | None) -> dict[str, torch.Tensor]:
    """The weights, by the names that a wide checkpoint would give them. No matrix is read yet."""
    weights: dict[str, torch.Tensor] = {}
    others = files.entries
    if scheme:
        reader = FormatReader(files, scheme)
        for key, shape, read, flipped in reader.weights():
            weights[key] = StoredWeight.of(shape, torch.float32, read, True, flipped)
        others = reader.others

    def wide(key: str) -> Matrix:
        return Wide(files.mapped(key).to(files.device))

    for key, (dtype, shape) in others.items():
        if dtype in _WIDE and len(shape) in (2, 3):
            weights[key] = StoredWeight.of(shape, _WIDE[dtype], partial(wide, key), is_narrow=False)
        else:
            weights[key] = files.mapped(key)
    return weights


def _stack_experts(weights: dict[str, torch.Tensor]) -> None:
    """Stacks Gemma 4's experts, which quantizers save one by one, as transformers wants them."""
    found = defaultdict[str, dict[tuple[str, int], torch.Tensor]](dict)
    for key in list(weights):
        if match := re.fullmatch(
            r"(.+?)(\.moe)?\.experts\.(\d+)\.(gate|up|down)_proj\.weight", key
        ):
            found[match[1]][match[4], int(match[3])] = weights.pop(key)
    for layer, parts in found.items():
        gate, up, down = (
            torch.stack([parts[name, at] for at in range(len(parts) // 3)])
            for name in ("gate", "up", "down")
        )
        weights[f"{layer}.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        weights[f"{layer}.experts.down_proj"] = down


def _check(model: Any, loaded: Any, settings: EngineSettings, weights: dict[str, Any]) -> None:
    subject = f"the weights in {settings.model_folder}"
    # Checkpoints leave out BERT's pooler, which an embedder does not use.
    unused = ("pooler.",) if settings.pooling and settings.pooling.task != "score" else ()
    if missing := [key for key in loaded["missing_keys"] if not key.startswith(unused)]:
        raise FatalError(f"{subject} lack {min(missing)}{_hint(weights)}")
    ignored = [key for key in loaded["unexpected_keys"] if _belongs_to_a_layer(model, key)]
    # Old GPTQ files give every layer a bias of zeros. A key may have been renamed, but not its end.
    biases = {".".join(key.split(".")[-2:]) for key in ignored if key.endswith(".bias")}
    zeros = [b for b in biases if not any(w.any() for k, w in weights.items() if k.endswith(b))]
    if ignored := [key for key in ignored if not key.endswith(tuple(zeros))]:
        problem = f"{subject} have {min(ignored)}, which its layer would ignore"
        raise FatalError(f"{problem}{_hint(weights)}")
    for key, weight in weights.items():
        if key.endswith("weight") and weight.ndim > 1 and weight.itemsize == 1:
            raise FatalError(f"{subject} have {key} in {weight.dtype}{_hint(weights)}")


def _hint(weights: dict[str, Any]) -> str:
    is_known = any(getattr(each, "is_narrow", False) for each in weights.values())
    return "" if is_known else "; if they are quantized, config.json needs its quantization_config"


def _read_weights(model: Any, files: Files, settings: EngineSettings, dtype: torch.dtype) -> None:
    """Puts what it stands for in the place of each `StoredWeight`. Tied weights stay tied."""
    keeps_narrow = settings.pooling is None
    keeps_type = keeps_narrow and (files.device.type, dtype) == ("cpu", torch.float32)

    def matrix(stored: StoredWeight, flipped: bool) -> Matrix:
        read = stored.matrix(flipped)
        if isinstance(read, Wide) and not keeps_type:
            read = Wide(read.widen(stored.dtype))
        files.release()
        return read

    def weight(module: nn.Module, name: str, stored: StoredWeight) -> Any:
        is_matrix, flipped = keeps_narrow and is_large(module, name, stored), is_transposed(module)
        # Stacking wide experts copies them, so a stack that will be rounded is read only then.
        is_rounded = stored.ndim == 3 and settings.quantization != "none"
        if is_matrix and stored.is_narrow:
            return StandIn(matrix(stored, flipped), dtype, flipped)
        if is_matrix and is_rounded:
            return StandIn(partial(matrix, stored, flipped), dtype, flipped)
        read = matrix(stored, False)
        values = read.values if is_matrix and isinstance(read, Wide) else read.widen(stored.dtype)
        return nn.Parameter(values, requires_grad=False)

    made: dict[int, tuple[StoredWeight, Any]] = {}
    for module in model.modules():
        for name, stored in (module._parameters | module._buffers).items():
            if not isinstance(stored, StoredWeight):
                continue
            if id(stored) not in made:
                made[id(stored)] = stored, weight(module, name, stored)
            if name in module._buffers:
                setattr(module, name, made[id(stored)][1].data)
            else:
                put(module, name, made[id(stored)][1])
    if keeps_narrow:
        anchor(model, dtype, files.device)
    if any(isinstance(each, StandIn) for _, each in made.values()):
        use_plain_experts(model)


def _belongs_to_a_layer(model: Any, key: str) -> bool:
    """Whether a weight is part of a layer that runs, unlike a tower's or a draft head's."""
    module, is_in_layer = model, False
    prefix = model.base_model_prefix
    names = key.split(".")[:-1]
    if names and names[0] not in dict(model.named_children()):
        names = names[1:] if names[0] == prefix else [prefix, *names]
    for name in names:
        if (child := dict(module.named_children()).get(name)) is None:
            break
        module, is_in_layer = child, is_in_layer or isinstance(module, nn.ModuleList)
    is_used = is_in_layer or isinstance(module, nn.Linear | nn.Embedding)
    return is_used and not key.endswith(_SPARE)
