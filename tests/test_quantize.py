import gguf
import numpy as np
import pytest

from moe_cpu import quantize
from moe_cpu.testing import reference
from moe_cpu.weights.quantizers import QUANTIZERS


@pytest.mark.parametrize("type_name", sorted(set(QUANTIZERS) - {"Q1_0", "Q2_0", "PQ2_0"}))
def test_types_that_gguf_writes_have_its_bytes(type_name, rng):
    values = rng.standard_normal((3, 200, 512), np.float32)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[type_name])
    tensor = quantize(values, type_name)
    assert (tensor.type, tensor.shape) == (type_name, values.shape)
    assert tensor.packed.tobytes() == expected.tobytes()


def test_q1_0_is_the_sign_times_the_mean_magnitude(rng):
    values = rng.standard_normal((5, 128), np.float32)
    scales = np.abs(values).mean(axis=1, keepdims=True).astype(np.float16)
    assert np.array_equal(reference.dequantize(quantize(values, "Q1_0")), np.sign(values) * scales)


def test_q2_0_comes_close_to_the_best_scale_of_either_sign(rng):
    values = rng.standard_normal((400, 64), np.float32)
    tensor = quantize(values, "Q2_0")
    scales = np.linspace(-3, 3, 400)[:, None, None]
    best = (
        np.square(np.clip(np.rint(values / scales), -1, 2) * scales - values)
        .sum(axis=2)
        .min(axis=0)
    )
    error = reference.relative_error(reference.dequantize(tensor), values)
    assert error < 1.01 * np.sqrt(best.sum()) / np.linalg.norm(values) < 0.37
    assert 0.3 < (tensor.packed[:, :2].view(np.float16) < 0).mean() < 0.7


@pytest.mark.parametrize("type_name", ["Q2_0", "PQ2_0"])
@pytest.mark.parametrize(
    "levels", [[-1, 0, 1], [-1, 0, 1, 2], [1, 0, -1, -2], [0], [1], [0] * 30 + [1]]
)
def test_weights_on_the_levels_are_kept_exactly(type_name, levels, rng):
    values = rng.choice(levels, (50, 128)) * rng.random((50, 1)).astype(np.float16)
    assert np.array_equal(quantize(values, type_name).dequantize(), values)


@pytest.mark.parametrize(
    ("values", "type_name", "message"),
    [
        (np.ones((2, 96)), "Q2_0", "multiple of 64"),
        (np.ones((2, 256)), "Q4_K", "choose one of"),
        (np.ones((0, 64)), "Q2_0", "shape"),
        (np.full(64, np.nan), "Q8_0", "NaN or infinite"),
        (np.full(64, 1e9), "Q2_0", "do not fit"),
        (np.full(64, 1e30), "Q2_0", "do not fit"),
        (np.full(64, 1e6), "F16", "do not fit"),
    ],
)
def test_what_cannot_be_stored_is_refused(values, type_name, message):
    with pytest.raises(ValueError, match=message):
        quantize(values, type_name)
