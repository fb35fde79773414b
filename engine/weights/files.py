"""The tensors in a checkpoint's safetensors files, each of which is read only when it is wanted."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ...text.checkpoints.hub import weight_files
from .mapped import mapped_spans, mark, release


class Entry(NamedTuple):
    # As safetensors names it, such as BF16 or F8_E4M3.
    dtype: str
    shape: tuple[int, ...]


class Files:
    def __init__(self, folder: Path, device: torch.device) -> None:
        paths = weight_files(folder)
        self.device = device
        self.entries: dict[str, Entry] = {}
        self._files: dict[str, Any] = {}
        self._touched: list[Tensor] = []
        for path in paths:
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118 (it is not a mapping)
                part = file.get_slice(key)
                self.entries[key] = Entry(part.get_dtype(), tuple(part.get_shape()))
                self._files[key] = file
        self._spans = mapped_spans(paths)

    def mapped(self, key: str) -> Tensor:
        """A view of its file, which costs no memory until it is read."""
        tensor = self._files[key].get_tensor(key)
        mark(tensor, self._spans)
        self._touched.append(tensor)
        return tensor

    def read(self, key: str) -> Tensor:
        """A copy on the device."""
        return self.mapped(key).to(self.device, copy=True)

    def release(self) -> None:
        """Gives back the pages that have been read, so that a model is never in memory twice."""
        while self._touched:
            release(self._touched.pop())
