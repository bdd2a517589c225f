import numpy as np
import pytest

import moe_cpu
from moe_cpu import Activation, Experts, Projection, Tensor
from moe_cpu.synthetic import Shape, random_routing, random_tensor
from moe_cpu.testing import reference
from tests.support import SMALL, expert_tensors, same_bits, tokens

ACTIVATIONS = [
    Activation(),
    Activation("swiglu_clamp_before", 7),
    Activation("swiglu_clamp_after", 3),
    Activation("swiglu_oai"),
    Activation("geglu"),
    Activation("reglu"),
    Activation("relu2"),
    Activation("situ", 4, 25),
    Activation("situ", 4, 0),
]


@pytest.fixture
def experts():
    return Experts(*expert_tensors())


def error(experts, *inputs):
    return reference.relative_error(experts(*inputs), reference.run_experts(experts, *inputs))


@pytest.mark.parametrize(
    ("types", "shape", "bound"),
    [
        ("Q2_0", Shape(576, 704, 5, 3), 0.015),
        (("Q4_K", "IQ3_S", "Q5_1"), Shape(256, 96, 6, 2), 0.015),
        (("Q1_0", "BF16", "Q6_K"), Shape(128, 256, 3, 3), 0.015),
        (("Q8_0", "Q4_0", "F16"), Shape(96, 45, 4, 2), 0.015),
        (("F32", "F16", "BF16"), Shape(37, 51, 7, 3), 1e-5),
    ],
)
def test_a_token_has_the_same_accurate_bits_in_any_company(types, shape, bound, pools, rng):
    experts = Experts(*expert_tensors(types, shape))
    inputs = random_routing(rng, 70, shape, skewed=True)
    y = experts(*inputs)
    assert error(experts, *inputs) < bound
    for pool in pools:
        for count in (1, 2, 9, 64):
            chosen = rng.permutation(70)[:count]
            assert same_bits(experts.with_pool(pool)(*(a[chosen] for a in inputs)), y[chosen])


def test_long_calls_have_the_bits_of_short_ones(rng):
    """One thread sums a long window in place, and a short one from partial outputs."""
    shape = Shape(1088, 64, 48, 6)
    with moe_cpu.ExpertPool(1) as pool:
        experts = Experts(*expert_tensors("Q4_0", shape), pool=pool)
        inputs = random_routing(rng, 2500, shape, skewed=True)
        y, stats = experts(*inputs), pool.stats(reset=True)
        assert stats["windows"] > 1
        assert stats["seconds"]["sum"] == 0
        short = [experts(*(a[start : start + 50] for a in inputs)) for start in range(0, 2500, 50)]
        assert pool.stats()["seconds"]["sum"] > 0
    assert same_bits(np.concatenate(short), y)
    assert same_bits(experts.with_pool(moe_cpu.default_pool()).submit(*inputs).result(), y)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize("size", [0.01, 1, 50])
def test_activations_with_biases_and_scales(activation, has_gate, size, pools, rng):
    gate, up, down = (
        Projection(t, size * rng.standard_normal(t.shape[:2]), 1 + rng.random(t.shape[0]))
        for t in expert_tensors("F32")
    )
    experts = Experts(gate if has_gate else None, up, down, activation=activation)
    x, ids, weights = random_routing(rng, 6, SMALL)
    assert error(experts, size * x, ids, weights) < 1e-5
    x[0, 3] = np.inf
    y = experts(size * x, ids, weights)
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1:]).all()
    assert all(same_bits(experts.with_pool(pool)(size * x, ids, weights), y) for pool in pools)


def test_weights_can_multiply_the_input(rng):
    x, ids, weights = random_routing(rng, 6, SMALL)
    experts = Experts(*expert_tensors("F32"), weights_input=True)
    plain = Experts(*expert_tensors("F32"))(x * 0.5, ids, np.ones_like(weights))
    assert reference.relative_error(experts(x, ids, weights), plain) < 1e-6


def test_repeated_ids_count_each_time(experts, rng):
    x, weights = tokens(300), rng.random((300, 4))
    once = experts(x, np.full((300, 1), 3), weights.sum(axis=1, keepdims=True))
    assert reference.relative_error(experts(x, np.full((300, 4), 3), weights), once) < 1e-6


def test_skipped_slots_give_exact_zeros_after_a_call_full_of_nan(experts, rng):
    x, ids, weights = random_routing(rng, 9, SMALL)
    assert np.isnan(experts(x * np.nan, ids, weights)).all()
    zeros = np.zeros_like(x)
    assert same_bits(experts(x, ids * 0 - 1, weights * np.nan, out=x * np.nan), zeros)
    assert same_bits(experts(x, ids[:, :0], weights[:, :0]), zeros)
    ids[:, 0] = -1
    assert same_bits(experts(x, ids, weights), experts(x, ids[:, 1:], weights[:, 1:]))


@pytest.mark.parametrize(
    "bad", [-2, 8, np.int64(2**32 + 1), np.uint64(2**64 - 1), np.uint8(255), 1.5, np.nan, 1e30]
)
def test_a_bad_id_raises_before_anything_is_written(experts, bad):
    ids, out = np.zeros((3000, 2), np.asarray(bad).dtype), np.ones((3000, 128), np.float32)
    ids[-1, 1] = bad
    for call in (experts, experts.submit):
        with pytest.raises(ValueError, match="out of range: use 0 to 7"):
            call(tokens(3000), ids, np.ones(ids.shape), out=out)
    assert (out == 1).all()


