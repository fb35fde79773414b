"""Computes the rows of a step's parts, with the options that each request chose."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ...schemas.inference.pooling import Pooling
from ..interface import PoolingRequest
from ..process.core import is_out_of_memory
from .batch import Gate, PoolingBatch
from .scheduler import InputRange

# One row for each input: a vector before its last normalising, or a logit.
Forward = Callable[[PoolingBatch, Gate], Tensor]


class TorchPoolingModel:
    def __init__(
        self,
        forward: Forward,
        pooling: Pooling,
        device: torch.device,
        vocabulary: int,
        token_types: int | None,
    ) -> None:
        self.vocabulary = vocabulary
        self.token_types = token_types
        self._forward = forward
        self._pooling = pooling
        self._device = device
        self._activation = getattr(nn, pooling.activation)()

    @torch.inference_mode()
    def run(self, parts: list[InputRange], gate: Gate) -> list[bytes | None]:
        try:
            rows = self._forward(self._batch(parts), gate).cpu()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError from error
            raise
        split = rows.split([part.end - part.start for part in parts])
        return [self._finish(each, p.job.request) for each, p in zip(split, parts, strict=True)]

    def _batch(self, parts: list[InputRange]) -> PoolingBatch:
        batch = PoolingBatch([], [], [], self._device)
        for part in parts:
            request, count = part.job.request, part.end - part.start
            types, unpooled = request.type_ids, request.unpooled
            batch.inputs.extend(part.inputs)
            batch.types.extend(types[part.start : part.end] if types else [None] * count)
            batch.unpooled.extend(unpooled[part.start : part.end] if unpooled else [0] * count)
        return batch

    def _finish(self, rows: Tensor, request: PoolingRequest) -> bytes | None:
        if not rows.isfinite().all():
            return None
        wanted = request.use_activation
        if self._pooling.task == "score":
            rows = rows if wanted is False else self._activation(rows)
        else:
            rows = rows[:, : request.dimensions]
            if self._pooling.is_normalized if wanted is None else wanted:
                rows = normalize(rows)
        return rows.numpy().astype("<f4", copy=False).tobytes()
