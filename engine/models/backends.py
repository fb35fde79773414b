"""Picks the fastest runner that agrees with transformers, and says why if it falls back."""

import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from ...schemas.errors import FatalError, first_line
from ..attention.paged import PagedAttention
from ..interface import EngineSettings, Limits
from ..layers.cpu.library import Kernels, load_kernels
from ..layers.cpu.packing import Packer
from ..layers.cpu.rounding import rounding_for
from ..layers.cpu.runner import NativeRunner
from ..layers.program import Program
from ..weights.layouts import Wide
from ..weights.rounding import round_model
from ..weights.stand_in import large_weights, stand_in, stand_ins
from .config import check_layers, slides
from .families import FAMILIES, describe
from .probe import SHORTEST, Probe
from .runner import Runner, Unavailable
from .torch_runner import TorchRunner

logger = logging.getLogger("fairlane.engine")

# More than a CUDA graph holds, so that the probe takes both of that runner's paths.
CUDA_PROBE_TOKENS = 560

_Path = TypeVar("_Path")
_Candidates = Iterator[tuple[str, Callable[[], Runner]]]


def choose_runner(model: Any, settings: EngineSettings, limits: Limits, as_cuda: bool) -> Runner:
    """The fastest runner that is right. `as_cuda` on the CPU needs Triton's interpreter."""
    is_fp32 = model.dtype is torch.float32
    check_quantization(settings, is_fp32, as_cuda)
    kernels = _kernels(settings) if is_fp32 and settings.cpu_kernels and not as_cuda else None
    # The probe must fit too.
    length = max(SHORTEST, min(CUDA_PROBE_TOKENS, limits.max_model_len) if as_cuda else 0)
    limits = replace(
        limits,
        max_model_len=max(limits.max_model_len, length),
        max_num_seqs=max(limits.max_num_seqs, 2),
    )
    try:
        check_layers(model.get_decoder().config)
        if is_fp32 and not as_cuda:
            probe, packer = _packed(model, settings, kernels, length)
        else:
            probe, packer = Probe(model, length), None
        with kernels.exactly() if kernels else nullcontext():
            for name, build in _described(model, settings, limits, packer, as_cuda):
                if runner := try_fast_path(name, build, probe.agrees):
                    return runner
            return _general(model, probe, packer, as_cuda and settings.cuda_kernels)
    except Exception as error:  # model code that does not fit the hook can fail in any way
        raise FatalError(f"cannot run {type(model).__name__}: {first_line(error)}") from error


def check_quantization(settings: EngineSettings, is_fp32: bool, as_cuda: bool) -> None:
    if settings.quantization != "none" and (as_cuda or not (is_fp32 and settings.cpu_kernels)):
        needs = "--device cpu, --dtype float32 and --cpu-kernels"
        raise FatalError(f"--quantization {settings.quantization} runs only with {needs}")


def _kernels(settings: EngineSettings) -> Kernels | None:
    try:
        return load_kernels()
    except Unavailable as error:
        rounding = f" and {settings.quantization}" * (settings.quantization != "none")
        _fall_back(f"the native kernels{rounding}", error)
        return None


def _packed(
    model: Any, settings: EngineSettings, kernels: Kernels | None, length: int
) -> tuple[Probe, Packer | None]:
    """Gives the weights their form for the CPU. The probe sees them rounded, but not yet packed."""
    weights = stand_ins(model).values()
    if kernels and (rounding := rounding_for(settings.quantization, kernels)):
        round_model(
            model,
            rounding,
            with_towers=settings.vision is not None,
            calibrates=settings.quantization == "int4",
        )
    kinds = {type(each.matrix) for each in weights}
    probe, packer = Probe(model, length, kinds != {Wide}), kernels and Packer(kernels)
    # A tower that no request will use stays in its file.
    for part in (
        [model] if settings.vision else [model.get_output_embeddings(), model.get_decoder()]
    ):
        for weight in (stand_in(module, name) for _, module, name in large_weights(part)):
            if packer:
                weight.matrix = packer.pack(weight.matrix)
            elif isinstance(wide := weight.matrix, Wide):
                weight.matrix = Wide(wide.values.to(torch.float32, copy=True))
    return probe, packer


def _described(
    model: Any, settings: EngineSettings, limits: Limits, packer: Packer | None, as_cuda: bool
) -> _Candidates:
    def program() -> Program:
        return describe(model.get_decoder(), model.get_output_embeddings(), limits.max_model_len)

    # Triton is imported only when it is tried, since not every build of torch comes with it.
    def fused(use_graphs: bool) -> Runner:
        from ..layers.cuda.runner import FusedRunner

        return FusedRunner(program(), limits, use_graphs)

    if model.get_decoder().config.model_type not in FAMILIES:
        return
    if packer:
        yield "the native forward pass", lambda: NativeRunner(program(), packer)
    if as_cuda and settings.cuda_kernels:
        if not settings.enforce_eager:
            yield "CUDA graphs", partial(fused, True)
        yield "the fused kernels", partial(fused, False)


def _general(model: Any, probe: Probe, packer: Packer | None, wants_triton: bool) -> Runner:
    runner = TorchRunner(model)
    is_right = probe.agrees(runner)
    if not is_right and runner.recurrent.count:
        runner.recurrent.is_stepwise = True
        is_right = probe.agrees(runner)
    if not is_right:
        raise NotImplementedError("its output on a packed batch differs from transformers'")
    if slides(model.get_decoder().config) and not runner.has_window:
        raise NotImplementedError("it applies its sliding window outside the attention hook")

    def with_triton() -> Runner:
        from ..attention.triton_kernels import KernelAttention

        runner.attention = KernelAttention
        return runner

    if packer:
        runner.name += f", our linear layers{packer.note}"
    elif wants_triton and try_fast_path("the attention kernels", with_triton, probe.agrees):
        runner.name += ", Triton attention"
    else:
        runner.attention = PagedAttention
    return runner


def try_fast_path(
    name: str, build: Callable[[], _Path], agrees: Callable[[_Path], bool]
) -> _Path | None:
    """Builds a fast path and checks it against transformers, or logs why it cannot be used."""
    try:
        if agrees(built := build()):
            return built
        raise Unavailable("their output differs from transformers'")
    except Exception as error:  # a compiler or a driver can fail in any way
        _fall_back(name, error)
        return None


def _fall_back(name: str, error: Exception) -> None:
    logger.warning("falling back to a slower path, without %s: %s", name, first_line(error))
