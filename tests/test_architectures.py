"""The rules by which a block is read. tests/peers checks the results against llama.cpp's."""

import re

import numpy as np
import pytest

import moe_cpu
from moe_cpu import Activation, Architecture, ModelError, load, quantize
from moe_cpu.synthetic import random_routing, random_tensor
from moe_cpu.testing import reference
from tests.support import SMALL, block, keys, same_bits, shared_expert, tokens, write

BIAS = {"blk.0.exp_probs_b.bias": random_tensor("F32", (8,))}


@pytest.fixture
def layer_of(tmp_path):
    def build(metadata, tensors, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return load(write(path, metadata, tensors), **options).layers[0]

    return build


def without(tensors, pattern):
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


def test_keys_count_only_where_the_architecture_reads_them(layer_of):
    values = {"expert_gating_func": 4, "expert_weights_norm": False, "expert_weights_scale": 2.5}
    fixed = layer_of(keys("qwen3moe", **values), block()).router
    assert (fixed.gating, fixed.normalize, fixed.scale) == ("softmax", True, 1)
    read = layer_of(keys("deepseek2", **values), block() | shared_expert()).router
    assert (read.gating, read.normalize, read.scale) == ("sqrt_softplus", False, 2.5)


@pytest.mark.parametrize(("blocks", "gating"), [(47, "sigmoid"), (27, "softmax")])
def test_deepseek2_without_a_gating_key(layer_of, blocks, gating):
    metadata = keys("deepseek2", block_count=blocks, vocab_size=154880)
    assert layer_of(metadata, block() | shared_expert()).router.gating == gating


def test_fused_gate_and_up_are_views_with_the_same_bits(layer_of):
    tensors = block()
    halves = [tensors[f"blk.0.ffn_{part}_exps.weight"].packed for part in ("gate", "up")]
    fused = moe_cpu.Tensor(np.concatenate(halves, axis=1), "Q2_0", (8, 128, 128))
    layer = layer_of(
        keys(), without(tensors, "(gate|up)_exps") | {"blk.0.ffn_gate_up_exps.weight": fused}
    )
    assert not layer.experts.up.weight.packed.flags.writeable
    assert same_bits(layer(tokens()), layer_of(keys(), tensors)(tokens()))


@pytest.mark.parametrize(
    ("architecture", "limits", "routed", "shared"),
    [
        (
            "glm5-next",
            {"swiglu_clamp_exp": [3.0, 9.0]},
            ("swiglu_clamp_before", 3),
            ("swiglu_clamp_before", 3),
        ),
        ("glm5-next", {}, (), ()),
        ("hy_v4", {"swiglu_clamp_exp": 3.0}, ("swiglu_clamp_before", 3), ()),
        ("step35", {"swiglu_clamp_shexp": 5.0}, (), ("swiglu_clamp_after", 5)),
        ("glm4moe", {"swiglu_clamp_exp": 3.0}, (), ()),
    ],
)
def test_clamps_reach_the_routed_and_the_shared_experts(
    layer_of, architecture, limits, routed, shared
):
    tensors = block(types="F32") | shared_expert(types="F32") | BIAS
    layer = layer_of(keys(architecture, expert_gating_func=2, **limits), tensors)
    assert (layer.experts.activation, layer.shared.activation) == (
        Activation(*routed),
        Activation(*shared),
    )
    x = 50 * tokens()
    assert reference.relative_error(layer(x), reference.run_layer(layer, x, *layer.route(x))) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "extra", "activation", "reason"),
    [
        ("zaya1", {}, Activation(), "state of the layer before"),
        ("deepseek4", {}, Activation("swiglu_clamp_before", 10), "exp_probs_b.bias, which is"),
        ("gemma4", {}, Activation("geglu"), "ffn_gate_inp.scale, which is missing"),
        ("grovemoe", {}, Activation(), "ffn_gate_chexps.weight, which is missing"),
        ("maion-coder", {}, Activation(), "latent"),
        (
            "kimi-k3",
            {"blk.0.ffn_routed_up.weight": random_tensor("F32", (4, 4))},
            Activation("situ", 4, 0),
            "latent",
        ),
        ("qwen3moe", shared_expert(), Activation(), "ffn_gate_shexp.weight, whose part"),
        ("qwen3moe", BIAS, Activation(), "exp_probs_b.bias, whose part"),
        ("qwen2moe", shared_expert(), Activation(), "ffn_gate_inp_shexp.weight, which is missing"),
        ("deepseek2", {}, Activation(), "ffn_gate_shexp.weight, which is missing"),
        ("glm4moe", shared_expert(), Activation(), "exp_probs_b.bias, which is missing"),
        ("minimax-m2", BIAS, Activation(), "expert_gating_func"),
    ],
)
def test_where_only_the_experts_can_run_the_layer_says_why(
    layer_of, rng, architecture, extra, activation, reason
):
    metadata = keys(architecture, swiglu_clamp_exp=10.0, **{"activation.situ_beta": 4.0})
    layer = layer_of(metadata, block() | extra)
    inputs = random_routing(rng, 3, SMALL)
    assert layer.experts.activation == activation
    assert (
        reference.relative_error(
            layer.experts(*inputs), reference.run_experts(layer.experts, *inputs)
        )
        < 0.02
    )
    for call in (layer, layer.route, layer.submit):
        with pytest.raises(ModelError, match=reason):
            call(tokens())


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        (keys(), without(block(), "gate_exps"), "ffn_gate_exps.weight, which is missing"),
        (keys("gpt-oss"), block(), "ffn_gate_exps.bias, which is missing"),
        (keys("nemotron_h_moe"), block(), "ffn_gate_exps.weight, whose part"),
        (
            keys(),
            block() | {"blk.0.ffn_down_exps.weight": random_tensor("Q2_0", (8, 64, 64))},
            "inconsistent",
        ),
        (
            keys(),
            block() | {"blk.0.ffn_gate_inp.weight": random_tensor("F32", (7, 128))},
            "inconsistent",
        ),
        (
            keys(),
            block() | {"blk.0.ffn_up_exps.scale": quantize(np.ones(3), "F32")},
            "inconsistent",
        ),
        (keys("granitemoe"), block() | shared_expert(hidden=64), "inconsistent"),
        (keys(expert_count=9), block(), "expert_count is 9"),
        (keys(embedding_length=64), block(), "embedding_length is 64"),
        (keys(expert_used_count=9), block(), "cannot use 9 of 8"),
        (keys(expert_used_count="two"), block(), "needs a number"),
    ],
)
def test_blocks_that_contradict_themselves_are_refused(layer_of, metadata, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        layer_of(metadata, tensors)(tokens())


def test_an_unknown_architecture_is_inspected_but_runs_only_with_a_row(tmp_path, layer_of):
    model = load(write(tmp_path / "new.gguf", keys("brand-new")))
    assert (model.architecture, list(model.layers), len(model.tensors)) == ("brand-new", [0], 4)
    with pytest.raises(ModelError, match="'brand-new' is not known"):
        model.layers[0]
    expected = layer_of(keys("olmoe"), block())(tokens())
    for row in (Architecture(normalize=False), "olmoe"):
        assert same_bits(layer_of(keys("brand-new"), block(), architecture=row)(tokens()), expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"gating": "tanh"},
        {"shared": True},
        {"reads": ("norm",)},
        {"activation": "x"},
        {"selection_bias": 1},
        {"latent": True},
        {"dense": "optional"},
        {"router_norm": "rms"},
    ],
)
def test_a_mistyped_row_is_refused(fields):
    with pytest.raises(ValueError, match="not one of"):
        Architecture(**fields)
