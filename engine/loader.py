"""Loads a model, picks the fastest runner that is right for it, and sizes the KV cache."""

import logging
from typing import Any

import torch
import transformers

from ..schemas.errors import FatalError, first_line
from . import probe
from .blocks import BLOCK_TOKENS, blocks_for
from .core import EngineCore
from .cpu import runner as native
from .cpu.library import Unavailable, load_kernels
from .guide import Guides
from .interface import EngineSettings, Limits
from .runner import Runner
from .scheduler import Scheduler
from .torch_runner import TorchRunner

logger = logging.getLogger("fairlane.engine")

_CPU_KV_BYTES = 2 * 1024**3


def load_engine(settings: EngineSettings) -> EngineCore:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = _device(settings.device)
    # On a CPU, fp32 is the quickest as well as exact.
    dtype = "float32" if settings.dtype == "auto" and device.type == "cpu" else settings.dtype
    try:
        load: Any = transformers.AutoModelForCausalLM.from_pretrained
        model, loaded = load(
            settings.model_folder, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
        model = model.to(device)
    except Exception as error:  # transformers and safetensors raise many kinds
        raise FatalError(f"cannot load {settings.model_folder}: {first_line(error)}") from error
    if missing := sorted(loaded["missing_keys"]):
        raise FatalError(f"the weights in {settings.model_folder} lack {missing[0]}")
    return build_engine(model, settings)


@torch.inference_mode()
def build_engine(model: Any, settings: EngineSettings) -> EngineCore:
    """An engine around a transformers model, which it takes over."""
    on_cpu = model.device.type == "cpu"
    context = getattr(model.config, "max_position_embeddings", None) or settings.max_model_len
    if context is None:
        raise FatalError("the model's config states no context length; give --max-model-len")
    max_model_len = settings.max_model_len or context
    if max_model_len > context:
        raise FatalError(f"--max-model-len {max_model_len} is above the model's {context}")

    runner = _runner(model.eval(), settings, max_model_len)
    solo_step_s = probe.solo_step_s(runner)
    max_num_seqs = settings.max_num_seqs or (64 if on_cpu else 256)
    kv_bytes = settings.kv_cache_memory_bytes or _kv_budget(model.device, settings)
    blocks = kv_bytes // (runner.kv_bytes_per_token * BLOCK_TOKENS)
    if blocks < blocks_for(max_model_len):
        fitting = max(0, blocks) * BLOCK_TOKENS
        shortage = f"the KV cache holds {fitting} tokens, less than a context of {max_model_len}"
        if settings.max_model_len or not fitting:
            raise FatalError(f"{shortage}; raise --kv-cache-memory-bytes or lower --max-model-len")
        logger.warning("%s, so contexts are limited to that; see --kv-cache-memory-bytes", shortage)
        max_model_len = fitting
    try:
        runner.allocate(blocks)
    except (RuntimeError, OSError, OverflowError) as error:
        raise FatalError(f"cannot allocate a KV cache of {kv_bytes} bytes") from error

    limits = Limits(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens
        or max(120 if on_cpu else 4096, max_num_seqs),
        max_model_len=max_model_len,
        kv_tokens=blocks * BLOCK_TOKENS,
        description=f"{model.device}, {str(model.dtype).removeprefix('torch.')}, {runner.name}",
    )
    guides = Guides(settings.model_folder, model.config.vocab_size)
    return EngineCore(Scheduler(limits, solo_step_s, guides), runner)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise FatalError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def _kv_budget(device: torch.device, settings: EngineSettings) -> int:
    if device.type == "cpu":
        return _CPU_KV_BYTES
    free, total = torch.cuda.mem_get_info(device)
    return int(free - total * (1 - settings.gpu_memory_utilization))


def _runner(model: Any, settings: EngineSettings, max_model_len: int) -> Runner:
    try:
        _check_config(model.config)
        reference = probe.reference_logits(model)
        general = TorchRunner(model)
        if not probe.agrees(general, reference, model.dtype):
            raise NotImplementedError("its output on a packed batch differs from transformers'")
        if _slides(model.config) and general.windows == {None}:
            raise NotImplementedError("it applies its sliding window outside the attention hook")
    except Exception as error:  # model code that does not fit the hook can fail in any way
        raise FatalError(f"cannot run {type(model).__name__}: {first_line(error)}") from error

    if not (settings.cpu_kernels and model.device.type == "cpu" and model.dtype is torch.float32):
        return general
    try:
        if reason := native.obstacle(model, general.windows):
            raise Unavailable(reason)
        fast = native.NativeRunner(model, load_kernels(), max(max_model_len, *probe.PROMPT_LENGTHS))
        if not probe.agrees(fast, reference, model.dtype):
            raise Unavailable("their output differs from transformers'")
    except Unavailable as reason:
        logger.warning("running on the slower torch path, not the native kernels: %s", reason)
        return general
    return fast


def _check_config(config: Any) -> None:
    """Refuses what a short probe would not reveal."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if odd := kinds - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {min(odd)} layers")
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope_type in ("dynamic", "longrope"):
        raise NotImplementedError(f"its {rope_type} RoPE would depend on the other jobs in a batch")


def _slides(config: Any) -> bool:
    if kinds := getattr(config, "layer_types", None):
        return "sliding_attention" in kinds
    return getattr(config, "sliding_window", None) is not None
