"""Each Triton kernel under the interpreter, against plain torch."""

import ctypes
import random
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from devkit.tiny import PROGRAMS, tiny_program_model
from fairlane.devkit import reference
from fairlane.devkit.gpu.layouts import LAYOUTS
from fairlane.engine.attention.paged import PagedAttention
from fairlane.engine.attention.triton_kernels import KernelAttention
from fairlane.engine.interface import Limits
from fairlane.engine.layers.cuda import layout, linear, matmul, routing
from fairlane.engine.layers.cuda.e4m3 import narrowed, widened
from fairlane.engine.layers.cuda.runner import FusedRunner
from fairlane.engine.layers.program import Route
from fairlane.engine.models.families import describe
from fairlane.engine.models.runner import PackedBatch
from fairlane.engine.scheduler.sequence import BlockTable, Chunk, Sequence
from fairlane.engine.weights.layouts import Wide, stack
from fairlane.engine.weights.linear import Linear
from fairlane.engine.weights.lora import LoraWeights
from fairlane.engine.weights.stand_in import StandIn

from ..builders import request
from ..marks import mostly_slow

# Padding rows hold whatever was in memory, and NumPy remarks on it.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("small_gpu"),
]
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "dtype", "splits", "softcap", "sinks"),
    mostly_slow(
        [
            (4, 1, 32, None, torch.float32, 1, None, None),
            (6, 2, 24, None, torch.float32, 12, 1.5, None),
            (2, 2, 16, 70, torch.float32, 12, None, torch.tensor([-1.0, 3.0])),
            (20, 1, 16, 5, torch.float16, 1, None, None),
            (8, 1, 288, None, torch.bfloat16, 1, None, None),
            (2, 1, 16, None, torch.float8_e4m3fn, 1, None, None),
        ]
    ),
)
def test_the_attention_kernel_equals_plain_torch(
    monkeypatch, heads, kv_heads, size, window, dtype, splits, softcap, sinks
):
    monkeypatch.setattr(layout, "SPLIT_TILES", splits)
    torch.manual_seed(0)
    kv_dtype, dtype = dtype, torch.float32 if dtype.itemsize == 1 else dtype
    blocks, chunks = random.Random(0).sample(range(40), 40), []
    cache = torch.full((2, 40 * 16, kv_heads, size), torch.nan, dtype=dtype)
    for length, tokens in ((200, 1), (1, 1), (137, 19), (64, 1)):
        sequence = Sequence(request(0, length, 1))
        sequence.tables = [table := BlockTable(blocks.pop() for _ in range(-(-length // 16)))]
        sequence.computed, table.stop = length - tokens, len(table)
        written = [16 * table[at // 16] + at % 16 for at in range(sequence.computed)]
        cache[:, written] = torch.randn(2, len(written), kv_heads, size, dtype=dtype)
        chunks.append(Chunk(sequence, tokens))
    cache = cache.to(kv_dtype)
    qkv = [torch.randn(22, count, size, dtype=dtype) for count in (heads, kv_heads, kv_heads)]
    ours, plain = (
        kind(chunks, PackedBatch(chunks), CPU)(*qkv, cache.clone(), 0.2, window, softcap, sinks)
        for kind in (KernelAttention, PagedAttention)
    )
    tolerance = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    torch.testing.assert_close(ours, plain, atol=tolerance, rtol=tolerance)


def test_one_long_context_is_split_among_many_short_ones(monkeypatch):
    monkeypatch.undo()
    chunks = []
    for length in [650] * 200 + [100_000] + [650] * 55:
        sequence = Sequence(request(0, length, 1))
        sequence.tables, sequence.computed = [BlockTable()], length - 1
        chunks.append(Chunk(sequence, 1))
    step = layout.Layout(256, 256, 4)
    tiles = step.view(step.pack(chunks, PackedBatch(chunks))).tiles
    _, tokens, positions, _, _, _, splits, _ = tiles[tiles[:, 1] > 0].T
    assert (tokens / splits).sum() == pytest.approx(256) and (positions / splits).max() < 2500


@triton.jit
def _there_and_back(wide, narrow, again, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(narrow + at, narrowed(tl.load(wide + at), tl.uint8))
    tl.store(again + at, widened(tl.load(narrow + at), tl.float32, False))


def test_fp8_is_rounded_as_torch_rounds_it_and_stops_at_its_largest():
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = torch.cat([exact, ties, ties * 1.00001, ties * 0.99999, torch.logspace(2.66, 9, 7)])
    wide = torch.cat([sizes, -sizes])
    narrow, again = torch.empty(1024, dtype=torch.uint8), torch.empty(1024)
    _there_and_back[(1,)](wide, narrow, again, 1024)
    expected = wide.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(again, expected)
    assert torch.equal(narrow.view(torch.float8_e4m3fn).float(), expected)


def dense(*matrices, bias=None, lora=None, dtype=torch.float32):
    return [Linear([StandIn(each, dtype)], [bias], lora) for each in matrices]


@pytest.mark.parametrize(
    ("name", "dtype"),
    mostly_slow(
        [(each, torch.bfloat16) for each in reversed(LAYOUTS)]
        # Each way of widening a code has other bits for fp16.
        + [(each, torch.float16) for each in ("fp8 by channel", "int4 with zeros", "nvfp4")]
    ),
)
def test_each_layout_multiplies_as_its_widened_weights_do(monkeypatch, name, dtype):
    """No size is a multiple of a group or a tile."""
    monkeypatch.setattr(linear, "WIDEN_ABOVE_ROWS", 20)
    torch.manual_seed(0)
    matrix, bias = LAYOUTS[name](torch.randn(67, 525) / 20), torch.randn(67)
    layer, tolerance = linear.Dense(dense(matrix, bias=bias), dtype), torch.finfo(dtype).eps * 8
    for rows in (3, 18, 21):
        inputs, state = torch.randn(rows, 525).to(dtype), torch.ones(rows, 67, dtype=dtype)
        expected = inputs.float() @ matrix.widen().T + bias
        layer.add_to(state, inputs, None, 0.5)
        assert (layer(inputs) - expected).abs().max() < tolerance
        assert (state - 1 - expected / 2).abs().max() < tolerance


@pytest.mark.parametrize("name", mostly_slow(["wide", "torch's", *LAYOUTS]))
def test_each_choice_meets_its_own_expert(monkeypatch, name):
    monkeypatch.setattr(linear, "has_grouped_mm", lambda *_: name == "torch's")
    monkeypatch.setattr(routing, "NUMBERS", 32)
    torch.manual_seed(0)
    experts = stack([LAYOUTS.get(name, Wide)(torch.randn(24, 72)) for _ in range(5)])
    bias = None if name == "torch's" else torch.randn(5, 24)
    # One expert has more than a tile, one has nothing, and the last row is padding.
    choices = torch.tensor([[3, (0, 1, 4)[row % 3]] for row in range(19)] + [[-1, -1]]).int()
    inputs, groups = torch.randn(20, 72), routing.group(choices, 5)
    layer = linear.Stack(*dense(experts, bias=bias), torch.float32)
    found = layer(inputs, groups, gathers=True, is_large=True)[groups.places].view(20, 2, 24)
    expected = torch.einsum("rk,rcnk->rcn", inputs, experts.widen()[choices])
    expected += 0 if bias is None else bias[choices]
    torch.testing.assert_close(found[:19], expected[:19], atol=1e-4, rtol=1e-4)


def test_a_row_of_nan_still_chooses_experts_that_exist():
    scores = torch.tensor([[torch.nan] * 5, [0, 3, 1, 2, -1], [9] * 5])
    choices, _ = routing.route(Route(None, 2), scores, torch.tensor([0, 0, -1]).int())
    assert choices.tolist() == [[0, 0], [1, 3], [-1, -1]]


def test_layers_of_unlike_layouts_give_each_row_its_own_adapter():
    torch.manual_seed(0)
    linears = []
    for name, width, rank in (("int4", 40, 8), ("int4", 8, 0), ("fp8 by block", 24, 3)):
        lora = LoraWeights(torch.randn(3, rank, 64), torch.randn(3, width, rank))
        linears += dense(LAYOUTS[name](torch.randn(width, 64)), lora=lora if rank else None)
    inputs, adapters = torch.randn(7, 64), torch.tensor([2, -1, 0, 2, 2, -1, 0]).int()
    parts = [each(inputs) for each in linears]
    for part, lora in ((parts[0], linears[0].lora), (parts[2], linears[2].lora)):
        added = torch.einsum("tnr,trk,tk->tn", lora.b[adapters], lora.a[adapters], inputs)
        part += added * (adapters[:, None] >= 0)
    expected = torch.cat(parts, dim=1)
    found = linear.Dense(linears, torch.float32)(inputs, routing.group(adapters[:, None], 3))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_table_that_the_kernel_does_not_know_is_refused():
    matrix = replace(LAYOUTS["int4"](torch.randn(4, 32)), table=tuple(range(16)))
    with pytest.raises(NotImplementedError, match="a table of their own"):
        matmul.multiply(torch.randn(1, 32), matrix)


@pytest.mark.slow
# Mixtral has no operation that gpt-oss lacks, nor Qwen3.5 one that its kin with experts lacks.
@pytest.mark.parametrize("name", [each for each in PROGRAMS if each not in ("mixtral", "qwen3_5")])
@torch.inference_mode()
def test_every_operation_equals_its_reference_in_a_large_step_and_in_a_graph(name):
    model, prompt = tiny_program_model(name), list(range(5, 25))
    program = describe(model.model, model.lm_head, 32)
    expected = reference.logits(program, torch.tensor(prompt))
    runner = FusedRunner(program, Limits(1, 32, 32, 0), use_graphs=True)
    runner.allocate(2 * len(program.windows), 1)
    sequence = Sequence(request(0, prompt, 1, prompt_logprobs=0))
    sequence.tables = [BlockTable([2 * n + 1, 2 * n]) for n in range(len(program.windows))]
    found = []
    for tokens, source in ((17, -1), (3, 0)):
        chunk = Chunk(sequence, tokens)
        chunk.source, chunk.targets = source, [0]
        found.append(runner.forward([chunk], ctypes.c_int())[:])
        sequence.computed = chunk.end
    torch.testing.assert_close(torch.cat(found), expected, atol=2e-4, rtol=2e-4)
