"""llama.cpp as the judge of formats, accuracy and architectures."""

import contextlib
import re

import numpy as np
import pytest

pytest.importorskip("llama_cpp")

import moe_cpu
from moe_cpu import Experts, Tensor
from moe_cpu.bench import ggml
from moe_cpu.synthetic import Shape, random_routing
from moe_cpu.testing import reference
from moe_cpu.weights.formats import FORMATS
from tests.peers import llama_models
from tests.support import FLOAT_TYPES, ROOT

GGML_TYPES = [name for name in moe_cpu.supported_types() if ggml.has_type(name)]
every_type = pytest.mark.parametrize("type_name", GGML_TYPES)


def quantized_by_ggml(values, type_name):
    format, width = FORMATS[type_name], values.shape[-1]
    packed, importance = np.empty(format.nbytes(values.shape), np.uint8), np.ones(width, np.float32)
    ggml.call(
        "quantize_chunk", format.type_id, values, packed, 0, values.size // width, width, importance
    )
    return Tensor(packed, type_name, values.shape)


@every_type
def test_our_error_is_at_most_1_1_times_llama_cpps(type_name, rng):
    rows = quantized_by_ggml(rng.standard_normal((256, 256), np.float32) / 16, type_name)
    tensors = [rows[rng.integers(0, 256, (4, 256))] for _ in range(3)]
    x, ids, weights = random_routing(rng, 64, Shape(256, 256, 4, 2))
    x[:, ::37] *= 8  # real hidden states have outliers
    experts = Experts(*tensors)
    cases = [
        (
            ggml.GgmlMatmul([rows], 1),
            [x],
            moe_cpu.matmul(rows, x),
            x @ reference.dequantize(rows).T,
        ),
        (
            ggml.GgmlExperts(tensors, 1),
            [x, ids, weights],
            experts(x, ids, weights),
            reference.run_experts(experts, x, ids, weights),
        ),
    ]
    for peer, inputs, ours, exact in cases:
        with contextlib.closing(peer):
            theirs = reference.relative_error(peer(*inputs), exact)
        assert theirs < 0.05  # so llama.cpp reads these bytes as the reference does
        assert reference.relative_error(ours, exact) <= (
            1e-5 if type_name in FLOAT_TYPES else 1.1 * theirs
        )


def test_our_q1_0_is_llama_cpps_and_our_q2_0_is_closer(rng):
    values = rng.standard_normal((64, 256), np.float32)
    theirs = quantized_by_ggml(values, "Q1_0").dequantize()
    assert np.allclose(moe_cpu.quantize(values, "Q1_0").dequantize(), theirs, rtol=1e-3)
    ours = reference.relative_error(moe_cpu.quantize(values, "Q2_0").dequantize(), values)
    assert ours < 0.55 * reference.relative_error(
        quantized_by_ggml(values, "Q2_0").dequantize(), values
    )


def check_blocks(path):
    model = moe_cpu.load(path)
    found = llama_models.moe_inputs_and_outputs(
        path, any("shexp" in name for name in model.tensors)
    )
    assert found
    assert sorted(found) == list(model.layers)
    for index, (x, y) in found.items():
        assert reference.relative_error(model.layers[index](x), y) < 1e-5


@pytest.mark.parametrize("architecture", llama_models.VERIFIED)
def test_blocks_of_a_tiny_model_give_llama_cpps_output(tmp_path, architecture):
    llama_models.write_model(tmp_path / "tiny.gguf", architecture)
    check_blocks(tmp_path / "tiny.gguf")


@pytest.mark.parametrize("gating", [None, 1, 3, 4])
def test_the_other_gatings_with_fused_experts_and_no_optional_keys(tmp_path, gating):
    absent = (
        "expert_weights_norm",
        "expert_weights_scale",
        "expert_group_count",
        "expert_group_used_count",
    )
    changes = dict.fromkeys(absent) | {"expert_gating_func": gating}
    llama_models.write_model(tmp_path / "tiny.gguf", "deepseek2", changes, fused=True)
    check_blocks(tmp_path / "tiny.gguf")


def test_models_md_claims_just_these():
    rows = re.findall(
        r"^\| `([\w-]+)` \|.*\|[^|]*llama\.cpp[^|]*\|$", (ROOT / "models.md").read_text(), re.M
    )
    assert sorted(rows) == sorted(llama_models.VERIFIED)
