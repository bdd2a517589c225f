"""A block gives the same bits however its writer spells it, and no part of it is passed over."""

import dataclasses
import re

import numpy as np
import pytest

from moe_cpu import ARCHITECTURES, ModelError, Tensor, load
from moe_cpu.models.spellings import ALIASES
from moe_cpu.synthetic import random_routing, random_tensor
from moe_cpu.weights.mapping import MappedFile, buffer_of
from tests.support import SMALL, block, keys, same_bits, shared_expert, tokens, write, write_shards

VECTOR = random_tensor("F32", (SMALL.experts,))
BIASED = block() | shared_expert() | {"blk.0.exp_probs_b.bias": VECTOR}
GPT_OSS = block(types="MXFP4") | {
    "blk.0.ffn_gate_inp.bias": VECTOR,
    "blk.0.ffn_gate_exps.bias": random_tensor("BF16", (8, 64), 1),
    "blk.0.ffn_up_exps.bias": random_tensor("BF16", (8, 64), 2),
    "blk.0.ffn_down_exps.bias": random_tensor("BF16", (8, 128), 3),
}
NEMOTRON = {name: t for name, t in BIASED.items() if not re.search("gate_(exps|shexp)", name)}
SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True}
CLAMPS = {"swiglu_clamp_exp": [0.5], "swiglu_clamp_shexp": [0.25]}


def renamed(tensors, old, new):
    return {name.replace(old, new): tensor for name, tensor in tensors.items()}


def fused(tensors, kind="exps", alternate=False):
    result = dict(tensors)
    for suffix in ("weight", "bias"):
        if gate := result.pop(f"blk.0.ffn_gate_{kind}.{suffix}", None):
            up = result.pop(f"blk.0.ffn_up_{kind}.{suffix}")
            axis = int(kind == "exps")
            rows = [t.packed.reshape(*t.shape[: axis + 1], -1) for t in (gate, up)]
            shape = (*gate.shape[:axis], 2 * gate.shape[axis], *gate.shape[axis + 1 :])
            packed = np.stack(rows, axis + alternate).tobytes()
            result[f"blk.0.ffn_gate_up_{kind}.{suffix}"] = Tensor(packed, gate.type, shape)
    return result


def separate(order=range(SMALL.experts)):
    stacks = block()
    return {"blk.0.ffn_gate_inp.weight": stacks["blk.0.ffn_gate_inp.weight"]} | {
        f"blk.0.ffn_{part}.{expert}.weight": stacks[f"blk.0.ffn_{part}_exps.weight"][expert]
        for expert in order
        for part in ("gate", "down", "up")
    }