def test_any_dtype_strides_and_leading_axes(experts, rng):
    x, ids, weights = random_routing(rng, 6, SMALL)
    x = np.rint(8 * x)
    y = experts(x, ids, weights)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    forms = [x.astype(kind) for kind in ("f2", "f8", ">f4", "i1", "i8")]
    for form in (
        *forms,
        np.asfortranarray(x),
        np.repeat(x, 2, axis=1)[:, ::2],
        x.tolist(),
        unaligned,
    ):
        assert same_bits(experts(form, ids, weights), y)
    for kind in ("u1", "i2", ">i4", "u8", "f2"):
        assert same_bits(experts(x, ids.astype(kind, "F"), weights.astype("f8", "F")), y)
    assert same_bits(experts(x[::-1], ids[::-1], weights[::-1]), y[::-1])
    assert same_bits(experts(x[0], ids[0], weights[0]), y[0])
    assert same_bits(
        experts(*(a.reshape(2, 3, -1) for a in (x, ids, weights))), y.reshape(2, 3, -1)
    )
    assert same_bits(experts(x[:0], ids[:0], weights[:0]), y[:0])
    assert same_bits(experts.submit(x[:0], ids[:0], weights[:0]).result(), y[:0])


def test_out_may_be_strided_or_overlap_the_input(experts, rng):
    x, ids, weights = random_routing(rng, 1500, SMALL)
    y = experts(x, ids, weights)
    shifted = np.concatenate([x, x[:1]])
    strided = np.empty((128, 1500), np.float32).T
    for source, out in ((x, np.empty_like(x)), (x, strided), (shifted[:-1], shifted[1:]), (x, x)):
        assert experts(source, ids, weights, out=out) is out
        assert same_bits(out, y)


def test_wrong_arrays_are_named(experts, rng):
    x, ids, weights = random_routing(rng, 4, SMALL)
    read_only = np.broadcast_to(np.float32(0), x.shape)
    for kind, message, arguments, out in [
        (ValueError, r"x must have shape \(\.\.\., 128\)", (x[:, 1:], ids, weights), None),
        (ValueError, r"x must have shape", (1.0, ids, weights), None),
        (ValueError, r"must both have shape \(4, k\)", (x, ids[1:], weights[1:]), None),
        (ValueError, r"must both have shape", (x, ids, weights[:, :1]), None),
        (ValueError, r"must both have shape", (x[0], 1, 1.0), None),
        (ValueError, r"the limit is 65536", (x[0], [0] * 70000, [0] * 70000), None),
        (TypeError, "x must hold real numbers", (x.astype(complex), ids, weights), None),
        (TypeError, "ids must hold real numbers", (x, ids.astype(str), weights), None),
        (TypeError, "out must be a float32 array", (x, ids, weights), x.astype(float)),
        (ValueError, "out must be writeable and of shape", (x, ids, weights), x[1:]),
        (ValueError, "out must be writeable", (x, ids, weights), read_only),
    ]:
        with pytest.raises(kind, match=message):
            experts(*arguments, out=out)


def test_wrong_weights_are_named():
    gate, up, down = expert_tensors()
    for tensors in (
        (gate, up, up),
        (gate[:4], up, down),
        (gate, up, down[:4]),
        (gate[0, 0], up, down),
    ):
        with pytest.raises(ValueError, match="gate and up must be"):
            Experts(*tensors)
    with pytest.raises(TypeError, match="gate must be a Tensor"):
        Experts(gate.dequantize(), up, down)
    with pytest.raises(ValueError, match=r"bias of tensor must have shape \(8, 64\)"):
        Experts(gate, Projection(up, np.zeros((64, 8))), down)
    with pytest.raises(ValueError, match="not one of swiglu"):
        Experts(gate, up, down, activation="tanh")
    with pytest.raises(ValueError, match="needs a positive limit"):
        Activation("swiglu_clamp_after")
    with pytest.raises(ValueError, match="2-D"):
        moe_cpu.matmul(gate, tokens())


def test_many_experts(rng):
    shape = Shape(32, 32, 70_000, 4)
    experts = Experts(*expert_tensors("Q8_0", shape))
    assert (
        error(experts, tokens(3, 32), rng.integers(65_000, 70_000, (3, 4)), np.ones((3, 4))) < 0.02
    )


def test_a_tensor_is_a_view_of_any_buffer():
    source = random_tensor("Q4_0", (4, 6, 64))
    data = bytearray(source.packed.tobytes())
    for buffer in (data, memoryview(data), np.frombuffer(data, np.uint16)):
        tensor = Tensor(buffer, "Q4_0", source.shape)
        assert np.shares_memory(tensor.packed, np.frombuffer(data, np.uint8))
    assert np.shares_memory(tensor[:, 3:].packed, tensor.packed)
    for index in (np.s_[:, 3:], np.s_[::-1], np.s_[2], np.s_[:, ::2], np.s_[[3, 1]]):
        assert same_bits(tensor[index].dequantize(), source.dequantize()[index])
    scattered = Tensor(np.asfortranarray(source.packed), "Q4_0", source.shape)
    assert same_bits(scattered.dequantize(), source.dequantize())


def test_a_tensor_checks_its_type_and_size():
    for message, arguments in [
        ("is not one of", (bytes(18), "Q9_9", (32,))),
        ("takes 36 bytes, not 18", (bytes(18), "Q4_0", (2, 32))),
        ("multiple of 64 wide", (bytes(18), "Q2_0", (1, 32))),
        ("positive dimensions", (b"", "F32", (0, 4))),
    ]:
        with pytest.raises(ValueError, match=message):
            Tensor(*arguments)
