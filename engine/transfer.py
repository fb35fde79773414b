"""Copies between the host and a device that do not wait for the device's queue to empty."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return send(torch.tensor(values, dtype=dtype), device)


def staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory on the host that `send` need not copy first."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a device through pinned memory, which torch holds until that is done."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def mark(device: torch.device) -> "torch.cuda.Event | None":
    """A point in the device's queue that the host can wait for. The CPU has no queue."""
    if device.type != "cuda":
        return None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return event


class RunAheadLimit:
    """Keeps the host within two calls of the device, so that urgent work finds little queued."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: deque[torch.cuda.Event | None] = deque([None], maxlen=2)

    def __call__(self) -> None:
        self._marks.append(mark(self._device))
        if earlier := self._marks[0]:
            earlier.synchronize()


class Download:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._copies = [each.to("cpu", non_blocking=True) for each in tensors]
        self._done = mark(tensors[0].device)

    def wait(self) -> list[Tensor]:
        if self._done:
            self._done.synchronize()
        return self._copies
