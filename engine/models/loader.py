"""Loads a model, and builds an engine with a KV cache of the right size around it."""

import logging
from dataclasses import replace
from typing import Any

import torch

from ...schemas.errors import FatalError, first_line
from ..interface import EngineSettings, Limits
from ..layers.cpu.memory import trim_heap
from ..process.core import EngineCore
from ..process.image_slicer import ImageEncoder
from ..sampling.guide import Guides
from ..scheduler.scheduler import Scheduler
from ..scheduler.sizes import BLOCK_TOKENS, CacheSize, divide_states
from . import probe
from .backends import choose_runner
from .checkpoint import load_checkpoint
from .config import context_limit
from .runner import Runner
from .torch_runner import TorchRunner

logger = logging.getLogger("fairlane.engine")

_CPU_KV_BYTES = 2 * 1024**3
# For a model with no attention, whose blocks hold nothing and only count its tokens.
_NOMINAL_KV_BYTES = 1024


def load_engine(settings: EngineSettings) -> EngineCore:
    return build_engine(load_checkpoint(settings), settings)


@torch.inference_mode()
def build_engine(model: Any, settings: EngineSettings, as_cuda: bool = False) -> EngineCore:
    """Builds an engine, which takes the model over. `as_cuda` tests the CUDA path on the CPU."""
    on_cpu = model.device.type == "cpu"
    config = model.config.get_text_config()
    max_model_len = _context(config, settings.max_model_len)
    slots = settings.max_num_seqs or (64 if on_cpu else 256)
    step_tokens = settings.max_num_batched_tokens or max(120 if on_cpu else 4096, slots)
    limits = Limits(slots, step_tokens, max_model_len, kv_tokens=0)

    as_cuda = as_cuda or not on_cpu
    if settings.kv_cache_dtype == "fp8" and not as_cuda:
        raise FatalError("--kv-cache-dtype fp8 runs only on CUDA")
    runner = choose_runner(model.eval(), settings, limits, as_cuda)
    if settings.kv_cache_dtype == "fp8" and not probe.narrow_cache(runner):
        raise FatalError("--kv-cache-dtype fp8 changes this model's output too much; use auto")
    tower = _tower(model, settings)
    solo_step_s = probe.solo_step_s(runner)
    if on_cpu:
        kv_bytes = settings.kv_cache_memory_bytes or _CPU_KV_BYTES
    else:
        kv_bytes = _warmed_gpu_bytes(runner, limits, settings)
    is_stated = on_cpu or settings.kv_cache_memory_bytes
    flag = "--kv-cache-memory-bytes" if is_stated else "--gpu-memory-utilization"
    limits, cache = _divided(runner, limits, kv_bytes, flag, may_shorten=not settings.max_model_len)
    try:
        runner.allocate(cache.blocks, cache.slots)
        runner.warm_up()
    except (RuntimeError, OSError, OverflowError) as error:
        problem = f"cannot set up a KV cache of {kv_bytes} bytes ({first_line(error)})"
        raise FatalError(f"{problem}; lower {flag}") from error

    dtype = str(model.dtype).removeprefix("torch.")
    limits = replace(
        limits,
        kv_cache_bytes=kv_bytes,
        description=f"{model.device}, {dtype}, {runner.name}",
        precision=settings.precision(dtype),
    )
    guides = Guides(settings.model_folder, config.vocab_size)
    trim_heap()
    # transformers' code gives no state from within a chunk, to go back to after a wrong draft.
    is_slow_recurrent = isinstance(runner, TorchRunner) and runner.state_bytes
    scheduler = Scheduler(
        limits,
        solo_step_s,
        guides,
        settings.enable_prefix_caching,
        speculates=settings.speculative == "auto" and not is_slow_recurrent,
        cache=cache,
        loras=[each.name for each in settings.loras],
        overlaps=runner.overlap_tokens > 0,
    )
    return EngineCore(scheduler, runner, tower)


def _divided(
    runner: Runner, limits: Limits, kv_bytes: int, flag: str, may_shorten: bool
) -> tuple[Limits, CacheSize]:
    """Divides the cache, up to half of it for recurrent state, and cuts the limits to what fits."""
    slots, sequences, context = 0, limits.max_num_seqs, limits.max_model_len
    if runner.state_bytes:
        slots, sequences = divide_states(kv_bytes // 2 // runner.state_bytes, sequences)
        if sequences < 1:
            needed = f"{4 * runner.state_bytes} bytes"
            raise FatalError(f"the model's recurrent state needs a cache of {needed}; raise {flag}")
    block_bytes = (runner.kv_bytes_per_token or _NOMINAL_KV_BYTES) * BLOCK_TOKENS
    blocks = max(0, kv_bytes - slots * runner.state_bytes) // block_bytes
    cache = CacheSize(blocks, runner.windows, limits.max_num_batched_tokens, slots)
    if (fitting := cache.longest(context)) < context:
        shortage = f"the KV cache holds {fitting} tokens, less than a context of {context}"
        if not (may_shorten and fitting):
            raise FatalError(f"{shortage}; raise {flag} or lower --max-model-len")
        logger.warning("%s, so contexts are limited to that; see %s", shortage, flag)
    tokens = cache.tokens(sequences, fitting)
    return replace(limits, max_num_seqs=sequences, max_model_len=fitting, kv_tokens=tokens), cache


def _tower(model: Any, settings: EngineSettings) -> ImageEncoder | None:
    if settings.vision is None:
        return None
    try:
        from .vision import Tower

        return Tower(model, settings.model_folder, settings.vision)
    except Exception as error:  # model code can fail in any way
        raise FatalError(f"cannot run the model's vision tower: {first_line(error)}") from error


def _context(config: Any, asked_for: int | None) -> int:
    if (limit := context_limit(config)) is None:
        if asked_for is None:
            raise FatalError("the model's config states no context length; give --max-model-len")
        return asked_for
    why = f", since {limit.reason}" if limit.reason else ""
    if asked_for and asked_for > limit.tokens:
        raise FatalError(f"--max-model-len {asked_for} is above the model's {limit.tokens}{why}")
    if why and not asked_for:
        logger.warning("the context is limited to %d tokens%s", limit.tokens, why)
    return asked_for or limit.tokens


def _warmed_gpu_bytes(runner: Runner, limits: Limits, settings: EngineSettings) -> int:
    """Warms the GPU up, and gives the size of the cache."""
    try:
        probe.warm_up(runner, limits, has_adapters=bool(settings.loras))
        return settings.kv_cache_memory_bytes or _spare_gpu_bytes(runner, limits, settings)
    except torch.OutOfMemoryError as error:
        remedy = "lower --max-num-batched-tokens or --max-num-seqs"
        raise FatalError(f"the largest step does not fit on the GPU; {remedy}") from error


def _spare_gpu_bytes(runner: Runner, limits: Limits, settings: EngineSettings) -> int:
    """What is left of the allowed memory beside the weights and the largest step."""

    def spare() -> int:
        free, total = torch.cuda.mem_get_info()
        return int(free - total * (1 - settings.gpu_memory_utilization))

    def release() -> None:
        runner.allocate(1)
        torch.cuda.empty_cache()

    release()
    if runner.state_bytes:
        _, sequences = divide_states(spare() // 2 // runner.state_bytes, limits.max_num_seqs)
        limits = replace(limits, max_num_seqs=max(1, sequences))
    # The trial's cache makes way for the real one.
    size = probe.run_largest_step(runner, limits) + spare()
    release()
    return size
