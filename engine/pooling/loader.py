"""Loads an embedder or a cross-encoder, on the fastest encoder that agrees with transformers."""

import logging
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...schemas.errors import FatalError, first_line
from ...schemas.inference.pooling import Pooling
from ..interface import EngineSettings
from ..layers.cpu.library import load_kernels
from ..layers.cpu.packing import Packer
from ..layers.cpu.rounding import rounding_for
from ..models.backends import check_quantization, try_fast_path
from ..models.checkpoint import load_checkpoint
from ..models.config import slides
from ..models.families import FAMILIES
from . import native_encoder
from .batch import Encoder, PoolingBatch
from .core import PoolingCore, pooling_limits
from .heads import Head, classifier_head, embedder_head
from .model import Forward, TorchPoolingModel
from .native_decoder import NativeDecoder
from .torch_encoders import PackedEncoder, PaddedEncoder, token_types

logger = logging.getLogger("fairlane.engine")

# The longest is past ModernBERT's window, and two are padded to share their attention.
_PROBE_LENGTHS = (5, 72, 16, 19)


def load_pooling_engine(settings: EngineSettings) -> PoolingCore:
    return build_pooling_engine(load_checkpoint(settings), settings)


@torch.inference_mode()
def build_pooling_engine(model: Any, settings: EngineSettings) -> PoolingCore:
    """Builds an engine, which takes the model over."""
    pooling, device = settings.pooling, model.device
    assert pooling is not None
    check_quantization(settings, model.dtype is torch.float32, device.type != "cpu")
    longest = _longest(model, pooling, settings)
    is_scorer = pooling.task == "score"
    model.eval()
    head = (
        classifier_head(model)
        if is_scorer
        else embedder_head(pooling, Path(settings.model_folder), device)
    )
    vocabulary = model.get_input_embeddings().num_embeddings
    try:
        _check_config(model.config)
        padded = PaddedEncoder(model)
        general = _through(padded, head) if head and not is_scorer else padded.logits
        probe = _Probe(model, padded, general, vocabulary, longest)
        if (width := probe.rows.shape[1]) != pooling.dimensions:
            raise ValueError(f"it gives {width} dimensions, and its files say {pooling.dimensions}")
    except Exception as error:  # model code can fail in any way
        raise FatalError(f"cannot run {type(model).__name__}: {first_line(error)}") from error

    fast = _fastest(model, settings, head, probe, longest) if head else None
    forward = _through(fast, head) if fast and head else general
    dtype = str(model.dtype).removeprefix("torch.")
    # Only so does fp32 get tensor cores. It follows the probe, which tells faults by exact results.
    if (device.type, dtype, settings.dtype) == ("cuda", "float32", "auto"):
        torch.set_float32_matmul_precision("high")
        dtype += " with TF32 products"
    description = f"{device}, {dtype}, {(fast or padded).name}"
    return PoolingCore(
        pooling_limits(settings, longest, device.type == "cpu", description, dtype),
        TorchPoolingModel(forward, pooling, device, vocabulary, token_types(model)),
    )


def _through(encoder: Encoder, head: Head) -> Forward:
    return lambda batch, gate: head(encoder.states(batch, gate), batch)


class _Probe:
    """A few inputs, and what transformers' own code makes of them."""

    def __init__(
        self, model: Any, padded: Encoder, general: Forward, vocabulary: int, longest: int
    ) -> None:
        rng, types = random.Random(0), token_types(model) or 1
        lengths = [min(length, longest) for length in _PROBE_LENGTHS]
        self._batch = PoolingBatch(
            inputs=[rng.choices(range(vocabulary), k=length) for length in lengths],
            types=[sorted(rng.choices(range(types), k=length)) for length in lengths],
            unpooled=[0] * len(lengths),
            device=model.device,
        )
        self._states = padded.states(self._batch, lambda: None)
        self.rows = general(self._batch, lambda: None)

    def agrees(self, encoder: Encoder, head: Head, is_exact: bool) -> bool:
        states = encoder.states(self._batch, lambda: None)
        if not is_exact:
            return _error(states, self._states) < 0.15
        return (
            max(_error(states, self._states), _error(head(states, self._batch), self.rows)) < 3e-4
        )


def _error(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).float().norm() / expected.float().norm().clamp(min=1)
    return float(error.nan_to_num(nan=torch.inf))


def _fastest(
    model: Any, settings: EngineSettings, head: Head, probe: _Probe, longest: int
) -> Encoder | None:
    is_fp32, is_rounded = model.dtype is torch.float32, settings.quantization != "none"
    name = "the native kernels" + f" and their {settings.quantization} weights" * is_rounded
    if (build := _native(model, settings, longest)) and (
        native := try_fast_path(name, build, lambda each: probe.agrees(each, head, not is_rounded))
    ):
        return native
    own = model.config._attn_implementation
    try:
        packed = PackedEncoder(model)
        # The probe is too short to show every window that is applied outside the hook.
        if probe.agrees(packed, head, is_fp32) and (packed.windows or not slides(model.config)):
            return packed
    except Exception as error:  # model code that does not fit the hook can fail in any way
        logger.debug("inputs cannot be packed: %s", first_line(error))
    model.set_attn_implementation(own)
    return None


def _native(model: Any, settings: EngineSettings, longest: int) -> Callable[[], Encoder] | None:
    def packer() -> Packer:
        return Packer(kernels := load_kernels(), rounding_for(settings.quantization, kernels))

    family = model.config.model_type
    if not (settings.cpu_kernels and model.dtype is torch.float32 and model.device.type == "cpu"):
        return None
    if family in native_encoder.FAMILIES:
        return lambda: native_encoder.NativeEncoder(model, packer(), longest)
    if family in FAMILIES and _is_a_plain_decoder(model.config):
        return lambda: NativeDecoder(model, packer(), longest)
    if settings.quantization != "none":
        logger.warning("running unquantized, since the native kernels do not cover %s", family)
    return None


def _is_a_plain_decoder(config: Any) -> bool:
    has_fixed_rope = (config.rope_parameters or {}).get("rope_type") != "longrope"
    return has_fixed_rope and not getattr(config, "use_bidirectional_attention", False)


def _longest(model: Any, pooling: Pooling, settings: EngineSettings) -> int:
    """The most tokens in an input, which may be raised as far as the model has positions."""
    longest = settings.max_model_len or pooling.max_length
    context = getattr(model.config, "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if context and (pad_id := getattr(table, "padding_idx", None)) is not None:
        context -= pad_id + 1
    if not (longest := longest or context):
        raise FatalError("the model's files state no limit on an input; give --max-model-len")
    if context and longest > context:
        raise FatalError(f"--max-model-len {longest} is above the model's {context}")
    return longest


def _check_config(config: Any) -> None:
    """Refuses what transformers would run wrongly without a word."""
    kind = getattr(config, "position_embedding_type", None) or "absolute"
    if config.model_type in native_encoder.FAMILIES and kind != "absolute":
        raise NotImplementedError(f"it has {kind} position embeddings")
    if any(name.startswith("AutoModel") for name in getattr(config, "auto_map", None) or ()):
        raise NotImplementedError(
            "the checkpoint brings model code of its own, which is never run; if transformers' "
            "class is the same model, remove auto_map from config.json"
        )
