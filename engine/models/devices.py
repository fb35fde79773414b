"""Chooses the device, and says why when a GPU cannot be used."""

import logging
import os
from pathlib import Path

import torch

from ...schemas.errors import FatalError, first_line

logger = logging.getLogger("fairlane.engine")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES") != "" and has_nvidia_gpu():
            logger.warning(
                "THIS MACHINE HAS AN NVIDIA GPU THAT TORCH CANNOT USE, SO THE MODEL RUNS ON THE "
                "CPU: %s. `--device cpu` silences this, and `--device cuda` makes it an error",
                _why_no_cuda(),
            )
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise FatalError(f"--device {name}: torch sees {count} CUDA devices ({_why_no_cuda()})")
        if not torch.cuda.is_available():
            raise FatalError(f"--device {name}: {_why_no_cuda()}")
        # Triton and CUDA graphs work on the current device.
        torch.cuda.set_device(device.index or 0)
        # cuDNN's attention plans each new shape anew, and hardly two steps have the same shapes.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Whether the machine has an NVIDIA card, which the PCI bus shows even without a driver."""
    cards = (
        (folder / "vendor").read_text().strip() + (folder / "class").read_text()[:4]
        for folder in root.glob("sys/bus/pci/devices/*")
    )
    return any(root.glob("dev/nvidia[0-9]*")) or "0x10de0x03" in cards


def _why_no_cuda() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error).rstrip(".")
    return "they are numbered from 0"
