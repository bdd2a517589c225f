"""ik_llama.cpp's formats and F8_E4M3: their values, and files whose type ids other forks share."""

import hashlib

import numpy as np
import pytest

from moe_cpu import ModelError, Tensor, load, write_gguf
from moe_cpu.synthetic import Shape, random_tensor
from moe_cpu.testing import reference
from moe_cpu.weights.formats import FORMATS, IK_FORMATS
from tests.fingerprint import weights
from tests.support import block, gguf_bytes, gguf_header, keys, same_bits, tokens, write

NAMES = [format.name for format in IK_FORMATS]
WIDE = Shape(hidden=512, width=256, experts=4, top_k=2)
# `digest` of what ik_llama.cpp 8337e4cd gives for `sample`. That is its dequantiser's output,
# but for IQ6_K, whose dequantiser skips the rounding of the levels that its matmul uses.
# IQ6_K's is of the matmul's levels, times the dequantiser's scales.
IK_DIGESTS = {
    "Q6_0": "cdda5b58a66e828a7319d5088249342e",
    "IQ2_K": "1fd8f87d59e8aa1366f2b892514ef58b",
    "IQ3_K": "7eae105ef518223f152f88b225d40a1c",
    "IQ4_K": "bf5b6aaaf88ffce93af46ce6f2fe1eb3",
    "IQ5_K": "b81abeeab7e12058d5fa4fe0d7acc224",
    "IQ6_K": "13cfc79921957a4611516ad27242effb",
    "IQ4_KS": "af2f60cec549b6fa73574a2648333817",
    "IQ2_KS": "66fb378dc9ffc65ddd663f291fdc107b",
    "IQ4_KSS": "d5f2554f385e61a6c326239d2772ef76",
    "IQ5_KS": "09bbce1c7f6f7d8aed65a1952e0065aa",
    "IQ2_KT": "1d5d63efa411d360f8ead0bbc4174d73",
    "IQ3_KT": "07f16721b0bd9adb27b43005c1f0f0a2",
    "IQ4_KT": "7f1949a2e07b8337d5e3c0fbdc243fc0",
    "IQ3_KS": "81a603846e0d380867312c5c8b58ff99",
    "IQ2_KL": "5768c4cf2978bc8ce0dfe7a8041aa448",
    "IQ1_KT": "9195263caa578ca5aef2accd0d3933bf",
}


def sample(type_name):
    return weights("ik", type_name, 64, 768)


def digest(values):
    return hashlib.sha256((values + np.float32(0)).tobytes()).hexdigest()[:32]  # with no -0


@pytest.mark.parametrize("type_name", NAMES)
def test_weights_are_ik_llama_cpps_to_the_bit(type_name):
    assert digest(sample(type_name).dequantize()) == IK_DIGESTS[type_name]


def test_f8_e4m3_has_the_values_of_its_standard():
    packed = bytes([0x00, 0x01, 0x07, 0x08, 0x38, 0x7E, 0xB9, 0x7F, 0xFF])
    expected = [0, 2**-9, 7 * 2**-9, 2**-6, 1, 448, -1.125, np.nan, np.nan]
    assert np.array_equal(Tensor(packed, "F8_E4M3", (9,)).dequantize(), expected, equal_nan=True)


def test_a_tiny_row_scale_keeps_all_its_bits():
    packed = sample("IQ4_KS").packed.copy()
    packed[:, :4] = np.float32([1.2345678e-37]).view(np.uint8)
    tensor = Tensor(packed, "IQ4_KS", (64, 768))
    assert np.allclose(tensor.dequantize(), reference.dequantize(tensor), rtol=2e-7, atol=0)


@pytest.mark.parametrize("type_name", [*NAMES, "F8_E4M3"])
def test_a_files_layer_runs(tmp_path, type_name):
    layer = load(write(tmp_path / "model.gguf", tensors=block(0, type_name, WIDE))).layers[0]
    x = tokens(5, WIDE.hidden)
    assert layer.experts.down.weight.type == type_name
    assert reference.relative_error(layer(x), reference.run_layer(layer, x, *layer.route(x))) < 0.03


def forks_file(path, type_id, row_bytes, count):
    """`count` tensors of 32 x 256 in some other layout, after one of F32."""
    infos = [("norm", (8,), 0, 0)]
    infos += [(f"t{i}", (32, 256), type_id, 32 + 32 * row_bytes * i) for i in range(count)]
    path.write_bytes(gguf_header(keys(), infos) + bytes(range(32)) * (1 + row_bytes * count))
    return path


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("type_id", "row_bytes"),
    # Unsloth's IQ1_XS; a fork's trellis types TQK4, TQ2_T, TQK6 and TQK7; a larger IQ4_KT.
    [(43, 46), (137, 36), (144, 68), (145, 52), (146, 60), (155, 136)],
)
def test_another_forks_layout_is_refused_and_can_be_copied(tmp_path, type_id, row_bytes, count):
    model = load(forks_file(tmp_path / "model.gguf", type_id, row_bytes, count))
    assert model.tensors["norm"].dequantize().shape == (8,)
    for index in range(count):
        with pytest.raises(ModelError, match=rf"t{index} has type {type_id}.*another fork"):
            model.tensors[f"t{index}"].dequantize()
    write_gguf(tmp_path / "copy.gguf", model.architecture, model.metadata, model.tensors)
    size = 32 * row_bytes * count
    assert (tmp_path / "copy.gguf").read_bytes()[-size:] == bytes(range(32)) * (size // 32)


def test_earlier_tensors_vouch_for_the_last_one(tmp_path):
    tensors = {name: random_tensor("IQ4_KS", (32, 256)) for name in "ab"}
    data, path = gguf_bytes(keys(), tensors), tmp_path / "model.gguf"
    path.write_bytes(data[:-100])
    with pytest.raises(ModelError, match="truncated"):
        load(path)
    path.write_bytes(data + bytes(100))
    assert same_bits(load(path).tensors["b"].dequantize(), tensors["b"].dequantize())


@pytest.mark.parametrize(("type_id", "name"), [(339, "IQ4_K_R4"), (208, "Q8_0_R8")])
def test_interleaved_rows_are_refused_by_name_with_a_remedy(tmp_path, type_id, name):
    plain = name[:-3]
    tensors = {"t": random_tensor(plain, (8, 256))}
    model = load(write(tmp_path / "model.gguf", tensors=tensors, type_ids={plain: type_id}))
    with pytest.raises(ModelError, match=rf"(?s){name}.*does not end in _R4"):
        model.tensors["t"].dequantize()


def test_a_rows_scale_counts_once_in_its_size():
    assert FORMATS["IQ4_KS"].nbytes((3, 5, 512)) == 15 * (4 + 2 * 136)
    with pytest.raises(ValueError, match="takes 276 bytes, not 272"):
        Tensor(bytes(272), "IQ4_KS", (512,))
