"""Runs a decoder that embeds on the native kernels, with a KV cache that lasts for one layer."""

import ctypes
from array import array
from typing import Any

import torch
from torch import Tensor

from ..layers.cpu.compiled import CompiledProgram
from ..layers.cpu.packing import Packer
from ..layers.program import Attend
from ..models.families import describe
from ..models.runner import Unavailable
from ..scheduler.sizes import BLOCK_TOKENS, blocks_for
from .batch import Gate, PoolingBatch


class NativeDecoder:
    """Runs a decoder one layer to a call, so that a step can pause between any two."""

    def __init__(self, model: Any, packer: Packer, longest: int) -> None:
        program = describe(model.base_model, None, longest)
        attends = [op for layer in program.layers for op in layer if isinstance(op, Attend)]
        if program.state_size or program.layer_inputs or not all(op.stores for op in attends):
            raise Unavailable("they cover only embedders whose layers each stand alone")
        self._compiled = CompiledProgram(program, packer)
        self.name = self._compiled.name
        self._embed, self._norm = program.embed, model.base_model.norm
        self._layers = len(program.layers)
        self._block_floats = 2 * BLOCK_TOKENS * max(op.kv_heads * op.head_size for op in attends)

    def states(self, batch: PoolingBatch, gate: Gate) -> Tensor:
        state, never = self._embed(batch.token_ids), ctypes.c_int()
        table_starts, blocks = array("i"), 0
        for length in batch.lengths:
            table_starts.extend([blocks] * length)
            blocks += blocks_for(length)
        cache = torch.empty(blocks, self._block_floats)
        step = {
            "positions": array("i", batch.positions.tolist()),
            "table_starts": table_starts,
            "tables": array("i", range(blocks)),
            "cache": cache.data_ptr(),
            "block_floats": self._block_floats,
            "interrupt": ctypes.addressof(never),
        }
        for layer in range(self._layers):
            gate()
            self._compiled.run(state, layer, **step)
        return self._norm(state)
