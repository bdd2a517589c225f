"""Saving a model with fewer experts. tests/peers has llama.cpp run the result."""

import numpy as np
import pytest

from moe_cpu import ModelError, load, prune_experts
from moe_cpu.synthetic import random_tensor
from tests.support import block, keys, same_bits, tokens, write, write_shards
from tests.test_spellings import GPT_OSS, SCALED, fused, renamed, separate

TOKENIZER = {"tokenizer.ggml.tokens": ["a", "b"]}
KEPT = np.array([1, 2, 5, 7])


@pytest.mark.parametrize(
    ("architecture", "tensors"),
    [
        ("gptoss", fused(GPT_OSS, alternate=True)),
        ("gemma4", renamed(SCALED, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")),
        ("llama", separate()),
    ],
)
def test_the_kept_experts_give_the_same_bits(tmp_path, architecture, tensors):
    metadata = keys(architecture, expert_count=8) | TOKENIZER
    first, _ = write_shards(
        tmp_path, metadata, [{"output.weight": random_tensor("F16", (2, 8))}, tensors]
    )
    model = load(first)
    prune_experts(model, tmp_path / "pruned.gguf", KEPT[::-1])
    pruned = load(tmp_path / "pruned.gguf")
    assert pruned.metadata == metadata | {
        f"{architecture}.expert_count": 4,
        "tokenizer.vocab_size": 2,
    }
    assert same_bits(pruned.tensors["output.weight"].packed, model.tensors["output.weight"].packed)
    x, ids, weights = tokens(2), np.array([[0, 3], [2, 1]]), np.ones((2, 2))
    expected = model.layers[0].experts(x, KEPT[ids], weights)
    assert same_bits(pruned.layers[0].experts(x, ids, weights), expected)


def test_a_token_that_used_only_kept_experts_is_unchanged(tmp_path):
    model = load(write(tmp_path / "model.gguf", keys("gpt-oss"), GPT_OSS))
    prune_experts(model, tmp_path / "pruned.gguf", {0: set(KEPT)})
    x = tokens(64)
    x = x[np.isin(model.layers[0].route(x)[0], KEPT).all(axis=1)]
    assert len(x)
    assert same_bits(load(tmp_path / "pruned.gguf").layers[0](x), model.layers[0](x))


@pytest.mark.parametrize(
    ("values", "keep", "cause"),
    [
        ({}, [1, 1, 2], "different ids"),
        ({}, [0, 8], "from 0 to 7"),
        ({}, [-1, 2], "from 0 to 7"),
        ({}, [3], "at least 2"),
        ({}, [True, False], "not a mask"),
        ({}, {0: [1, 2]}, r"MoE layers, \[0, 1\]"),
        ({}, {0: [1, 2], 1: [1, 2, 3]}, "same number of experts"),
        ({"expert_group_count": 2, "expert_group_used_count": 1}, [0, 1, 2, 4], "from each"),
        ({"expert_group_count": 2, "expert_group_used_count": 1}, [0, 4], "at least 4"),
    ],
)
def test_a_choice_that_cannot_be_saved_is_refused(tmp_path, values, keep, cause):
    model = load(write(tmp_path / "model.gguf", keys(**values), block(0) | block(1)))
    with pytest.raises((ValueError, TypeError), match=cause):
        prune_experts(model, tmp_path / "pruned.gguf", keep)
    assert list(tmp_path.iterdir()) == [model.path]


def test_the_model_is_not_replaced_and_routing_by_token_id_is_refused(tmp_path):
    model = load(write(tmp_path / "model.gguf"))
    with pytest.raises(ValueError, match="would overwrite an input"):
        prune_experts(model, model.path, KEPT, overwrite=True)
    table = {"blk.0.ffn_gate_tid2eid.weight": random_tensor("F32", (4, 2))}
    model = load(write(tmp_path / "hashed.gguf", keys("deepseek4"), block() | table))
    with pytest.raises(ModelError, match="tid2eid"):
        prune_experts(model, tmp_path / "pruned.gguf", KEPT)
