"""Layers that carry a state from token to token, such as Mamba, gated DeltaNet or a convolution.

Their code knows one sequence at a time. So each is given a packed step a chunk at a time, with a
transformers cache as the slot of the chunk's state. This is the slow path, for other families than
those that `families.py` describes.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..scheduler.sequence import Chunk
from ..weights.adapters import applying

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


class RecurrentLayers:
    def __init__(self, body: Any) -> None:
        self._config = body.config
        self._chunks: list[Chunk] = []
        self._slots: dict[int, Any] = {}
        self._gate: Callable[[], None] = lambda: None
        # Some families can go on from a state only one token at a time.
        self.is_stepwise = False
        self.state_bytes = 0
        self.count = 0
        for module in body.modules():
            if any(isinstance(each, nn.Conv1d) for each in module.children()):
                signature = inspect.signature(module.forward)
                if name := next((n for n in _CACHE_ARGUMENTS if n in signature.parameters), None):
                    module.forward = partial(self._by_chunk, module.forward, signature, name)
                    self.count += 1

    def clear(self) -> None:
        self._slots.clear()

    def begin(self, chunks: list[Chunk], gate: Callable[[], None]) -> None:
        """Prepares a step's states. transformers changes them in place, so some are copied."""
        self._chunks, self._gate = chunks, gate
        for chunk in chunks if self.count else ():
            (target,) = chunk.targets
            if chunk.source < 0:
                self._slots[target] = transformers.DynamicCache(config=self._config)
            elif not chunk.overwrites:
                self._slots[target] = _copied(self._slots[chunk.source])

    def end(self) -> None:
        if self.count and not self.state_bytes:
            self.state_bytes = sum(
                each.nbytes for each in _tensors(self._slots[self._chunks[0].targets[0]])
            )
        self._chunks = []

    def _by_chunk(
        self, forward: Any, signature: inspect.Signature, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        self._gate()
        # The keyword was renamed, and a caller may use either.
        kwargs = {key: value for key, value in kwargs.items() if key not in _CACHE_ARGUMENTS}
        call, first = signature.bind(*args, **kwargs), next(iter(signature.parameters))
        pieces = call.arguments[first].split([chunk.tokens for chunk in self._chunks], dim=1)
        if "attention_mask" in call.arguments:
            call.arguments["attention_mask"] = None
        outputs = []
        for chunk, piece in zip(self._chunks, pieces, strict=True):
            for tokens in piece.split(1, dim=1) if self.is_stepwise and chunk.start else [piece]:
                call.arguments[first], call.arguments[name] = tokens, self._slots[chunk.targets[0]]
                with applying([chunk.sequence.adapter], tokens.device):
                    outputs.append(forward(*call.args, **call.kwargs))
        if isinstance(outputs[0], tuple):
            return torch.cat([each[0] for each in outputs], dim=1), *outputs[0][1:]
        return torch.cat(outputs, dim=1)


def _tensors(cache: Any) -> Iterator[Tensor]:
    for value in (each for layer in cache.layers for each in vars(layer).values()):
        yield from filter(torch.is_tensor, value.values() if isinstance(value, dict) else [value])


def _copied(cache: Any) -> Any:
    """A deep copy of a cache, made several times more quickly than by `deepcopy`."""

    def cloned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cloned(each) for key, each in value.items()}
        return value.clone() if isinstance(value, Tensor) else value

    made = copy.copy(cache)
    made.layers = list(map(copy.copy, cache.layers))
    for layer in made.layers:
        vars(layer).update(cloned(vars(layer)))
    return made
