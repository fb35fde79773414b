"""Turns images into vectors with a SmolVLM or Idefics 3 model's tower, a little at a time.

An image takes a CPU many seconds, so its work is cut into slices that run between the steps.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from ...schemas.inference.images import Vision
from ..scheduler.images import Encoding
from ..transfer import send
from .pixels import as_seen


class Tower:
    def __init__(self, model: Any, folder: str, vision: Vision) -> None:
        self._tower, self._connector = model.base_model.vision_model, model.base_model.connector
        self._device, self._dtype = model.device, model.dtype
        kind = "SmolVLM" if model.config.model_type == "smolvlm" else "Idefics3"
        # Pillow's, so that the pixels do not depend on whether torchvision is installed.
        self._processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
        self._vision = vision
        self._thread = ThreadPoolExecutor(1, "image")
        self._under_way: WeakKeyDictionary[Encoding, Iterator[Tensor | None]] = WeakKeyDictionary()
        # A first tile readies the weights, and shows that the tower fits its description.
        *_, vectors = self._tile(torch.zeros(3, vision.tile_edge, vision.tile_edge))
        if vectors is None or len(vectors) != vision.tokens_per_tile:
            raise ValueError("its tower does not give the number of vectors that its config says")

    def work_on(self, encoding: Encoding) -> None:
        """Does one slice of an image. After the last, the encoding has vectors or a problem."""
        if encoding not in self._under_way:
            self._under_way[encoding] = self._slices(encoding.data)
        try:
            encoding.vectors = next(self._under_way[encoding])
        except (OSError, ValueError, SyntaxError, EOFError):
            encoding.problem = "An image cannot be decoded. Its file may be cut short."
        if encoding.problem or encoding.vectors is not None:
            del self._under_way[encoding]

    def _slices(self, data: bytes) -> Iterator[Tensor | None]:
        decoding = self._thread.submit(self._tiles, data)
        while wait([decoding], 0.002).not_done:
            yield None
        parts = []
        for pixels in decoding.result():
            for vectors in self._tile(pixels):
                parts += [] if vectors is None else [vectors]
                yield None
        yield torch.cat(parts)

    def _tiles(self, data: bytes) -> Tensor:
        image = as_seen(data)
        tiles = self._processor(images=[[image]], return_tensors="pt")["pixel_values"][0]
        if len(tiles) * self._vision.tokens_per_tile != self._vision.tokens(*image.size):
            raise ValueError("its tiles are not those that the prompt has room for")
        return tiles

    def _tile(self, pixels: Tensor) -> Iterator[Tensor | None]:
        """Yields after each half of a layer, and last the tile's vectors."""
        tower, side = self._tower, pixels.shape[-1] // self._tower.patch_size
        seen = torch.ones(1, side, side, dtype=torch.bool, device=self._device)
        state = tower.embeddings(send(pixels[None], self._device).to(self._dtype), seen)
        for layer in tower.encoder.layers:
            state = state + layer.self_attn(layer.layer_norm1(state), None)[0]
            yield None
            state = state + layer.mlp(layer.layer_norm2(state))
            yield None
        yield self._connector(tower.post_layernorm(state))[0]