SCALED = fused(block()) | {"blk.0.ffn_down_exps.scale": VECTOR}
# The usual keys and tensors, and then another writer's.
SAME_BLOCK = {
    "gptoss": (keys("gpt-oss"), GPT_OSS, keys("gptoss"), GPT_OSS),
    "alternating": (keys("gpt-oss"), GPT_OSS, keys("gptoss"), fused(GPT_OSS, alternate=True)),
    "halves": (keys("gpt-oss"), GPT_OSS, keys("gpt-oss"), fused(GPT_OSS)),
    "glm4moelite": (keys("deepseek2", **SIGMOID), BIASED, keys("glm4moelite"), BIASED),
    "deepseekocr": (keys("deepseek2-ocr"), BIASED, keys("deepseekocr"), BIASED),
    "omni": (keys("nemotron_h_moe"), NEMOTRON, keys("nemotron_h_omni"), NEMOTRON),
    "cohere2_moe": (keys("cohere2moe"), block(), keys("cohere2_moe"), block()),
    "norm_top_k_prob": (keys("olmoe"), block(), keys("qwen3moe", norm_top_k_prob=False), block()),
    "per_expert_scale": (
        keys("gemma4"),
        SCALED,
        keys("gemma4"),
        renamed(SCALED, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
    ),
    "swiglu_limits": (
        keys("step35", **CLAMPS),
        BIASED,
        keys("step5", swiglu_limits=[0.5], swiglu_limits_shared=[0.25]),
        BIASED,
    ),
    "openpangu": (keys("glm4moe"), BIASED, keys("openpangu"), BIASED),
    "granite_swa": (
        keys("granitemoe"),
        block() | shared_expert(),
        keys("granite_swa"),
        renamed(fused(block() | shared_expert(), "shexp"), "gate_up_shexp", "up_shexp"),
    ),
    **{
        f"exp_probs_b{suffix}": (
            keys("glm4moe"),
            BIASED,
            keys("glm4moe"),
            renamed(BIASED, "exp_probs_b.bias", f"exp_probs_b{suffix}"),
        )
        for suffix in ("", ".weight")
    },
    **{
        f"fused {name}": (
            keys(name, **CLAMPS),
            BIASED,
            keys(name, **CLAMPS),
            fused(fused(BIASED), "shexp"),
        )
        for name in ("glm5-next", "step35")
    },
    "mixtral": (keys("llama"), block(), keys("llama", expert_count=8), separate()),
    "shuffled": (keys("llama"), block(), keys("llama"), separate([3, 1, 0, 2, 7, 6, 4, 5])),
}


def output(layer):
    routing = random_routing(np.random.default_rng(0), 5, SMALL)
    return layer(4 * tokens()) if layer.router else layer.experts(*routing)


@pytest.mark.parametrize("case", SAME_BLOCK)
def test_another_spelling_gives_the_same_bits(tmp_path, case):
    usual, other = (
        load(write(tmp_path / f"{at}.gguf", *SAME_BLOCK[case][at : at + 2])) for at in (0, 2)
    )
    assert bool(other.layers[0].router) == (case != "per_expert_scale")
    assert same_bits(output(other.layers[0]), output(usual.layers[0]))
    other.prefetch(0, [1, 7])


def test_an_alias_names_a_row_and_can_be_given_to_load(tmp_path):
    assert set(ALIASES.values()) <= set(ARCHITECTURES)
    expected = output(load(write(tmp_path / "a.gguf", keys("gpt-oss"), GPT_OSS)).layers[0])
    for name, loaded_as in (("brand-new", "gptoss"), ("gptoss", "gpt-oss")):
        path = write(tmp_path / f"{name}.gguf", keys(name), fused(GPT_OSS, alternate=True))
        model = load(path, architecture=loaded_as)
        assert (model.architecture, model.base_architecture) == (name, "gpt-oss")
        assert same_bits(output(model.layers[0]), expected)


def test_separate_experts_are_not_copied_and_may_span_shards(tmp_path):
    layer = load(write(tmp_path / "a.gguf", keys("llama"), separate())).layers[0]
    assert isinstance(buffer_of(layer.experts.down.weight.packed), MappedFile)
    items = list(separate().items())
    first, _ = write_shards(tmp_path, keys("llama"), [dict(items[:11]), dict(items[11:])])
    assert same_bits(output(load(first).layers[0]), output(layer))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (separate(range(7)), r"ffn_gate\.7\.weight, which is missing"),
        (separate([0, 1, 2, 4, 5, 6, 7]), r"ffn_gate\.3\.weight, which is missing"),
        (separate() | block(), r"ffn_gate\.0\.weight, whose part"),
        (separate() | {"blk.0.ffn_up.5.weight": random_tensor("Q8_0", (64, 128))}, r"ffn_up\.5"),
    ],
)
def test_separate_experts_that_do_not_add_up_are_refused(tmp_path, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        load(write(tmp_path / "a.gguf", keys("llama", expert_count=8), tensors)).layers[0]


@pytest.mark.parametrize("architecture", ["qwen3moe", "smallthinker"])
@pytest.mark.parametrize(
    "name",
    [
        "ffn_gate_inp.per_expert_scale",
        "ffn_down_exps.zero_point",
        "ffn_post_exp_norm.weight",
        "ffn_sub_norm.weight",
        "ffn.act.scales",
        "mlp.experts.scale",
        "expert_gain.weight",
    ],
)
def test_an_unknown_tensor_stops_even_the_experts_unless_it_is_declared(
    tmp_path, architecture, name
):
    path = write(tmp_path / "a.gguf", keys(architecture), {f"blk.0.{name}": VECTOR} | block())
    with pytest.raises(ModelError, match=rf"blk\.0\.{name}, whose part"):
        load(path).layers[0]
    row = dataclasses.replace(ARCHITECTURES[architecture], outside=(name,))
    plain = load(write(tmp_path / "b.gguf", keys(architecture))).layers[0]
    assert same_bits(output(load(path, architecture=row).layers[0]), output(plain))


@pytest.mark.parametrize(
    "name",
    [
        "ffn_gate_inp.scale",
        "ffn_down.weight",
        "ffn_routed_norm.weight",
        "ffn_router_norm.weight",
        "ffn_gate_tid2eid.weight",
        "exp_probs_b_vl.bias",
        "ffn_up_chexps.weight",
    ],
)
def test_a_known_part_that_the_row_lacks_leaves_only_the_experts(tmp_path, name):
    layer = load(write(tmp_path / "a.gguf", tensors=block() | {f"blk.0.{name}": VECTOR})).layers[0]
    with pytest.raises(ModelError, match=name):
        layer(tokens())


def test_a_tensor_under_both_of_its_names_is_refused(tmp_path):
    tensors = SCALED | {"blk.0.ffn_gate_inp.per_expert_scale": VECTOR}
    with pytest.raises(ModelError, match="per_expert_scale, whose part"):
        load(write(tmp_path / "a.gguf", keys("gemma4"), tensors)).layers[0]
