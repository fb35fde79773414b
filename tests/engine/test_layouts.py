"""The layouts of weights in memory, and the linear layers that are made of them."""

import pytest
import torch
from torch import nn

from devkit.tiny import FAMILIES, tiny_model
from fairlane.devkit.gpu.layouts import to_int4
from fairlane.engine.weights.layouts import EightBit, FourBit, Wide, fuse, pack_nibbles, stack
from fairlane.engine.weights.linear import Linear
from fairlane.engine.weights.rounding import round_model, to_int8
from fairlane.engine.weights.stand_in import stand_ins

INPUTS = 41
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def made(kind, outputs, seed=0):
    """A layout, and the numbers that it stands for."""
    torch.manual_seed(seed)
    codes, scales = torch.randint(16, (outputs, INPUTS)).byte(), torch.randn(outputs, 3).half()
    groups, pairs = torch.arange(INPUTS) // 16, pack_nibbles(codes)
    each = scales.float()[:, groups]
    if kind == "wide":
        return Wide(each), each
    if kind == "fp8":
        return EightBit(codes.to(torch.float8_e4m3fn), scales.float(), 16), codes * each
    if kind == "e2m1":
        layout = FourBit(
            pairs, scales, 16, INPUTS, tuple(E2M1.tolist()), gains=torch.full((outputs, 1), 2.0)
        )
        return layout, E2M1[codes.long()] * each * 2
    if kind == "table":
        table = torch.arange(16.0).square()
        return FourBit(pairs, scales, 16, INPUTS, tuple(table.tolist())), table[codes.long()] * each
    zeros, order = torch.randint(16, (outputs, 3)).byte(), torch.arange(INPUTS).roll(5)
    wide = torch.empty(outputs, INPUTS)
    wide[:, order] = (codes.float() - zeros[:, groups]) * each
    return FourBit(pairs, scales, 16, INPUTS, zeros=zeros, order=order.int()), wide


@pytest.mark.parametrize("kind", ["wide", "fp8", "e2m1", "table", "int4"])
def test_a_layout_stays_narrow_when_it_is_fused_stacked_and_cut(kind):
    (first, one), (second, other) = made(kind, 5), made(kind, 5, seed=1)
    fused, stacked = fuse([first, second]), stack([first, second])

    assert type(fused) is type(stacked) is type(first)
    assert torch.equal(fused.widen(), torch.cat([one, other]))
    assert torch.equal(stacked.widen(), torch.stack([one, other]))
    assert torch.equal(stacked.expert(1).rows(torch.tensor([4, 0])).widen(), other[[4, 0]])


def test_layouts_that_differ_are_fused_wide():
    (first, one), (second, other) = made("fp8", 3), made("int4", 4)

    assert torch.equal(fuse([first, second]).widen(), torch.cat([one, other]))


def test_fused_layers_keep_their_biases_and_leave_the_model_working():
    torch.manual_seed(0)
    layers, inputs = [nn.Linear(8, 3), nn.Linear(8, 5, bias=False)], torch.randn(3, 8)
    plain = torch.cat([each(inputs) for each in layers], dim=1).detach()

    linear = Linear.beside([Linear.of(each) for each in layers])
    linear.adopt(linear.matrix())

    torch.testing.assert_close(linear(inputs), plain)
    torch.testing.assert_close(torch.cat([each(inputs) for each in layers], dim=1), plain)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize(("rounding", "most"), [(to_int8, 0.01), (to_int4, 0.1)])
@torch.inference_mode()
def test_transformers_code_runs_on_rounded_weights(family, rounding, most):
    changes = FAMILIES[family] | {"tie_word_embeddings": True, "hidden_size": 72}
    model, reference = tiny_model(family, **changes), tiny_model(family, **changes)
    prompt = torch.arange(9)[None]

    round_model(model, rounding)

    for path, weight in stand_ins(model).items():
        wide = reference.get_parameter(path)
        assert isinstance(weight.matrix, Wide) == ("router" in path or "wpe" in path)
        assert (weight.widened() - wide).norm() < most * wide.norm()
        wide.copy_(weight.widened())
    torch.testing.assert_close(model(prompt).logits, reference(prompt).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("with_towers", "kind"), [(False, Wide), (True, EightBit)])
def test_a_tower_is_rounded_only_if_it_runs_and_never_to_four_bits(with_towers, kind):
    tower = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = tiny_model("idefics3", text_config={"model_type": "llama"}, vision_config=tower)

    round_model(model, to_int4, with_towers)

    kinds = {path: type(each.matrix) for path, each in stand_ins(model).items()}
    assert kinds["model.vision_model.encoder.layers.0.mlp.fc1.weight"] is kind
    assert kinds["model.text_model.layers.0.mlp.up_proj.weight"] is FourBit
    assert kinds["lm_head.weight"] is EightBit
