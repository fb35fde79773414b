"""Reads how a checkpoint says that it is quantized, and refuses what `formats.py` cannot decode."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SUPPORTED = (
    "FP8, compressed-tensors (FP8, W8A8, W4A16, NVFP4, MXFP4), 4-bit AWQ, 4-bit GPTQ, MXFP4, "
    "and ModelOpt (FP8, NVFP4)"
)

_PACKINGS = {
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
}
_MODELOPT = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"}


class UnsupportedScheme(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(f"it is quantized as {what}, and the formats that work are {SUPPORTED}")


@dataclass(frozen=True)
class Scheme:
    """What the tensors alone do not tell. They do tell which layers are quantized, and how."""

    method: str
    # Each (outputs, inputs) that share a scale in some layer, other than a whole row or matrix.
    blocks: frozenset[tuple[int, int]] = frozenset()
    # For GPTQ: what to add to a stored zero point, or None if every one is 8.
    zero_offset: int | None = None
    # For GPTQ: the inputs were sorted before they were grouped.
    is_reordered: bool = False


def read_scheme(folder: Path, stated: dict[str, Any] | None) -> Scheme | None:
    """Reads config.json's `quantization_config`, given as `stated`, or an older tool's own file."""
    for name, method in _OWN_FILES.items():
        if not stated and (folder / name).is_file():
            stated = {"quant_method": method} | json.loads((folder / name).read_bytes())
    if not stated:
        return None
    method = str(stated.get("quant_method") or _unnamed_method(stated)).lower()
    if method not in _READERS:
        raise UnsupportedScheme(method)
    return _READERS[method](stated)


def _unnamed_method(stated: dict[str, Any]) -> str:
    if "quant_algo" in stated:
        return "modelopt"
    if stated.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    return "mlx" if stated.keys() >= {"bits", "group_size"} else "a method with no name"


def _fp8(stated: dict[str, Any]) -> Scheme:
    block = stated.get("weight_block_size")
    return Scheme("fp8", frozenset([(block[0], block[1])] if block else []))


def _compressed_tensors(stated: dict[str, Any]) -> Scheme:
    if stated.get("transform_config"):
        raise UnsupportedScheme("compressed-tensors with a transform_config")
    # Older releases noted how many weights happened to be zero, and stored them as usual.
    if (sparsity := stated.get("sparsity_config")) and sparsity.get("format") != "dense":
        raise UnsupportedScheme("compressed-tensors with a sparsity_config")
    blocks = set[tuple[int, int]]()
    for group in (stated.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        if (packing := group.get("format") or stated.get("format")) not in _PACKINGS:
            raise UnsupportedScheme(f"compressed-tensors' {packing}")
        bits = weights.get("num_bits", 8)
        if packing != "mixed-precision" and bits != (4 if "pack" in packing else 8):
            raise UnsupportedScheme(f"compressed-tensors' {packing} with {bits} bits")
        if block := weights.get("block_structure"):
            blocks.add((block[0], block[1]))
        elif (size := weights.get("group_size") or 0) > 0:
            blocks.add((1, size))
    return Scheme("compressed-tensors", frozenset(blocks))


def _awq(stated: dict[str, Any]) -> Scheme:
    if (bits := stated.get("bits", stated.get("w_bit", 4))) != 4:
        raise UnsupportedScheme(f"{bits}-bit AWQ")
    if (version := str(stated.get("version") or stated.get("format") or "gemm").lower()) != "gemm":
        raise UnsupportedScheme(f"AWQ's version {version}")
    return Scheme("awq", _groups(stated.get("group_size", stated.get("q_group_size", 128))))


def _gptq(stated: dict[str, Any]) -> Scheme:
    packing = str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()
    if stated.get("is_marlin_format") or packing not in ("gptq", "gptq_v2"):
        raise UnsupportedScheme(f"GPTQ's format {'marlin' if packing == 'gptq' else packing}")
    for extra in ("adapter", "rotation"):
        if stated.get(extra):
            raise UnsupportedScheme(f"GPTQ with the setting {extra}")
    layers = [stated, *(stated | each for each in (stated.get("dynamic") or {}).values())]
    if odd := {each.get("bits", 4) for each in layers} - {4}:
        raise UnsupportedScheme(f"{min(odd)}-bit GPTQ")
    # Some symmetric files name the wrong version, so their zero points are not to be trusted.
    is_symmetric = all(each.get("sym") for each in layers)
    return Scheme(
        "gptq",
        _groups(*(each.get("group_size", 128) for each in layers)),
        zero_offset=None if is_symmetric else int(packing == "gptq"),
        is_reordered=bool(stated.get("desc_act")),
    )


def _modelopt(stated: dict[str, Any]) -> Scheme:
    stated = stated.get("quantization") or stated
    layers = [stated, *(stated.get("quantized_layers") or {}).values()]
    # With no algorithm, only the KV cache was calibrated.
    if odd := {str(each.get("quant_algo") or "FP8").upper() for each in layers} - _MODELOPT:
        raise UnsupportedScheme(f"ModelOpt's {min(odd)}")
    return Scheme("modelopt", _groups(stated.get("group_size") or 16))


def _groups(*sizes: int) -> frozenset[tuple[int, int]]:
    return frozenset((1, size) for size in sizes if size > 0)


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda _: Scheme("mxfp4", _groups(32)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
}
_OWN_FILES = {
    "hf_quant_config.json": "modelopt",
    "quant_config.json": "awq",
    "quantize_config.json": "gptq",
}
