"""Hadamard-folded weights give the results of the weights before folding."""

import pickle

import numpy as np
import pytest

import moe_cpu
from moe_cpu import Matmul, ModelError, Rotation, Tensor, load, matmul, quantize, write_gguf
from moe_cpu.synthetic import random_tensor
from moe_cpu.testing import reference
from tests.support import block, keys, same_bits, tokens

PREFIX = "prism.hadamard."


def folding_keys(names, block_size, has_signs, rng, widths=(96, 128)):
    values = {
        "version": 1,
        "block_size": block_size,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if has_signs else "identity",
        "weight_names": list(names),
    }
    if has_signs:
        values |= {"sign_widths": widths, "sign_values": rng.choice([-1, 1], sum(widths)).tolist()}
    return {PREFIX + key: value for key, value in values.items()}


def fold(values, block_size, signs):
    matrix = np.ones((1, 1))
    while len(matrix) < block_size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    blocks = (values * signs).reshape(-1, block_size)
    return quantize((blocks @ matrix).reshape(values.shape), "F32")


@pytest.mark.parametrize("block_size", [2**power for power in range(11)])
def test_a_folded_tensor_is_the_tensor_before_folding(rng, block_size):
    width = 3 * block_size
    values, signs, x = rng.standard_normal((9, width)), rng.choice([-1, 1], width), tokens(7, width)
    stored = fold(values, block_size, signs)
    tensor = Tensor(stored.packed, "F32", stored.shape, rotation=Rotation(block_size, signs))
    for copy in (tensor, tensor[:], pickle.loads(pickle.dumps(tensor))):
        assert reference.relative_error(copy.dequantize(), values) < 1e-6
        assert reference.relative_error(reference.dequantize(copy), values) < 1e-6
        assert reference.relative_error(matmul(copy, x), x @ values.T) < 1e-6
    rotated, plain = Matmul(tensor, stored)(x)
    assert same_bits(rotated, matmul(tensor, x))
    assert same_bits(plain, matmul(stored, x))


@pytest.fixture
def files(tmp_path, rng):
    """A function from changed keys to a plain model and its folded twin."""
    tensors = block(types="F32") | {"token_embd.weight": random_tensor("F32", (5, 128))}
    tensors["blk.0.ssm_out.weight"] = random_tensor("F32", (5, 64))
    names = [name for name in tensors if "blk" in name and "gate_inp" not in name]
    folding = folding_keys(names, 64, True, rng, (128, 64))
    folding[f"{PREFIX}inverse_weight_names"] = ["token_embd.weight"]
    signs = dict(
        zip((128, 64), np.split(np.array(folding[f"{PREFIX}sign_values"]), [128]), strict=True)
    )
    folded = {
        name: t if "gate_inp" in name else fold(t.dequantize(), 64, signs[t.shape[-1]])
        for name, t in tensors.items()
    }

    def write_both(**changes):
        metadata = folding | {PREFIX + key: value for key, value in changes.items()}
        metadata = {key: value for key, value in metadata.items() if value is not None}
        write_gguf(tmp_path / "plain.gguf", "qwen3moe", keys(), tensors)
        write_gguf(tmp_path / "folded.gguf", "qwen3moe", keys() | metadata, folded)
        return load(tmp_path / "plain.gguf"), load(tmp_path / "folded.gguf")

    return write_both


def test_a_folded_file_runs_as_the_plain_one_and_so_does_its_pruned_copy(files, tmp_path):
    plain, folded = files()
    for name, tensor in plain.tensors.items():
        unfolded = folded.tensors[name].dequantize()
        assert reference.relative_error(unfolded, tensor.dequantize()) < 1e-6
    layer, x = pickle.loads(pickle.dumps(folded.layers[0])), tokens()
    assert reference.relative_error(layer(x), plain.layers[0](x)) < 1e-5
    for name, model in (("a", plain), ("b", folded)):
        moe_cpu.prune_experts(model, tmp_path / f"{name}.gguf", [1, 4, 6])
    pruned = [load(tmp_path / f"{name}.gguf").layers[0](x) for name in "ab"]
    assert reference.relative_error(*pruned) < 1e-5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "version is 3"),
        ({"transform": "paley"}, "transform is 'paley'"),
        ({"axis": None}, "axis is None"),
        ({"sign_mode": "seeded"}, "sign_mode"),
        ({"block_size": 48}, "power of two"),
        ({"block_size": 256}, "does not divide"),
        ({"block_size": None}, "block_size"),
        ({"block_size": "64"}, "wrong type"),
        ({"sign_widths": [192]}, "no signs for"),
        ({"sign_widths": 5}, "wrong type"),
        ({"sign_values": [2] * 192}, "1 or -1"),
        ({"sign_values": ["a"] * 192}, "wrong type"),
        ({"weight_names": None}, "which tensors"),
    ],
)
def test_a_folding_that_is_not_understood_is_refused(files, changes, cause):
    with pytest.raises(ModelError, match=cause):
        files(**changes)[1].layers[0]


def test_a_reordered_input_is_refused_and_the_layers_still_run(files):
    _, folded = files(gdn_v_grouped=True)
    assert np.isfinite(folded.layers[0](tokens())).all()
    with pytest.raises(ModelError, match="gdn_v_grouped"):
        folded.tensors["blk.0.ssm_out.weight"].dequantize()


def test_a_copy_cannot_part_the_tensors_from_their_keys(files, tmp_path):
    plain, folded = files()
    for metadata, tensors in ((plain.metadata, folded.tensors), (folded.metadata, plain.tensors)):
        with pytest.raises(ValueError, match="Hadamard rotation"):
            write_gguf(tmp_path / "copy.gguf", "qwen3moe", metadata, tensors)
    write_gguf(tmp_path / "copy.gguf", "qwen3moe", folded.metadata, folded.tensors)
    assert same_bits(load(tmp_path / "copy.gguf").layers[0](tokens()), folded.layers[0](tokens()))
